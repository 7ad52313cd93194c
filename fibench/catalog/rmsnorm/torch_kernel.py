import torch
from torch import Tensor


def rms_norm(
    hidden_states: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> Tensor:
    rows = hidden_states if residual is None else hidden_states + residual
    return torch.nn.functional.rms_norm(rows, weight.shape, weight, eps)
