"""The work of a definition that has no `cost` hook, as far as its reference proves it.

That is only where the reference is dense: it uses each element of an input or none of them, and
what it does depends on no value. Indexing, masks and routing may let a kernel skip work.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from fibench.evaluation.judge.deadline import ReferenceFault, reference_deadline
from fibench.evaluation.judge.expected import ExpectedCache
from fibench.evaluation.source import execute
from fibench.inputs.draw import Trial
from fibench.schema import Definition
from fibench.schema.definition import bytes_of

_TIMEOUT_S = 60
_PRODUCTS = {"matmul", "mm", "bmm", "linear"}
# Products that only these separate could be regrouped, and so take fewer operations.
_LINEAR = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"),
    *("T", "mT", "t", "transpose", "permute", "view", "reshape", "flatten", "unflatten"),
    *("squeeze", "unsqueeze", "detach", "add", "sub", "neg", "mul", "div", "truediv", "cat"),
    *("radd", "rsub", "rmul", "stack"),
}
_SUMS = {"sum", "mean", "cumsum"}
_NONLINEAR = {
    *("abs", "exp", "log", "log1p", "sqrt", "rsqrt", "square", "pow", "reciprocal", "rdiv"),
    *("rtruediv", "sin", "cos", "tanh", "erf", "sigmoid", "relu", "silu", "gelu", "softplus"),
    *("clamp", "maximum", "minimum", "amax", "amin", "argmax", "var", "std", "norm"),
    *("softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm"),
}
_QUESTIONS = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "len", "is_contiguous"}


class Work(NamedTuple):
    flops: int = 0
    """Of matrix products only."""
    bytes: int = 0


@dataclass(frozen=True)
class _Origin:
    """What a tensor was computed from."""

    inputs: frozenset[str] = frozenset()
    products: dict[int, int] = field(default_factory=dict)
    """The FLOPs of each, by its number."""
    is_product: bool = False


class _NotDense(Exception):
    pass


class FlopCounter(TorchFunctionMode):
    def __init__(self, inputs: dict[str, Any]) -> None:
        self._origins = WeakIdKeyDictionary()
        self._origins.update((tensor, _Origin(frozenset([n]))) for n, tensor in inputs.items())
        self._numbers = count()
        self.is_dense = True

    def origin(self, values: Any) -> _Origin:
        parts = [self._origins.get(t, _Origin()) for t in _tensors(values)]
        return _Origin(
            frozenset().union(*(part.inputs for part in parts)),
            {key: flops for part in parts for key, flops in part.products.items()},
            any(part.is_product for part in parts),
        )

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # An attribute, such as `T`, arrives as its descriptor's getter.
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        name = name[2:-2] if name.startswith("__") else name
        if name in _QUESTIONS:
            return function(*args, **kwargs)
        # Of these, a second tensor gives only its dtype.
        origin = self.origin(args[:1] if name in ("to", "type_as") else (args, kwargs))
        is_known = name in _LINEAR or name in _NONLINEAR or name in _PRODUCTS or name in _SUMS
        regroups = origin.is_product and (name in _PRODUCTS or name in _SUMS)
        if not is_known or regroups or "out" in kwargs or kwargs.get("inplace"):
            self.is_dense = False
            raise _NotDense
        result = function(*args, **kwargs)
        products = origin.products
        if name in _PRODUCTS:
            products = products | {next(self._numbers): 2 * result.numel() * args[0].shape[-1]}
        is_product = name in _PRODUCTS or (origin.is_product and name in _LINEAR)
        self._origins[result] = _Origin(origin.inputs, products, is_product)
        return result


class WorkEstimator:
    """It runs a reference once, or once for each shape if there are products to count."""

    def __init__(self) -> None:
        self._origins: dict[tuple[Any, ...], _Origin | None] = {}

    def work(
        self, expected: ExpectedCache, paused: Callable[[], AbstractContextManager[None]]
    ) -> Work:
        """Zeros where there is no sound estimate."""
        definition = expected.definition
        general, exact = (definition.hash,), (definition.hash, *expected.axes.values())
        key = general if general in self._origins else exact
        if key not in self._origins:
            try:
                with paused():
                    values = expected.draw(Trial("roofline"))
                    with reference_deadline("the reference", _TIMEOUT_S):
                        origin = _count(definition, values)
            except ReferenceFault:
                origin = None
            key = exact if origin and origin.products else general
            self._origins[key] = origin
        return _work(definition, expected.axes, self._origins[key])


def _count(definition: Definition, values: dict[str, Any]) -> _Origin | None:
    """None if the reference is not dense."""
    if definition.results != definition.outputs or definition.draws:
        return None
    run = execute(definition.reference, f"<{definition.name} reference>")["run"]
    by_name = set(inspect.signature(run).parameters) == set(values)
    counter = FlopCounter({n: v for n, v in values.items() if isinstance(v, torch.Tensor)})
    try:
        with counter:
            returned = run(**values) if by_name else run(*values.values())
    except Exception:
        return None
    return counter.origin(returned) if counter.is_dense else None


def _work(definition: Definition, axes: dict[str, int], origin: _Origin | None) -> Work:
    if not origin:
        return Work()
    written = sum(bytes_of(spec, axes) for spec in definition.outputs.values())
    read = sum(bytes_of(definition.inputs[name], axes) for name in origin.inputs)
    return Work(sum(origin.products.values()), read + written) if written else Work()


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
