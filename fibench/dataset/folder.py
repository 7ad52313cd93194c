"""One folder of a dataset, such as solutions/: its records, and why any file is not read."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Generic

from pydantic import ValidationError

from fibench.dataset.index import DATA_FILE, UNNAMED, FolderIndex, walk
from fibench.dataset.problems import BadRecord, Problem
from fibench.dataset.reading import (
    LFS_HEADER,
    RECORD_KEYS,
    SOLUTION_KEYS,
    WHOLE_FILE,
    Located,
    R,
    Span,
    mentions,
    parse_record,
    read_bytes,
    read_lines,
)
from fibench.schema import Solution


class RecordFolder(Generic[R]):
    def __init__(self, path: Path, kind: type[R], suffix: str) -> None:
        self.path, self._kind, self.suffix = path, kind, suffix
        self.index = FolderIndex(path, suffix)

    def files(self) -> Iterator[Path | Problem]:
        """The record files in order, and a problem for each data file with another suffix."""
        for path in sorted(map(Path, filter(DATA_FILE.search, walk(self.path)))):
            yield self._wrong_suffix(path) or path

    def mentioning(self, name: str, word: str) -> Iterator[R]:
        """The lines of `name` that have this word. No other is parsed, and none is reported."""
        for path, spans in sorted(self.index.find(name).items()):
            items = self._read(path, spans, word)
            yield from (item.record for item in items if isinstance(item, Located))

    def read(self, name: str | None = None) -> Iterator[Located[R] | Problem]:
        """Every record, or at least those that have or refer to `name`."""
        if name is None:
            for file in self.files():
                yield from self._read(file, [WHOLE_FILE]) if isinstance(file, Path) else [file]
            return
        named, unnamed = self.index.find(name), self.index.find(UNNAMED)
        for path in sorted(named | unnamed):
            if path in named:
                yield from self._read(path, named[path])
            if path not in unnamed or named.get(path) == [WHOLE_FILE]:
                continue
            if not (start := _start_of(path)) or start.startswith(LFS_HEADER):
                # Nothing tells whose records these are, so they must not fail the lookup.
                problems = (
                    one for one in self._read(path, [WHOLE_FILE]) if isinstance(one, Problem)
                )
                yield from (one.as_warning() for one in islice(problems, 1))
            elif path.suffix.lower() == self.suffix == ".jsonl" or mentions(start, name):
                yield from self._read(path, unnamed[path], name)

    def _read(
        self, path: Path, spans: list[Span], word: str = ""
    ) -> Iterator[Located[R] | Problem]:
        if problem := self._wrong_suffix(path):
            yield problem
        elif self.suffix == ".jsonl":
            yield from read_lines(self._kind, path, spans, word)
        else:
            yield self._read_json(path)

    def _read_json(self, path: Path) -> Located[R] | Problem:
        data = b""
        try:
            return Located(parse_record(self._kind, data := read_bytes(path), path), path)
        except BadRecord as bad:
            # Generators leave well-formed JSON of other kinds beside their solutions.
            is_json = isinstance(bad.__context__, ValidationError)
            if self._kind is Solution and is_json and not any(k in data for k in SOLUTION_KEYS):
                return Problem(path, None, "is not a solution, and is ignored", "warning")
            return bad.problem

    def _wrong_suffix(self, path: Path) -> Problem | None:
        """An error if the file looks like a record, and otherwise a warning."""
        if os.path.isdir(path):
            return Problem(path, None, "this folder cannot be read; check its permissions")
        if path.suffix.lower() == self.suffix:
            return None
        layout = "one record in each" if self.suffix == ".json" else "one record on each line"
        message = f"is not read, as {self.path.name}/ takes only {self.suffix} files, with {layout}"
        is_record = any(map(_start_of(path).__contains__, RECORD_KEYS))
        return Problem(path, None, message, "error" if is_record else "warning")


def _start_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(1 << 20)
    return b""
