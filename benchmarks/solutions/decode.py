"""Paged decode on FlashInfer. It plans inside run(), since FlashInfer-Bench has no setup()."""

import flashinfer
import torch

wrappers = {}


def run(q, k_cache, v_cache, kv_indptr, kv_indices, sm_scale):
    if q.device not in wrappers:
        workspace = torch.empty(128 << 20, dtype=torch.uint8, device=q.device)
        wrappers[q.device] = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace)
    wrapper = wrappers[q.device]
    last_page_lengths = torch.ones(len(q), dtype=torch.int32, device=q.device)
    wrapper.plan(
        *(kv_indptr, kv_indices, last_page_lengths, 32, 8, 128, 1),
        q_data_type=q.dtype,
        sm_scale=sm_scale,
    )
    return wrapper.run(q, (k_cache, v_cache), return_lse=True)
