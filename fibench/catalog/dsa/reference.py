import math

import torch
from torch import Tensor

from fibench.catalog.attention.reference import TILE_ELEMENTS, gather_latents, softmax_attention


def sparse_attention(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    sparse_indices: Tensor,
    sm_scale: float,
) -> tuple[Tensor, Tensor]:
    q = torch.cat([q_nope, q_pe], dim=-1)[:, None]
    step = max(1, TILE_ELEMENTS // (sparse_indices.shape[1] * q.shape[-1]))
    outputs, lses = [], []
    for queries, slots in zip(q.split(step), sparse_indices.split(step), strict=True):
        keys, values = gather_latents(ckv_cache, kpe_cache, slots.relu())
        output, lse = softmax_attention(queries, keys, values, slots[:, None] < 0, sm_scale)
        outputs.append(output.masked_fill(lse[..., None] == -math.inf, 0))
        lses.append(lse)
    return torch.cat(outputs)[:, 0], torch.cat(lses)[:, 0]


def score_tokens(
    q: Tensor, cache: Tensor, weights: Tensor, seq_lens: Tensor, block_table: Tensor
) -> tuple[Tensor, Tensor]:
    """Each position's score and slot in the cache. Past a sequence's end they are -inf and -1."""
    (heads, head_dim), page_size = q.shape[1:], cache.shape[1]
    positions = torch.arange(block_table.shape[1] * page_size, device=q.device)
    past_end = positions >= seq_lens[:, None]
    pages = block_table.masked_fill(past_end[:, ::page_size], 0)
    step = max(1, TILE_ELEMENTS // (len(positions) * (heads + head_dim)))
    scores = q.new_empty(past_end.shape, dtype=torch.float32)
    for start in range(0, len(q), step):
        rows = slice(start, start + step)
        keys, scales = cache.flatten(1)[pages[rows]].tensor_split([page_size * head_dim], dim=-1)
        keys = keys.view(torch.float8_e4m3fn).float().reshape(-1, len(positions), head_dim)
        keys *= scales.view(torch.float32).reshape(-1, len(positions), 1)
        scores[rows] = ((q[rows].float() @ keys.mT).relu_() * weights[rows, :, None]).sum(1)
    slots = pages[:, positions // page_size] * page_size + positions % page_size
    return scores.masked_fill_(past_end, -math.inf), slots.masked_fill_(past_end, -1)


def select_tokens(
    q_index_fp8: Tensor,
    k_index_cache_fp8: Tensor,
    weights: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    topk: int,
) -> Tensor:
    scores, slots = score_tokens(q_index_fp8, k_index_cache_fp8, weights, seq_lens, block_table)
    return slots.gather(1, scores.topk(topk).indices).int()
