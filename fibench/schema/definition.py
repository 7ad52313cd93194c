"""A kernel's signature and reference."""

import ast
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from fibench.errors import did_you_mean
from fibench.schema.dtypes import DTYPES, DType, range_of
from fibench.schema.record import LAYOUT_2025, AnyCase, HandWritten, Name, digest
from fibench.schema.settings import Tolerance
from fibench.schema.workload import BlobInput, Workload

Role = Literal["structure", "weight", "data"]
_EXPORTER = "this is the dialect of FlashInfer's own exporter"


class Axis(HandWritten):
    foreign_keys: ClassVar = {"expression": "`expr` axes are SOL-ExecBench's dialect"}

    type: Annotated[Literal["const", "var"], AnyCase]
    value: int | None = Field(default=None, ge=0)
    description: str | None = None

    @model_validator(mode="after")
    def _value_iff_const(self) -> Self:
        if (self.type == "const") != (self.value is not None):
            raise ValueError("a const axis needs a value, and a var axis takes none")
        return self


class Domain(HandWritten):
    """The values that an input may take. With nothing set, it may take any."""

    min: int | float | None = Field(default=None, allow_inf_nan=False)
    max: int | float | None = Field(default=None, allow_inf_nan=False)
    index: str | None = None
    """The axis that it indexes."""
    distinct: bool = False
    """No index occurs twice."""

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        for key in self.model_extra or ():
            raise ValueError(f"unknown key {key!r}; use `min`, `max`, `index` or `distinct`")
        if self.index and (self.min, self.max) != (None, None):
            raise ValueError("give either `index`, or `min` and `max`")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`")
        return self


_NameOrBounds = Annotated[
    Annotated[Literal["positive", "probabilities"], AnyCase, Tag("name")]
    | Annotated[Domain, Tag("bounds")],
    Discriminator(lambda value: "name" if isinstance(value, str) else "bounds"),
]


class TensorSpec(HandWritten):
    foreign_keys: ClassVar = {"param": _EXPORTER}

    shape: list[str] | None
    """Axis names. An empty list is a 0-d tensor, and None a Python scalar."""
    dtype: DType
    description: str | None = None
    optional: bool = False
    role: Annotated[Role | None, AnyCase] = None
    in_place: bool = False
    """The kernel updates this input, and its final value is checked like an output."""
    differentiable: bool = True
    """If false, a float input needs no gradient, and a float output gets no cotangent."""
    domain: _NameOrBounds | None = None
    """For a random input. Probabilities add up to 1 along the last axis."""

    @model_validator(mode="after")
    def _domain_fits_dtype(self) -> Self:
        is_float, domain = DTYPES[self.dtype].is_float, self.domain
        if domain and (self.dtype in ("bool", "float4_e2m1")):
            raise ValueError(f"an input of {self.dtype} takes no `domain`")
        if domain == "probabilities" and not is_float:
            raise ValueError(f"probabilities need a float type, not {self.dtype}")
        if isinstance(domain, Domain) and (domain.index or domain.distinct) and is_float:
            raise ValueError(f"indices need an integer type, not {self.dtype}")
        for bound in (domain.min, domain.max) if isinstance(domain, Domain) else ():
            least, most = range_of(self.dtype)
            if bound is not None and (not least <= bound <= most or (bound % 1 and not is_float)):
                raise ValueError(f"its `domain` has the bound {bound}, which is no {self.dtype}")
        return self


class Definition(HandWritten):
    foreign_keys: ClassVar = {
        "type": f"{LAYOUT_2025}, in which `op_type` was called `type`",
        "init": _EXPORTER,
        "check": _EXPORTER,
    }

    name: Name
    op_type: Name
    description: str | None = None
    tags: list[str] = Field(default_factory=list)
    axes: dict[str, Axis]
    constraints: list[str] = Field(default_factory=list)
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    reference: str
    hooks: str | None = None
    """Python source that may define `generate`, `compare` and `cost`."""
    tolerance: Tolerance = Tolerance()
    input_scales: tuple[Annotated[float, Field(gt=0, le=1)], Annotated[float, Field(ge=1)]] = (
        1 / 64,
        4,
    )
    """The smallest and the largest factor by which trials scale random float data."""
    draws: int | None = Field(default=None, ge=1, le=1_000_000)
    """For a random kernel: how many calls' outputs the `compare` hook needs to judge it."""

    @field_validator("reference", "hooks")
    @classmethod
    def _parses(cls, source: str | None) -> str | None:
        _parse(source or "", "exec")
        return source

    @field_validator("constraints")
    @classmethod
    def _are_expressions(cls, constraints: list[str]) -> list[str]:
        for constraint in constraints:
            _parse(constraint, "eval")
        return constraints

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if "run" not in _functions(self.reference):
            raise ValueError("the reference needs a top-level `def run`")
        if self.draws and "compare" not in _functions(self.hooks or ""):
            raise ValueError("`draws` needs a `compare` hook")
        if both := self.inputs.keys() & self.outputs.keys():
            raise ValueError(f"{min(both)!r} is both an input and an output")
        if not self.results:
            raise ValueError("there is no output and no in-place input to check")
        for name, spec in (self.inputs | self.outputs).items():
            indexed = (
                [spec.domain.index] if isinstance(spec.domain, Domain) and spec.domain.index else []
            )
            for axis in (*(spec.shape or ()), *indexed):
                if axis not in self.axes:
                    hint = did_you_mean(axis, self.axes)
                    raise ValueError(f"{name!r} uses the undeclared axis {axis!r}{hint}")
        return self

    def __repr__(self) -> str:
        return f"<Definition {self.name}: ({', '.join(self.inputs)}) -> {', '.join(self.results)}>"

    @property
    def var_axes(self) -> list[str]:
        return [name for name, axis in self.axes.items() if axis.type == "var"]

    @property
    def const_axes(self) -> dict[str, int]:
        return {name: axis.value for name, axis in self.axes.items() if axis.value is not None}

    @property
    def results(self) -> dict[str, TensorSpec]:
        """What gets checked: the outputs, then the inputs that are updated in place."""
        return self.outputs | {name: spec for name, spec in self.inputs.items() if spec.in_place}

    @cached_property
    def hash(self) -> str:
        """A hash of all that can change a verdict, which leaves out descriptions and tags."""
        prose = {"__all__": {"description"}}
        return digest(
            self.model_dump(
                mode="json",
                exclude_defaults=True,
                exclude=dict.fromkeys(["description", "tags", *(self.model_extra or ())], True)
                | {"axes": prose, "inputs": prose, "outputs": prose},
            )
        )

    def axis_values(self, workload: Workload) -> dict[str, int]:
        return self.with_constants(workload.axes)

    def with_constants(self, axes: Mapping[str, int]) -> dict[str, int]:
        return {
            name: axes[name] if axis.value is None else axis.value
            for name, axis in self.axes.items()
        }

    def roles(self, workload: Workload) -> dict[str, Role]:
        """Each input's role. `setup()` may use the values of structure and weights, not data."""
        roles = {name: self._default_role(name, workload) for name in self.inputs}
        undeclared = [name for name, spec in self.inputs.items() if spec.role is None]
        # At least one input must change after setup(), or setup() could compute the answer.
        for demoted in ("weight", "structure"):
            if "data" not in roles.values():
                for name in undeclared:
                    if roles[name] == demoted and self.inputs[name].shape is not None:
                        roles[name] = "data"
        return roles

    def _default_role(self, name: str, workload: Workload) -> Role:
        spec = self.inputs[name]
        if spec.role:
            return spec.role
        from_blob = isinstance(workload.inputs.get(name), BlobInput)
        if spec.shape is None or (from_blob and spec.dtype in ("int32", "int64")):
            return "structure"
        if not spec.in_place and all(self.axes[axis].type == "const" for axis in spec.shape):
            return "weight"
        return "data"


def shape_of(spec: TensorSpec, axes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(axes[axis] for axis in spec.shape or ())


def bytes_of(spec: TensorSpec, axes: Mapping[str, int]) -> int:
    return math.prod(shape_of(spec, axes)) * DTYPES[spec.dtype].itemsize


def dtype_of(definition: Definition) -> str | None:
    """The narrowest float type among the input tensors."""
    specs = definition.inputs.values()
    floats = (s.dtype for s in specs if s.shape is not None and DTYPES[s.dtype].is_float)
    return min(floats, key=lambda dtype: DTYPES[dtype].itemsize, default=None)


def differentiable(specs: dict[str, TensorSpec]) -> list[str]:
    """The inputs that get a gradient, or the outputs that get a cotangent."""
    return [
        name
        for name, spec in specs.items()
        if spec.differentiable
        and spec.shape is not None
        and spec.role != "structure"
        and DTYPES[spec.dtype].is_float
        and DTYPES[spec.dtype].itemsize > 1
    ]


def _parse(source: str, mode: str) -> None:
    try:
        ast.parse(source, mode=mode)
    except SyntaxError as error:
        raise ValueError(f"not valid Python, at its line {error.lineno}: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise ValueError("nested too deeply for Python to parse") from None


def _functions(source: str) -> set[str]:
    return {node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
