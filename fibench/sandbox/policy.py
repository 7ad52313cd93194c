"""What a sandboxed process is given: paths to read, memory, disk and environment variables."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fibench.errors import FibenchError

PathsLike = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]

SANDBOX_ADVICE = (
    " (a solution has no network, and writes only to its working and home folders; to let it read"
    " a path other than installed software, give --allow-read PATH)"
)
# Only these reach a solution. All else is withheld, since any variable may hold a secret.
_PASSED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TZ|TMPDIR|XDG_CACHE_HOME|VIRTUAL_ENV|CONDA_PREFIX"
    r"|LD_LIBRARY_PATH|LD_PRELOAD|LIBRARY_PATH|CPATH|C(PLUS)?_INCLUDE_PATH|CC|CXX|CUDAHOSTCXX"
    r"|(C|CXX|CPP|LD)FLAGS|MAX_JOBS|PYTHON(PATH|HOME|USERBASE|NOUSERSITE|WARNINGS)"
    r"|(CUDA|CUDNN|CUBLAS|CUTE|CUTLASS|NVCC|NVIDIA|TORCH|TORCHINDUCTOR|PYTORCH|TRITON|FLASHINFER"
    r"|TVM|TILELANG|HELION|FLA|OMP|MKL|OPENBLAS)_\w+|FIBENCH_CACHE(_GIB)?"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|_KEY|_URL|_REPOSITORY|REMOTE")


@dataclass(frozen=True)
class Policy:
    allow_read: Sequence[str] = ()
    """Paths that may be read, besides the software that `paths.py` finds."""
    hidden: Sequence[str] = ()
    """Paths that stay unreadable even if they lie inside a readable folder."""
    with_gpu: bool = False
    with_counters: bool = False
    """The process may read the GPU's performance counters."""
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    """These two default to the limits in `usage.py`."""


def existing_paths(given: PathsLike) -> list[str]:
    """The absolute form of the paths that a user gave as `allow_read`."""
    paths = [given] if isinstance(given, str | os.PathLike) else given
    found = [os.path.expanduser(path) for path in paths]
    if missing := [path for path in found if not os.path.exists(path)]:
        raise FibenchError(f"--allow-read names {missing[0]!r}, which does not exist")
    return [os.path.abspath(path) for path in found]


def public_environment() -> dict[str, str]:
    passed = {
        name: value
        for name, value in os.environ.items()
        if _PASSED.fullmatch(name) and not _SECRET.search(name)
    }
    # The fork server does not run in the caller's folder.
    for name in passed.keys() & {"PYTHONPATH", "FIBENCH_CACHE"}:
        parts = passed[name].split(os.pathsep) if passed[name] else []
        passed[name] = os.pathsep.join(os.path.abspath(os.path.expanduser(p)) for p in parts)
    passed["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), passed.get("PATH", "")])
    defaults = {
        # Libraries would otherwise look the name up in /etc/passwd, which cannot be read.
        "USER": "fibench",
        # git stops if /etc/gitconfig is there and cannot be read.
        "GIT_CONFIG_NOSYSTEM": "1",
        # The judge's idle threads would spin on the cores that a CPU solution is timed on.
        "OMP_WAIT_POLICY": "passive",
        # Otherwise numpy starts a spinning thread for each core as it is imported.
        "OPENBLAS_NUM_THREADS": "1",
    }
    # Inductor's pool of compilers needs /dev/shm, which solutions may not write to.
    return defaults | passed | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
