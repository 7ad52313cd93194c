import torch
import triton
import triton.language as tl
from torch import Tensor

# With few rows, latency rules, and each thread loads 16 bytes once. With many, bandwidth does.
FEW_ROWS = 256
ELEMENTS_PER_WARP_WITH_FEW_ROWS = 256
ELEMENTS_PER_WARP = 512


@triton.jit
def rms_norm_kernel(
    rows: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    elements = tl.program_id(0).to(tl.int64) * SIZE + columns
    row = tl.load(rows + elements, inside, 0.0).to(tl.float32)
    # Loaded before the sum, so that the waits for memory overlap.
    gain = tl.load(weight + columns, inside, 0.0)
    if residual is not None:
        row += tl.load(residual + elements, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / SIZE + EPS)
    tl.store(output + elements, row * scale * gain.to(tl.float32), inside)


def rms_norm(
    hidden_states: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> Tensor:
    count, size = hidden_states.shape
    block = triton.next_power_of_2(size)
    per_warp = ELEMENTS_PER_WARP_WITH_FEW_ROWS if count <= FEW_ROWS else ELEMENTS_PER_WARP
    output = torch.empty_like(hidden_states)
    warps = min(max(block // per_warp, 1), 16)
    rms_norm_kernel[(count,)](
        hidden_states, residual, weight, output, eps, size, block, num_warps=warps
    )
    return output
