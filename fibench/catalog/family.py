"""The description of a kernel family: one operation, for any values of a model's constants."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from fibench.schema import Definition, TensorSpec

Constants: TypeAlias = Mapping[str, Any]

Case: TypeAlias = dict[str, Any]
"""A workload, by name: axis values, scalar inputs, and lists for the tensors kept in a blob."""


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    constraints: list[str] = field(default_factory=list)
    derived_axes: Mapping[str, int] = field(default_factory=dict)
    """Constant axes that are computed from the constants, or that are in no shape."""


class Kernel(NamedTuple):
    """A solution. Its functions are named as `module:function`, within the operation's folder.

    A function is given the inputs and constants that its parameters name.
    """

    library: str
    description: str
    run: str
    setup: str | None = None
    """A function of `run`'s module, without the module. Its result is passed to `run` as `plan`."""
    steps: Mapping[str, str] = {}
    """Functions that precede `run` in every call. Each result is passed under the step's name."""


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
    """The sizes and other numbers that a model fixes, with their default values."""
    signature: Callable[[Constants], Signature]
    cases: Callable[[Constants], Iterable[Case]]
    kernels: Sequence[Kernel]
    """The first is the baseline."""
    hooks: Mapping[str, str]
    """For each hook, a function in the folder's `hooks.py`."""
    reference: str | None = None
    """As `module:function`. Without it, the `torch` solution is also the reference."""
    rules: Mapping[str, Any] = field(default_factory=dict)
    """Values for a definition's `tolerance`, `input_scales` and `draws`."""
    other_signatures: Sequence[Signature] = ()
    """Further signatures that the hooks work for, besides that of the default constants."""
    hook_constants: Callable[[Definition], Constants | None] = lambda definition: {}
    """The constants that the hooks need, read from a definition; None if they cannot be told."""
    requirements: Sequence[Requirement] = ()
    folder: str = ""
    """The operation's folder, which `families.py` fills in."""


def tensor(dtype: str, axes: str, description: str, **fields: Any) -> TensorSpec:
    return TensorSpec(shape=axes.split(), dtype=dtype, description=description, **fields)


def table(axes: str, description: str, dtype: str = "int32") -> TensorSpec:
    """An input such as offsets or page ids, whose values `setup()` may use."""
    return tensor(dtype, axes, description, role="structure")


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
