"""The packages that a solution imports. They are part of its code, so results record them."""

import hashlib
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from fibench.build.digests import cached_digest
from fibench.dataset.dataset import PRIVATE
from fibench.dataset.index import Stamp, stamp
from fibench.schema import Solution

# A trace has the versions of these in `environment.libs`.
_LIBRARIES = {"torch", "triton", "flashinfer", "tilelang", "fla"}
_NOT_DIGESTED = sys.stdlib_module_names | _LIBRARIES | {"fibench", "__main__"}
_RECORD_SUFFIXES = (".json", ".jsonl", ".safetensors")


def fingerprints(names: Iterable[str], *, installed: bool = True) -> dict[str, str]:
    """A digest of each of these top-level modules that can be imported here. None is imported.

    It leaves out the standard library, fibench, and the libraries in `environment.libs`. Without
    `installed`, it has only the user's own packages: those on PYTHONPATH, or installed editable.
    """
    found = {}
    for name in sorted(set(names) - _NOT_DIGESTED):
        with suppress(ImportError, ValueError):
            places = _places(_find(name)) if name.isidentifier() else []
            if places and (installed or not all(map(_digest_if_installed, places))):
                found[name] = _sha256(_digest_of(place).encode() for place in places)
    return found


class ImportWatcher:
    """A finder for `sys.meta_path` that finds nothing, and reports what a solution asks for.

    A name is reported before its module runs, so also if that raises, hangs or crashes. Installed
    packages that torch or another library imports for its own needs are not reported.
    """

    def __init__(self, solution: Solution, folder: Path, report: Callable[[str], None]) -> None:
        """`folder` holds the solution's sources and builds, which its hash already covers."""
        self._folder, self._report = folder, report
        self._libraries = {name.partition(".")[0] for name in sys.modules} | _LIBRARIES
        self._seen = self._libraries | _NOT_DIGESTED
        # Python asks no finder for a module that it has already loaded.
        for name in sorted(self._libraries - _NOT_DIGESTED):
            if name.isidentifier() and solution.imports(name):
                report(name)

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if path is not None or name in self._seen:
            return
        self._seen.add(name)
        places = _places(PathFinder.find_spec(name))
        if any(place.is_relative_to(self._folder) for place in places):
            return
        is_installed = any({"site-packages", "dist-packages"} & {*p.parts} for p in places)
        if is_installed and _importer() in self._libraries:
            self._libraries.add(name)
        else:
            self._report(name)


def _importer() -> str | None:
    """The package of the code that is importing, not counting importlib and the like."""
    frames = traceback.walk_stack(sys._getframe(2))
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames)
    return next((name for name in packages if name not in sys.stdlib_module_names), None)


def _find(name: str) -> ModuleSpec | None:
    """A module's spec as it was before its import, which may add to a package's `__path__`."""
    return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)


def _places(spec: ModuleSpec | None) -> list[Path]:
    """A module's file, a package's folders, or the zip file that holds either."""
    if spec is None:
        return []
    if archive := getattr(spec.loader, "archive", None):
        return [Path(archive)]
    paths = spec.submodule_search_locations or [spec.origin or ""]
    return [Path(path) for path in paths if path and os.path.exists(path)]


def _digest_if_installed(place: Path) -> str | None:
    records = tuple((path, stamp(path)) for path in sorted(place.parent.glob("*.dist-info/RECORD")))
    return _digest_of_records(place.name, records)


def _digest_of(place: Path) -> str:
    if installed := _digest_if_installed(place):
        return installed
    files = sorted(_files(place, set()))
    return cached_digest("package", files, partial(_digest_of_files, place, files))


@lru_cache(maxsize=256)
def _digest_of_records(name: str, records: tuple[tuple[Path, Stamp], ...]) -> str | None:
    """A digest of the hashes that the installer listed, or None if `name` was not installed."""
    lines: list[bytes] = []
    for path, _ in records:
        with suppress(OSError):
            listing = b"\n" + path.read_bytes()
            if f"\n{name}/".encode() in listing or f"\n{name},".encode() in listing:
                lines += filter(_is_portable, listing.splitlines())
    return _sha256(sorted(lines)) if lines else None


def _is_portable(line: bytes) -> bool:
    """Whether a line of a RECORD is the same in every install of a wheel, unlike bytecode's."""
    folder = line.partition(b"/")[0]
    is_own = folder != b".." and not folder.endswith(b".dist-info")
    return bool(line) and is_own and b"__pycache__/" not in line


def _files(place: Path, visited: set[Path], *, has_records: bool = False) -> Iterator[Path]:
    """A package's files, without the records of a dataset in it, which evaluations change."""
    if place.is_file():
        if not (has_records and place.suffix in _RECORD_SUFFIXES):
            yield place
    elif place.is_dir() and place.resolve() not in visited:
        visited.add(place.resolve())
        with suppress(OSError):
            names = sorted(os.listdir(place))
            is_dataset = "definitions" in names and ("workloads" in names or "traces" in names)
            for name in names:
                if name != "__pycache__" and not name.startswith("."):
                    is_inside = has_records or (is_dataset and name in PRIVATE)
                    yield from _files(place / name, visited, has_records=is_inside)


def _digest_of_files(place: Path, files: list[Path]) -> str:
    parts = []
    for path in files:
        parts.append(os.fsencode(path.relative_to(place)))
        with suppress(OSError), path.open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").digest())
    return _sha256(parts)


def _sha256(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]
