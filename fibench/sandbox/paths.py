"""Finds the software that a solution may read: system libraries, compilers and Python packages."""

import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from urllib.parse import unquote, urlsplit

import orjson

from fibench.dataset.packing import MANIFEST
from fibench.sandbox.policy import Policy

_SYSTEM = (
    *("/usr/share", "/nix/store", "/etc/ld.so.cache", "/etc/localtime", "/etc/os-release"),
    *("/sys/bus", "/sys/class", "/sys/devices", "/sys/fs/cgroup", "/sys/kernel/mm", "/sys/module"),
    # Not all of /proc, where the command lines of other processes may hold secrets.
    *("/proc/cpuinfo", "/proc/devices", "/proc/driver", "/proc/filesystems", "/proc/loadavg"),
    *("/proc/meminfo", "/proc/modules", "/proc/stat", "/proc/sys/vm", "/proc/version"),
)
# The parts of a prefix such as /usr, a conda environment or a CUDA toolkit that hold software.
_PARTS = re.compile(r"s?bin|lib(32|64|exec)?|include|pyvenv\.cfg|targets|nvvm|extras|.+-linux-gnu")
_COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++", "ld", "nvcc", "ninja", "nvidia-smi")
_NAMES_SOFTWARE = re.compile(r"CPATH|LD_PRELOAD|(?!.*CACHE)\w+_(PATH|HOME|DIR|ROOT)")
_CODE = re.compile(r".+\.(py[ci]?|so(\.\d+)*|a|cu|cuh|cubin|ptx|c|cc|cpp|h|hpp|inl)")
# From this depth on, a package's folder is allowed whole, and a folder with no module is skipped.
_DEPTH = 4
# A folder outside a package with more entries than this holds data, and is not searched.
_MOST_ENTRIES = 2000


def readable_paths(policy: Policy) -> list[Path]:
    hidden = {Path(path).resolve() for path in policy.hidden}
    named = [Path(path).resolve() for path in policy.allow_read]
    own_code = [path for root in project_folders() for path in _code_in(root, hidden)]
    return [part for path in (*_installed(), *named, *own_code) for part in _without(path, hidden)]


def identity_of_paths(policy: Policy) -> list[tuple[Path, int]]:
    """It changes when a readable file is added or replaced. Older sandboxes cannot read that."""
    found = []
    for path in readable_paths(policy):
        with suppress(OSError):
            found.append((path, 0 if path.is_relative_to("/proc") else path.stat().st_ino))
    return found


@cache
def project_folders() -> list[Path]:
    """Folders that hold code among a user's other files, such as those on PYTHONPATH."""
    folders = [Path(entry) for entry in sys.path]
    for site in list(folders):
        for record in site.glob("*.dist-info/direct_url.json"):
            origin = orjson.loads(record.read_bytes())
            if origin.get("dir_info", {}).get("editable"):
                folders.append(Path(unquote(urlsplit(origin["url"]).path)))
    for name, value in os.environ.items():
        if _NAMES_SOFTWARE.fullmatch(name):
            folders += map(Path, re.split("[: ]" if name == "LD_PRELOAD" else ":", value))
    found = dict.fromkeys(path.resolve() for path in folders if path.is_absolute())
    return [path for path in found if not any(map(path.is_relative_to, _installed()))]


@cache
def _installed() -> list[Path]:
    commands = (*_COMPILERS, *(os.environ.get(name, "") for name in ("CC", "CXX", "CUDAHOSTCXX")))
    programs = [Path(path).resolve() for path in map(shutil.which, commands) if path]
    prefixes: list[str | Path] = [
        *("/", "/usr", "/usr/local", "/usr/local/cuda", sys.prefix, sys.base_prefix),
        *(os.environ.get(name, "/") for name in ("CUDA_HOME", "CONDA_PREFIX")),
        *(program.parent.parent for program in programs),
    ]
    found = [*map(Path, _SYSTEM), *programs]
    for prefix in {Path(prefix).resolve() for prefix in prefixes}:
        # ~/bin holds the user's own scripts, and with them perhaps their tokens.
        if prefix == Path("/") or prefix not in (Path.home(), Path.home() / ".local"):
            found += [entry for entry in prefix.glob("*") if _PARTS.fullmatch(entry.name)]
    found += [Path(entry) for entry in sys.path if entry.endswith("-packages")]
    for listing in Path("/etc/ld.so.conf.d").glob("*.conf"):
        found += map(Path, re.findall(r"^/\S+", listing.read_text(), re.MULTILINE))
    return list(dict.fromkeys(path.resolve() for path in found))


def _code_in(
    path: Path, hidden: Collection[Path], depth: int = 0, *, in_package: bool = False
) -> list[Path]:
    """Modules, libraries, headers, and all that lies in a package. Never a dotfile."""
    try:
        with os.scandir(path) as listing:
            entries = list(islice(listing, _MOST_ENTRIES))
    except OSError as error:
        return [path] if isinstance(error, NotADirectoryError) else []
    names = [entry.name for entry in entries]
    in_package |= path.name == "include" or (depth > 0 and "__init__.py" in names)
    is_last = depth >= _DEPTH and (in_package or not any(name.endswith(".py") for name in names))
    if is_last or (depth and len(entries) == _MOST_ENTRIES):
        return [path] if in_package else []
    if depth and not in_package and MANIFEST in names:
        return []  # Another solution's sources, from `fibench new` or `unpack`.
    # As after `pip install --target`.
    holds_installs = not depth and any(name.endswith(".dist-info") for name in names)
    found = []
    for entry in entries:
        child = path / entry.name
        if entry.is_symlink():
            # A link is judged by what it leads to. The depth ends a loop of links.
            child = Path(os.path.realpath(child))
            if any(map(child.is_relative_to, hidden)) or (depth >= _DEPTH and os.path.isdir(child)):
                continue
        if entry.name.startswith(".") or child.name.startswith(".") or child in hidden:
            continue
        if not (os.path.isdir(child) if entry.is_symlink() else entry.is_dir()):
            is_program = path.name == "bin" and os.access(child, os.X_OK)
            found += [child] if in_package or is_program or _CODE.fullmatch(child.name) else []
        elif holds_installs or entry.name.endswith(".egg-info"):
            found.append(child)
        elif in_package or entry.name.isidentifier():
            found += _code_in(child, hidden, depth + 1, in_package=in_package)
    # One rule for the whole folder is quicker, and also covers a file that an editor replaces.
    return [path] if names and found == [path / name for name in names] else found


def _without(path: Path, hidden: Collection[Path]) -> Iterator[Path]:
    """Landlock can only allow, so hiding a path means allowing all that lies beside it."""
    inside = [other for other in hidden if str(other).startswith(os.path.join(path, ""))]
    if not inside:
        yield path
    for entry in path.glob("*") if inside else ():
        if entry not in inside and not entry.is_symlink():
            yield from _without(entry, inside)
