import math

import torch

from fibench.catalog.attention.hooks import work_of
from fibench.catalog.dsa.reference import score_tokens
from fibench.catalog.hook_tools import Cost, Values, distinct, integers, normal, uniform

# Scores closer than this share of their root mean square are tied. It covers rounding to bf16.
TIE = 1 / 64


def valid_selection(inputs: Values, fresh: set[str], generator: torch.Generator) -> Values:
    """Distinct tokens for each query. Every fourth has a short history, and ends in padding."""
    if "sparse_indices" not in fresh:
        return {}
    rows, topk = inputs["sparse_indices"].shape
    pool = inputs["ckv_cache"].shape[:2].numel()
    most, ranks = min(topk, pool), torch.arange(topk, device=generator.device)
    counts = torch.full((rows, 1), most, device=generator.device)
    counts[1::4] = integers(generator, 1, most, rows // 4 + (rows % 4 > 1), 1)
    picks = (integers(generator, 0, pool - 1, rows, 1) + ranks) % pool
    return {"sparse_indices": distinct(generator, pool, pool)[picks].where(ranks < counts, -1)}


def sparse_cost(inputs: Values) -> Cost:
    listed = inputs["sparse_indices"] >= 0
    tokens = len(inputs["sparse_indices"][listed].unique())
    return work_of(inputs, int(listed.sum()), int(listed.any(1).sum()), tokens)


def valid_index_cache(inputs: Values, fresh: set[str], generator: torch.Generator) -> Values:
    num_pages, page_size, _, width = inputs["k_index_cache_fp8"].shape
    rows, max_pages = inputs["block_table"].shape
    most = min(max_pages, num_pages) * page_size
    drawn = {
        "seq_lens": (most * (1 - uniform(generator, rows))).ceil(),
        "block_table": distinct(generator, rows * max_pages, num_pages).view(rows, max_pages),
    }
    if "k_index_cache_fp8" in fresh:
        keys = normal(generator, num_pages, page_size, width - 4)
        scales = keys.abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        parts = [(keys / scales).to(torch.float8_e4m3fn), scales]
        packed = torch.cat([part.flatten(1).view(torch.int8) for part in parts], dim=1)
        drawn["k_index_cache_fp8"] = packed.view(num_pages, page_size, 1, width)
    return drawn


def wrong_selection(inputs: Values, outputs: Values) -> str | None:
    """Any order passes, and so does any choice among tied tokens."""
    names = ("q_index_fp8", "k_index_cache_fp8", "weights", "seq_lens", "block_table")
    scores, slots = score_tokens(*(inputs[name] for name in names))
    picks = outputs["topk_indices"].long().sort().values
    nearest = torch.searchsorted(picks, slots).clamp(max=picks.shape[1] - 1)
    present = slots >= 0
    picked = present & (picks.gather(1, nearest) == slots)
    wanted = present.sum(1).clamp(max=picks.shape[1])
    given, found = (picks != -1).sum(1), picked.sum(1)
    for row in ((given != wanted) | (found != wanted)).nonzero().flatten().tolist():
        return (
            f"topk_indices[{row}] must hold {int(wanted[row])} distinct tokens of its sequence, "
            f"and -1 elsewhere. It holds {int(found[row])}, in {int(given[row])} entries"
        )
    lowest = scores.masked_fill(~picked, math.inf).amin(1)
    missed = scores.masked_fill(picked, -math.inf).amax(1)
    size = (scores.where(present, 0).square().sum(1) / present.sum(1).clamp(min=1)).sqrt()
    for row in (missed - lowest > TIE * size).nonzero().flatten().tolist():
        return (
            f"topk_indices[{row}] holds a token that scores {float(lowest[row]):.5g}, "
            f"and leaves out one that scores {float(missed[row]):.5g}"
        )
    return None


def indexer_cost(inputs: Values, topk: int) -> Cost:
    """A sequence of no more than `topk` tokens needs no scores."""
    rows, heads, head_dim = inputs["q_index_fp8"].shape
    _, page_size, _, width = inputs["k_index_cache_fp8"].shape
    lengths, table = inputs["seq_lens"] * (inputs["seq_lens"] > topk), inputs["block_table"]
    is_full = torch.arange(table.shape[1], device=table.device) < lengths[:, None] // page_size
    read = len(table[is_full].unique()) * page_size * width
    return {"flops": 2 * int(lengths.sum()) * heads * head_dim, "bytes": read + 4 * rows * topk}
