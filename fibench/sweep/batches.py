"""A sweep over mixed batches: each fused call, its pure parts, and its append to the cache."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from fibench.catalog.attention.batches import batch_axes, batch_case
from fibench.catalog.kv_append.family import KV_APPEND, append_case
from fibench.errors import FibenchError
from fibench.evaluation.evaluator import Evaluator
from fibench.evaluation.plan import SolutionLike
from fibench.schema import Definition
from fibench.schema.batch_spec import BatchSpec
from fibench.schema.definition import dtype_of
from fibench.sweep.layouts import Made, Shape, is_attention, labelled, require_small_tables
from fibench.sweep.outcomes import Sweep
from fibench.sweep.runner import Runner
from fibench.sweep.sampling import Point
from fibench.sweep.space import DTYPE, MAX_CASES, Space
from fibench.sweep.values import ValuesLike, parse_values
from fibench.sweep.variants import DtypesLike, Subject, Variant, require_few_definitions

_FAMILY = "gqa_paged_prefill"
_WORKLOADS_OF_A_ROW = 4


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
    subject = Subject.find(evaluator.dataset, definition, family, solutions)
    if not is_attention(subject.base) or not {"qo_indptr", "k_cache"} <= subject.base.inputs.keys():
        raise FibenchError(f"batch specs need a {_FAMILY} definition; {subject.base.name} is none")
    space = Space(subject, axes or {}, dtypes)
    if sizes := space.given.keys() & space.sizes.keys():
        raise FibenchError(f"{min(sizes)} follows from the batch spec, so it takes no --axis")
    models = space.points()
    require_few_definitions(len(models) * len(ranks))
    if not 0 < len(models) * len(ranks) * len(batches) <= MAX_CASES // _WORKLOADS_OF_A_ROW:
        raise FibenchError(f"a sweep has 1 to {MAX_CASES // _WORKLOADS_OF_A_ROW:,} batches in all")
    appending = Subject.of_family(evaluator.dataset, KV_APPEND, KV_APPEND.constants)
    shapes = [
        shape
        for model in models
        for rank in ranks
        for shape in _on_one_rank(subject, appending, model, int(rank), batches)
    ]
    return Sweep(list(Runner(evaluator, prune=prune, **options).run(shapes).values()))


def heads_per_rank(num_qo_heads: int, num_kv_heads: int, tp: int) -> dict[str, int]:
    """With more ranks than KV heads, each holds a copy of one, as in serving engines."""
    if num_qo_heads % tp or (num_kv_heads % tp and tp % num_kv_heads):
        raise FibenchError(
            f"{num_qo_heads} query heads and {num_kv_heads} KV heads cannot be dealt out to "
            f"{tp} ranks"
        )
    return {"num_qo_heads": num_qo_heads // tp, "num_kv_heads": max(num_kv_heads // tp, 1)}


def _on_one_rank(
    subject: Subject, appending: Subject, model: Point, tp: int, batches: list[BatchSpec]
) -> list[Shape]:
    constants = {name: value for name, value in model.items() if name != DTYPE}
    attention = whole = subject.variant(constants, model.get(DTYPE))
    if tp > 1:
        if not subject.family:
            raise FibenchError(
                f"the heads of {subject.base.name} cannot be divided, as the catalog did not make "
                f"it. Use --family {_FAMILY}, and give its constants with --axis"
            )
        heads = heads_per_rank(whole.constants["num_qo_heads"], whole.constants["num_kv_heads"], tp)
        attention = subject.variant(constants | heads, model.get(DTYPE))
    sizes = attention.definition.const_axes
    if missing := KV_APPEND.constants.keys() - sizes.keys():
        raise FibenchError(f"{subject.base.name} needs a constant axis named {min(missing)}")
    cache = {name: sizes[name] for name in KV_APPEND.constants}
    append = appending.variant(cache, dtype_of(attention.definition))
    parts = (part for spec in batches for part in (spec, spec.prefill, spec.decode))
    shape = partial(_shape, model | {"tp": tp}, whole.definition.name)
    return [
        *(shape("attention", attention, part) for part in dict.fromkeys(parts) if part.segments),
        *(shape("append", append, spec) for spec in batches),
    ]


def _shape(point: Point, model: str, operation: str, variant: Variant, spec: BatchSpec) -> Shape:
    definition = variant.definition
    page_size = definition.const_axes["page_size"]
    try:
        require_small_tables(max(spec.pages(page_size), spec.queries))
    except FibenchError as error:
        raise FibenchError(f"{spec}: {error}") from None
    label = {"model": model, "tp": point["tp"], "batch_spec": str(spec), "operation": operation}
    prefill, decode = spec.prefill, spec.decode
    if operation == "append":
        sizes: tuple[int, ...] = (spec.sequences, spec.queries)
        axes = {"num_tokens": spec.queries, "num_pages": spec.sequences + spec.queries // page_size}
    else:
        # Ten short prompts are as many tokens as one long one, and far less work.
        longest = max(segment.length for segment in spec.segments)
        sizes = (prefill.sequences, prefill.queries, prefill.keys, decode.sequences, decode.keys)
        sizes += (longest,)
        axes = batch_axes(page_size, spec.sequences, spec.queries, spec.pages(page_size))

    def make() -> Made:
        if operation == "append":
            return labelled(definition, append_case(page_size, *spec.each_sequence()), label)
        return labelled(definition, batch_case(definition, *spec.each_sequence()), label)

    named = point | {"batch_spec": str(spec), "operation": operation}
    return Shape(variant, named, sizes, axes, make)
