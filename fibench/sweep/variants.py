"""The definitions that a sweep spans, one for each set of constants and dtype, with solutions."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeAlias, TypeVar

from fibench.catalog.families import checked_constants, matching_family, resolve
from fibench.catalog.family import Constants, Family, const_axes
from fibench.catalog.records import make_definition, make_solutions
from fibench.dataset import Dataset
from fibench.errors import FibenchError, did_you_mean
from fibench.evaluation.plan import SolutionLike, plan
from fibench.schema import DTYPES, Definition, Settings, Solution, TensorSpec

if TYPE_CHECKING:
    import torch

MAX_DEFINITIONS = 256
SWEPT_DTYPES = ("bfloat16", "float16", "float32")
# Room for a hash, within the 200 characters that leave room for a blob's file name.
_LONGEST_STEM = 190
_WHICH_DTYPES = "its narrowest float input must have 16 or 32 bits"

DtypesLike: TypeAlias = "str | torch.dtype | Iterable[str | torch.dtype] | None"
Named = TypeVar("Named", Definition, Solution)


@dataclass(frozen=True, eq=False)
class Variant:
    definition: Definition
    constants: Constants
    solutions: dict[str, Solution]
    """By a label that all variants share: a family's library, or the name that a user gave."""
    unfiled: frozenset[str]
    """Labels of the solutions that came from outside the dataset, and stay outside."""


class Subject:
    """What is swept: a definition, its family if the catalog made it, and the solutions."""

    def __init__(
        self,
        dataset: Dataset,
        base: Definition,
        family: Family | None,
        constants: Constants,
        solutions: Iterable[SolutionLike] | None,
        *,
        is_by_family: bool = False,
    ) -> None:
        self.is_by_family = is_by_family
        self.dataset, self.base, self.family, self.constants = dataset, base, family, constants
        self._variants: dict[tuple[object, ...], Variant] = {}
        self._filed = {solution.name: solution.hash for solution in dataset.solutions()}
        self._defined = {record.name: record.hash for record in dataset.definitions()}
        self._chosen = self._choose(solutions)

    @classmethod
    def find(
        cls,
        dataset: Dataset,
        definition: str | Definition | None,
        family: str | None,
        solutions: Iterable[SolutionLike] | None,
    ) -> Self:
        if definition is None and family is not None:
            return cls.of_family(dataset, *resolve(family, {}), solutions)
        if definition is None or family is not None:
            raise FibenchError("name a --definition or a --family, and only one of them")
        base = dataset.definition(definition) if isinstance(definition, str) else definition
        return cls(dataset, base, *_origin(base), solutions)

    @classmethod
    def of_family(
        cls,
        dataset: Dataset,
        family: Family,
        constants: Constants,
        solutions: Iterable[SolutionLike] | None = None,
    ) -> Self:
        if solutions is None:
            solutions = [kernel.library for kernel in family.kernels]
        base = make_definition(family, constants)
        return cls(dataset, base, family, constants, solutions, is_by_family=True)

    def dtypes(self, given: DtypesLike) -> list[str]:
        """The names given, checked. Without any there is nothing to sweep."""
        if isinstance(given, str) or not isinstance(given, Iterable):
            given = str(given).split(",") if given else ()
        names = (str(item).strip().lower().removeprefix("torch.") for item in given)
        chosen = list(dict.fromkeys(names))
        for name in chosen:
            if name not in SWEPT_DTYPES:
                hint = did_you_mean(name, SWEPT_DTYPES) or f"; use {', '.join(SWEPT_DTYPES)}"
                raise FibenchError(f"the dtype {name!r} cannot be swept{hint}")
        if chosen and dtype_of(self.base) not in SWEPT_DTYPES:
            raise FibenchError(f"{self.base.name} has no dtype to sweep: {_WHICH_DTYPES}")
        return chosen

    def variant(self, changes: Mapping[str, float], dtype: str | None = None) -> Variant:
        """Raises a FibenchError if the family does not allow these constants."""
        constants = {**self.constants, **changes}
        dtype = None if dtype == dtype_of(self.base) else dtype
        key = (dtype, *constants.values())
        if key not in self._variants:
            definition = self._definition(constants, dtype)
            unfiled = (k for k, s in self._chosen.items() if s and not self._is_filed(s))
            solutions = self._solutions(definition, constants)
            self._variants[key] = Variant(definition, constants, solutions, frozenset(unfiled))
        return self._variants[key]

    def _choose(self, given: Iterable[SolutionLike] | None) -> dict[str, Solution | None]:
        """None stands for the family's own solution, which is packed anew for each variant."""
        packed = self._packed(self.base, self.constants)
        if given is not None:
            items = [given] if isinstance(given, str | os.PathLike | Solution) else given
            given = [packed.get(item, item) if isinstance(item, str) else item for item in items]
        libraries = {(s.name, s.hash): library for library, s in packed.items()}
        chosen: dict[str, Solution | None] = {}
        job, _ = plan(self.dataset, self.base, given, [], Settings(), None, None)
        for solution in job.solutions:
            library = libraries.get((solution.name, solution.hash))
            # A file named torch.py is not the family's torch solution.
            label = f"./{solution.name}" if solution.name in packed else solution.name
            chosen[library or label] = None if library else solution
        if not chosen:
            raise FibenchError("there is no solution to sweep")
        return chosen

    def _definition(self, constants: Constants, dtype: str | None) -> Definition:
        definition = self.base
        if (family := self.family) and constants != self.constants:
            checked_constants(family, constants)
            unnamed = (
                f"_{name}{value}"
                for name, value in constants.items()
                if f"{{{name}}}" not in family.name_pattern and value != family.constants[name]
            )
            name = family.name_pattern.format_map(constants) + "".join(unnamed)
            definition = make_definition(family, constants, name)
        return _without_clash(_in_dtype(definition, dtype) if dtype else definition, self._defined)

    def _solutions(self, definition: Definition, constants: Constants) -> dict[str, Solution]:
        packed, solutions = self._packed(definition, constants), {}
        for label, given in self._chosen.items():
            if given and given.definition == definition.name:
                solutions[label] = given
            elif given:
                taken = self._filed | {own.name: own.hash for own in packed.values()}
                solutions[label] = _without_clash(carried(given, definition), taken)
            else:
                solutions[label] = _without_clash(packed[label], self._filed)
        return solutions

    def _packed(self, definition: Definition, constants: Constants) -> dict[str, Solution]:
        if not self.family:
            return {}
        libraries = (kernel.library for kernel in self.family.kernels)
        return dict(zip(libraries, make_solutions(self.family, constants, definition), strict=True))

    def _is_filed(self, solution: Solution) -> bool:
        return self._filed.get(solution.name) == solution.hash


def require_few_definitions(count: int) -> None:
    if count > MAX_DEFINITIONS:
        raise FibenchError(
            f"these constants and dtypes make {count:,} definitions; the limit is {MAX_DEFINITIONS}"
        )


def dtype_of(definition: Definition) -> str | None:
    """The float type of its narrowest input tensor."""
    specs = definition.inputs.values()
    floats = (s.dtype for s in specs if s.shape is not None and DTYPES[s.dtype].is_float)
    return min(floats, key=lambda dtype: DTYPES[dtype].itemsize, default=None)


def _origin(definition: Definition) -> tuple[Family | None, Constants]:
    """The family and constants that pack to exactly this definition, if there are any."""
    if found := matching_family(definition):
        family = found[0]
        stated = {**const_axes(definition), **(family.hook_constants(definition) or {})}
        constants = {name: stated.get(name, value) for name, value in family.constants.items()}
        if make_definition(family, constants, definition.name).hash == definition.hash:
            return family, constants
    return None, {}


def _in_dtype(definition: Definition, dtype: str) -> Definition:
    old = dtype_of(definition)

    def retyped(specs: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
        return specs | {
            name: spec.model_copy(update={"dtype": dtype})
            for name, spec in specs.items()
            if spec.dtype == old and spec.shape is not None
        }

    return _edited(
        definition,
        name=f"{definition.name[: _LONGEST_STEM - 9]}_{dtype}",
        inputs=retyped(definition.inputs),
        outputs=retyped(definition.outputs),
    )


def carried(solution: Solution, definition: Definition) -> Solution:
    """The same sources, as a solution of another definition, which says where they are from."""
    stem = solution.name.removesuffix(f"_{solution.definition}")
    name = f"{stem[: 230 - len(definition.name)]}_{definition.name}"
    copy = _edited(solution, name=name, definition=definition.name)
    note = f"Carried over from {original_name(solution) or solution.name} as {copy.hash[:8]}."
    return _edited(copy, description="\n".join(filter(None, [solution.description, note])))


def original_name(solution: Solution) -> str | None:
    """Of the solution that this one was carried over from, unless it was edited since."""
    last_line = (solution.description or "").rpartition("\n")[2]
    found = re.fullmatch(rf"Carried over from (.+) as {solution.hash[:8]}\.", last_line)
    return found[1] if found else None


def _without_clash(record: Named, filed: Mapping[str, str]) -> Named:
    """A sweep replaces nothing, so a record whose name another has adds its hash to its own."""
    if filed.get(record.name, record.hash) == record.hash:
        return record
    return _edited(record, name=f"{record.name[:230]}_{record.hash[:8]}")


def _edited(record: Named, **fields: object) -> Named:
    # model_copy would keep the cached hash.
    return record.model_validate(record.to_dict() | fields)
