import torch
from torch import Tensor


def rotate(q: Tensor, k: Tensor, cos_sin_cache: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos_sin_cache[positions, None].chunk(2, dim=-1)
    half = cos.shape[-1]

    def rotated(heads: Tensor) -> Tensor:
        x, y, rest = heads.float().tensor_split([half, 2 * half], dim=-1)
        return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], dim=-1).to(heads.dtype)

    return rotated(q), rotated(k)
