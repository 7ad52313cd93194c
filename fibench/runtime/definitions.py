"""Finds a call's definition in a dataset: by name, or by what an adapter knows of it."""

import ast
from functools import cached_property
from typing import Any, NamedTuple

from fibench.catalog import FAMILIES, with_family_rules
from fibench.catalog.records import make_solutions
from fibench.catalog.variants import VARIANT_DTYPES, make_variant, with_dtype, with_free_name
from fibench.dataset import Dataset
from fibench.dataset.packing import single_file_solution
from fibench.errors import FibenchError
from fibench.runtime.host import warn_once
from fibench.runtime.signature import Arguments, Call, Mismatch
from fibench.schema import Definition, Solution
from fibench.schema.solution import BASELINE_AUTHOR

# A host may call `linear` with a matrix that grows, and each size would be a definition.
MAX_ADAPTED = 500


class Baseline(NamedTuple):
    """An adapted function as a solution, for a family whose own baseline is another function."""

    library: str
    source: str
    """With `{constant}` for each of the family's constants that it needs."""


class DefinitionQuery(NamedTuple):
    """What an adapter knows of a call's definition."""

    family: str
    constants: tuple[tuple[str, float], ...]
    dtype: str
    baseline: Baseline | None = None


class Entry(NamedTuple):
    """A definition that was found, or one that tracing would create."""

    definition: Definition
    with_rules: Definition
    """The definition with its family's rules added, as the evaluator sees it."""
    is_filed: bool
    solutions: tuple[Solution, ...] = ()
    """The solutions that tracing files with the definition's first workloads."""
    baselines: tuple[str, ...] = ()
    """Solutions or authors whose times may stand for the original function's, best first."""


class BoundCall(NamedTuple):
    """A call that fits a definition."""

    entry: Entry
    call: Call
    values: Arguments
    """Its arguments, in the definition's order."""
    owns_structure: bool
    """An adapter made the structure tensors, so nothing changes them unseen."""


class DefinitionIndex:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._entries: dict[str | DefinitionQuery, Entry | str] = {}

    @cached_property
    def definitions(self) -> dict[str, Definition]:
        return {definition.name: definition for definition in self.dataset.definitions()}

    @cached_property
    def _solution_hashes(self) -> dict[str, str]:
        return {solution.name: solution.hash for solution in self.dataset.solutions()}

    def find(self, target: str | DefinitionQuery) -> Entry:
        """The definition's entry. Raises Mismatch if there is none. Both answers are cached."""
        if target not in self._entries:
            if isinstance(target, DefinitionQuery) and len(self._entries) >= MAX_ADAPTED:
                warn_once(full := f"adapters follow no more than {MAX_ADAPTED} definitions")
                raise Mismatch(full)
            try:
                found = self._named(target) if isinstance(target, str) else self._described(target)
                self._entries[target] = found
            except FibenchError as error:
                self._entries[target] = str(error)
        if isinstance(entry := self._entries[target], str):
            raise Mismatch(entry)
        return entry

    def _named(self, name: str) -> Entry:
        if not (definition := self.definitions.get(name)):
            message = f"{self.dataset.root} has no readable definition named {name!r}"
            warn_once(message + self.dataset.why_absent(name, Definition))
            raise FibenchError(message)
        return Entry(definition, with_family_rules(definition), is_filed=True)

    def _described(self, wanted: DefinitionQuery) -> Entry:
        family, constants = FAMILIES[wanted.family], dict(wanted.constants)
        if wanted.dtype not in VARIANT_DTYPES:
            raise FibenchError(f"the catalog has no {family.name} in {wanted.dtype}")
        values = {**family.constants, **constants}
        taken = {name: filed.hash for name, filed in self.definitions.items()}
        made = with_free_name(with_dtype(make_variant(family, values), wanted.dtype), taken)
        public_name = family.name_pattern.format_map(values)
        unnamed = {
            value for name, value in constants.items() if f"{{{name}}}" not in family.name_pattern
        }
        signature = _signature(made)
        alike = [
            filed
            for filed in self.definitions.values()
            if filed.op_type == family.op_type and _signature(filed) == signature
            # A signature does not say what is computed. The code does, or else a public name.
            if filed.reference == made.reference
            or (filed.name == public_name and unnamed <= _literals(filed.reference))
        ]
        alike.sort(key=lambda filed: (filed.name != made.name, filed.name))
        definition = alike[0] if alike else made
        own = () if alike else make_solutions(family, values, made)
        solutions = [with_free_name(solution, self._solution_hashes) for solution in own]
        # A reference is slower than a library, so only the library's own time can stand for it.
        baselines = [BASELINE_AUTHOR]
        if alike and all(
            s.author != BASELINE_AUTHOR for s in self.dataset.solutions(definition.name)
        ):
            solutions.append(next(make_solutions(family, values, definition)))
        if wanted.baseline:
            solutions.append(_as_solution(wanted.baseline, definition, constants))
            baselines.insert(0, solutions[-1].name)
        with_rules = with_family_rules(definition)
        return Entry(definition, with_rules, bool(alike), tuple(solutions), tuple(baselines))


def _signature(definition: Definition) -> list[Any]:
    sizes = definition.const_axes
    return [
        (name, spec.dtype, None if spec.shape is None else [*map(sizes.get, spec.shape)])
        for name, spec in (definition.inputs | definition.outputs).items()
    ]


def _literals(source: str) -> set[object]:
    return {node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)}


def _as_solution(baseline: Baseline, definition: Definition, constants: dict[str, Any]) -> Solution:
    return single_file_solution(
        baseline.source.format_map(constants),
        {"target_hardware": ["NVIDIA GPU"], "dependencies": [baseline.library]},
        name=f"{baseline.library}_{definition.name}",
        definition=definition.name,
        author="fibench",
        description="The library call that an adapter replaces, which a solution has to beat.",
    )
