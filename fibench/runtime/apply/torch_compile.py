"""Under torch.compile, a decorated call becomes one opaque operator that dispatches as it runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fibench.build.kernel import as_list
from fibench.inputs.tensors import torch_dtype
from fibench.runtime.apply.applier import Applier
from fibench.runtime.apply.selection import has_setup
from fibench.runtime.definitions import Entry
from fibench.runtime.session import active
from fibench.runtime.signature import Mismatch, in_order, needs_gradients, parameters_of
from fibench.runtime.tracing.tracer import Tracer
from fibench.schema import Definition, TensorSpec

# A dtype and each axis's size or name, or None for a scalar.
Layout = tuple[torch.dtype, tuple[int | str, ...]] | None
Layouts = tuple[Layout, ...]
# Which of the operator's lists an argument travels in.
READ, WRITTEN, SCALAR = range(3)


class _Operation(NamedTuple):
    function: Callable[..., Any]
    keywords: tuple[str, ...]
    """The names of the last arguments."""
    lists: tuple[int, ...]
    layouts: Layouts
    returned: dict[str, Layout]


functions: "WeakValueDictionary[int, Callable[..., Any]]" = WeakValueDictionary()
"""The decorated functions, which traced code can name only by number."""
_operations: dict[str, _Operation] = {}


def traceable(
    number: int,
    name: str,
    original: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """What torch.compile traces: the operator if the arguments fit, and else the original."""
    given = [*args, *kwargs.values()]
    tensors = [value for value in given if isinstance(value, Tensor)]
    if not tensors or needs_gradients(tensors):
        return original(*args, **kwargs)
    plan = _plan(number, name, len(args), tuple(kwargs), tensors[0].device, active.epoch)
    if plan is None or torch.is_autocast_enabled(tensors[0].device.type):
        return original(*args, **kwargs)
    key, lists, layouts, returned, keeps_state = plan
    sizes = _sizes(layouts, given)
    if sizes is None:
        return original(*args, **kwargs)
    read, written, scalars = (
        [value for value, own in zip(given, lists, strict=True) if own == wanted]
        for wanted in (READ, WRITTEN, SCALAR)
    )
    operators = torch.ops.fibench
    if written:
        # An operator that writes to its arguments may return nothing.
        results = _empty(returned, sizes, tensors[0])
        update = operators.update_with_state if keeps_state else operators.update
        update(key, read, [*written, *results], scalars)
    else:
        results = (operators.call_with_state if keeps_state else operators.call)(key, read, scalars)
    return results[0] if len(results) == 1 else tuple(results) if results else None


@torch.compiler.assume_constant_result
def _plan(
    number: int, name: str, count: int, keywords: tuple[str, ...], device: torch.device, epoch: int
) -> tuple[str, tuple[int, ...], Layouts, Layouts, bool] | None:
    """The operator's key and signature. torch.compile asks again once `epoch` has changed."""
    session = Tracer.current() or Applier.current()
    if not session or device.type not in ("cpu", "cuda"):
        return None
    try:
        entry = session.index.find(name)
    except Mismatch:
        return None
    setups = _have_setup(entry, device)
    operation = _operation(entry.with_rules, functions[number], count, keywords)
    if not operation or not (setups or Tracer.current()):
        return None
    # Inductor's cache on disk is keyed by the graph, so the key must pin the outputs' shapes.
    key = f"{number}:{entry.with_rules.hash}:{count}:{','.join(keywords)}"
    _operations[key] = operation
    return key, operation.lists, operation.layouts, (*operation.returned.values(),), any(setups)


def _have_setup(entry: Entry, device: torch.device) -> list[bool]:
    """Whether each solution that has passed a workload has a `setup()`."""
    if not ((applier := Applier.current()) and (results := applier.results(entry, device))):
        return []
    passing = {name for passes in results.forward.passes.values() for name in passes}
    return [has_setup(results.solutions[name]) for name in passing]


def _operation(
    definition: Definition, function: Callable[..., Any], count: int, keywords: tuple[str, ...]
) -> _Operation | None:
    marks = [object() for _ in range(count + len(keywords))]
    named = dict(zip(keywords, marks[count:], strict=True))
    values = in_order(definition, tuple(marks[:count]), named, parameters_of(function))
    returned = definition.outputs if len(values) == len(definition.inputs) else {}
    specs = definition.inputs | ({} if returned else definition.outputs)
    if len(values) != len(specs):
        return None
    places = dict(zip(map(id, values), specs, strict=True))
    names = [places[id(mark)] for mark in marks]
    known = {axis for name in names for axis in specs[name].shape or ()}
    if not known >= set(definition.var_axes) or any(s.shape is None for s in returned.values()):
        return None

    def layout(spec: TensorSpec) -> Layout:
        if spec.shape is None:
            return None
        return torch_dtype(spec.dtype), tuple(definition.axes[a].value or a for a in spec.shape)

    lists = tuple(
        SCALAR if specs[name].shape is None else WRITTEN if name in definition.results else READ
        for name in names
    )
    layouts = tuple(layout(specs[name]) for name in names)
    outputs = {name: layout(spec) for name, spec in returned.items()}
    return _Operation(function, keywords, lists, layouts, outputs)


def _sizes(layouts: Layouts, given: Sequence[Any]) -> dict[int | str, Any] | None:
    """Each variable axis's size, or None if the arguments do not fit."""
    sizes: dict[int | str, Any] = {}
    for arg, layout in zip(given, layouts, strict=True):
        if layout is None:
            if not isinstance(arg, (int, float, torch.SymInt, torch.SymFloat)):
                return None
        elif not isinstance(arg, Tensor) or (arg.dtype, arg.dim()) != (layout[0], len(layout[1])):
            return None
        else:
            for axis, size in zip(layout[1], arg.shape, strict=True):
                if size != (sizes.setdefault(axis, size) if isinstance(axis, str) else axis):
                    return None
    return sizes


def _empty(layouts: Layouts, sizes: dict[int | str, Any], like: Tensor) -> list[Tensor]:
    return [
        like.new_empty([sizes.get(axis, axis) for axis in layout[1]], dtype=layout[0])
        for layout in layouts
        if layout is not None
    ]


def _arguments(operation: _Operation, *lists: Sequence[Any]) -> list[Any]:
    streams = [iter(values) for values in lists]
    return [next(streams[own]) for own in operation.lists]


def _run(key: str, read: list[Tensor], written: list[Tensor], scalars: list[Any]) -> list[Tensor]:
    operation = _operations[key]
    given = _arguments(operation, [tensor.contiguous() for tensor in read], written, scalars)
    count = len(given) - len(operation.keywords)
    named = dict(zip(operation.keywords, given[count:], strict=True))
    with torch.no_grad():
        returned = operation.function(*given[:count], **named)
    return as_list(returned, list(operation.returned)) if operation.returned else []


def _call(key: str, read: list[Tensor], scalars: list[Any]) -> list[Tensor]:
    # The compiler takes the outputs to be dense, and free to overwrite.
    inputs = {tensor.untyped_storage().data_ptr() for tensor in read}
    return [
        result.clone() if result.untyped_storage().data_ptr() in inputs else result
        for result in map(Tensor.contiguous, _run(key, read, [], scalars))
    ]


def _update(key: str, read: list[Tensor], written: list[Tensor], scalars: list[Any]) -> None:
    results = _run(key, read, written, scalars)
    for output, result in zip(written[len(written) - len(results) :], results, strict=True):
        output.copy_(result)


def _describe(key: str, read: list[Tensor], scalars: list[Any]) -> list[Tensor]:
    operation = _operations[key]
    sizes = _sizes(operation.layouts, _arguments(operation, read, [], scalars)) or {}
    return _empty((*operation.returned.values(),), sizes, read[0])


def _define(name: str, schema: str, run: Callable[..., Any], describe: Callable[..., Any]) -> None:
    # A state would lie in the memory pool of the compiler's CUDA graphs, which refuse that.
    for suffix, tags in (("", ()), ("_with_state", (torch.Tag.cudagraph_unsafe,))):
        torch.library.define(f"fibench::{name}{suffix}", schema, tags=tags)
        torch.library.impl(f"fibench::{name}{suffix}", "CompositeExplicitAutograd", run)
        torch.library.register_fake(f"fibench::{name}{suffix}", describe)


_define("call", "(str key, Tensor[] read, Scalar[] scalars) -> Tensor[]", _call, _describe)
_define(
    "update",
    "(str key, Tensor[] read, Tensor(a!)[] written, Scalar[] scalars) -> ()",
    _update,
    lambda *_: None,
)
