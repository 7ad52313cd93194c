"""FlashInfer's attention wrappers: planned once, then run. Their `lse` is base 2 already."""

from typing import Any

import flashinfer
import torch
from torch import Tensor

from fibench.catalog.attention.tables import last_page_lengths, query_offsets, sequence_lengths

# A prefill that is split along a long prefix needs just over 256 MiB.
WORKSPACE_BYTES = 512 << 20
# The decode kernel is compiled for these numbers of query heads to a KV head.
DECODE_GROUP_SIZES = (1, 2, 3, 4, 8)
# FlashInfer 0.7 groups the MLA wrapper's arguments, and is to drop the separate ones of 0.6.
GROUPS_MLA_ARGUMENTS = hasattr(flashinfer.mla, "MLAPlanMetadata")


def new_workspace(like: Tensor) -> Tensor:
    return like.new_empty(WORKSPACE_BYTES, dtype=torch.uint8)


def plan_decode(
    q: Tensor,
    k_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    sm_scale: float,
    kv_last_page_len: Tensor | None = None,
) -> Any:
    _, page_size, num_kv_heads, head_dim = k_cache.shape
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        new_workspace(q), use_tensor_cores=q.shape[1] // num_kv_heads not in DECODE_GROUP_SIZES
    )
    wrapper.plan(
        kv_indptr,
        kv_indices,
        last_page_lengths(kv_indptr, kv_last_page_len),
        q.shape[1],
        num_kv_heads,
        head_dim,
        page_size,
        q_data_type=q.dtype,
        sm_scale=sm_scale,
    )
    return wrapper


def plan_paged_prefill(
    q: Tensor,
    k_cache: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    sm_scale: float,
    kv_last_page_len: Tensor | None = None,
) -> Any:
    _, page_size, num_kv_heads, head_dim = k_cache.shape
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(new_workspace(q), backend="fa2")
    tables = (qo_indptr, kv_indptr, kv_indices, last_page_lengths(kv_indptr, kv_last_page_len))
    sizes = (q.shape[1], num_kv_heads, head_dim, page_size)
    wrapper.plan(*tables, *sizes, causal=True, sm_scale=sm_scale, q_data_type=q.dtype)
    return wrapper


def run_paged(q: Tensor, k_cache: Tensor, v_cache: Tensor, plan: Any) -> Any:
    return plan.run(q, (k_cache, v_cache), return_lse=True)


def plan_ragged(q: Tensor, v: Tensor, qo_indptr: Tensor, kv_indptr: Tensor, sm_scale: float) -> Any:
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(new_workspace(q), backend="fa2")
    sizes = (q.shape[1], v.shape[1], q.shape[2], v.shape[2])
    wrapper.plan(qo_indptr, kv_indptr, *sizes, causal=True, sm_scale=sm_scale, q_data_type=q.dtype)
    return wrapper


def run_ragged(q: Tensor, k: Tensor, v: Tensor, plan: Any) -> Any:
    return plan.run(q, k, v, return_lse=True)


def plan_latent(
    q_pe: Tensor,
    ckv_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    sm_scale: float,
    qo_indptr: Tensor | None = None,
    kv_last_page_len: Tensor | None = None,
) -> Any:
    _, page_size, head_dim_ckv = ckv_cache.shape
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(new_workspace(q_pe))
    tables = {
        "qo_indptr": query_offsets(kv_indptr, qo_indptr),
        "kv_indptr": kv_indptr,
        "kv_indices": kv_indices,
        "kv_len_arr": sequence_lengths(kv_indptr, kv_last_page_len, page_size),
    }
    layout: dict[str, Any] = tables
    if GROUPS_MLA_ARGUMENTS:
        layout = {
            "metadata": flashinfer.mla.MLAPlanMetadata.csr(**tables),
            "query_layout": "split",
            "kv_cache_layout": "split",
            "lse_mode": "base2",
        }
    wrapper.plan(
        **layout,
        num_heads=q_pe.shape[1],
        head_dim_ckv=head_dim_ckv,
        head_dim_kpe=q_pe.shape[2],
        page_size=page_size,
        causal=qo_indptr is not None,
        sm_scale=sm_scale,
        q_data_type=q_pe.dtype,
        kv_data_type=ckv_cache.dtype,
    )
    return wrapper


def run_latent(
    q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor, plan: Any
) -> Any:
    if GROUPS_MLA_ARGUMENTS:
        return plan.run(query=(q_nope, q_pe), kv_cache=(ckv_cache, kpe_cache), return_lse=True)
    return plan.run(q_nope, q_pe, ckv_cache, kpe_cache, return_lse=True)
