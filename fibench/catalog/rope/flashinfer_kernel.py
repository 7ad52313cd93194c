import flashinfer
from torch import Tensor


def rotate(q: Tensor, k: Tensor, cos_sin_cache: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    q_out, k_out = flashinfer.rope.apply_rope_with_cos_sin_cache(
        positions, q.flatten(1), k.flatten(1), q.shape[-1], cos_sin_cache, is_neox=True
    )
    return q_out.view_as(q), k_out.view_as(k)
