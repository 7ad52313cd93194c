"""Matches a call's arguments to a definition's inputs and outputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fibench.dataset.workload_check import broken_constraints
from fibench.inputs.tensors import is_plain, torch_dtype
from fibench.schema import Definition, ScalarInput, TensorSpec, Workload

Scalar = int | float | bool | None
Arguments = tuple[Any, ...]

DECLINED: Any = object()
"""Returned in place of a result, where the original function must do the work."""


class Mismatch(Exception):
    """The call is left to the original function, for the reason in the message."""


class Call(NamedTuple):
    """The sizes and scalars of a call, without its tensors."""

    axes: dict[str, int]
    """The variable ones, in the definition's order."""
    scalars: dict[str, Scalar]
    device: torch.device
    has_outputs: bool
    """The caller passed the outputs too, after the inputs."""


def match(definition: Definition, values: Sequence[Any]) -> Call:
    """Raises Mismatch unless the values fit the definition."""
    specs = dict(definition.inputs)
    if has_outputs := len(values) > len(specs):
        specs |= definition.outputs
    if len(values) != len(specs):
        raise Mismatch(f"it takes ({', '.join(specs)}), and was given {len(values)} arguments")
    sizes = {name: axis.value for name, axis in definition.axes.items() if axis.value is not None}
    scalars, devices = {}, set()
    for (name, spec), value in zip(specs.items(), values, strict=True):
        if spec.shape is not None:
            _match_tensor(name, spec, value, sizes)
            devices.add(value.device)
        elif isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
            raise Mismatch(f"{name} does not fit in 64 bits")
        elif isinstance(value, int | float) or (value is None and spec.optional):
            scalars[name] = value
        else:
            raise Mismatch(f"{name} is a {type(value).__name__}, not a number")
    if len(devices) != 1 or (device := devices.pop()).type not in ("cpu", "cuda"):
        raise Mismatch("its tensors are not all on the CPU or all on one GPU")
    if unknown := [name for name in definition.var_axes if name not in sizes]:
        raise Mismatch(f"no argument has the axis {unknown[0]}")
    call = Call({name: sizes[name] for name in definition.var_axes}, scalars, device, has_outputs)
    if definition.constraints:
        workload = Workload(axes=call.axes, inputs={**scalar_inputs(call)}, uuid="call")
        if broken := broken_constraints(definition, workload, Path()):
            raise Mismatch(f"it {broken[0]}")
    return call


def scalar_inputs(call: Call) -> dict[str, ScalarInput]:
    return {
        name: ScalarInput(type="scalar", value=value)
        for name, value in call.scalars.items()
        if value is not None
    }


def needs_gradients(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)


def _match_tensor(name: str, spec: TensorSpec, value: Any, sizes: dict[str, int]) -> None:
    assert spec.shape is not None
    if not is_plain(value):
        raise Mismatch(f"{name} is not an ordinary dense tensor")
    if value.dtype != torch_dtype(spec.dtype):
        raise Mismatch(f"{name} is {str(value.dtype).removeprefix('torch.')}, not {spec.dtype}")
    if value.dim() != len(spec.shape):
        raise Mismatch(f"{name} has the shape {list(value.shape)}, not [{', '.join(spec.shape)}]")
    for axis, size in zip(spec.shape, value.shape, strict=True):
        if sizes.setdefault(axis, size) != size:
            raise Mismatch(f"{name} has {axis}={size}, not {sizes[axis]}")


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []  # A builtin.
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def in_order(
    definition: Definition,
    args: Arguments,
    kwargs: Mapping[str, Any],
    parameters: Sequence[inspect.Parameter],
) -> Arguments:
    """A call's arguments and defaults in the definition's order, or none if they do not fit.

    A keyword may be the definition's name for an argument, or the function's.
    """
    values, left = list(args), dict(kwargs)
    names = [*definition.inputs, *definition.outputs]
    for index in range(len(args), len(names)):
        parameter = parameters[index] if index < len(parameters) else None
        is_input = index < len(definition.inputs)
        if names[index] in left:
            values.append(left.pop(names[index]))
        elif parameter and parameter.name in left and parameter.name not in names:
            values.append(left.pop(parameter.name))
        elif parameter and is_input and parameter.default is not parameter.empty:
            values.append(parameter.default)
        else:
            break
    # An optional tensor after the inputs may be a residual, so it is never taken for an output.
    beyond = parameters[len(definition.inputs) : len(values)]
    return () if left or any(p.default is not p.empty for p in beyond) else tuple(values)
