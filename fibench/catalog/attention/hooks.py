"""Valid tables for attention, and the least work that they call for."""

import torch

from fibench.catalog.attention.tables import last_page_lengths, query_offsets, sequence_lengths
from fibench.catalog.hook_tools import (
    Cost,
    Values,
    apportion,
    distinct,
    integers,
    random_offsets,
)


def tensors_of(inputs: Values) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The parts of the queries, and the parts of the cache as [page, token, ...]."""
    if "q_nope" in inputs:
        return [inputs["q_nope"], inputs["q_pe"]], [inputs["ckv_cache"], inputs["kpe_cache"]]
    if "k_cache" in inputs:
        return [inputs["q"]], [inputs["k_cache"], inputs["v_cache"]]
    return [inputs["q"]], [inputs["k"][:, None], inputs["v"][:, None]]


def valid_tables(inputs: Values, fresh: set[str], generator: torch.Generator) -> Values:
    """Where the axes allow it, no page is shared and no sequence has more queries than keys."""
    queries, (cache, _) = tensors_of(inputs)
    (num_pages, page_size), rows = cache.shape[:2], len(queries[0])
    listed = len(inputs.get("kv_indices", cache))
    drawn: Values = {}
    kv_indptr, last = inputs["kv_indptr"], inputs.get("kv_last_page_len")
    if "kv_indptr" in fresh and "qo_indptr" in inputs.keys() - fresh:
        kv_indptr = drawn["kv_indptr"] = apportion(listed, (inputs["qo_indptr"].diff() - 1).relu())
    elif "kv_indptr" in fresh:
        kv_indptr = drawn["kv_indptr"] = random_offsets(generator, listed, len(kv_indptr) - 1)
    if "kv_indices" in fresh:
        drawn["kv_indices"] = distinct(generator, listed, num_pages)
    if "kv_last_page_len" in fresh:
        spare = (listed * page_size - rows) // max(len(kv_indptr) - 1, 1)
        least = page_size - min(max(spare, 0), page_size - 1)
        count = len(inputs["kv_last_page_len"])
        last = drawn["kv_last_page_len"] = integers(generator, least, page_size, count)
    if "qo_indptr" in fresh:
        lengths = sequence_lengths(kv_indptr, last, page_size)
        drawn["qo_indptr"] = apportion(rows, (lengths - 1).relu())
    return drawn


def work_of(inputs: Values, pairs: int, active_rows: int, cached_tokens: int) -> Cost:
    """`pairs` counts a query with each key it sees; an active row sees at least one."""
    queries, caches = tensors_of(inputs)
    rows, heads = queries[0].shape[:2]
    key_dim = sum(part.shape[-1] for part in queries)
    value_dim = caches[0 if "q_nope" in inputs else 1].shape[-1]
    token_bytes = sum(cache.shape[2:].numel() * cache.itemsize for cache in caches)
    read = cached_tokens * token_bytes + active_rows * heads * key_dim * queries[0].itemsize
    written = rows * heads * (value_dim * queries[0].itemsize + 4)
    return {"flops": 2 * pairs * heads * (key_dim + value_dim), "bytes": read + written}


def attention_cost(inputs: Values) -> Cost:
    num_pages, page_size = tensors_of(inputs)[1][0].shape[:2]
    kv_indptr, last = inputs["kv_indptr"].long(), inputs.get("kv_last_page_len")
    keys = sequence_lengths(kv_indptr, last, page_size)
    active = query_offsets(kv_indptr, inputs.get("qo_indptr")).diff().minimum(keys)
    pairs = active * keys - active * (active - 1) // 2

    owners = torch.repeat_interleave(kv_indptr.diff())
    entries = kv_indptr[0] + torch.arange(len(owners), device=owners.device)
    is_last = entries + 1 == kv_indptr[1:][owners]
    used = torch.where(is_last, last_page_lengths(kv_indptr, last)[owners], page_size)
    pages = inputs["kv_indices"][entries].long() if "kv_indices" in inputs else entries
    # A page that sequences share need be read only once.
    read = used.new_zeros(num_pages).scatter_reduce(0, pages, used * (active[owners] > 0), "amax")
    return work_of(inputs, int(pairs.sum()), int(active.sum()), int(read.sum()))
