"""CUDA sources for the definition `DOUBLE`, and solutions made of such sources."""

from tests.support.toys import DOUBLE, solve

KERNEL = """
__global__ void scale(const float* x, float* y, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i] * 2;
}
void launch(const void* x, void* y, int count, void* stream) {
  scale<<<(count + 255) / 256, 256, 0, (cudaStream_t)stream>>>((const float*)x, (float*)y, count);
}
"""
FFI_CUDA = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
void launch(const void* x, void* y, int count, void* stream);

void twice(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
  launch(x.data_ptr(), y.data_ptr(), x.numel(), STREAM);
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, twice);
"""
FFI_STREAM = "TVMFFIEnvGetStream(x.device().device_type, x.device().device_id)"


def compiled(source, language, name="toy", files=None, **spec):
    spec |= {"language": language, "destination_passing_style": None}
    return solve(DOUBLE, source, name, entry="main.cpp", files=files, **spec)


def cuda(source, name):
    return compiled(source, "cuda", name, {"kernel.cu": KERNEL})
