import torch
from torch import Tensor


def linear(A: Tensor, B: Tensor) -> Tensor:
    return torch.nn.functional.linear(A, B)
