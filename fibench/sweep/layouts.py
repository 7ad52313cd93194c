"""Which sizes of a definition can be chosen freely, and the valid workload for each choice."""

import ast
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from fibench.catalog.attention.batches import batch_axes, batch_case, takes_batches
from fibench.catalog.families import matching_family, with_family_rules
from fibench.catalog.family import Case
from fibench.catalog.records import make_workload, workload_id
from fibench.catalog.traffic import skewed_lengths
from fibench.dataset.workload_check import broken_constraints, is_checkable, workload_faults
from fibench.errors import FibenchError
from fibench.schema import DTYPES, BlobInput, Definition, Workload
from fibench.schema.batch_spec import MAX_SEQUENCES, MAX_VALUE
from fibench.schema.definition import bytes_of
from fibench.schema.workload import SWEEP_KEY
from fibench.sweep.filing import SUFFIX
from fibench.sweep.sampling import Point
from fibench.sweep.variants import Subject, Variant

MAX_TABLE_ENTRIES = 1 << 22

Made = tuple[Workload, dict[str, bytes]]


@dataclass(frozen=True, eq=False)
class Shape:
    """One case of a sweep. Its workload is made only when its turn comes."""

    variant: Variant
    point: Point
    """What the user chose, or the sample drew."""
    sizes: tuple[int, ...]
    axes: Mapping[str, int]
    """Near enough to tell how much memory it takes."""
    make: Callable[[], Made]

    @property
    def nbytes(self) -> int:
        definition = self.variant.definition
        axes = {**self.axes, **definition.const_axes}
        specs = definition.inputs | definition.outputs
        return sum(bytes_of(spec, axes) for spec in specs.values())

    def contains(self, other: "Shape") -> bool:
        """It is no smaller in any size."""
        return all(own >= size for own, size in zip(self.sizes, other.sizes, strict=True))


class Size(NamedTuple):
    default: int | None
    sampled_to: int = 1025
    least: int = 0
    most: int = MAX_VALUE
    in_use: Collection[int] = ()
    """Its values in the definition's own workloads."""
    sampled_from: int = 1


class Sequences:
    """Attention, whose axes are the sums and the lengths of its tables."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self.sizes = {"batch_size": Size(1, 65, least=1, most=MAX_SEQUENCES)}
        if "qo_indptr" in variant.definition.inputs:
            self.sizes["q_len"] = Size(128, least=1)
            self.sizes["prefix_len"] = Size(0, 4097, sampled_from=0)
        else:
            self.sizes["kv_len"] = Size(1024, 8193, least=1)
        self.sizes["ragged"] = Size(0, 1, most=1, sampled_from=0)

    def shape(self, point: Point, sizes: dict[str, int]) -> Shape:
        definition = self._variant.definition
        count, new = sizes["batch_size"], sizes.get("q_len", 1)
        cached = sizes["kv_len"] - 1 if "kv_len" in sizes else sizes["prefix_len"]
        page_size = definition.const_axes.get("page_size", 1)
        axes = batch_axes(page_size, count, count * new, count * -(-(cached + new) // page_size))
        require_small_tables(axes["num_kv_indices"])

        def around(mean: int) -> list[int]:
            return skewed_lengths(count, count * mean) if sizes["ragged"] else [mean] * count

        def make() -> Made:
            queries = around(new)
            lengths = [q + rest - 1 for q, rest in zip(queries, around(cached + 1), strict=True)]
            return labelled(definition, batch_case(definition, queries, lengths), sizes)

        return Shape(self._variant, point, tuple(sizes.values()), axes, make)


class FreeAxes:
    """Any other definition. Its `generate` hook makes the values valid, whatever the axes."""

    def __init__(
        self,
        variant: Variant,
        examples: Sequence[Workload],
        named: Collection[str],
        root: Path,
        filed: Sequence[Workload] = (),
    ) -> None:
        """Inputs are as in the `examples`. So are sizes, but those of `filed` come first."""
        definition = variant.definition
        self._variant, self._root = variant, root
        self._example = examples[0] if examples else Workload(axes={}, inputs={}, uuid="none")
        self._defaults = (filed[0] if filed else self._example).axes
        self._inputs = _drawn_inputs(definition, self._example)
        self._rules = _rules(definition, named)
        self._known = {
            frozenset(example.axes.items()): example
            for example in reversed(examples)
            if {name: source.to_dict() for name, source in example.inputs.items()} == self._inputs
        }
        self.sizes: dict[str, Size] = {}
        for axis in definition.var_axes:
            if axis not in self._rules:
                in_use = {one.axes[axis] for one in (*filed, *examples) if axis in one.axes}
                size = Size(self._defaults.get(axis), in_use=in_use)
                self.sizes[axis] = size._replace(sampled_to=max([size.sampled_to, *in_use]))

    def shape(self, point: Point, sizes: dict[str, int]) -> Shape:
        definition = self._variant.definition
        values = definition.const_axes | sizes
        for axis, (formula, is_least) in self._rules.items():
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
        case = (definition, workload, self._root)
        if faults := workload_faults(*case) or broken_constraints(*case):
            raise FibenchError(faults[0])
        return Shape(self._variant, point, tuple(sizes.values()), axes, lambda: (workload, {}))


Layout = Sequences | FreeAxes


def layouts_of(subject: Subject, named: Collection[str]) -> Callable[[Variant], Layout]:
    if is_attention(subject.base):
        return Sequences
    return partial(_free_axes, subject, _own_workloads(subject), named)


def is_attention(definition: Definition) -> bool:
    return takes_batches(definition) and matching_family(definition) is not None


def labelled(definition: Definition, case: Case, label: Mapping[str, Any]) -> Made:
    workload, blobs = make_workload(definition, case | {SWEEP_KEY: label})
    return Workload.model_validate(workload.to_dict() | {SWEEP_KEY: label}), blobs


def require_small_tables(entries: int) -> None:
    if entries > MAX_TABLE_ENTRIES:
        raise FibenchError(f"its table is longer than the limit of {MAX_TABLE_ENTRIES:,} entries")


def _own_workloads(subject: Subject) -> list[Workload]:
    """What earlier sweeps added must not change what this one draws."""
    dataset, name = subject.dataset, subject.base.name
    filed = [] if subject.is_by_family else dataset.workloads(name)
    own = [workload for workload in filed if not hasattr(workload, SWEEP_KEY)]
    if not subject.family:
        return own or filed[:1]
    # A sweep files one of the family's cases as it is, with no label.
    lines = dataset.filed_traces("workloads", name)
    kept = {line.record.workload.uuid for line in lines if not line.path.name.endswith(SUFFIX)}
    own = [workload for workload in own if workload.uuid in kept]
    # The family's own cases are made anew for each variant, as their sizes may follow a constant.
    cases = subject.family.cases(subject.constants)
    return [] if own == [make_workload(subject.base, case)[0] for case in cases] else own


def _free_axes(
    subject: Subject, own: list[Workload], named: Collection[str], variant: Variant
) -> FreeAxes:
    if not subject.family:
        return FreeAxes(variant, own, named, subject.dataset.root)
    # Scalars, such as a softmax's scale, follow from the constants.
    cases = subject.family.cases(variant.constants)
    # Blobs are made with NumPy, which lacks bfloat16, so they keep the family's own dtype.
    definition = subject.variant(variant.constants).definition
    examples = [make_workload(definition, case)[0] for case in cases]
    return FreeAxes(variant, examples, named, subject.dataset.root, own)


def _drawn_inputs(definition: Definition, example: Workload) -> dict[str, dict[str, Any]]:
    """As in the example, but a tensor from a blob has one size only, and so is drawn."""
    has_generator = "def generate" in (with_family_rules(definition).hooks or "")
    inputs = {}
    for name, spec in definition.inputs.items():
        source = example.inputs.get(name)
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


def _rules(definition: Definition, named: Collection[str]) -> dict[str, tuple[CodeType, bool]]:
    """For each axis that a constraint such as `a == b + 1` or `a >= b` settles: its right side,
    and whether that is only a minimum."""
    rules: dict[str, tuple[CodeType, bool]] = {}
    free = set(definition.var_axes) - set(named)
    for constraint in filter(is_checkable, definition.constraints):
        match ast.parse(constraint, mode="eval").body:
            case ast.Compare(ast.Name(axis), [ast.Eq() | ast.GtE() as relation], [right]):
                formula = compile(ast.Expression(right), "<constraint>", "eval")
                used = set(formula.co_names)
                if axis in free - used and used <= definition.axes.keys():
                    rules[axis] = (formula, isinstance(relation, ast.GtE))
                    free -= {axis, *used}
    return rules
