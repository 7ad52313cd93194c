import flashinfer
import torch
from torch import Tensor


def plan_append(k_cache: Tensor, slots: Tensor) -> dict[str, Tensor]:
    """The whole pool stands as one sequence, in which a token's position is its slot."""
    num_pages, page_size = k_cache.shape[:2]
    return {
        "batch_indices": torch.zeros_like(slots),
        "kv_indices": torch.arange(num_pages, dtype=slots.dtype, device=slots.device),
        "kv_indptr": torch.arange(2, dtype=slots.dtype, device=slots.device) * num_pages,
        "kv_last_page_len": slots.new_full((1,), page_size),
    }


def append(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, plan: dict[str, Tensor]
) -> None:
    flashinfer.append_paged_kv_cache(
        k, v, positions=slots, paged_kv_cache=(k_cache, v_cache), **plan
    )
