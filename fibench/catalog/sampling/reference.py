import torch
from torch import Tensor


def sample(probs: Tensor, top_k: Tensor | None = None, top_p: Tensor | None = None) -> Tensor:
    weights, tokens = probs.sort(descending=True)
    ranks = torch.arange(probs.shape[1], device=probs.device)
    if top_k is not None:
        weights = weights * ((ranks < top_k[:, None]) | (top_k[:, None] <= 0))
    if top_p is not None:
        ends = weights.cumsum(1)
        weights = weights * ((ends - weights < top_p[:, None] * ends[:, -1:]) | (ranks == 0))
    return tokens.gather(1, torch.multinomial(weights, 1))[:, 0]
