"""What this machine has to build and run solutions with, and how to get what it lacks."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from fibench.schema import Solution

_INSTALL = {
    "cutlass": "pip install nvidia-cutlass-dsl",
    "fla": "pip install fla-core",
    "flash_attn": "pip install flash-attn",
    "flash_attn_interface": "build FlashAttention-3 from hopper/ in Dao-AILab/flash-attention",
    "flashinfer": "pip install flashinfer-python",
    "helion": "pip install helion",
    "setuptools": "pip install setuptools",
    "tilelang": "pip install tilelang",
    "triton": "pip install triton",
    "tvm_ffi": "pip install apache-tvm-ffi",
}
NEEDS_GPU = "it needs an NVIDIA GPU; run it on one, with --device cuda:0"


def needs_package(module: str) -> str:
    # A module's name is often not its package's, and a guess could install a stranger's code.
    how = _INSTALL.get(module, "install the package that provides it")
    return f"it needs the module {module}: {how}"


def cuda_architecture(major: int, minor: int) -> str:
    # The suffix unlocks instructions that only this architecture has, such as wgmma.
    return f"{major}.{minor}{'a' if major >= 9 else ''}"


def cuda_home() -> Path | None:
    nvcc = shutil.which("nvcc")
    beside_nvcc = nvcc and Path(nvcc).resolve().parents[1]
    homes = (os.environ.get("CUDA_HOME"), beside_nvcc, "/usr/local/cuda")
    # The nvcc on the path may be a script that only passes the call on.
    parts = ("bin/nvcc", "include/cuda_runtime.h")
    whole = (Path(home) for home in homes if home and all(Path(home, p).exists() for p in parts))
    return next(whole, None)


def cpp_compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++"))


def why_unavailable(solution: Solution, *, has_gpu: bool) -> str | None:
    """What is known to be missing before any of the solution's code runs."""
    spec = solution.spec
    interpreted = spec.language == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if spec.language in ("triton", "tilelang", "cuda") and not has_gpu and not interpreted:
        return NEEDS_GPU
    if spec.language in ("triton", "tilelang") and not find_spec(spec.language):
        return needs_package(spec.language)
    if spec.is_compiled and not cpp_compiler():
        return "it needs a C++ compiler: install g++, or set CXX"
    if spec.is_compiled and not shutil.which("ninja"):
        return "it needs ninja: pip install ninja"
    if spec.language == "cuda" and not cuda_home():
        return "it needs nvcc: install the CUDA toolkit, or set CUDA_HOME"
    return None
