import torch
from torch import Tensor

from fibench.catalog.moe.routing import Routes


def dequantise(values: Tensor, scales: Tensor) -> Tensor:
    """Each scale covers an equal block of the matrix."""
    (rows, columns), (down, across) = values.shape, scales.shape
    blocks = values.float().view(down, rows // max(down, 1), across, columns // across)
    return blocks.mul_(scales[:, None, :, None]).view(values.shape)


def mix_experts(
    hidden_states: Tensor,
    hidden_states_scale: Tensor,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    routes: Routes,
    local_expert_offset: int = 0,
) -> Tensor:
    tokens = dequantise(hidden_states, hidden_states_scale.T)
    output = torch.zeros_like(tokens)
    experts, order = (routes.experts.flatten() - local_expert_offset).sort()
    local = torch.arange(len(gemm1_weights) + 1, device=tokens.device)
    bounds = torch.searchsorted(experts, local).tolist()
    for expert, choices in enumerate(order.tensor_split(bounds)[1:-1]):
        if len(choices):
            rows = choices // routes.experts.shape[1]
            first = dequantise(gemm1_weights[expert], gemm1_weights_scale[expert])
            second = dequantise(gemm2_weights[expert], gemm2_weights_scale[expert])
            up, gate = (tokens[rows] @ first.T).chunk(2, dim=1)
            activations = (
                torch.nn.functional.silu(gate) * up * routes.weights.take(choices)[:, None]
            )
            output.index_add_(0, rows, activations @ second.T)
    return output.bfloat16()
