"""Reading page tables."""

import torch
from torch import Tensor


def last_page_lengths(kv_indptr: Tensor, kv_last_page_len: Tensor | None) -> Tensor:
    """One for each sequence. Pages of one token come with no lengths."""
    if kv_last_page_len is None:
        return torch.ones_like(kv_indptr[1:])
    return kv_last_page_len[: len(kv_indptr) - 1]


def sequence_lengths(kv_indptr: Tensor, kv_last_page_len: Tensor | None, page_size: int) -> Tensor:
    full_pages = kv_indptr.diff() - 1
    return (full_pages * page_size + last_page_lengths(kv_indptr, kv_last_page_len)).clamp(min=0)


def query_offsets(kv_indptr: Tensor, qo_indptr: Tensor | None) -> Tensor:
    """In decoding, where there is no `qo_indptr`, each sequence has one query."""
    if qo_indptr is None:
        return torch.arange(len(kv_indptr), dtype=kv_indptr.dtype, device=kv_indptr.device)
    return qo_indptr
