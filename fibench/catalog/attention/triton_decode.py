"""Paged decode in one launch. Sequences are split, and the last split to finish merges them."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fibench.catalog.attention.tables import sequence_lengths

# Up to this length, one large tile is quicker than splitting and merging.
LONGEST_UNSPLIT = 128
SMALLEST_TILE = 32
TILE = 64
# Splits grow by whole tiles until there are about this many programs: eight for each SM of an H100.
TARGET_PROGRAMS = 1056
# While all programs run at once, more warps shorten each. After that, more programs fit with fewer.
FEW_PROGRAMS = 264
NUM_WARPS_WITH_FEW_PROGRAMS = 8
NUM_WARPS = 4
# Left to itself, the assembler saves registers by waiting for some loads before it issues others.
MAX_REGISTERS = 168
# Slots are loaded two tiles ahead of keys and values, and those two tiles ahead of their use.
NUM_STAGES = 5
# How many rows of partial results a merge loads at once.
MERGE_ROWS = 64


class Plan(NamedTuple):
    splits: Tensor
    """For each split: its sequence, its tokens, its rank in the sequence, the sequence's number of
    splits, and where the sequence's partial results start."""
    slots: Tensor
    """For each split: where its tokens lie in the cache, then -1. With this table a program finds
    its keys after one load, which is what a short sequence's time comes down to."""
    partial_outputs: Tensor
    partial_lse: Tensor
    arrivals: Tensor
    """How many splits have finished, for each sequence and KV head. Each launch leaves zeros."""
    tile: int
    merges: bool


@triton.jit
def store_rows(
    outputs: tl.tensor,
    lses: tl.tensor,
    first_row: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    denominator: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    members, dims = tl.arange(0, total.shape[0]), tl.arange(0, total.shape[1])
    rows = first_row + members
    output = total * tl.where(denominator > 0, 1 / denominator, 0.0)[:, None]
    inside = (members < GROUP)[:, None] & (dims < HEAD_DIM)
    tl.store(outputs + rows[:, None] * HEAD_DIM + dims, output, inside)
    tl.store(lses + rows, peak + tl.log2(denominator), members < GROUP)


@triton.jit
def merge_splits(
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
    first_row: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    MERGE_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    members, dims = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIM_BLOCK)
    peak = tl.full([GROUP_BLOCK], -1e30, tl.float32)
    denominator = tl.zeros([GROUP_BLOCK], tl.float32)
    total = tl.zeros([GROUP_BLOCK, DIM_BLOCK], tl.float32)
    for start in tl.range(0, count, MERGE_BLOCK, num_stages=1):
        ranks = start + tl.arange(0, MERGE_BLOCK)
        rows = first_row + members[:, None] + ranks * HEADS
        present = (members < GROUP)[:, None] & (ranks < count)
        # ".cg" bypasses L1, which does not see what other SMs wrote.
        lse = tl.load(partial_lse + rows, present, -math.inf, cache_modifier=".cg")
        parts = tl.load(
            partial_outputs + rows[:, :, None] * HEAD_DIM + dims,
            present[:, :, None] & (dims < HEAD_DIM),
            0.0,
            cache_modifier=".cg",
        )
        new_peak = tl.maximum(peak, tl.max(lse, 1))
        weights, shrink = tl.exp2(lse - new_peak[:, None]), tl.exp2(peak - new_peak)
        denominator = denominator * shrink + tl.sum(weights, 1)
        total = total * shrink[:, None] + tl.sum(parts * weights[:, :, None], 1)
        peak = new_peak
    return total, peak, denominator


@triton.jit(do_not_specialize=["split_size"])
def decode_kernel(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    output: tl.tensor,
    lse: tl.tensor,
    splits: tl.tensor,
    slots: tl.tensor,
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
    arrivals: tl.tensor,
    base_2_scale: float,
    split_size: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    MERGE_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    ONE_TILE: tl.constexpr,
    MERGES: tl.constexpr,
) -> None:
    # Neighbouring programs read neighbouring heads of the same tokens.
    split, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    entry = splits + 5 * split
    sequence, tokens, rank = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    count, first_partial = tl.load(entry + 3), tl.load(entry + 4)
    columns = tl.arange(0, TOKEN_BLOCK)
    own_slots = slots + split * split_size + columns
    if ONE_TILE:
        slot = tl.load(own_slots)

    # Tensor cores multiply 16 rows at a time, so the group of query heads is padded.
    ROWS: tl.constexpr = max(GROUP_BLOCK, 16)
    members, dims = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)
    first_row = (sequence * KV_HEADS + kv_head) * GROUP
    queries = tl.load(
        q + (first_row + members[:, None]) * HEAD_DIM + dims,
        (members < GROUP)[:, None] & (dims < HEAD_DIM),
        0.0,
    )
    # Not -inf, which would make NaN of a sequence with no tokens.
    peak = tl.full([ROWS], -1e30, tl.float32)
    weight_sums = tl.zeros([ROWS, TOKEN_BLOCK], tl.float32)
    total = tl.zeros([ROWS, DIM_BLOCK], tl.float32)
    for start in range(0, TOKEN_BLOCK if ONE_TILE else tokens, TOKEN_BLOCK):
        if not ONE_TILE:
            slot = tl.load(own_slots + start)
        elements = (slot.to(tl.int64)[:, None] * KV_HEADS + kv_head) * HEAD_DIM + dims
        present = (slot >= 0)[:, None] & (dims < HEAD_DIM)
        # In the other order, the compiler waits for the keys before it asks for the values.
        values = tl.load(v_cache + elements, present, 0.0)
        keys = tl.load(k_cache + elements, present, 0.0)
        scores = tl.dot(queries, keys.T) * base_2_scale
        scores = tl.where(start + columns < tokens, scores, -math.inf)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)[:, None]
        # Summed across tokens only at the end, which spares the warps a meeting for each tile.
        weight_sums = weight_sums * shrink + weights
        total = tl.dot(weights.to(values.dtype), values, total * shrink)
        peak = new_peak
    denominator = tl.sum(weight_sums, 1)

    if not MERGES or count == 1:
        store_rows(output, lse, first_row, total, peak, denominator, GROUP, HEAD_DIM)
    else:
        HEADS: tl.constexpr = KV_HEADS * GROUP
        partial_row = first_partial * HEADS + kv_head * GROUP
        own_row = partial_row + rank * HEADS
        store_rows(partial_outputs, partial_lse, own_row, total, peak, denominator, GROUP, HEAD_DIM)
        # One thread announces the split, so all must have stored their parts first.
        tl.debug_barrier()
        arrived = arrivals + sequence * KV_HEADS + kv_head
        if tl.atomic_add(arrived, 1, sem="acq_rel") == count - 1:
            tl.store(arrived, 0)
            merged, merged_peak, merged_denominator = merge_splits(
                partial_outputs,
                partial_lse,
                partial_row,
                count,
                HEADS,
                GROUP,
                HEAD_DIM,
                GROUP_BLOCK,
                DIM_BLOCK,
                MERGE_BLOCK,
            )
            store_rows(
                output, lse, first_row, merged, merged_peak, merged_denominator, GROUP, HEAD_DIM
            )


def plan_splits(
    q: Tensor,
    k_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor | None = None,
) -> Plan:
    page_size, kv_heads = k_cache.shape[1:3]
    lengths = sequence_lengths(kv_indptr, kv_last_page_len, page_size).tolist()
    longest = max(lengths, default=0)
    if longest <= LONGEST_UNSPLIT:
        tile = split_size = max(triton.next_power_of_2(longest), SMALLEST_TILE)
    else:
        even_share = triton.cdiv(sum(lengths) * kv_heads, TARGET_PROGRAMS)
        tile, split_size = TILE, TILE * triton.cdiv(min(even_share, longest), TILE)
    rows: list[tuple[int, ...]] = []
    for sequence, length in enumerate(lengths):
        count, first = max(triton.cdiv(length, split_size), 1), len(rows)
        for rank in range(count):
            rows.append((sequence, min(split_size, length - rank * split_size), rank, count, first))
    # Short splits go last, where they fill the gaps that the long ones leave.
    rows.sort(key=lambda row: -row[1])
    splits = kv_indptr.new_tensor(rows).view(-1, 5)

    sequences, tokens, ranks = splits[:, :3].split(1, dim=1)
    inside = torch.arange(split_size, dtype=splits.dtype, device=q.device)
    positions = ranks * split_size + inside
    entries = (kv_indptr[sequences] + positions // page_size).clamp(max=len(kv_indices))
    pages = torch.nn.functional.pad(kv_indices, (0, 1))[entries]
    return Plan(
        splits,
        torch.where(inside < tokens, pages * page_size + positions % page_size, -1),
        q.new_empty(len(rows), *q.shape[1:], dtype=torch.float32),
        q.new_empty(len(rows), q.shape[1], dtype=torch.float32),
        splits.new_zeros(len(lengths), kv_heads),
        tile,
        merges=longest > split_size,
    )


def decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, sm_scale: float, plan: Plan
) -> tuple[Tensor, Tensor]:
    kv_heads, head_dim = k_cache.shape[2:]
    group = q.shape[1] // kv_heads
    group_block = triton.next_power_of_2(group)
    split_count, split_size = plan.slots.shape
    output, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
    programs = split_count * kv_heads
    decode_kernel[(programs,)](
        *(q, k_cache, v_cache, output, lse),
        *(plan.splits, plan.slots, plan.partial_outputs, plan.partial_lse, plan.arrivals),
        sm_scale / math.log(2),
        split_size,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        GROUP_BLOCK=group_block,
        DIM_BLOCK=max(triton.next_power_of_2(head_dim), 16),
        MERGE_BLOCK=max(MERGE_ROWS // group_block, 1),
        TOKEN_BLOCK=plan.tile,
        ONE_TILE=split_size == plan.tile,
        MERGES=plan.merges,
        num_warps=NUM_WARPS_WITH_FEW_PROGRAMS if programs <= FEW_PROGRAMS else NUM_WARPS,
        num_stages=NUM_STAGES,
        maxnreg=MAX_REGISTERS,
    )
    return output, lse
