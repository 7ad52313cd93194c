"""What describes a kernel family: one operation, with a model's constants left open."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from fibench.schema import Role, TensorSpec

Constants: TypeAlias = Mapping[str, Any]

Case: TypeAlias = dict[str, Any]
"""A workload, by name: axis values, scalar inputs, and lists for the tensors kept in a blob."""


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    constraints: Sequence[str] = ()
    derived_axes: Mapping[str, int] = field(default_factory=dict)
    """Constant axes besides those that are both a constant and part of a shape."""


class Kernel(NamedTuple):
    """A solution. Functions are named as `module:function`, from the catalog's folder.

    A function is given the inputs and constants that its parameters name. What `setup` returns
    is given to `run` as `plan`.
    """

    library: str
    description: str
    run: str
    setup: str | None = None


def _any_constants(constants: Constants) -> str | None:
    return None


@dataclass(frozen=True)
class Family:
    name: str
    op_type: str
    description: str
    name_pattern: str
    constants: Constants
    """With their default values."""
    signature: Callable[[Constants], Signature]
    cases: Callable[[Constants], Iterable[Case]]
    reference: Kernel
    """Its setup, if it has one, is made part of its run."""
    kernels: Sequence[Kernel]
    """The first is the baseline."""
    hooks: Mapping[str, str]
    rules: Mapping[str, Any] = field(default_factory=dict)
    """Values for a definition's `tolerance`, `input_scales` and `draws`."""
    variants: Sequence[Constants] = ()
    """Constants that give the family another signature than its defaults do."""
    fault: Callable[[Constants], str | None] = _any_constants
    """Why some constants make no sense together."""


def tensor(dtype: str, axes: str, description: str, role: Role | None = None) -> TensorSpec:
    spec = TensorSpec(shape=axes.split(), dtype=dtype, description=description)
    return spec.model_copy(update={"role": role}) if role else spec


def scalar(dtype: str, description: str) -> TensorSpec:
    return TensorSpec(shape=None, dtype=dtype, description=description)


def multiple_of(name: str, divisor: str | int) -> Callable[[Constants], str | None]:
    def fault(constants: Constants) -> str | None:
        value = constants[divisor] if isinstance(divisor, str) else divisor
        return f"{name} must be a multiple of {divisor}" if constants[name] % value else None

    return fault


def along(axis: str, *sizes: int) -> Callable[[Constants], list[Case]]:
    """Workloads that differ in one axis and need nothing else."""
    return lambda constants: [{axis: size} for size in sizes]
