"""Whether a call's arguments are an instance of a definition."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fibench.dataset.workload_check import broken_constraints
from fibench.inputs.tensors import is_plain, torch_dtype
from fibench.schema import Definition, ScalarInput, TensorSpec, Workload

Scalar = int | float | bool | None

DECLINED: Any = object()
"""Returned in place of a result, where the original function must do the work."""


class Mismatch(Exception):
    """The call is left to the original function, for the reason in the message."""


class Call(NamedTuple):
    axes: dict[str, int]
    """The variable ones, in the definition's order."""
    scalars: dict[str, Scalar]
    device: torch.device
    has_outputs: bool
    """The caller passed the outputs too, after the inputs."""


def match(definition: Definition, values: Sequence[Any]) -> Call:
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


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def version_of(tensor: torch.Tensor) -> int | None:
    """torch counts no writes to a tensor that was made in inference mode."""
    return None if tensor.is_inference() else tensor._version


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """Logged, since a host may have turned warnings into errors."""
    logging.getLogger("fibench").warning("fibench: %s", message)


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
