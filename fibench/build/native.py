"""C++ and CUDA, through either binding. Both build with ninja, which skips what is up to date."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from fibench.build.toolchain import cuda_home
from fibench.failures import Failure
from fibench.schema import Solution

_UNITS = (".c", ".cc", ".cpp", ".cxx", ".cu")
_CUDA_LIBRARIES = ("cuda", "cublas", "cublasLt")


def binding_of(solution: Solution) -> str:
    uses_pybind = any("PYBIND11_MODULE" in source.content for source in solution.sources)
    return solution.spec.binding or ("torch" if uses_pybind else "tvm-ffi")


def load(
    solution: Solution, sources: Path, build: Path, architecture: str | None
) -> Callable[..., Any]:
    """`architecture` is the GPU's, such as "9.0a", or None on a CPU."""
    if architecture:
        os.environ["TORCH_CUDA_ARCH_LIST"] = os.environ["TVM_FFI_CUDA_ARCH_LIST"] = architecture
    load_with = _load_torch if binding_of(solution) == "torch" else _load_tvm_ffi
    run: Callable[..., Any] = load_with(solution, sources, build)
    return run


def build_tvm_ffi(solution: Solution, sources: Path, build: Path) -> Path:
    import tvm_ffi.cpp

    units = _units(solution, sources, _UNITS)
    cuda_files = [unit for unit in units if unit.endswith(".cu")]
    cpp_files = [unit for unit in units if unit not in cuda_files]
    options = _options(solution, sources, build)
    return Path(tvm_ffi.cpp.build(cpp_files=cpp_files, cuda_files=cuda_files, **options))


def looks_returning(solution: Solution, run: Callable[..., Any], inputs: int, outputs: int) -> bool:
    """Whether it returns its outputs, by pybind11's docstring. tvm-ffi gives no signature."""
    signature = (run.__doc__ or "").partition("\n")[0]
    parameters, _, returns = signature.partition(" -> ")
    required = parameters.count(": ") - parameters.count(" = ")
    return binding_of(solution) == "torch" and returns != "None" and required < inputs + outputs


def _options(solution: Solution, sources: Path, build: Path) -> dict[str, Any]:
    """What both bindings' builders take."""
    build.mkdir(exist_ok=True)
    is_cuda = solution.spec.language == "cuda" or _units(solution, sources, (".cu",))
    if home := cuda_home():
        os.environ["CUDA_HOME"] = str(home)
    flags = ["-O3", *solution.spec.compile_flags]
    return {
        "name": _module_name(solution),
        "extra_cflags": ["-O3"] if is_cuda else flags,
        "extra_cuda_cflags": flags,
        "extra_include_paths": [str(sources), *_dependency_headers(solution)],
        "extra_ldflags": _cuda_libraries() if is_cuda else [],
        "build_directory": str(build),
    }


def _load_torch(solution: Solution, sources: Path, build: Path) -> Any:
    units, options = _units(solution, sources, _UNITS), _options(solution, sources, build)
    return _symbol(
        import_module("torch.utils.cpp_extension").load(sources=units, **options), solution
    )


def _load_tvm_ffi(solution: Solution, sources: Path, build: Path) -> Any:
    import tvm_ffi

    module = tvm_ffi.load_module(str(build_tvm_ffi(solution, sources, build)))
    function = _symbol(module, solution)

    def run(*arguments: Any) -> Any:
        return _to_torch(function(*arguments))

    # The library is unloaded when nothing refers to it.
    run.__dict__["module"] = module
    return run


def _to_torch(value: Any) -> Any:
    if isinstance(value, Sequence):
        return [_to_torch(item) for item in value]
    is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, torch.Tensor)
    return torch.utils.dlpack.from_dlpack(value) if is_foreign else value


def _symbol(module: Any, solution: Solution) -> Any:
    symbol = solution.spec.entry_symbol
    if not hasattr(module, symbol):
        raise Failure("compile_error", f"the built library does not export {symbol!r}")
    return getattr(module, symbol)


def _units(solution: Solution, sources: Path, suffixes: tuple[str, ...]) -> list[str]:
    return [str(sources / s.path) for s in solution.sources if s.path.endswith(suffixes)]


def _module_name(solution: Solution) -> str:
    """A pybind module that names itself can only be imported by that name."""
    for source in solution.sources:
        found = re.search(r"^\s*PYBIND11_MODULE\(\s*(\w+)", source.content, re.MULTILINE)
        if found and found[1] != "TORCH_EXTENSION_NAME":
            return found[1]
    return "solution"


def _cuda_libraries() -> list[str]:
    """Linker flags for those CUDA libraries that this toolkit has, since a slim one lacks some."""
    home = cuda_home()
    folders = [home / name for name in ("lib64", "lib", "lib64/stubs", "lib/stubs")] if home else []
    return [
        flag
        for name in _CUDA_LIBRARIES
        for folder in [f for f in folders if (f / f"lib{name}.so").exists()][:1]
        for flag in (f"-L{folder}", f"-l{name}")
    ]


def _dependency_headers(solution: Solution) -> list[str]:
    """CUTLASS's include folders if it is a dependency, from FlashInfer's or NVIDIA's wheel."""
    if not any(name.lower().startswith("cutlass") for name in solution.spec.dependencies):
        return []
    homes = ("flashinfer/data/cutlass", "cutlass_library/source")
    paths = (Path(entry, home) for entry in sys.path for home in homes)
    found = next((path for path in paths if path.is_dir()), None)
    return [str(found / "include"), str(found / "tools/util/include")] if found else []
