"""Estimates a shape's FLOPs and bytes. The `cost` hook cannot, as it needs real inputs."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from fibench.analysis.gpu_specs import Peaks
from fibench.schema import Definition
from fibench.schema.definition import bytes_of, shape_of
from fibench.schema.dtypes import DTYPES

Axes = Mapping[str, int]
POOL, PAGES_READ = "num_pages", "num_kv_indices"
HEADROOM = 1.25
"""A card may run above its data sheet's clock."""
CACHE_BYTES, CACHE_SPEEDUP = 128 * 2**20, 5
"""A warm call finds some of its data in the L2 cache."""


class Work(NamedTuple):
    flops: float
    bytes: float


def likely_work(definition: Definition | None, axes: Axes) -> Work:
    """Each tensor is moved once, and of a paged cache only the pages that are listed."""
    if definition is None:
        return Work(0, 0)
    sizes = definition.with_constants(axes)
    if POOL in sizes and PAGES_READ in sizes:
        sizes[POOL] = min(sizes[POOL], sizes[PAGES_READ])
    specs = (*definition.inputs.values(), *definition.results.values())
    moved = sum(bytes_of(spec, sizes) for spec in specs)
    return Work(float(_gemm_flops(definition, sizes) or _attention_flops(definition, sizes)), moved)


def least_work(definition: Definition | None, axes: Axes) -> Work:
    """What no kernel can avoid, whatever the values."""
    if definition is None:
        return Work(0, 0)
    sizes = definition.with_constants(axes)
    if _gemm_flops(definition, sizes):
        return likely_work(definition, axes)
    first_output = next(iter(definition.outputs.values()), None)
    return Work(0, bytes_of(first_output, sizes) if first_output else 0)


def _gemm_flops(definition: Definition, sizes: Axes) -> float:
    is_gemm = definition.op_type == "gemm" and {"M", "N", "K"} <= sizes.keys()
    return 2 * sizes["M"] * sizes["N"] * sizes["K"] if is_gemm else 0


def _attention_flops(definition: Definition, sizes: Axes) -> float:
    """An estimate that assumes a causal mask, and sequences of equal length."""
    if not ({"num_qo_heads", "len_indptr"} <= sizes.keys() and {PAGES_READ, "total_kv"} & {*sizes}):
        return 0
    sequences = max(sizes["len_indptr"] - 1, 1)
    # A sequence's last page is half full, on average.
    page_size, pages = sizes.get("page_size", 1), sizes.get(PAGES_READ, 0)
    keys = sizes.get("total_kv", max(pages * page_size - sequences * (page_size - 1) / 2, pages))
    keys /= sequences
    queries = min(sizes.get("total_q", sequences) / sequences, keys)
    pairs = sequences * (queries * keys - queries * (queries - 1) / 2)
    # Each pair costs a multiply and an add for each element of a token's query and output.
    per_token = sum(
        math.prod(shape_of(spec, sizes)[1:])
        for spec in (definition.inputs | definition.outputs).values()
        if spec.shape and len(spec.shape) == 3 and spec.shape[1] == "num_qo_heads"
    )
    return 2 * pairs * per_token


def least_ms(work: Work, peaks: Peaks, definition: Definition | None) -> float:
    """The least time that a GPU needs for the work. It errs towards believing a measurement."""
    arithmetic = work.flops / (peaks.tflops * _narrow_type_speedup(definition))
    uncached = max(work.bytes - CACHE_BYTES, work.bytes / CACHE_SPEEDUP)
    return max(arithmetic, uncached / peaks.terabytes_per_s) / 1e9 / HEADROOM


def _narrow_type_speedup(definition: Definition | None) -> int:
    """Peaks are for 16 bits, and double as the width halves. An unknown type may be narrowest."""
    dtypes = {spec.dtype for spec in definition.inputs.values()} if definition else {*DTYPES}
    if dtypes & {"float4_e2m1", "uint8"}:
        return 4
    return 2 if any(DTYPES[dtype].itemsize == 1 for dtype in dtypes - {"bool"}) else 1
