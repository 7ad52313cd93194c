"""Each solution's own folder of builds. No other solution can read it or write to it."""

import fcntl
import os
import re
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from fibench.build.toolchain import cpp_compiler, cuda_home
from fibench.errors import FibenchError
from fibench.schema import Environment, Solution
from fibench.schema.record import digest

MAX_SOLUTION_BYTES = 8 << 30
ENTRY_BYTES = 4096
"""The least that a file counts for, so that empty files cannot use up the disk's inodes."""
_DEFAULT_LIMIT_GIB = 20
_KEPT_S = 30 * 86_400
# The limit is enforced once a minute, and at once after a build of this size.
_NOTABLE_BYTES = 4 << 20
# Compilers that do not simply follow HOME.
_CACHE_VARIABLES = {
    "HOME": ".",
    "XDG_CACHE_HOME": ".cache",
    "FLASHINFER_WORKSPACE_BASE": ".",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUTE_DSL_CACHE_DIR": "cute",
}


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fibench")
    return Path(os.environ.get("FIBENCH_CACHE") or default).expanduser().absolute()


def cache_folder(solution: Solution, environment: Environment) -> Path:
    """A solution's folder of builds, which is keyed by content, toolchain and hardware."""
    home = cuda_home()
    compilers = [path for path in (cpp_compiler(), home and home / "bin/nvcc") if path]
    toolchain = [(os.path.realpath(path), os.stat(path).st_mtime_ns) for path in compilers]
    key = digest([solution.hash, environment.to_dict(), sys.version, toolchain])
    return cache_root() / "solutions" / key


class CacheLease:
    """Moves a solution's builds into the empty folder that a waiting worker may write to.

    A worker is confined before it knows its solution, and Landlock grants a folder by inode. So
    the granted folder takes over the cache's contents and its path. If another process holds the
    cache, the worker keeps its empty folder and builds afresh.
    """

    def __init__(self, cache: Path, granted: Path) -> None:
        cache.mkdir(parents=True, exist_ok=True)
        self._cache, self.folder = cache, granted
        self._lock = (cache / "lock").open("w")
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for entry in list(cache.glob("home/*")):
                entry.rename(granted / entry.name)
            self.folder = granted.rename(cache / "home")

    def unlock(self) -> None:
        self._lock.close()

    def record_size(self) -> None:
        """Call it once the worker has ended. Builds that have grown may evict others."""
        with suppress(OSError):
            before, size = _recorded_size(self._cache), folder_bytes(self._cache)
            if size > MAX_SOLUTION_BYTES:
                _evict(self._cache)
            elif size != before:
                (self._cache / "size").write_text(str(size))
                prune(cache_root() / "solutions", at_once=size - before > _NOTABLE_BYTES)


def cache_limit() -> float:
    text = os.environ.get("FIBENCH_CACHE_GIB") or str(_DEFAULT_LIMIT_GIB)
    if not re.fullmatch(r"\d+\.?\d*", text):
        raise FibenchError(f"FIBENCH_CACHE_GIB must be a number of GiB, such as 20, not {text!r}")
    return float(text) * 2**30


def prune(root: Path, *, at_once: bool = False) -> None:
    """Removes the builds in `root` that are a month old, and the oldest ones beyond the limit."""
    stamp, now = root / "pruned", time.time()
    if not root.exists() or (stamp.exists() and now < stamp.stat().st_mtime + 60 and not at_once):
        return
    stamp.touch()
    builds = []
    for lock in root.glob("*/lock"):
        with suppress(OSError):
            builds.append((lock.stat().st_mtime, lock.parent))
    room = cache_limit()
    for used_at, folder in sorted(builds, reverse=True):
        room -= _recorded_size(folder) or folder_bytes(folder)
        if room < 0 or now - used_at > _KEPT_S:
            _evict(folder)


def remove_old_scratch() -> None:
    """Removes the scratch folders that supervisors left behind when the machine went down."""
    for folder in cache_root().glob("slots/*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _KEPT_S:
                shutil.rmtree(folder)


def folder_bytes(folder: Path) -> int:
    """The disk that a folder takes. One that cannot be measured counts as over every limit."""
    total, waiting = 0, [str(folder)]
    while waiting:
        try:
            with os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        blocks = entry.stat(follow_symlinks=False).st_blocks
                        total += max(blocks * 512, ENTRY_BYTES)
                        waiting += [entry.path] if entry.is_dir(follow_symlinks=False) else []
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return MAX_SOLUTION_BYTES + 1
    return total


def _recorded_size(folder: Path) -> int:
    with suppress(OSError, ValueError):
        return int((folder / "size").read_text())
    return 0


def _evict(folder: Path) -> None:
    """Removes a solution's builds, unless they are in use."""
    with suppress(OSError, RecursionError), (folder / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)


def point_compilers_at(folder: Path) -> None:
    # A build that was killed leaves its lock behind, and no other process shares this folder.
    for lock in (*folder.glob("build/lock"), *folder.glob("extensions/**/lock")):
        lock.unlink()
    os.environ.pop("TRITON_HOME", None)
    os.environ.update({name: str(folder / part) for name, part in _CACHE_VARIABLES.items()})
