"""Building a solution inside a process that belongs to someone else."""

import ast
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from fibench.build.cache import cache_root, prune
from fibench.build.kernel import Kernel
from fibench.build.toolchain import cuda_architecture
from fibench.dataset.locks import locked
from fibench.runtime.fencing import fenced
from fibench.runtime.locking import Gate, forkable_lock
from fibench.schema import Definition, Solution, Source
from fibench.schema.record import digest
from fibench.timing.device import hardware_name

_BUILDERS_VARIABLES = ("TORCH_CUDA_ARCH_LIST", "TVM_FFI_CUDA_ARCH_LIST", "CUDA_HOME")
# These look at addresses themselves.
_CHECK_ALIGNMENT = {"torch", "triton", *sys.stdlib_module_names} - {"ctypes"}


class Loaded(Kernel):
    """A kernel whose entry function can be called with nothing in between."""

    def __init__(
        self, solution: Solution, definition: Definition, folder: Path, architecture: str | None
    ) -> None:
        super().__init__(solution, definition, folder, architecture)
        self.needs_alignment = solution.spec.is_compiled or any(map(_is_native, solution.sources))
        self.gate = Gate()
        """Shut for each call. The evaluator makes one at a time, so any may have a workspace."""
        self.setups, self._is_fenced = 0, False
        if self.needs_alignment and not solution.spec.is_compiled:
            self._run, self._setup = _detaching(self._run), self._setup and _detaching(self._setup)

    def setup(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> dict[str, Any]:
        self.setups += 1
        return super().setup(inputs, outputs)

    def fence(self, device: torch.device) -> None:
        if not self._is_fenced:
            self._run, self._is_fenced = fenced(self._run, device), True
            self._setup = self._setup and fenced(self._setup, device)

    @property
    def entry(self) -> Callable[..., Any]:
        return self._run

    @property
    def has_setup(self) -> bool:
        return self._setup is not None


def _detaching(run: Callable[..., Any]) -> Callable[..., Any]:
    """DLPack and numpy refuse a model's parameter even under `no_grad`."""

    def detached(*values: Any, **state: Any) -> Any:
        if not torch.is_grad_enabled():
            values = tuple(v.detach() if getattr(v, "requires_grad", False) else v for v in values)
        return run(*values, **state)

    return detached


# Never emptied: a CUDA graph may launch a kernel long after apply was disabled.
_loaded: dict[str, Loaded] = {}
_lock = forkable_lock()


def load(solution: Solution, definition: Definition, device: torch.device) -> Loaded:
    key = digest([solution.hash, definition.hash, str(device), hardware_name(device)])
    with _lock:
        if key not in _loaded:
            _loaded[key] = _build(solution, definition, device)
        return _loaded[key]


def _build(solution: Solution, definition: Definition, device: torch.device) -> Loaded:
    architecture = None
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    if device.type == "cuda":
        architecture = cuda_architecture(*torch.cuda.get_device_capability(device))
    # Not the evaluator's folder, which the solution itself could write to.
    key = digest([solution.hash, architecture, sys.version, str(torch.__version__)])
    folder = _builds() / key
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lock").touch()
    prune(_builds(), "*/lock")
    with locked(folder / "lock"), _apart_from_host(solution):
        # A build that was killed leaves torch's own lock behind.
        (folder / "build/lock").unlink(missing_ok=True)
        # Tensors that a module makes as it is imported outlive the caller's mode.
        with torch.inference_mode(False), torch.no_grad(), current:
            return Loaded(solution, definition, folder, architecture)


@contextmanager
def _apart_from_host(solution: Solution) -> Iterator[None]:
    """The host and two solutions may each have a `utils.py`, and each must get its own."""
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
