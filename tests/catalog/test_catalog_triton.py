"""The Triton solutions without a GPU: run by Triton's interpreter, and compiled for an H100.

Both change Triton for a whole process, so each check runs this file as a script.
"""

import os
import subprocess
import sys
from itertools import accumulate
from types import SimpleNamespace

import pytest

from tests.support.manual import ROOT


def decode_inputs(lengths, heads, kv_heads, head_dim, page_size, dtype):
    import torch

    counts = [-(-length // page_size) for length in lengths]
    k_cache, v_cache = torch.randn(2, sum(counts) + 1, page_size, kv_heads, head_dim).to(dtype)
    tables = {
        "kv_indptr": torch.tensor([0, *accumulate(counts)]).int(),
        "kv_indices": torch.randperm(sum(counts)).int(),
        "kv_last_page_len": torch.tensor([(n - 1) % page_size + 1 for n in lengths]).int(),
    }
    return torch.randn(len(lengths), heads, head_dim).to(dtype), k_cache, v_cache, tables


def mend_interpreter_loops():
    """Triton 3.6 calls int() on a loop bound's array of one element, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_and_mend


def interpret():
    import torch

    from fibench.catalog.attention import reference, triton_decode
    from fibench.catalog.causal import torch_kernels, triton_kernel
    from fibench.catalog.rmsnorm.reference import normalise
    from fibench.catalog.rmsnorm.triton_kernel import rms_norm
    from tests.support.gradients import assert_same_passes

    mend_interpreter_loops()
    torch.manual_seed(0)
    # Small limits give short sequences splits of several tiles, and merges of several rounds.
    triton_decode.TARGET_PROGRAMS, triton_decode.MERGE_ROWS = 12, 8
    for lengths, heads, kv_heads, head_dim, page_size in [
        ([0], 2, 1, 16, 1),
        ([2, 0, 100], 8, 2, 32, 1),
        ([321, 0, 64, 65], 3, 1, 24, 16),
        ([400, 7], 8, 2, 16, 1),
    ]:
        # The interpreter has no bfloat16.
        sizes = (lengths, heads, kv_heads, head_dim, page_size)
        q, k_cache, v_cache, tables = decode_inputs(*sizes, torch.float16)
        plan = triton_decode.plan_splits(q, k_cache, **tables)
        tiles = reference.plan_tiles(heads, page_size=page_size, **tables)
        for queries in (q, -8 * q):
            actual = triton_decode.decode(queries, k_cache, v_cache, 0.2, plan)
            expected = reference.attend_paged(queries, k_cache, v_cache, 0.2, tiles)
            torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)

    rows, residual = torch.randn(2, 3, 100) / 100
    for arguments in ((rows, rows[0], 1e-5), (rows, rows[0], 1e-5, residual)):
        torch.testing.assert_close(rms_norm(*arguments), normalise(*arguments))

    for shape, dtype, scale, tolerance in [
        ((1, 1, 1, 16), torch.float32, 1, 1e-5),
        ((2, 129, 2, 24), torch.float32, 4, 1e-3),
        ((1, 65, 1, 128), torch.float32, 1, 1e-5),
        ((1, 300, 1, 64), torch.float16, 1, 4e-3),
        ((1, 128, 1, 80), torch.float16, 1, 4e-3),
    ]:
        inputs = (scale * torch.randn(3, *shape)).to(dtype)
        assert_same_passes(triton_kernel.attend, torch_kernels.fused, inputs, tolerance)


def compile_for_h100():
    import torch
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from fibench.catalog.attention import triton_decode
    from fibench.catalog.causal.triton_kernel import attend
    from fibench.catalog.rmsnorm.triton_kernel import rms_norm

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    compiled, launch = [], JITFunction.run
    JITFunction.run = lambda *args, **kwargs: compiled.append(
        launch(*args, **kwargs | {"warmup": True})
    )
    triton_decode.TARGET_PROGRAMS = 12
    for lengths in ([10], [300]):
        q, k_cache, v_cache, tables = decode_inputs(lengths, 32, 8, 128, 1, torch.bfloat16)
        plan = triton_decode.plan_splits(q, k_cache, **tables)
        triton_decode.decode(q, k_cache, v_cache, 0.1, plan)
    rms_norm(q[0], q[0, 0], 1e-5)
    unsplit, split, norm = (kernel.asm["ptx"] for kernel in compiled)
    assert "mma.sync" in unsplit
    assert "atom." not in unsplit
    assert "cp.async" in split
    assert "atom." in split
    assert "rsqrt" in norm

    compiled.clear()
    # These two need the most shared memory of their types.
    for dtype, head_dim in ((torch.bfloat16, 128), (torch.float32, 64)):
        q = torch.zeros(1, 8, 1, head_dim, dtype=dtype, requires_grad=True)
        attend(q, q, q).sum().backward()
    assert [kernel.metadata.shared <= 227 << 10 for kernel in compiled] == [True] * 6
    assert all("wgmma" in kernel.asm["ptx"] for kernel in compiled)


@pytest.mark.parametrize("check", [interpret, compile_for_h100])
def test_triton_solutions(check):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": str(int(check is interpret))}
    command = [sys.executable, "-m", __name__, check.__name__]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
