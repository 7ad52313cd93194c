"""C++ and CUDA, through both bindings."""

import pytest

from fibench.build import native
from fibench.build.toolchain import cuda_home
from fibench.dataset.packing import write_sources
from tests.support.native import FFI_CUDA, FFI_STREAM, compiled, cuda
from tests.support.toys import DOUBLE, Bench, workload

FFI_CPP = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include "lib/factor.h"

void twice(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
  for (int64_t i = 0; i < x.numel(); ++i)
    static_cast<float*>(y.data_ptr())[i] = static_cast<float*>(x.data_ptr())[i] * factor();
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, twice);
"""
TORCH_HEADERS = "#include <ATen/ops/empty_like.h>\n#include <torch/csrc/utils/pybind.h>\n"
TORCH_CPP = """
at::Tensor twice(at::Tensor x) { return x.mul(2); }
PYBIND11_MODULE(self_named, m) { m.def("run", &twice); }
"""
TORCH_CUDA = """
#include <c10/cuda/CUDAStream.h>
void launch(const void* x, void* y, int count, void* stream);

at::Tensor twice(at::Tensor x) {
  auto y = at::empty_like(x);
  launch(x.data_ptr(), y.data_ptr(), x.numel(), c10::cuda::getCurrentCUDAStream());
  return y;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &twice); }
"""


def with_factor(*flags):
    header = {"lib/factor.h": "inline float factor() { return FACTOR; }"}
    return compiled(FFI_CPP, "cpp", files=header, compile_flags=list(flags))


@pytest.fixture
def cpu(bench):
    if bench.on_gpu:
        pytest.skip("these loop over host memory")
    return bench


def test_cpp_takes_its_flags_and_is_built_once(cpu):
    built = {}
    for _ in range(2):
        assert cpu.judge(DOUBLE, with_factor("-DFACTOR=2")).status == "PASSED"
        libraries = list(cpu.dataset.root.parent.glob("cache*/solutions/*/home/build/*.so"))
        assert libraries
        assert all(
            built.setdefault(p, p.stat().st_mtime_ns) == p.stat().st_mtime_ns for p in libraries
        )
    assert cpu.judge(DOUBLE, with_factor("-DFACTOR=3")).status == "INCORRECT_NUMERICAL"


def test_compile_error_shows_the_compiler_s_message_for_every_workload(cpu):
    results = cpu.evaluate(DOUBLE, [with_factor()], [workload(DOUBLE, n) for n in (1, 2)])
    for evaluation in (trace.evaluation for trace in results):
        assert evaluation.status == "COMPILE_ERROR"
        assert evaluation.message.startswith("lib/factor.h:1:")
        assert "FACTOR" in evaluation.message
    assert len(results) == 2


def test_pybind_module_needs_no_binding_and_no_calling_style(cpu):
    evaluation = cpu.judge(
        DOUBLE, compiled(TORCH_HEADERS + TORCH_CPP, "cpp", compile_flags=["-O0"])
    )
    assert evaluation.status == "PASSED", evaluation.log


@pytest.mark.skipif(not cuda_home(), reason="needs nvcc")
def test_cuda_compiles_with_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_FFI_CUDA_ARCH_LIST", "9.0a")
    solution = cuda(FFI_CUDA.replace("STREAM", FFI_STREAM), "ffi")
    write_sources(solution, tmp_path)
    library = native.build_tvm_ffi(solution, tmp_path, tmp_path / "build")
    assert b"sm_90a" in library.read_bytes()


@pytest.mark.gpu
def test_cuda_runs_from_a_graph_through_each_binding(tmp_path):
    solutions = [
        cuda(FFI_CUDA.replace("STREAM", FFI_STREAM), "ffi"),
        cuda(TORCH_HEADERS + TORCH_CUDA, "torch"),
        cuda(FFI_CUDA.replace("STREAM", "nullptr"), "default_stream"),
    ]
    with Bench(tmp_path, "cuda:0") as gpu:
        results = gpu.evaluate(DOUBLE, solutions, [workload(DOUBLE)])
    assert results.passed, [trace.evaluation.log for trace in results]
    found = {trace.solution: trace.evaluation.performance for trace in results}
    assert [found[name].kernel_ms_status for name in ("ffi", "torch")] == ["ok", "ok"]
    assert found["default_stream"].kernel_ms_status.startswith("fallback_eager:")
    assert not any(performance.library_only for performance in found.values())


def test_torch_compile_builds_in_the_sandbox(bench):
    source = "@torch.compile\ndef run(x):\n    return x.relu() * 2 - (-x).relu() * 2"
    evaluation = bench.judge(DOUBLE, source)
    assert evaluation.status == "PASSED", evaluation.log
    if bench.on_gpu:
        assert evaluation.performance.kernels[0].startswith("triton_poi_fused")
