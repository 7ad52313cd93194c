"""Builds a solution inside the user's program, and leaves that program as it was."""

import ast
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fibench.build.cache import cache_root, prune
from fibench.build.kernel import Kernel
from fibench.build.toolchain import cuda_architecture
from fibench.dataset.locks import locked
from fibench.runtime.host import SpinLock, forkable_lock
from fibench.schema import Definition, Solution, Source
from fibench.schema.record import digest
from fibench.timing.device import hardware_name

_BUILDERS_VARIABLES = ("TORCH_CUDA_ARCH_LIST", "TVM_FFI_CUDA_ARCH_LIST", "CUDA_HOME")
# These look at addresses themselves.
_CHECK_ALIGNMENT = {"torch", "triton", *sys.stdlib_module_names} - {"ctypes"}


class LoadedKernel(Kernel):
    """A kernel whose entry function can be called with nothing in between."""

    def __init__(
        self, solution: Solution, definition: Definition, folder: Path, architecture: str | None
    ) -> None:
        super().__init__(solution, definition, folder, architecture)
        self.needs_alignment = solution.spec.is_compiled or any(map(_is_native, solution.sources))
        self.lock = SpinLock()
        """Held during each call. Calls are evaluated one at a time, so they may share memory."""
        self.has_setup, self.setups, self._is_synchronized = self._setup is not None, 0, False
        if self.needs_alignment and not solution.spec.is_compiled:
            self._run, self._setup = _detaching(self._run), self._setup and _detaching(self._setup)

    def setup(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> dict[str, Any]:
        self.setups += 1
        return super().setup(inputs, outputs)

    def synchronize_calls(self, device: torch.device) -> None:
        """Waits for the GPU before and after each call, for a kernel that may use another stream.

        The evaluator waits for every stream, so only a replayed graph rules that out.
        """
        if not self._is_synchronized:
            self._run, self._is_synchronized = _synchronized(self._run, device), True
            self._setup = self._setup and _synchronized(self._setup, device)

    @property
    def entry(self) -> Callable[..., Any]:
        return self._run


def _detaching(run: Callable[..., Any]) -> Callable[..., Any]:
    """Detaches the arguments under `no_grad`, since DLPack and numpy refuse a parameter."""

    def detached(*values: Any, **state: Any) -> Any:
        if not torch.is_grad_enabled():
            values = tuple(v.detach() if getattr(v, "requires_grad", False) else v for v in values)
        return run(*values, **state)

    return detached


# Never emptied: a CUDA graph may launch a kernel long after apply was disabled.
_loaded: dict[str, LoadedKernel] = {}
_lock = forkable_lock()


def load(solution: Solution, definition: Definition, device: torch.device) -> LoadedKernel:
    key = digest([solution.hash, definition.hash, str(device), hardware_name(device)])
    with _lock:
        if key not in _loaded:
            _loaded[key] = _build(solution, definition, device)
        return _loaded[key]


def _build(solution: Solution, definition: Definition, device: torch.device) -> LoadedKernel:
    architecture = None
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    if device.type == "cuda":
        architecture = cuda_architecture(*torch.cuda.get_device_capability(device))
    # Not the evaluator's folder, which the solution itself could write to.
    key = digest([solution.hash, architecture, sys.version, str(torch.__version__)])
    folder = _builds() / key
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lock").touch()
    prune(_builds())
    with locked(folder / "lock"), _isolated_imports(solution):
        # A build that was killed leaves torch's own lock behind.
        (folder / "build/lock").unlink(missing_ok=True)
        # Tensors that a module makes as it is imported outlive the caller's mode.
        with torch.inference_mode(False), torch.no_grad(), current:
            return LoadedKernel(solution, definition, folder, architecture)


@contextmanager
def _isolated_imports(solution: Solution) -> Iterator[None]:
    """Keeps a solution's modules apart from the program's, which may have the same names."""
    paths = [PurePosixPath(s.path) for s in solution.sources if s.path.endswith(".py")]
    own = {
        path.relative_to(root).parts[0].removesuffix(".py")
        for path in paths
        for root in (".", solution.spec.entry_path.parent)
        if path.is_relative_to(root) and paths[1:]
    }

    def take_out() -> dict[str, Any]:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in own]
        return {name: sys.modules.pop(name) for name in names}

    search_path, hosts = sys.path[:], take_out()
    variables = {name: os.environ.get(name) for name in _BUILDERS_VARIABLES}
    try:
        yield
    finally:
        take_out()
        sys.modules.update(hosts)
        sys.path[:] = [entry for entry in sys.path if entry in search_path or not _is_built(entry)]
        for name, value in variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def _is_built(entry: str) -> bool:
    return Path(entry).is_relative_to(_builds())


def _builds() -> Path:
    root = os.environ.get("FIB_CACHE_PATH") or cache_root()
    return Path(root, "applied").expanduser().absolute()


def _is_native(source: Source) -> bool:
    """Whether it may hand an address to a kernel that is neither torch's nor Triton's."""
    if not source.path.endswith(".py") or "cpp_extension" in source.content:
        return True
    imported = {
        (getattr(node, "module", None) or alias.name).partition(".")[0]
        for node in ast.walk(ast.parse(source.content.encode()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    return not imported <= _CHECK_ALIGNMENT


def _synchronized(run: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    def wait(*_: object) -> None:
        # A capture gets here only at a shape where the solution was timed from a graph.
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(device)

    def with_wait_for_gradient(value: Any) -> Any:
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            (value := value.view_as(value)).register_hook(wait)
        return value

    def run_between_waits(*values: Any, **state: Any) -> Any:
        wait()
        returned = run(*map(with_wait_for_gradient, values), **state)
        wait()
        for result in tree_leaves(returned):
            if isinstance(result, Tensor) and result.grad_fn:
                result.register_hook(wait)
        return returned

    return run_between_waits
