from torch import Tensor


def product(A: Tensor, B: Tensor) -> Tensor:
    return (A.float() @ B.float().T).to(A.dtype)
