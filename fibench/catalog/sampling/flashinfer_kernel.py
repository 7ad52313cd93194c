import secrets

import flashinfer
import torch
from torch import Tensor

# More random numbers than a row's rounds of rejection use.
NUMBERS_PER_CALL = 256


def random_state(probs: Tensor) -> dict[str, Tensor]:
    """As tensors, since a CUDA graph would replay plain numbers, and so the same draws."""
    seed = probs.new_full((1,), secrets.randbits(62), dtype=torch.int64)
    return {"seed": seed, "offset": torch.zeros_like(seed)}


def sample(
    probs: Tensor, plan: dict[str, Tensor], top_k: Tensor | None = None, top_p: Tensor | None = None
) -> Tensor:
    plan["offset"].add_(NUMBERS_PER_CALL)
    tokens: Tensor
    if top_p is None:
        tokens = flashinfer.sampling.top_k_sampling_from_probs(probs, top_k, **plan)
    elif top_k is None:
        tokens = flashinfer.sampling.top_p_sampling_from_probs(probs, top_p, **plan)
    else:
        tokens = flashinfer.sampling.top_k_top_p_sampling_from_probs(probs, top_k, top_p, **plan)
    return tokens.long()
