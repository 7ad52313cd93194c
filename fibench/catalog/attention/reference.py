"""Causal attention in float32. Runs of queries are padded into tiles of bounded size."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fibench.catalog.attention.tables import query_offsets, sequence_lengths

# The most float32 scores, keys and values that one tile holds.
TILE_ELEMENTS = 1 << 26
# About as many as the keys and values of one token take.
TOKEN_ELEMENTS = 2048


class Run(NamedTuple):
    """Consecutive queries of one sequence."""

    queries: int
    keys: int
    """How many the last query sees."""
    first_row: int
    first_page: int


class Tile(NamedTuple):
    """Runs side by side. Each is padded by repeating its last query and its last key."""

    rows: Tensor
    slots: Tensor
    """Where each key lies in the cache, counted in tokens."""
    visible: Tensor
    """How many keys each query sees."""


def split_into_runs(
    qo_indptr: list[int], kv_indptr: list[int], lengths: list[int], heads: int
) -> Iterator[Run]:
    for sequence, length in enumerate(lengths):
        end = qo_indptr[sequence + 1]
        step = max(1, TILE_ELEMENTS // (heads * max(length, 1)))
        # With more queries than keys, the first queries see nothing and are left out.
        for row in range(max(qo_indptr[sequence], end - length), end, step):
            stop = min(row + step, end)
            yield Run(stop - row, length - (end - stop), row, kv_indptr[sequence])


def group_runs(runs: Iterator[Run], heads: int) -> Iterator[list[Run]]:
    """Groups runs of similar size, so that little of a tile is padding."""
    group: list[Run] = []
    keys = needed = 0
    for run in sorted(runs, reverse=True):
        size = run.keys * (run.queries * heads + TOKEN_ELEMENTS)
        if group:
            padded = (
                (len(group) + 1) * max(keys, run.keys) * (group[0].queries * heads + TOKEN_ELEMENTS)
            )
            if padded > min(TILE_ELEMENTS, 1.5 * (needed + size) + TILE_ELEMENTS / 16):
                yield group
                group, keys, needed = [], 0, 0
        group.append(run)
        keys, needed = max(keys, run.keys), needed + size
    if group:
        yield group


def plan_tiles(
    num_qo_heads: int,
    kv_indptr: Tensor,
    qo_indptr: Tensor | None = None,
    kv_indices: Tensor | None = None,
    kv_last_page_len: Tensor | None = None,
    page_size: int = 1,
) -> list[Tile]:
    """Without `kv_indices` the keys are ragged: `kv_indptr` counts tokens, which lie in order."""
    device = kv_indptr.device
    lengths = sequence_lengths(kv_indptr, kv_last_page_len, page_size)
    columns = (query_offsets(kv_indptr, qo_indptr).tolist(), kv_indptr.tolist(), lengths.tolist())
    tiles = []
    for group in group_runs(split_into_runs(*columns, num_qo_heads), num_qo_heads):
        queries, keys, first_row, first_page = torch.tensor(group, device=device).split(1, dim=1)
        query = torch.arange(group[0].queries, device=device).minimum(queries - 1)
        key = torch.arange(max(run.keys for run in group), device=device).minimum(keys - 1)
        slots = first_page + key // page_size
        if kv_indices is not None:
            slots = kv_indices[slots].long() * page_size + key % page_size
        tiles.append(Tile(first_row + query, slots, keys - queries + 1 + query))
    return tiles


def softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, sm_scale: float
) -> tuple[Tensor, Tensor]:
    """Tensors are [run, token, head, dim], and `hidden` is [run, query, key]."""
    grouped = q.float().unflatten(2, (k.shape[2], -1))
    scores = torch.einsum("rqhgd,rkhd->rhqgk", grouped, k.float()).mul_(sm_scale)
    scores.masked_fill_(hidden[:, None, :, None], -math.inf)
    lse = scores.logsumexp(-1).transpose(1, 2) / math.log(2)
    output = torch.einsum("rhqgk,rkhd->rqhgd", scores.softmax(-1), v.float())
    return output.flatten(2, 3).to(q.dtype), lse.flatten(2, 3)


def attend_tiles(
    q: Tensor,
    gather: Callable[[Tensor], tuple[Tensor, Tensor]],
    value_dim: int,
    sm_scale: float,
    tiles: list[Tile],
) -> tuple[Tensor, Tensor]:
    output = q.new_zeros(*q.shape[:2], value_dim)
    lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
    for rows, slots, visible in tiles:
        hidden = torch.arange(slots.shape[1], device=q.device) >= visible[..., None]
        output[rows], lse[rows] = softmax_attention(q[rows], *gather(slots), hidden, sm_scale)
    return output, lse


def attend_ragged(
    q: Tensor, k: Tensor, v: Tensor, sm_scale: float, plan: list[Tile]
) -> tuple[Tensor, Tensor]:
    return attend_tiles(q, lambda slots: (k[slots], v[slots]), v.shape[-1], sm_scale, plan)


def attend_paged(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, sm_scale: float, plan: list[Tile]
) -> tuple[Tensor, Tensor]:
    return attend_ragged(q, k_cache.flatten(0, 1), v_cache.flatten(0, 1), sm_scale, plan)


def gather_latents(ckv_cache: Tensor, kpe_cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Latent attention has one KV head, whose values are the first part of its keys."""
    parts = [cache.flatten(0, 1)[slots] for cache in (ckv_cache, kpe_cache)]
    keys = torch.cat(parts, dim=-1).unsqueeze(-2).float()
    return keys, keys[..., : ckv_cache.shape[-1]]


def attend_latent(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    sm_scale: float,
    plan: list[Tile],
) -> tuple[Tensor, Tensor]:
    q, gather = torch.cat([q_nope, q_pe], dim=-1), partial(gather_latents, ckv_cache, kpe_cache)
    return attend_tiles(q, gather, ckv_cache.shape[-1], sm_scale, plan)
