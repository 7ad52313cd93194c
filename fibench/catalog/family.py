"""What describes a kernel family: one operation, with a model's constants left open."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from fibench.schema import Definition, Role, TensorSpec

Constants: TypeAlias = Mapping[str, Any]

Case: TypeAlias = dict[str, Any]
"""A workload, by name: axis values, scalar inputs, and lists for the tensors kept in a blob."""


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    constraints: list[str] = field(default_factory=list)
    derived_axes: Mapping[str, int] = field(default_factory=dict)
    """Constant axes besides those that are both a constant and part of a shape."""


class Kernel(NamedTuple):
    """A solution. Functions are named as `module:function`, from the catalog's folder.

    A function is given the inputs and constants that its parameters name. What `setup` returns
    is given to `run` as `plan`. What each of `steps` returns, on every call, is given to `run`
    under the step's name.
    """

    library: str
    description: str
    run: str
    setup: str | None = None
    steps: Mapping[str, str] = {}


class Requirement(NamedTuple):
    text: str
    is_met: Callable[[Constants], bool]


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
    other_signatures: Sequence[Signature] = ()
    """Those, besides the one of its default constants, that the hooks also serve."""
    hook_constants: Callable[[Definition], Constants | None] = lambda definition: {}
    """The constants that the hooks need, read from a definition; None if they cannot be told."""
    requirements: Sequence[Requirement] = ()


def tensor(dtype: str, axes: str, description: str, role: Role | None = None) -> TensorSpec:
    spec = TensorSpec(shape=axes.split(), dtype=dtype, description=description)
    return spec.model_copy(update={"role": role}) if role else spec


def scalar(dtype: str, description: str) -> TensorSpec:
    return TensorSpec(shape=None, dtype=dtype, description=description)


def multiple_of(name: str, divisor: str | int) -> Requirement:
    def is_met(constants: Constants) -> bool:
        return not constants[name] % (constants[divisor] if isinstance(divisor, str) else divisor)

    return Requirement(f"{name} must be a multiple of {divisor}", is_met)


def at_most(name: str, limit: str) -> Requirement:
    return Requirement(
        f"{name} must be at most {limit}", lambda constants: constants[name] <= constants[limit]
    )


def along(axis: str, *sizes: int) -> Callable[[Constants], list[Case]]:
    """Workloads that differ in one axis and need nothing else."""
    return lambda constants: [{axis: size} for size in sizes]
