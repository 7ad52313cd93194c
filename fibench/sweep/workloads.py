"""Finds the sizes of a definition that a sweep can choose, and generates valid workloads."""

import ast
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from types import CodeType
from typing import Any, NamedTuple

from fibench.catalog.attention.batches import batch_axes, batch_case, takes_batches
from fibench.catalog.families import matching_family, with_family_rules
from fibench.catalog.family import Case
from fibench.catalog.records import make_workload, workload_id
from fibench.catalog.traffic import skewed_lengths
from fibench.dataset.workload_check import all_faults, is_checkable
from fibench.errors import FibenchError
from fibench.schema import DTYPES, BlobInput, Definition, Record, Workload
from fibench.schema.batch_spec import MAX_SEQUENCES, MAX_VALUE
from fibench.schema.definition import bytes_of
from fibench.schema.workload import SWEEP_KEY, SWEEP_SUFFIX
from fibench.sweep.sampling import Point
from fibench.sweep.target import SweepTarget, Variant

MAX_TABLE_ENTRIES = 1 << 22

GeneratedWorkload = tuple[Workload, dict[str, bytes]]
"""A workload, and its blobs by their paths in the dataset."""


@dataclass(frozen=True, eq=False)
class SweepCase:
    """One case of a sweep. Its workload may be large, and is generated only when it is needed."""

    variant: Variant
    point: Point
    """The values that the user chose, or that the sample drew."""
    sizes: tuple[int, ...]
    """What pruning compares."""
    axes: Mapping[str, int]
    """The definition's variable axes, closely enough to estimate memory."""
    generate: Callable[[], GeneratedWorkload]

    @cached_property
    def nbytes(self) -> int:
        definition = self.variant.definition
        axes = definition.with_constants(self.axes)
        return sum(bytes_of(s, axes) for s in (definition.inputs | definition.outputs).values())

    def contains(self, other: "SweepCase") -> bool:
        """Whether this case is at least as large in every size."""
        return all(own >= size for own, size in zip(self.sizes, other.sizes, strict=True))


class Size(NamedTuple):
    """An axis that varies within a definition."""

    default: int | None
    sampled_to: int = 1025
    least: int = 0
    most: int = MAX_VALUE
    in_use: Collection[int] = ()
    """Its values in the definition's own workloads."""
    sampled_from: int = 1


class Sequences:
    """Generates attention workloads from sequence lengths, since their axes sum over tables."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self.sizes = {"batch_size": Size(1, 65, least=1, most=MAX_SEQUENCES)}
        if "qo_indptr" in variant.definition.inputs:
            self.sizes["q_len"] = Size(128, least=1)
            self.sizes["prefix_len"] = Size(0, 4097, sampled_from=0)
        else:
            self.sizes["kv_len"] = Size(1024, 8193, least=1)
        self.sizes["ragged"] = Size(0, 1, most=1, sampled_from=0)

    def case(self, point: Point, sizes: dict[str, int]) -> SweepCase:
        definition = self._variant.definition
        count, new = sizes["batch_size"], sizes.get("q_len", 1)
        cached = sizes["kv_len"] - 1 if "kv_len" in sizes else sizes["prefix_len"]
        page_size = definition.const_axes.get("page_size", 1)
        axes = batch_axes(page_size, count, count * new, count * -(-(cached + new) // page_size))
        check_table_size(axes["num_kv_indices"])

        def around(mean: int) -> list[int]:
            return skewed_lengths(count, count * mean) if sizes["ragged"] else [mean] * count

        def generate() -> GeneratedWorkload:
            queries = around(new)
            lengths = [q + rest - 1 for q, rest in zip(queries, around(cached + 1), strict=True)]
            return labelled(definition, batch_case(definition, queries, lengths), sizes)

        return SweepCase(self._variant, point, tuple(sizes.values()), axes, generate)


class FreeAxes:
    """Generates workloads of any other definition, whose `generate` hook makes the values valid."""

    def __init__(
        self, target: SweepTarget, own: list[Workload], named: Collection[str], variant: Variant
    ) -> None:
        """Default sizes come from the `own` workloads, or else from the family's."""
        self._variant, self._root = variant, target.dataset.root
        definition, examples = variant.definition, own
        if target.family:
            # Blobs are made with NumPy, which lacks bfloat16, so they keep the family's own dtype.
            original = target.variant(variant.constants).definition
            # Scalar inputs, such as a softmax's scale, follow from the constants.
            cases = target.family.cases(variant.constants)
            examples = [make_workload(original, case)[0] for case in cases]
        self._defaults = (own or examples)[0].axes if examples else {}
        self._inputs = _input_sources(definition, examples[0].inputs if examples else {})
        self._formulas = _formulas(definition, named)
        self._known = {
            frozenset(example.axes.items()): example
            for example in reversed(examples)
            if {name: source.to_dict() for name, source in example.inputs.items()} == self._inputs
        }
        self.sizes: dict[str, Size] = {}
        for axis in definition.var_axes:
            if axis not in self._formulas:
                in_use = {one.axes[axis] for one in (*own, *examples) if axis in one.axes}
                size = Size(self._defaults.get(axis), in_use=in_use)
                self.sizes[axis] = size._replace(sampled_to=max([size.sampled_to, *in_use]))

    def case(self, point: Point, sizes: dict[str, int]) -> SweepCase:
        definition = self._variant.definition
        values = definition.const_axes | sizes
        for axis, (formula, is_least) in self._formulas.items():
            try:
                needed = math.ceil(eval(formula, {"__builtins__": {}}, values))
            except (ArithmeticError, TypeError) as error:
                raise FibenchError(f"its {axis} cannot be worked out: {error}") from None
            values[axis] = max(needed, self._defaults.get(axis, 0) if is_least else 0)
        axes = {axis: values[axis] for axis in definition.var_axes}
        fields: Case = {"axes": axes, "inputs": self._inputs}
        workload = self._known.get(frozenset(axes.items())) or Workload.model_validate(
            fields | {"uuid": str(workload_id(definition, fields)), SWEEP_KEY: {}}
        )
        if faults := all_faults(definition, workload, self._root):
            raise FibenchError(faults[0])
        return SweepCase(self._variant, point, tuple(sizes.values()), axes, lambda: (workload, {}))


def workload_generators(
    target: SweepTarget, named: Collection[str]
) -> Callable[[Variant], Sequences | FreeAxes]:
    """`named` are the axes that the user gave, which no constraint may set."""
    if is_attention(target.base):
        return Sequences
    return partial(FreeAxes, target, _own_workloads(target), named)


def is_attention(definition: Definition) -> bool:
    return takes_batches(definition) and matching_family(definition) is not None


def labelled(definition: Definition, case: Case, label: Mapping[str, Any]) -> GeneratedWorkload:
    workload, blobs = make_workload(definition, case | {SWEEP_KEY: label})
    return workload.edited(**{SWEEP_KEY: label}), blobs


def check_table_size(entries: int) -> None:
    if entries > MAX_TABLE_ENTRIES:
        raise FibenchError(f"its table is longer than the limit of {MAX_TABLE_ENTRIES:,} entries")


def _own_workloads(target: SweepTarget) -> list[Workload]:
    """The dataset's workloads, less those of earlier sweeps, which must not change this one."""
    dataset, name = target.dataset, target.base.name
    filed = [] if target.is_by_family else dataset.workloads(name)
    own = [workload for workload in filed if not hasattr(workload, SWEEP_KEY)]
    if not target.family:
        return own or filed[:1]
    # A sweep saves a case of the family without a label, so only its file tells.
    lines = dataset.filed_traces("workloads", name)
    kept = {
        line.record.workload.uuid for line in lines if not line.path.name.endswith(SWEEP_SUFFIX)
    }
    own = [workload for workload in own if workload.uuid in kept]
    # The family's own cases are made anew for each variant, as their sizes may follow a constant.
    cases = target.family.cases(target.constants)
    return [] if own == [make_workload(target.base, case)[0] for case in cases] else own


def _input_sources(definition: Definition, example: Mapping[str, Record]) -> dict[str, Any]:
    """The example's inputs. A blob has only one size, so a random tensor takes its place."""
    has_generator = "def generate" in (with_family_rules(definition).hooks or "")
    inputs = {}
    for name, spec in definition.inputs.items():
        source = example.get(name)
        is_stored = isinstance(source, BlobInput) and spec.shape is not None
        if is_stored and not has_generator and not DTYPES[spec.dtype].is_float:
            raise FibenchError(
                f"{definition.name} needs a `generate` hook to be swept: its workloads take "
                f"{name} from a blob, and random integers may not be valid there"
            )
        if source and not is_stored:
            inputs[name] = source.to_dict()
        elif source or spec.shape is not None or not spec.optional:
            inputs[name] = {"type": "random"}
    return inputs


def _formulas(definition: Definition, named: Collection[str]) -> dict[str, tuple[CodeType, bool]]:
    """The axes that a constraint such as `a == b + 1` or `a >= b` determines.

    Each has the constraint's right side, and whether that is only a minimum.
    """
    formulas: dict[str, tuple[CodeType, bool]] = {}
    free = set(definition.var_axes) - set(named)
    for constraint in filter(is_checkable, definition.constraints):
        match ast.parse(constraint, mode="eval").body:
            case ast.Compare(ast.Name(axis), [ast.Eq() | ast.GtE() as relation], [right]):
                formula = compile(ast.Expression(right), "<constraint>", "eval")
                used = set(formula.co_names)
                if axis in free - used and used <= definition.axes.keys():
                    formulas[axis] = (formula, isinstance(relation, ast.GtE))
                    free -= {axis, *used}
    return formulas
