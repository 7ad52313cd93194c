"""Finds the files of a dataset's folder, and remembers which names each one holds.

A record may lie in any file. Without an index, looking up each definition in turn would read every
file once for each of them. Records themselves are not cached: a lookup reads them from the disk.
"""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote
from weakref import WeakSet

from pydantic_core import from_json

from fibench.dataset.problems import BadRecord
from fibench.dataset.reading import RECORD_KEYS, WHOLE_FILE, Span, lines_of, read_bytes

Stamp = tuple[int, int, int, int] | None

UNNAMED = ""
"""Stands for the name of a file or line that is too broken to have one."""
DATA_FILE = re.compile(r"(\.(jsonl?|ndjson|jsonlines|json5|ya?ml)(\.txt|\.gz|\.zst)?|/)\Z", re.I)
"""Matches the end of a path that may be meant to hold records."""

# A lookup first checks every file for changes. In a folder of many files, those checks may take
# this share of the time and no more, apart from a burst of this many seconds.
_MANY_FILES, _SCAN_SHARE, _SCAN_BURST_S = 100, 0.1, 0.05
# File times come from a coarse clock, so a second change this soon may leave them as they are.
_CLOCK_TICK_NS = 20_000_000
_VALUE = rb'"\s*:\s*("[^"\\\n]*+(?:\\.[^"\\\n]*+)*+")'
_NAME, _DEFINITION = re.compile(b'"name' + _VALUE), re.compile(b'"definition' + _VALUE)

_indexes: "WeakSet[FolderIndex]" = WeakSet()
_lock = threading.RLock()


class _Entry(NamedTuple):
    stamp: Stamp
    spans: dict[str, list[Span]]
    """The file's lines that mention each name, which is in lower case."""


class FolderIndex:
    """Covers the data files of one folder. Those with another suffix are there to be reported."""

    def __init__(self, folder: Path, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix
        self._entries: dict[str, _Entry] = {}
        self._files_by_name: defaultdict[str, set[str]] = defaultdict(set)
        self._written: set[str] = set()
        self._next_scan = 0.0
        with _lock:
            _indexes.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderIndex, (self._folder, self._suffix)

    def expire(self) -> None:
        """Makes the next lookup check every file."""
        self._next_scan = 0.0

    def find(self, name: str) -> dict[Path, list[Span]]:
        """The files and lines that may hold `name`, in any letter case."""
        key = name.casefold()
        with _lock:
            if len(self._entries) < _MANY_FILES or time.monotonic() > self._next_scan:
                self._refresh()
            for path in self._written | self._files_by_name.get(key, set()):
                self._update(path)
            self._written.clear()
            files = self._files_by_name.get(key, ())
            return {Path(path): self._entries[path].spans[key] for path in files}

    def note_write(self, path: Path) -> None:
        inside = os.path.relpath(path, self._folder) if self._entries else "."
        if inside.endswith(self._suffix) and not inside.startswith("."):
            self._written.add(os.path.join(self._folder, inside))

    def _refresh(self) -> None:
        start, paths = time.monotonic(), set(filter(DATA_FILE.search, walk(self._folder)))
        for path in self._entries.keys() - paths:
            self._forget(path)
        known = self._entries
        changed = [path for path in paths if path not in known or known[path].stamp != stamp(path)]
        since = max(self._next_scan, start - _SCAN_BURST_S / _SCAN_SHARE)
        self._next_scan = since + (time.monotonic() - start) / _SCAN_SHARE
        for path in changed:
            self._update(path)

    def _update(self, path: str) -> None:
        current, known = stamp(path), self._entries.get(path)
        if known and known.stamp == current:
            return
        self._forget(path)
        if os.path.lexists(path):
            is_recent = current and 0 <= time.time_ns() - current[-1] < _CLOCK_TICK_NS
            has_lines = self._suffix == Path(path).suffix.lower() == ".jsonl"
            spans = (_index_lines if has_lines else _index)(Path(path))
            self._entries[path] = _Entry((0, 0, 0, 0) if is_recent else current, spans)
            for name in spans:
                self._files_by_name[name].add(path)

    def _forget(self, path: str) -> None:
        for name in self._entries.pop(path, _Entry(None, {})).spans:
            self._files_by_name[name].discard(path)


def stamp(path: Path | str) -> Stamp:
    """A value that changes when the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def names_in_path(path: Path) -> tuple[str, str]:
    """The names of the file and of its folder, in lower case."""
    return unquote(DATA_FILE.sub("", path.name)).casefold(), unquote(path.parent.name).casefold()


def note_write(path: Path) -> None:
    """Makes every lookup in this process see a file that it has just written."""
    with _lock:
        for index in _indexes:
            index.note_write(path)


def walk(folder: Path | str, visited: set[tuple[int, int]] | None = None) -> Iterator[str]:
    """The files at any depth, without hidden ones such as notebook checkpoints.

    It follows links. A folder that cannot be read is listed itself, with a slash at its end.
    """
    visited = set() if visited is None else visited
    try:
        status = os.stat(folder)
        entries = sorted(os.scandir(folder), key=lambda entry: (entry.is_symlink(), entry.name))
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError:
        yield f"{folder}/"
        return
    if (status.st_dev, status.st_ino) not in visited:
        visited.add((status.st_dev, status.st_ino))
        for entry in entries:
            if not entry.name.startswith("."):
                is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                yield from walk(entry.path, visited) if is_folder else [entry.path]


def _index(path: Path) -> dict[str, list[Span]]:
    data = b""
    with suppress(BadRecord):
        data = read_bytes(path)
    names, definitions = _NAME.findall(data), _DEFINITION.findall(data)
    found = [*map(_decoded, names + definitions), *names_in_path(path)]
    is_named = (names and definitions) if b'"sources"' in data else (names or definitions)
    is_broken = not is_named and (any(key in data for key in RECORD_KEYS) or not _is_json(data))
    return {name: [WHOLE_FILE] for name in found + [UNNAMED] * is_broken}


def _is_json(data: bytes) -> bool:
    with suppress(ValueError):
        return from_json(data) is not None
    return False


def _index_lines(path: Path) -> dict[str, list[Span]]:
    spans: defaultdict[str, list[Span]] = defaultdict(list)
    offset, number = 0, 1
    try:
        with path.open("rb") as file:
            for names, run in groupby(lines_of(file), lambda line: _definitions_in(line[0])):
                sizes = [size for _, size in run]
                for name in set(map(_decoded, names)):
                    spans[name].append(Span(offset, number, len(sizes)))
                offset, number = offset + sum(sizes), number + len(sizes)
    except OSError:
        spans[UNNAMED] = [WHOLE_FILE]
    # All of a definition's own file is read, so that a torn line in it is reported.
    return {**spans, names_in_path(path)[0]: [WHOLE_FILE]}


def _definitions_in(line: bytes) -> list[bytes]:
    first = _DEFINITION.match(line, 1)
    if first or line.isspace():
        return [first[1]] if first else []
    return _DEFINITION.findall(line) or [b'""']


def _decoded(literal: bytes) -> str:
    try:
        return str(from_json(literal)).casefold()
    except ValueError:
        return UNNAMED


# A fork waits for other threads' lookups, so that the child finds each index whole and unlocked.
os.register_at_fork(
    before=_lock.acquire,
    after_in_parent=_lock.release,
    after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
)
