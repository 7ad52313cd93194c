"""MLA prefill on FlashInfer. It plans inside run(), since FlashInfer-Bench has no setup()."""

import flashinfer
import torch

wrappers = {}


def run(q_nope, q_pe, ckv_cache, kpe_cache, qo_indptr, kv_indptr, kv_indices, sm_scale):
    if q_pe.device not in wrappers:
        workspace = torch.empty(128 << 20, dtype=torch.uint8, device=q_pe.device)
        wrappers[q_pe.device] = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace)
    wrapper = wrappers[q_pe.device]
    wrapper.plan(
        *(qo_indptr, kv_indptr, kv_indices, kv_indptr.diff(), 16, 512, 64, 1),
        causal=True,
        sm_scale=sm_scale,
        q_data_type=q_pe.dtype,
        kv_data_type=q_pe.dtype,
    )
    return wrapper.run(q_nope, q_pe, ckv_cache, kpe_cache, return_lse=True)
