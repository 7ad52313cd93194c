"""Keeps the state that `setup()` returned, for as long as its inputs have not changed."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fibench.inputs.tensors import as_words, copyable, poison, same_bits
from fibench.runtime.apply.loader import LoadedKernel
from fibench.schema import Definition, Workload

# A prime, so that rows which change places land in other sums.
_STRIDE = 4099
# Roughly what checking a tensor costs: a fixed time, and bytes a millisecond.
_CHECK_COSTS = {"cuda": (0.04, 2e9), "cpu": (0.004, 1e7)}

_Versions = list[tuple[int, int | None]]


class SetupTraits(NamedTuple):
    """How far a state can be reused beyond what was evaluated."""

    follows_data: bool
    """`run()` uses the float data and the outputs that it is handed, not those of `setup()`.

    The evaluator changes data in place, so a state may legally point at it.
    """
    is_independent: bool
    """A state survives a `setup()` on other weights."""


class _Plan(NamedTuple):
    """All that a state depends on, besides its weights."""

    owner: object
    """An object that is unique to one shape of call, with its scalars."""
    stream: int
    """A state may hold a workspace, which two streams cannot share."""
    structure: list[Tensor]
    """The copies that `setup()` was given, which nobody else can change."""


@dataclass
class _State:
    keywords: dict[str, Any]
    addresses: list[int]
    sums: list[Tensor]
    weight_refs: list["weakref.ref[Tensor]"]
    versions: _Versions = field(default_factory=list)
    watched: list[Tensor] = field(default_factory=list)
    """Keeps the memory that `versions` describes from being reused."""


class SetupCache:
    """Runs a solution that has a `setup()`. Each layer's weights keep a state of their own.

    The evaluator has one state at a time, so a solution may keep a part of it in a global. States
    therefore live side by side only for one plan, and only if a probe finds them independent.
    """

    def __init__(self, kernel: LoadedKernel, definition: Definition, workload: Workload) -> None:
        self._kernel = kernel
        roles, specs = definition.roles(workload).values(), definition.inputs.values()
        tensors = [
            (index, role, spec.in_place)
            for index, (role, spec) in enumerate(zip(roles, specs, strict=True))
            if spec.shape is not None
        ]
        self._structure, self._weights, self._data = (
            [index for index, role, _ in tensors if role == wanted]
            for wanted in ("structure", "weight", "data")
        )
        self._in_place = [index for index, _, in_place in tensors if in_place]
        self._can_keep = set(self._in_place) <= set(self._data)
        self._kept: dict[tuple[int, ...], _State] = {}
        self._traits: dict[str, SetupTraits] = {}
        self._plan, self._setups = _Plan(None, 0, []), 0

    def run(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Tensor],
        owner: object,
        workload: Workload,
        trust_versions: bool,
    ) -> list[Any]:
        kernel = self._kernel
        if not self._can_keep:
            return kernel.run(inputs, outputs, kernel.setup(inputs, outputs))
        if not (traits := self._traits.get(workload.uuid)):
            places = (self._data, self._weights, self._in_place)
            traits = self._traits[workload.uuid] = _probe(kernel, inputs, outputs, *places)
        data, weights, structure = (
            [inputs[index] for index in places]
            for places in (self._data, self._weights, self._structure)
        )
        if traits.follows_data:
            addresses = [tensor.data_ptr() for tensor in data if not tensor.is_floating_point()]
        else:
            addresses = [tensor.data_ptr() for tensor in (*data, *outputs)]
        watched = [*weights, *structure]
        versions = [(tensor.data_ptr(), _version_of(tensor)) for tensor in watched]
        is_on_gpu = data and data[0].is_cuda
        stream = torch.cuda.current_stream(data[0].device).cuda_stream if is_on_gpu else 0
        key = tuple(n for w in weights for n in (id(_base_of(w)), int(w.storage_offset())))

        state = self._kept.get(key)
        is_ours = self._plan[:2] == (owner, stream) and self._setups == kernel.setups
        is_trusted = trust_versions and state and _have_not_moved(state.versions, versions)
        if not is_ours or not (is_trusted or all(map(_is_equal, structure, self._plan.structure))):
            self._kept.clear()
            state, self._plan = None, _Plan(owner, stream, [tensor.clone() for tensor in structure])
        given = list(inputs)
        for index, tensor in zip(self._structure, self._plan.structure, strict=True):
            given[index] = tensor
        if not (
            state
            and state.addresses == addresses
            and state.versions[: len(weights)] == versions[: len(weights)]
            # A write through `.data`, or by a kernel, moves no counter, so contents decide.
            and (is_trusted or all(map(torch.equal, map(_checksum, weights), state.sums)))
        ):
            state = None
            if not traits.is_independent:
                self._kept.clear()
            state = self._set_up(given, outputs, addresses, key)
        if state.versions != versions:
            state.versions, state.watched = versions, [tensor.detach() for tensor in watched]
        return kernel.run(given, outputs, state.keywords)

    def _set_up(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Tensor],
        addresses: list[int],
        key: tuple[int, ...],
    ) -> _State:
        weights, kept = [inputs[index] for index in self._weights], self._kept
        # First, so that the old state's workspace is free for the new one.
        kept.pop(key, None)
        # Aliases, so that the state does not keep the host's weights alive and ends with them.
        given = [value.detach() if isinstance(value, Tensor) else value for value in inputs]
        kept[key] = state = _State(
            keywords=self._kernel.setup(given, outputs),
            addresses=addresses,
            sums=[_checksum(weight) for weight in weights],
            weight_refs=[weakref.ref(_base_of(w), lambda _: kept.pop(key, None)) for w in weights],
        )
        self._setups = self._kernel.setups
        return state


def validation_ms(
    definition: Definition, inputs: Sequence[Any], trust_versions: bool, workload: Workload
) -> float:
    """About what it costs each call to check that its state is still valid."""
    roles = zip(inputs, definition.roles(workload).values(), strict=False)
    watched = [value for value, role in roles if isinstance(value, Tensor) and role != "data"]
    if trust_versions and all(_version_of(tensor) is not None for tensor in watched):
        return 0
    costs = ((tensor, *_CHECK_COSTS[tensor.device.type]) for tensor in watched)
    return sum(fixed + tensor.nbytes / rate for tensor, fixed, rate in costs)


def _version_of(tensor: Tensor) -> int | None:
    """torch counts no writes to a tensor that was made in inference mode."""
    return None if tensor.is_inference() else tensor._version


def _base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of. A model may take a new view of a weight at each call."""
    return tensor if tensor._base is None else tensor._base


def _have_not_moved(before: _Versions, now: _Versions) -> bool:
    return before == now and all(version is not None for _, version in now)


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return same_bits(first, second) if first.is_floating_point() else torch.equal(first, second)


def _checksum(weight: Tensor) -> Tensor:
    """Wrapping sums of every `_STRIDE`th word. A small weight is its own checksum."""
    words = as_words(weight.detach())
    whole = words.numel() // _STRIDE * _STRIDE
    if not whole:
        return words.clone()
    return torch.cat([words[:whole].view(-1, _STRIDE).sum(0), words[whole:].long()])


def _probe(
    kernel: LoadedKernel,
    inputs: Sequence[Any],
    outputs: Sequence[Tensor],
    data: Sequence[int],
    weights: Sequence[int],
    in_place: Sequence[int],
) -> SetupTraits:
    """A solution has a trait if its result is the same when `setup()` is given dummy tensors."""

    def with_dummies(places: Sequence[int]) -> list[Any]:
        return [_dummy(value) if i in places else value for i, value in enumerate(inputs)]

    def answer(shown: list[Any] | None = None, then: list[Any] | None = None) -> list[Tensor]:
        values = [value.clone() if i in in_place else value for i, value in enumerate(inputs)]
        written, others = [*map(_dummy, outputs)], [*map(_dummy, outputs)]
        state = kernel.setup(shown, others) if shown else kernel.setup(values, written)
        if then:
            kernel.setup(then, others)
        results = [*kernel.run(values, written, state), *(values[index] for index in in_place)]
        return [copyable(torch.as_tensor(result)).clone() for result in results]

    def is_unchanged(**dummies: Sequence[int]) -> bool:
        try:
            other = answer(**{name: with_dummies(places) for name, places in dummies.items()})
        except Exception:
            return False
        return all(map(same_bits, expected, other))

    expected = answer()
    if any(result.float().isnan().any() for result in expected):
        return SetupTraits(follows_data=False, is_independent=False)
    floats = [index for index in data if inputs[index].is_floating_point()]
    # Zeros times any whole numbers are zeros, so a warm-up on zeros shows nothing about those.
    is_conclusive = any(result.float().any() for result in expected) or all(
        inputs[index].is_floating_point() for index in weights
    )
    return SetupTraits(
        follows_data=bool(floats) and is_unchanged(shown=floats),
        is_independent=bool(weights) and is_conclusive and is_unchanged(then=weights),
    )


def _dummy(like: Tensor) -> Tensor:
    """NaN, or zeros, which are harmless as indices."""
    dummy = torch.empty_like(like)
    if like.is_floating_point():
        poison(dummy)
    else:
        dummy.zero_()
    return dummy
