"""A sweep over mixed batches: each whole batch, its prefills, its decodes and its cache append."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

from fibench.catalog.attention.batches import batch_axes, batch_case
from fibench.catalog.kv_append.family import KV_APPEND, append_case
from fibench.dataset.query import SolutionLike
from fibench.errors import FibenchError
from fibench.evaluation.evaluator import Evaluator
from fibench.schema import Definition
from fibench.schema.batch_spec import BatchSpec
from fibench.schema.definition import dtype_of
from fibench.sweep.grid import DTYPE, MAX_CASES, Grid, check_definition_count
from fibench.sweep.results import Sweep
from fibench.sweep.runner import Runner
from fibench.sweep.sampling import Point
from fibench.sweep.target import SweepTarget, Variant
from fibench.sweep.values import DtypesLike, ValuesLike, parse_values
from fibench.sweep.workloads import (
    GeneratedWorkload,
    SweepCase,
    check_table_size,
    is_attention,
    labelled,
)

_FAMILY = "gqa_paged_prefill"
# A batch has up to four cases.
_MAX_BATCHES = MAX_CASES // 4


def sweep_batches(
    evaluator: Evaluator,
    specs: str | Iterable[str],
    definition: str | Definition | None = None,
    axes: Mapping[str, ValuesLike] | None = None,
    *,
    tp: ValuesLike = 1,
    family: str | None = None,
    solutions: Iterable[SolutionLike] | None = None,
    dtypes: DtypesLike = None,
    prune: bool = True,
    **options: Any,
) -> Sweep:
    """Times each batch on one rank of each tensor-parallel size.

    The model is a paged GQA prefill definition, or that family with the constants in `axes`.
    `options` are those of `Evaluator.evaluate`.
    """
    texts = [specs] if isinstance(specs, str) else specs
    batches = list(dict.fromkeys(BatchSpec.parse(one) for text in texts for one in text.split(",")))
    ranks = parse_values("tp", tp).listed
    if not all(type(rank) is int and rank > 0 for rank in ranks):
        raise FibenchError("tp takes whole numbers from 1")
    family = _FAMILY if definition is None and family is None else family
    target = SweepTarget(evaluator.dataset, definition, family, solutions)
    if not is_attention(target.base) or not {"qo_indptr", "k_cache"} <= target.base.inputs.keys():
        raise FibenchError(f"batch specs need a {_FAMILY} definition; {target.base.name} is none")
    grid = Grid(target, axes or {}, dtypes)
    if sizes := grid.given.keys() & grid.sizes.keys():
        raise FibenchError(f"{min(sizes)} follows from the batch spec, so it takes no --axis")
    models = grid.points()
    check_definition_count(len(models) * len(ranks))
    if not 0 < len(models) * len(ranks) * len(batches) <= _MAX_BATCHES:
        raise FibenchError(f"a sweep has 1 to {_MAX_BATCHES:,} batches in all")
    appending = SweepTarget(evaluator.dataset, family=KV_APPEND.name)
    cases: list[SweepCase] = []
    for model, rank in product(models, ranks):
        cases += _cases_on_one_rank(target, appending, model, int(rank), batches)
    return Sweep(Runner(evaluator, prune=prune, **options).run(cases))


def heads_per_rank(num_qo_heads: int, num_kv_heads: int, tp: int) -> dict[str, int]:
    """One rank's head counts. With more ranks than KV heads, each holds a copy of one."""
    if num_qo_heads % tp or (num_kv_heads % tp and tp % num_kv_heads):
        raise FibenchError(
            f"{num_qo_heads} query heads and {num_kv_heads} KV heads cannot be dealt out to "
            f"{tp} ranks"
        )
    return {"num_qo_heads": num_qo_heads // tp, "num_kv_heads": max(num_kv_heads // tp, 1)}


def _cases_on_one_rank(
    target: SweepTarget, appending: SweepTarget, model: Point, tp: int, batches: list[BatchSpec]
) -> Iterator[SweepCase]:
    constants = {name: value for name, value in model.items() if name != DTYPE}
    attention = whole = target.variant(constants, model.get(DTYPE))
    if tp > 1:
        if not target.family:
            raise FibenchError(
                f"the heads of {target.base.name} cannot be divided, as the catalog did not make "
                f"it. Use --family {_FAMILY}, and give its constants with --axis"
            )
        heads = heads_per_rank(whole.constants["num_qo_heads"], whole.constants["num_kv_heads"], tp)
        attention = target.variant(constants | heads, model.get(DTYPE))
    sizes = attention.definition.const_axes
    if missing := KV_APPEND.constants.keys() - sizes.keys():
        raise FibenchError(f"{target.base.name} needs a constant axis named {min(missing)}")
    cache = {name: sizes[name] for name in KV_APPEND.constants}
    append = appending.variant(cache, dtype_of(attention.definition))
    parts = dict.fromkeys(part for spec in batches for part in (spec, spec.prefill, spec.decode))
    for operation, variant, specs in (("attention", attention, parts), ("append", append, batches)):
        for spec in (spec for spec in specs if spec.segments):
            batch = {"tp": tp, "batch_spec": str(spec), "operation": operation}
            yield _case(variant, spec, model | batch, {"model": whole.definition.name} | batch)


def _case(variant: Variant, spec: BatchSpec, point: Point, label: Point) -> SweepCase:
    definition, page_size = variant.definition, variant.definition.const_axes["page_size"]
    try:
        check_table_size(max(spec.pages(page_size), spec.queries))
    except FibenchError as error:
        raise FibenchError(f"{spec}: {error}") from None
    if point["operation"] == "append":
        sizes: tuple[int, ...] = (spec.sequences, spec.queries)
        axes = {"num_tokens": spec.queries, "num_pages": spec.sequences + spec.queries // page_size}
        tables = partial(append_case, page_size)
    else:
        prefill, decode = spec.prefill, spec.decode
        sizes = (prefill.sequences, prefill.queries, prefill.keys, decode.sequences, decode.keys)
        # Ten short prompts are as many tokens as one long one, and far less work.
        sizes += (max(segment.length for segment in spec.segments),)
        axes = batch_axes(page_size, spec.sequences, spec.queries, spec.pages(page_size))
        tables = partial(batch_case, definition)

    def generate() -> GeneratedWorkload:
        return labelled(definition, tables(*spec.each_sequence()), label)

    return SweepCase(variant, point, sizes, axes, generate)
