"""The interface of FlashInfer's MLA wrapper, before and after 0.7, on the CPU."""

import math
from functools import partialmethod
from types import ModuleType, SimpleNamespace

import torch


class SeparateWrapper:
    """As in 0.6: every tensor is an argument of its own."""

    def __init__(self, workspace):
        self._backend, self._use_cuda_graph = "fa2", False

    def plan(
        self, qo_indptr, kv_indptr, kv_indices, kv_len_arr, *, page_size, causal, sm_scale, **_
    ):
        self._qo_indptr_buf, self._kv_indptr_buf = qo_indptr, kv_indptr
        self._kv_indices_buf, self._kv_len_arr_buf = kv_indices, kv_len_arr
        self._page_size, self._causal, self._sm_scale = page_size, causal, sm_scale
        self._plan_info = object()

    def run(self, q_nope, q_pe, ckv_cache, kpe_cache, out=None, return_lse=False):
        return self._decode(q_nope, q_pe, ckv_cache, kpe_cache, return_lse)

    def _decode(self, q_nope, q_pe, ckv_cache, kpe_cache, return_lse):
        outputs, lses = [], []
        pages = self._kv_indices_buf.long().split(self._kv_indptr_buf.diff().tolist())
        for nope, pe, own, length in zip(q_nope, q_pe, pages, self._kv_len_arr_buf, strict=True):
            ckv, kpe = (
                cache[own].flatten(0, 1)[:length].float() for cache in (ckv_cache, kpe_cache)
            )
            scores = (nope.float() @ ckv.T + pe.float() @ kpe.T) * self._sm_scale
            outputs.append(scores.softmax(-1) @ ckv)
            lses.append(scores.logsumexp(-1) / math.log(2))
        output = torch.stack(outputs).to(q_nope.dtype)
        return (output, torch.stack(lses)) if return_lse else output


class GroupedWrapper(SeparateWrapper):
    """As in 0.7, without the forms that it deprecates."""

    def plan(self, *, metadata, head_dim_ckv, lse_mode="none", output_dtype=None, **options):
        super().plan(*metadata, **options)
        dtype = output_dtype or options["q_data_type"]
        self._input_contract = SimpleNamespace(output_dtype=dtype, lse_mode=lse_mode)
        self._head_dim_ckv = head_dim_ckv

    def run(self, *, query, kv_cache, return_lse=False):
        assert self._input_contract.lse_mode == ("base2" if return_lse else "none")
        return self._decode(*self._split(query), *self._split(kv_cache), return_lse)

    def _split(self, value):
        if isinstance(value, torch.Tensor):
            return value[..., : self._head_dim_ckv], value[..., self._head_dim_ckv :]
        return next((part for part in value if isinstance(part, tuple)), value)


def modules(*, is_grouped):
    """Entries for `sys.modules`. Its other adapted functions exist, and do nothing."""
    wrapper = GroupedWrapper if is_grouped else SeparateWrapper
    mla = SimpleNamespace(BatchMLAPagedAttentionWrapper=wrapper)
    if is_grouped:
        mla.MLAPlanMetadata = SimpleNamespace(csr=_csr)
    norms = {"rmsnorm": lambda *_, **__: None, "fused_add_rmsnorm": lambda *_: None}
    methods = {"run": _nothing, "run_return_lse": partialmethod(_nothing, return_lse=True)}
    kinds = ("DecodeWithPaged", "PrefillWithPaged", "PrefillWithRagged")
    others = {f"Batch{kind}KVCacheWrapper": type(kind, (), methods) for kind in kinds}
    contents = {
        "flashinfer": {"mla": mla, "BatchMLAPagedAttentionWrapper": wrapper, **norms, **others},
        "flashinfer.norm": norms,
        "flashinfer.utils": {"_unpack_paged_kv_cache": lambda cache, _: cache},
    }
    made = {name: ModuleType(name) for name in contents}
    for name, module in made.items():
        vars(module).update(contents[name])
    return made


def _nothing(*_, **__):
    return None


def _csr(qo_indptr, kv_indptr, kv_indices, kv_len_arr):
    return qo_indptr, kv_indptr, kv_indices, kv_len_arr
