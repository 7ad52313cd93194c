"""Watches the memory and the disk that all of a sandbox's processes use together."""

import os
import re
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from fibench.build.cache import ENTRY_BYTES, MAX_SOLUTION_BYTES, folder_bytes

# Adding up is slow, so it waits until the machine as a whole has lost this much.
_STEP_BYTES = 16 << 20
_FREE, _USED = "MemAvailable|SwapFree", "RssAnon|RssShmem|VmSwap"


def memory_limit() -> int:
    """Three quarters of the memory of the machine, or of the container or job if that has less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):
                sizes.append(int(Path(f"/sys/fs/cgroup/{controller}{folder}", name).read_text()))
    return min(sizes) * 3 // 4


def disk_limit(folder: Path) -> int:
    return min(MAX_SOLUTION_BYTES, shutil.disk_usage(folder).free // 2)


class UsageMonitor:
    def __init__(
        self, folders: Sequence[int], lent: Sequence[int], memory_bytes: int, disk_bytes: int
    ) -> None:
        """Takes descriptors of the writable folders, and of the files that the owner shares."""
        self._lent = {os.fstat(file).st_ino for file in lent}
        self._folders, self._limits = folders, {"memory": memory_bytes, "disk": disk_bytes}
        self._most_free = dict.fromkeys(self._limits, 0.0)
        self._was_over: str | None = None

    def exceeded(self) -> str | None:
        """The resource that is over its limit: "memory", "disk" or None."""
        disk = os.fstatvfs(self._folders[0])
        free = {
            "memory": _total(_FREE, Path("/proc/meminfo")),
            "disk": disk.f_bfree * disk.f_frsize + disk.f_ffree * ENTRY_BYTES,
        }
        over = None
        for resource, limit in self._limits.items():
            self._most_free[resource] = max(self._most_free[resource], free[resource])
            if free[resource] < self._most_free[resource] - _STEP_BYTES:
                if self._used(resource) > limit:
                    over = resource
                else:
                    self._most_free[resource] = free[resource]
        # A process that is starting another is counted twice for a moment.
        was_over, self._was_over = self._was_over, over
        return over if over == was_over else None

    def _used(self, resource: str) -> int:
        used = 0
        unnamed: dict[int, int] = {}
        for process in psutil.Process().children(recursive=True):
            folder = Path(f"/proc/{process.pid}")
            with suppress(OSError):
                if resource == "memory":
                    used += _total(_USED, folder / "status")
                unnamed |= _unnamed_files(folder / "fd", in_memory=resource == "memory")
        if resource == "disk":
            used = sum(folder_bytes(Path(f"/proc/self/fd/{folder}")) for folder in self._folders)
        return used + sum(size for inode, size in unnamed.items() if inode not in self._lent)


def _unnamed_files(descriptors: Path, *, in_memory: bool) -> dict[int, int]:
    """The sizes of open files that no folder shows: those in memory, or else deleted ones."""
    sizes = {}
    for link in descriptors.iterdir():
        with suppress(OSError):
            status, name = link.stat(), str(link.readlink())
            is_unnamed = stat.S_ISREG(status.st_mode) and not status.st_nlink
            if is_unnamed and name.startswith("/memfd:") == in_memory:
                sizes[status.st_ino] = status.st_blocks * 512
    return sizes


def _total(fields: str, listing: Path) -> int:
    """The sum, in bytes, of these fields of a file in /proc."""
    text = listing.read_text(errors="replace")
    return sum(map(int, re.findall(rf"^(?:{fields}):\s+(\d+) kB", text, re.MULTILINE))) << 10
