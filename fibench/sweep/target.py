"""What a sweep evaluates: a definition and its solutions, for each set of constants and dtype."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from fibench.catalog import variants
from fibench.catalog.families import resolve
from fibench.catalog.family import Constants
from fibench.catalog.records import make_definition, make_solutions
from fibench.dataset import Dataset
from fibench.dataset.query import SolutionLike
from fibench.errors import FibenchError
from fibench.evaluation.job import plan
from fibench.schema import Definition, Settings, Solution
from fibench.schema.definition import dtype_of


@dataclass(frozen=True, eq=False)
class Variant:
    """The swept definition for one set of constants and one dtype."""

    definition: Definition
    constants: Constants
    solutions: dict[str, Solution]
    """By a label that all variants share: a family's library, or the name that a user gave."""
    external: set[str]
    """The labels of solutions from outside the dataset, which are not saved in it."""


class SweepTarget:
    """A definition, its family if the catalog made it, and the solutions to evaluate."""

    def __init__(
        self,
        dataset: Dataset,
        definition: str | Definition | None = None,
        family: str | None = None,
        solutions: Iterable[SolutionLike] | None = None,
    ) -> None:
        if definition is None and family is not None:
            definition = make_definition(*resolve(family, {}))
        elif definition is None or family is not None:
            raise FibenchError("name a --definition or a --family, and only one of them")
        self.dataset, self.is_by_family = dataset, family is not None
        self.base = dataset.definition(definition) if isinstance(definition, str) else definition
        self.family, self.constants = variants.find_origin(self.base)
        self._solution_hashes = {record.name: record.hash for record in dataset.solutions()}
        self._definition_hashes = {record.name: record.hash for record in dataset.definitions()}
        self._solutions = self._find_solutions(solutions)
        self._variants: dict[tuple[object, ...], Variant] = {}

    def variant(self, changes: Constants, dtype: str | None = None) -> Variant:
        """Raises a FibenchError if the family does not allow these constants."""
        constants = {**self.constants, **changes}
        key = (dtype or dtype_of(self.base), *constants.values())
        if key not in self._variants:
            self._variants[key] = self._make_variant(constants, dtype)
        return self._variants[key]

    def _find_solutions(self, given: Iterable[SolutionLike] | None) -> dict[str, Solution]:
        """The solutions of the base definition, by label."""
        own = self._family_solutions(self.base, self.constants)
        if given is None and self.is_by_family:
            return own
        if given is not None:
            items = [given] if isinstance(given, str | os.PathLike | Solution) else given
            given = [own.get(item, item) if isinstance(item, str) else item for item in items]
        found = plan(self.dataset, self.base, given, [], Settings(), None, None)[0].solutions
        if not found:
            raise FibenchError("there is no solution to sweep")
        libraries = {(solution.name, solution.hash): library for library, solution in own.items()}
        # A file named torch.py must not take the label of the family's torch solution.
        return {
            libraries.get((s.name, s.hash), f"./{s.name}" if s.name in own else s.name): s
            for s in found
        }

    def _make_variant(self, constants: Constants, dtype: str | None) -> Variant:
        definition = self.base
        if self.family and constants != self.constants:
            definition = variants.make_variant(self.family, constants)
        definition = variants.with_dtype(definition, dtype)
        definition = variants.with_free_name(definition, self._definition_hashes)
        own, saved = self._family_solutions(definition, constants), self._solution_hashes
        solutions = dict(self._solutions)
        for label, given in self._solutions.items():
            if label in own:
                solutions[label] = variants.with_free_name(own[label], saved)
            elif given.definition != definition.name:
                copy = variants.carried(given, definition)
                taken = saved | {solution.name: solution.hash for solution in own.values()}
                solutions[label] = variants.with_free_name(copy, taken)
        unsaved = {label for label, s in self._solutions.items() if saved.get(s.name) != s.hash}
        return Variant(definition, constants, solutions, unsaved - own.keys())

    def _family_solutions(self, definition: Definition, values: Constants) -> dict[str, Solution]:
        if not self.family:
            return {}
        libraries = (kernel.library for kernel in self.family.kernels)
        return dict(zip(libraries, make_solutions(self.family, values, definition), strict=True))
