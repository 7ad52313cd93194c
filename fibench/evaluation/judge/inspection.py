"""Tries a reference before any solution is judged by it: on which inputs it works, and how."""

import ast
import time
from collections.abc import Iterator
from typing import Any

import torch

from fibench.check.dispatch import OperationMode, name_of
from fibench.check.tolerance import UNITS
from fibench.evaluation.judge.deadline import ReferenceFault
from fibench.evaluation.judge.reference import Reference
from fibench.inputs.domains import takes_indices
from fibench.inputs.draw import Inputs, Trial, Values
from fibench.inputs.tensors import copyable, same_bits
from fibench.schema import DTYPES, Definition, Domain, Solution
from fibench.schema.definition import shape_of

_TRIAL = Trial("inspection", as_stored=True)
# From the widest to the narrowest.
_FLOAT_DOMAINS = (
    Domain(),
    Domain(min=0),
    Domain(min=-1, max=1),
    Domain(min=0, max=1),
    Domain(min=1),
)
_RETRY_S = 0.5
_CONSTANTS = (Domain(min=1, max=1), Domain(min=0, max=0))
_BY_DIMENSION = (
    "gather",
    "index_select",
    "index_add",
    "index_copy",
    "index_fill",
    "scatter",
    "scatter_add",
    "scatter_reduce",
)
_BY_PLACE = ("index", "index_put", "index_put_impl", "unsafe_index")
_OVERWRITING = ("index_put", "index_put_impl", "index_copy", "scatter")


class _ArgumentChecker(OperationMode):
    """Raises for arguments that would fault a GPU, where the fault would end the judge."""

    def __init__(self, *, checks_indices: bool, has_no_negative: bool = True) -> None:
        super().__init__()
        self._checks_indices, self._has_no_negative = checks_indices, has_no_negative
        self.has_collision = False
        """Two values were written to one place, so the result depends on their order."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, bounded = name_of(func), []
        if name == "binary_cross_entropy" and any(((t < 0) | (t > 1)).any() for t in args[:2]):
            raise ValueError("binary_cross_entropy takes values from 0 to 1")
        if name == "multinomial" and not (args[0] >= 0).all():
            raise ValueError("multinomial takes no negative weights")
        if not self._checks_indices:
            pass
        elif name in _BY_DIMENSION and args[0].dim():
            bounded = [(args[2], args[0].shape[args[1]])]
        elif name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
            bounded = [(args[1], len(args[0]))]
        elif name in _BY_PLACE:
            indices = [index for index in args[1] if index is not None]
            if all(index.dtype != torch.bool for index in indices):
                bounded = [
                    pair
                    for pair in zip(args[1], args[0].shape, strict=False)
                    if pair[0] is not None
                ]
        elif name.startswith(("nll_loss", "cross_entropy")) and not args[1].is_floating_point():
            bounded = [(args[1][args[1] != -100], args[0].shape[min(1, args[0].dim() - 1)])]
        for index, size in bounded:
            # A reference may count from the end, but a drawn index must not.
            least = -size if name in _BY_PLACE and self._has_no_negative else 0
            if index.numel() and (index.min() < least or index.max() >= size):
                raise IndexError(f"an index for {name} is not in 0 to {size - 1}")
        adds = name.startswith("index_put") and len(args) > 3 and args[3]
        if name in _OVERWRITING and len(bounded) == 1 and not adds and bounded[0][0].dim():
            dim = args[1] if name == "scatter" else 0
            ordered = (
                (bounded[0][0] if name == "scatter" else bounded[0][0].flatten()).sort(dim).values
            )
            self.has_collision |= bool((ordered.diff(dim=dim) == 0).any())
        return func(*args, **kwargs or {})


class Inspector:
    """For one workload. It sets `inputs.domains` where the definition declares none."""

    def __init__(self, reference: Reference, inputs: Inputs, axes: dict[str, int]) -> None:
        self._reference, self._inputs, self._axes = reference, inputs, axes
        self._definition = reference.definition
        drawn = {
            n: s
            for n, s in self._definition.inputs.items()
            if n not in inputs.given and s.domain is None
        }
        if "generate" in reference.hooks:
            drawn = {}
        self._floats = [name for name, spec in drawn.items() if DTYPES[spec.dtype].is_float]
        self._integers = [name for name, spec in drawn.items() if takes_indices(spec)]
        self._has_collision = False

    def inspect(self) -> None:
        """Raises a ReferenceFault if no solution could be judged by this reference."""
        reference, domains = self._reference, self._inputs.domains
        domains |= reference.float_domains
        if reference.is_inspected and not self._integers:
            return
        if self._integers or self._floats:
            self._find_domains()
        if not reference.is_inspected:
            self._check_against_itself()

    def _find_domains(self) -> None:
        domains = self._inputs.domains
        found: dict[str, Domain] = {}
        for start in self._starts():
            widened = self._with_wider_integers(start)
            # An index that stayed constant may only need narrower floats.
            if all(widened[name] is not start[name] for name in self._integers):
                found = widened
                break
            found = found or widened
        for name in self._floats if found else ():
            found[name] = next(
                d for d in _FLOAT_DOMAINS if d is found[name] or self._works(found | {name: d})
            )
        domains |= found
        # NaN that no domain removes is a part of the operation, or else it is reported later.
        for name in [n for n in self._floats if not found or found[n] == Domain()]:
            del domains[name]
        if found:
            self._reference.float_domains = {n: domains[n] for n in self._floats if n in domains}

    def _starts(self) -> Iterator[dict[str, Domain]]:
        """Ever narrower floats on which the reference works, while the integers are constant."""
        for floats in _FLOAT_DOMAINS if self._floats else _FLOAT_DOMAINS[:1]:
            for integers in _CONSTANTS if self._integers else _CONSTANTS[:1]:
                start = dict.fromkeys(self._floats, floats) | dict.fromkeys(
                    self._integers, integers
                )
                if self._works(start):
                    yield start
                    break

    def _with_wider_integers(self, start: dict[str, Domain]) -> dict[str, Domain]:
        is_arithmetic = not any(DTYPES[s.dtype].is_float for s in self._definition.inputs.values())
        found, may_collide = dict(start), self._has_collision
        for name in self._integers:
            candidates = [*([Domain()] if is_arithmetic else []), *self._integer_domains()]
            found[name] = next(
                (d for d in candidates if self._works(found | {name: d})), start[name]
            )
        indices = {n: Domain(index=d.index, distinct=True) for n, d in found.items() if d.index}
        for name in self._integers:
            # Random indices collide only by chance, and constant ones for certain.
            if (
                may_collide
                and name in indices
                and self._try(found | indices | {name: start[name]})
                and self._has_collision
            ):
                found[name] = indices[name]
            elif not is_arithmetic:
                found[name] = self._as_length(found, name) or found[name]
        return found

    def _integer_domains(self) -> Iterator[Domain]:
        """An index into each axis from the longest down, or else a length along it."""
        for size, axis in sorted(
            {size: axis for axis, size in self._axes.items() if size}.items(), reverse=True
        ):
            yield Domain(index=axis)
            yield Domain(min=1, max=size)

    def _as_length(self, found: dict[str, Domain], name: str) -> Domain | None:
        """The shortest axis beyond whose size the input's value changes nothing."""

        def outputs_at(value: int) -> Values | None:
            return self._try(found | {name: Domain(min=value, max=value)})

        sizes = sorted({size for size in self._axes.values() if size > 1})
        if not sizes or not (beyond := outputs_at(2 * sizes[-1] + 1)):
            return None
        for size in [1, *sizes]:
            if (outputs := outputs_at(size)) and _are_same(outputs, beyond):
                return Domain(min=1, max=size) if size > 1 else None
        return None

    def _works(self, domains: dict[str, Domain]) -> bool:
        """One or two integers may miss the ends of their range, so those are tried too."""
        for name in self._integers:
            domain = domains[name]
            if self._inputs.size_of(name) <= 2 and (domain.index or domain.min != domain.max):
                ends = (
                    (0, self._axes[domain.index] - 1) if domain.index else (domain.min, domain.max)
                )
                if not all(self._try(domains | {name: Domain(min=end, max=end)}) for end in ends):
                    return False
        return self._try(domains) is not None

    def _try(self, domains: dict[str, Domain]) -> Values | None:
        """The results on these domains, or None for an error, a NaN or a wrong shape."""
        self._inputs.domains |= domains
        is_unsigned = all(domains[name] != Domain() for name in self._integers)
        checker = _ArgumentChecker(checks_indices=bool(self._integers), has_no_negative=is_unsigned)
        try:
            with self._reference.deadline():
                values = self._inputs.draw(_TRIAL)
                with checker:
                    results = self._results(values)
        except ReferenceFault as fault:
            if fault.is_out_of_memory or isinstance(fault.__cause__, TimeoutError):
                raise
            return None
        self._has_collision = checker.has_collision
        fits = all(
            results[name].shape == shape_of(spec, self._axes)
            for name, spec in self._definition.results.items()
        )
        return results if fits and not any(map(_has_nan, results.values())) else None

    def _results(self, values: Values) -> Values:
        tensors = [name for name, value in values.items() if isinstance(value, torch.Tensor)]
        own = self._reference.own_copy(values, *tensors)
        everything = own | dict(
            zip(self._definition.outputs, self._reference.run(own), strict=True)
        )
        return {
            name: torch.as_tensor(everything[name]).detach().clone()
            for name in self._definition.results
        }

    def _check_against_itself(self) -> None:
        reference, definition = self._reference, self._definition
        with reference.deadline(f"the reference{self._advice()}"):
            values, state = self._inputs.draw(_TRIAL), _random_state(reference.device)
            with _ArgumentChecker(checks_indices=False):
                first = self._results(values)
            is_random = not all(map(torch.equal, state, _random_state(reference.device)))
            second, give_up_at = self._results(values), time.monotonic() + _RETRY_S
            # Random numbers may change a small output only now and then.
            while is_random and _are_same(first, second) and time.monotonic() < give_up_at:
                second = self._results(values)
        for name, result in first.items():
            if result.numel() and result.is_floating_point() and _has_nan(result, throughout=True):
                raise ReferenceFault(
                    f"the reference's {name} is NaN throughout, so it cannot be checked. Give each "
                    'input that has limits a `domain`, such as "positive", or a `generate` hook'
                )
        if hook := reference.hooks.get("compare"):
            outputs = {n: value[None] if definition.draws else value for n, value in second.items()}
            with reference.deadline("the comparison"):
                if fault := hook(dict(values), outputs, first):
                    raise ValueError(f"`compare` rejects the reference's own output: {fault}")
        elif not _are_same(first, second) and (is_random or _are_far_apart(first, second)):
            raise ReferenceFault(
                "the reference gives other results each time it is called, so no solution can "
                "match it. Make its random numbers or weights inputs, or give the definition "
                "`draws` and a `compare` hook"
            )
        reference.is_random = is_random
        reference.is_inspected = any(result.numel() for result in first.values())

    def _advice(self) -> str:
        if not self._integers:
            return ""
        names = ", ".join(self._integers)
        return f", on random integers for {names} for want of a `domain` or a `generate` hook,"


def blames_definition(definition: Definition, solution: Solution) -> str | None:
    """For a solution that has failed by listing its parameters as a misleading reference does."""
    names = list(definition.inputs)
    order = _parameters(definition.reference, "run")
    if order == names or sorted(order) != sorted(names) or solution.spec.is_compiled:
        return None
    if (
        _parameters(solution.entry_source.content, solution.spec.entry_symbol)[: len(order)]
        != order
    ):
        return None
    return (
        f"the definition is at fault: its reference takes ({', '.join(order)}), as this solution "
        f"does, but solutions are called in the order of its inputs, ({', '.join(names)}). Give "
        "both the same order"
    )


def _parameters(source: str, function: str) -> list[str]:
    try:
        body = ast.parse(source.removeprefix("\ufeff")).body
    except (SyntaxError, ValueError, RecursionError):
        return []
    found = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == function]
    return [parameter.arg for parameter in found[-1].args.args] if found else []


def _random_state(device: torch.device) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device.type == "cuda" else [])]


def _has_nan(tensor: torch.Tensor, *, throughout: bool = False) -> bool:
    is_nan = copyable(tensor) != copyable(tensor)
    return bool(is_nan.all() if throughout else is_nan.any())


def _are_same(first: Values, second: Values) -> bool:
    return all(same_bits(first[name].contiguous(), second[name].contiguous()) for name in first)


def _are_far_apart(first: Values, second: Values) -> bool:
    """Further than atomic additions in another order would leave them."""
    pairs = (
        (
            copyable(first[n]).double().nan_to_num(0, 0, 0),
            copyable(second[n]).double().nan_to_num(0, 0, 0),
        )
        for n in first
    )
    return any((a - b).abs().sum() > 16 * UNITS["bfloat16"] * a.abs().sum() for a, b in pairs)
