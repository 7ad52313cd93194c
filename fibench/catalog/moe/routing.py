import math
from typing import NamedTuple

import torch
from torch import Tensor


class Routes(NamedTuple):
    experts: Tensor
    weights: Tensor
    margin: Tensor
    """How far each token's scores are from making another choice."""


def best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest scores' indices, and the gap to the next score."""
    padded = torch.nn.functional.pad(scores, (0, 1), value=-math.inf)
    values, indices = padded.topk(count + 1)
    return indices[:, :-1], values[:, -2] - values[:, -1]


def route(
    routing_logits: Tensor,
    top_k: int,
    routing_bias: Tensor | None = None,
    n_group: int = 1,
    topk_group: int = 1,
    routed_scaling_factor: float = 1,
) -> Routes:
    logits = routing_logits.float()
    if routing_bias is None:
        experts, margin = best(logits, top_k)
        return Routes(experts, logits.gather(1, experts).softmax(1), margin)
    scores = logits.sigmoid()
    grouped = (scores + routing_bias).unflatten(1, (n_group, -1))
    groups, group_margin = best(grouped.topk(2).values.sum(-1), topk_group)
    penalties = grouped.new_full(grouped.shape[:2], -math.inf).scatter(1, groups, 0)
    experts, margin = best((grouped + penalties[..., None]).flatten(1), top_k)
    weights = scores.gather(1, experts)
    weights *= routed_scaling_factor / (weights.sum(1, keepdim=True) + 1e-20)
    return Routes(experts, weights, margin.minimum(group_margin))
