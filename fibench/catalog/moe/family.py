"""Mixtures of SwiGLU experts in FP8, routing included."""

import re
from dataclasses import replace

from fibench.catalog.family import (
    Constants,
    Family,
    Kernel,
    Requirement,
    Signature,
    along,
    at_most,
    multiple_of,
    scalar,
    tensor,
)
from fibench.schema import Definition, TensorSpec

_BLOCK = 128
_FP8 = "float8_e4m3fn"
_TOKEN_COUNTS = (7, 16, 32, 57, 80, 901, 11948)
_OUTPUT = {"output": tensor("bfloat16", "seq_len hidden_size", "The local experts' weighted sum.")}
_BIAS = {"routing_bias": tensor("bfloat16", "num_experts", "Added to scores only to choose.")}
_TENSORS = {
    "hidden_states": tensor(_FP8, "seq_len hidden_size", "The tokens."),
    "gemm1_weights": tensor(
        _FP8, "num_local_experts gemm1_out_size hidden_size", "The up rows, then the gate rows."
    ),
    "gemm2_weights": tensor(
        _FP8, "num_local_experts hidden_size intermediate_size", "The down projection."
    ),
}
_SCALE_AXES = {
    "hidden_states": "num_hidden_blocks seq_len",
    "gemm1_weights": "num_local_experts num_gemm1_out_blocks num_hidden_blocks",
    "gemm2_weights": "num_local_experts num_hidden_blocks num_intermediate_blocks",
}


def _logits(dtype: str, experts: str) -> dict[str, TensorSpec]:
    return {"routing_logits": tensor(dtype, f"seq_len {experts}", "The router's output.")}


def _block_scaled(
    constants: Constants, first: dict[str, TensorSpec], last: dict[str, TensorSpec]
) -> Signature:
    inputs = dict(first)
    for name, spec in _TENSORS.items():
        scale = tensor("float32", _SCALE_AXES[name], f"Multiplies each block of {name}.")
        inputs |= {name: spec, f"{name}_scale": scale}
    intermediate = constants["intermediate_size"]
    derived = {
        "gemm1_out_size": 2 * intermediate,
        "num_hidden_blocks": constants["hidden_size"] // _BLOCK,
        "num_intermediate_blocks": intermediate // _BLOCK,
        "num_gemm1_out_blocks": 2 * intermediate // _BLOCK,
        "top_k": constants["top_k"],
    }
    return Signature(inputs | last, _OUTPUT, derived_axes=derived)


def _trtllm_signatures() -> list[Signature]:
    """The public definitions with one scale an expert, or with float32 weights meant for FP4."""
    scales = {
        f"output{name}_scalar": tensor("float32", "num_experts", "One for each expert.")
        for name in ("1_scales", "1_scales_gate", "2_scales")
    }
    logits = _logits("bfloat16", "num_experts")
    packed = {"topk_ids": tensor("int32", "seq_len top_k", "An expert, then a bfloat16 weight.")}
    extras = (logits, logits | _BIAS, packed, logits | scales, logits | _BIAS | scales)
    return [Signature(_TENSORS | extra, _OUTPUT) for extra in extras]


def _routing_constants(definition: Definition) -> Constants | None:
    """Public definitions state their groups, and some their top-k, only in their names."""
    found = re.search(r"topk(\d+)(?:_ng(\d+)_kg(\d+))?", definition.name)
    top_k, n_group, topk_group = (int(text or 0) for text in (found.groups() if found else [0] * 3))
    if "top_k" in definition.axes:
        top_k = definition.axes["top_k"].value or top_k
    if "local_expert_offset" in definition.inputs:
        constants = {"top_k": top_k, "n_group": n_group, "topk_group": topk_group}
    else:
        constants = {"top_k": top_k}
    return constants if all(constants.values()) else None


def _fit_groups(constants: Constants) -> bool:
    group_size = constants["num_experts"] // constants["n_group"]
    return bool(group_size >= 2 and constants["top_k"] <= group_size * constants["topk_group"])


_EXPERTS = Kernel(
    "torch",
    "Plain torch, an expert at a time, in float32.",
    "reference:mix_experts",
    steps={"routes": "routing:route"},
)
_BLOCKS = f"A scale covers {_BLOCK} elements of a token, or {_BLOCK} by {_BLOCK} weights."
_SIZES = "e{num_local_experts}_h{hidden_size}_i{intermediate_size}"
_WHOLE_BLOCKS = [multiple_of("hidden_size", _BLOCK), multiple_of("intermediate_size", _BLOCK)]

_RENORMALISED = Family(
    name="moe_fp8_renorm",
    op_type="moe",
    description="Each token goes to the {top_k} experts of highest logit, weighted by the softmax "
    f"of those logits. {_BLOCKS}",
    name_pattern="moe_fp8_block_scale_renorm_topk{top_k}_" + _SIZES,
    constants={"top_k": 8, "num_local_experts": 128, "hidden_size": 2048, "intermediate_size": 768},
    signature=lambda constants: _block_scaled(
        constants, _logits("bfloat16", "num_local_experts"), {}
    ),
    cases=along("seq_len", 1, *_TOKEN_COUNTS),
    kernels=[_EXPERTS],
    hooks={"generate": "balanced_scales", "compare": "wrong_mixture", "cost": "mixture_cost"},
    rules={"input_scales": (1, 1)},
    other_signatures=_trtllm_signatures(),
    hook_constants=_routing_constants,
    requirements=[*_WHOLE_BLOCKS, at_most("top_k", "num_local_experts")],
)
_DEEPSEEK = replace(
    _RENORMALISED,
    name="moe_fp8_ds_routing",
    description="An expert's score is its logit's sigmoid. With the bias added, the {topk_group} "
    "of {n_group} groups whose two best scores add up highest are kept, and of those the {top_k} "
    "best experts. Their weights are their scores without the bias, scaled to add up to "
    f"routed_scaling_factor. {_BLOCKS}",
    name_pattern="moe_fp8_block_scale_ds_routing_topk{top_k}_ng{n_group}_kg{topk_group}_" + _SIZES,
    constants={
        "top_k": 8,
        "n_group": 8,
        "topk_group": 4,
        "num_experts": 256,
        "num_local_experts": 32,
        "hidden_size": 7168,
        "intermediate_size": 2048,
    },
    signature=lambda constants: _block_scaled(
        constants,
        _logits("float32", "num_experts") | _BIAS,
        {
            "local_expert_offset": scalar("int32", "The first expert that this GPU holds."),
            "routed_scaling_factor": scalar("float32", "What a token's weights add up to."),
        },
    ),
    cases=lambda constants: [
        {
            "seq_len": count,
            "local_expert_offset": constants["num_experts"] - constants["num_local_experts"],
            "routed_scaling_factor": 2.5,
        }
        for count in _TOKEN_COUNTS
    ],
    other_signatures=(),
    requirements=[
        *_WHOLE_BLOCKS,
        at_most("num_local_experts", "num_experts"),
        multiple_of("num_experts", "n_group"),
        at_most("topk_group", "n_group"),
        Requirement("a group needs 2 experts, and the kept groups need top_k", _fit_groups),
    ],
)
FAMILIES = (_DEEPSEEK, _RENORMALISED)
