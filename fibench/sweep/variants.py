"""The definitions that a sweep spans, one for each set of constants and dtype, with solutions."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeAlias

from fibench.catalog.families import resolve
from fibench.catalog.family import Constants, Family
from fibench.catalog.records import make_definition, make_solutions
from fibench.catalog.variants import (
    VARIANT_DTYPES,
    carried,
    find_origin,
    with_constants,
    with_dtype,
    with_free_name,
)
from fibench.dataset import Dataset
from fibench.errors import FibenchError, did_you_mean
from fibench.evaluation.plan import SolutionLike, plan
from fibench.schema import Definition, Settings, Solution
from fibench.schema.definition import dtype_of

if TYPE_CHECKING:
    import torch

MAX_DEFINITIONS = 256
_WHICH_DTYPES = "its narrowest float input must have 16 or 32 bits"

DtypesLike: TypeAlias = "str | torch.dtype | Iterable[str | torch.dtype] | None"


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
        return cls(dataset, base, *find_origin(base), solutions)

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
            if name not in VARIANT_DTYPES:
                hint = did_you_mean(name, VARIANT_DTYPES) or f"; use {', '.join(VARIANT_DTYPES)}"
                raise FibenchError(f"the dtype {name!r} cannot be swept{hint}")
        if chosen and dtype_of(self.base) not in VARIANT_DTYPES:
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
        if self.family and constants != self.constants:
            definition = with_constants(self.family, constants)
        return with_free_name(with_dtype(definition, dtype), self._defined)

    def _solutions(self, definition: Definition, constants: Constants) -> dict[str, Solution]:
        packed, solutions = self._packed(definition, constants), {}
        for label, given in self._chosen.items():
            if given and given.definition == definition.name:
                solutions[label] = given
            elif given:
                taken = self._filed | {own.name: own.hash for own in packed.values()}
                solutions[label] = with_free_name(carried(given, definition), taken)
            else:
                solutions[label] = with_free_name(packed[label], self._filed)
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
