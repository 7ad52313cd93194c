"""RMSNorm in Triton. The benchmarks vary its constants to make kernels that compile apart."""

import torch
import triton
import triton.language as tl

VARIANT = 0


@triton.jit
def rmsnorm(x, weight, y, WIDTH: tl.constexpr, EPSILON: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * WIDTH + columns).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + EPSILON)
    result = row * scale * tl.load(weight + columns).to(tl.float32)
    tl.store(y + tl.program_id(0) * WIDTH + columns, result.to(y.dtype.element_ty))


def run(hidden_states, weight):
    output = torch.empty_like(hidden_states)
    rmsnorm[(len(output),)](
        *(hidden_states, weight, output, 4096, 1e-5 + VARIANT * 1e-12),
        num_warps=2 << VARIANT % 4,
    )
    return output
