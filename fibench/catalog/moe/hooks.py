"""Rules for the block-scaled families, and for the public per-tensor FP8 and FP4 definitions."""

import math

import torch

from fibench.catalog.hook_tools import Cost, Values, log_uniform, normal, uniform
from fibench.catalog.moe.routing import Routes, route
from fibench.check.compare import mismatch

# Scores this close are tied: a GPU's fast sigmoid errs by half as much.
TIE = 5e-4
# Rounding the activations between the two products to FP8 costs a token about 0.03.
TOKEN_ERROR = 0.08
# That rounding averages out, so the output's overall size is held much closer.
GAIN_ERROR = 0.02


def balanced_scales(inputs: Values, fresh: set[str], generator: torch.Generator) -> Values:
    """Positive scales that keep activations near 1, where SwiGLU is curved and FP8 has range."""
    hidden, intermediate = inputs["gemm2_weights"].shape[1:]
    depths = {
        "hidden_states_scale": 1,
        "gemm1_weights_scale": hidden,
        "gemm2_weights_scale": intermediate,
        "output1_scales_scalar": hidden,
        "output1_scales_gate_scalar": hidden,
        "output2_scales_scalar": intermediate,
    }
    drawn = {
        name: log_uniform(generator, 0.5, 2, *inputs[name].shape) / math.sqrt(depths[name])
        for name in depths
        if name in fresh
    }
    if "routing_bias" in fresh:
        drawn["routing_bias"] = 0.02 * normal(generator, *inputs["routing_bias"].shape)
    for name in ("gemm1_weights", "gemm2_weights"):
        if name in fresh and inputs[name].dtype == torch.float32:
            # Values that MXFP4 holds exactly, so that a kernel loses nothing by packing them.
            unit = 2.0 ** -round(math.log2(1.5 * math.sqrt(inputs[name].shape[-1])))
            drawn[name] = inputs[name].mul_(1.5).round_().clamp_(-4, 4).mul_(unit)
    if "topk_ids" in fresh:
        rows, top_k = inputs["topk_ids"].shape
        experts = uniform(generator, rows, len(inputs["gemm1_weights"])).topk(top_k).indices
        weights = (normal(generator, rows, top_k).sigmoid() / top_k).bfloat16()
        drawn["topk_ids"] = experts << 16 | weights.view(torch.int16)
    return drawn


def routes_of(inputs: Values, top_k: int, n_group: int, topk_group: int) -> Routes:
    """The choice of experts and its margin. The weights are not those of every definition."""
    if "topk_ids" in inputs:
        ones = torch.ones_like(inputs["topk_ids"], dtype=torch.float32)
        return Routes(inputs["topk_ids"] >> 16, ones, ones[:, 0])
    # The definitions for Llama 4 take a bias and ignore it.
    bias = inputs["routing_bias"] if "local_expert_offset" in inputs else None
    return route(inputs["routing_logits"], top_k, bias, n_group, topk_group)


def wrong_mixture(
    inputs: Values,
    outputs: Values,
    expected: Values,
    top_k: int,
    n_group: int = 1,
    topk_group: int = 1,
) -> str | None:
    """Every token is checked, but for those whose choice of experts is a tie."""
    if not outputs["output"].isfinite().all():
        return "output: some elements are not finite"
    tied = (routes_of(inputs, top_k, n_group, topk_group).margin < TIE)[:, None]
    actual, wanted = (values["output"].masked_fill(tied, 0) for values in (outputs, expected))
    if inputs["hidden_states"].itemsize > 1:
        return mismatch("output", actual, wanted, "bfloat16")
    actual, wanted = actual.float(), wanted.float()
    errors, sizes = (actual - wanted).norm(dim=1), wanted.norm(dim=1)
    if off := (errors > TOKEN_ERROR * sizes).nonzero()[:, 0].tolist():
        return (
            f"output: {len(off):,} of {len(sizes):,} tokens are off. Token {off[0]} has a relative "
            f"L2 error of {float(errors[off[0]] / sizes[off[0]]):.3g}, over {TOKEN_ERROR}"
        )
    # Few tokens and narrow experts leave some noise in the gain.
    roundings = max(int(sizes.count_nonzero()), 1) * inputs["gemm2_weights"].shape[2]
    limit = GAIN_ERROR + 0.25 / math.sqrt(roundings)
    gain = float((actual * wanted).sum() / sizes.square().sum()) if sizes.any() else 1
    if abs(gain - 1) > limit:
        return (
            f"output: it is {gain:.3f} times the reference's, and must be within {limit:.3f} of 1"
        )
    return None


def mixture_cost(inputs: Values, top_k: int, n_group: int = 1, topk_group: int = 1) -> Cost:
    first, tokens = inputs["gemm1_weights"], inputs["hidden_states"]
    experts = routes_of(inputs, top_k, n_group, topk_group).experts
    experts = experts - inputs.get("local_expert_offset", 0)
    is_local = (experts >= 0) & (experts < len(first))
    weights = first.shape[1:].numel() + inputs["gemm2_weights"].shape[1:].numel()
    # float32 weights stand for FP4 ones, which setup() may pack two to a byte.
    read = len(experts[is_local].unique()) * weights // (2 if first.dtype == torch.float32 else 1)
    read += int(is_local.any(1).sum()) * tokens[:1].nbytes
    return {"flops": 2 * int(is_local.sum()) * weights, "bytes": read + 2 * tokens.numel()}
