"""Attention over paged and ragged keys: grouped-query (GQA) and multi-head latent (MLA)."""

from dataclasses import replace
from functools import partial

from fibench.catalog.attention import workloads
from fibench.catalog.family import (
    Constants,
    Family,
    Kernel,
    Signature,
    multiple_of,
    scalar,
    table,
    tensor,
)
from fibench.schema import TensorSpec

SM_SCALE = {"sm_scale": scalar("float32", "Multiplies the scores before the softmax.")}
_QO_INDPTR = {"qo_indptr": table("len_indptr", "Where each sequence's queries start.")}
_QUERY_TOTAL = "total_q == qo_indptr[-1].item()"
_HOOKS = {"generate": "valid_tables", "cost": "attention_cost"}


def attention_outputs(rows: str, value_dim: str) -> dict[str, TensorSpec]:
    return {
        "output": tensor(
            "bfloat16", f"{rows} num_qo_heads {value_dim}", "0 for a query that sees no key."
        ),
        "lse": tensor(
            "float32",
            f"{rows} num_qo_heads",
            "The base-2 logarithm of the softmax's denominator; -inf for a query that sees no key.",
        ),
    }


def latent_inputs(rows: str) -> dict[str, TensorSpec]:
    return {
        "q_nope": tensor("bfloat16", f"{rows} num_qo_heads head_dim_ckv", "Queries, latent part."),
        "q_pe": tensor("bfloat16", f"{rows} num_qo_heads head_dim_kpe", "Queries, rotary part."),
        "ckv_cache": tensor(
            "bfloat16", "num_pages page_size head_dim_ckv", "Latents: both keys and values."
        ),
        "kpe_cache": tensor("bfloat16", "num_pages page_size head_dim_kpe", "Keys, rotary part."),
    }


def _grouped_inputs(rows: str) -> dict[str, TensorSpec]:
    cache = "num_pages page_size num_kv_heads head_dim"
    return {
        "q": tensor("bfloat16", f"{rows} num_qo_heads head_dim", "Queries."),
        "k_cache": tensor("bfloat16", cache, "Keys."),
        "v_cache": tensor("bfloat16", cache, "Values."),
    }


def _paged(constants: Constants, *, latent: bool, prefill: bool) -> Signature:
    rows = "total_q" if prefill else "batch_size"
    inputs = (latent_inputs if latent else _grouped_inputs)(rows) | (_QO_INDPTR if prefill else {})
    inputs |= {
        "kv_indptr": table("len_indptr", "Where each sequence's ids start."),
        "kv_indices": table("num_kv_indices", "Page ids, in token order."),
    }
    if constants["page_size"] > 1:
        # Most public GQA prefill definitions declare one entry too many. It is never read.
        axis = "len_indptr" if prefill and not latent else "batch_size"
        inputs["kv_last_page_len"] = table(axis, "How many tokens each sequence's last page holds.")
    return Signature(
        inputs | SM_SCALE,
        attention_outputs(rows, "head_dim_ckv" if latent else "head_dim"),
        [
            _QUERY_TOTAL if prefill else "len_indptr == batch_size + 1",
            "num_kv_indices == kv_indptr[-1].item()",
        ],
    )


def _ragged(constants: Constants, *, key_dim: str, value_dim: str) -> Signature:
    inputs = {
        "q": tensor("bfloat16", f"total_q num_qo_heads {key_dim}", "Queries."),
        "k": tensor("bfloat16", f"total_kv num_kv_heads {key_dim}", "Keys."),
        "v": tensor("bfloat16", f"total_kv num_kv_heads {value_dim}", "Values."),
        **_QO_INDPTR,
        "kv_indptr": table("len_indptr", "Where each one's keys start."),
    }
    constraints = [_QUERY_TOTAL, "total_kv == kv_indptr[-1].item()"]
    return Signature(inputs | SM_SCALE, attention_outputs("total_q", value_dim), constraints)


def _flashinfer(wrapper: str, setup: str, run: str) -> Kernel:
    description = f"FlashInfer's {wrapper} wrapper, planned in setup()."
    return Kernel("flashinfer", description, f"flashinfer_kernels:{run}", setup)


_TILED = "Plain torch on padded tiles, which setup() lays out."
_TORCH_PAGED, _TORCH_RAGGED, _TORCH_LATENT = (
    Kernel("torch", _TILED, f"reference:attend_{layout}", "plan_tiles")
    for layout in ("paged", "ragged", "latent")
)
_CAUSAL = "The queries are a sequence's last tokens, and each sees the keys up to its own."
_LATENT_PATTERN = "h{num_qo_heads}_ckv{head_dim_ckv}_kpe{head_dim_kpe}_ps{page_size}"
_GROUPED_PATTERN = "h{num_qo_heads}_kv{num_kv_heads}_d{head_dim}"

_GQA_DECODE = Family(
    name="gqa_paged_decode",
    op_type="gqa_paged",
    description="Grouped-query attention of one new token a sequence over a paged KV cache.",
    name_pattern="gqa_paged_decode_" + _GROUPED_PATTERN + "_ps{page_size}",
    constants={"num_qo_heads": 32, "num_kv_heads": 8, "head_dim": 128, "page_size": 1},
    signature=partial(_paged, latent=False, prefill=False),
    cases=workloads.gqa_decode,
    kernels=[
        _flashinfer("decode", "plan_decode", "run_paged"),
        Kernel(
            "triton",
            "Split-KV decoding in one launch, with the splits planned in setup().",
            "triton_decode:decode",
            "plan_splits",
        ),
        _TORCH_PAGED,
    ],
    hooks=_HOOKS,
    other_signatures=[_paged({"page_size": 64}, latent=False, prefill=False)],
    requirements=[multiple_of("num_qo_heads", "num_kv_heads")],
)
_GQA_PREFILL = replace(
    _GQA_DECODE,
    name="gqa_paged_prefill",
    description=f"Grouped-query attention over a paged KV cache. {_CAUSAL}",
    name_pattern="gqa_paged_prefill_causal_" + _GROUPED_PATTERN + "_ps{page_size}",
    constants={"num_qo_heads": 16, "num_kv_heads": 1, "head_dim": 128, "page_size": 64},
    signature=partial(_paged, latent=False, prefill=True),
    other_signatures=[_paged({"page_size": 1}, latent=False, prefill=True)],
    cases=workloads.paged_prefill,
    kernels=[
        _flashinfer("paged prefill", "plan_paged_prefill", "run_paged"),
        Kernel(
            "fa3",
            "FlashAttention-3, with its page table and schedule made in setup().",
            "fa3_prefill:run_prefill",
            "plan_prefill",
        ),
        _TORCH_PAGED,
    ],
)
_GQA_RAGGED = Family(
    name="gqa_ragged_prefill",
    op_type="gqa_ragged",
    description=f"Grouped-query attention over sequences laid end to end. {_CAUSAL}",
    name_pattern="gqa_ragged_prefill_causal_" + _GROUPED_PATTERN,
    constants={"num_qo_heads": 32, "num_kv_heads": 8, "head_dim": 128},
    signature=partial(_ragged, key_dim="head_dim", value_dim="head_dim"),
    cases=workloads.ragged_prefill,
    kernels=[_flashinfer("ragged prefill", "plan_ragged", "run_ragged"), _TORCH_RAGGED],
    hooks=_HOOKS,
    requirements=_GQA_DECODE.requirements,
)
_MLA_DECODE = Family(
    name="mla_paged_decode",
    op_type="mla_paged",
    description="Multi-head latent attention of one new token a sequence over a paged cache.",
    name_pattern="mla_paged_decode_" + _LATENT_PATTERN,
    constants={"num_qo_heads": 16, "head_dim_ckv": 512, "head_dim_kpe": 64, "page_size": 1},
    signature=partial(_paged, latent=True, prefill=False),
    cases=workloads.mla_decode,
    kernels=[_flashinfer("MLA", "plan_latent", "run_latent"), _TORCH_LATENT],
    hooks=_HOOKS,
    other_signatures=[_paged({"page_size": 64}, latent=True, prefill=False)],
)
_MLA_PREFILL = replace(
    _MLA_DECODE,
    name="mla_paged_prefill",
    description=f"Multi-head latent attention over a paged cache. {_CAUSAL}",
    name_pattern="mla_paged_prefill_causal_" + _LATENT_PATTERN,
    signature=partial(_paged, latent=True, prefill=True),
    other_signatures=[_paged({"page_size": 64}, latent=True, prefill=True)],
    cases=workloads.paged_prefill,
)
_MLA_RAGGED = replace(
    _GQA_RAGGED,
    name="mla_ragged_prefill",
    op_type="mla_ragged",
    description=f"Latent attention with keys and values expanded for each head. {_CAUSAL}",
    name_pattern="mla_ragged_prefill_causal_h{num_qo_heads}_qk{qk_dim}_vo{vo_dim}",
    constants={"num_qo_heads": 16, "qk_dim": 192, "vo_dim": 128},
    signature=lambda constants: replace(
        _ragged(constants, key_dim="qk_dim", value_dim="vo_dim"),
        derived_axes={"num_kv_heads": constants["num_qo_heads"]},
    ),
    kernels=[_TORCH_RAGGED],
    requirements=(),
)
FAMILIES = (_GQA_DECODE, _GQA_PREFILL, _GQA_RAGGED, _MLA_DECODE, _MLA_PREFILL, _MLA_RAGGED)
