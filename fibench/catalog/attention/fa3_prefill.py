"""Paged prefill on FlashAttention-3."""

import math
from typing import Any

import torch
from flash_attn_interface import flash_attn_with_kvcache, get_scheduler_metadata
from torch import Tensor

from fibench.catalog.attention.tables import sequence_lengths


def plan_prefill(
    q: Tensor,
    k_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    qo_indptr: Tensor,
    kv_last_page_len: Tensor | None = None,
) -> dict[str, Any]:
    page_size, num_kv_heads, head_dim = k_cache.shape[1:]
    max_pages = int(kv_indptr.diff().max())
    entries = kv_indptr[:-1, None] + torch.arange(max_pages, device=q.device)
    shared: dict[str, Any] = {
        "cache_seqlens": sequence_lengths(kv_indptr, kv_last_page_len, page_size),
        "cu_seqlens_q": qo_indptr,
        "max_seqlen_q": int(qo_indptr.diff().max()),
        "causal": True,
    }
    schedule = get_scheduler_metadata(
        batch_size=len(kv_indptr) - 1,
        # The kernel takes this from the page table's width, and must choose the same splits.
        max_seqlen_k=max_pages * page_size,
        num_heads_q=q.shape[1],
        num_heads_kv=num_kv_heads,
        headdim=head_dim,
        qkv_dtype=q.dtype,
        page_size=page_size,
        **shared,
    )
    page_table = kv_indices[entries.clamp(max=len(kv_indices) - 1)]
    return shared | {"page_table": page_table, "scheduler_metadata": schedule}


def run_prefill(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, sm_scale: float, plan: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    output, natural_lse, *_ = flash_attn_with_kvcache(
        q, k_cache, v_cache, softmax_scale=sm_scale, return_softmax_lse=True, **plan
    )
    # Writing to `out` changes the base and undoes FlashAttention's [head, row] in one kernel.
    lse = natural_lse.new_empty(q.shape[:2])
    return output, torch.mul(natural_lse.T, 1 / math.log(2), out=lse)
