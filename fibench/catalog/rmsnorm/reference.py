from torch import Tensor


def normalise(
    hidden_states: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> Tensor:
    rows = hidden_states.float() if residual is None else hidden_states.float() + residual
    scale = (rows.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (rows * scale * weight).to(hidden_states.dtype)
