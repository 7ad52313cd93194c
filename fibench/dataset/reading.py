"""Parses JSON and JSONL files into records, and names each fault by file and line."""

import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from fibench.dataset.problems import BadRecord, Problem
from fibench.schema import Record

MAX_RECORD_BYTES = 64 << 20
SOLUTION_KEYS = (b'"sources"', b'"entry_point"')
RECORD_KEYS = (*SOLUTION_KEYS, b'"axes"', b'"calls"')
"""A file that has none of these is no record, not even a broken one."""

R = TypeVar("R", bound=Record)


class Span(NamedTuple):
    """Consecutive lines of a file."""

    offset: int
    first_line: int
    length: int | None


WHOLE_FILE = Span(0, 1, None)


@dataclass(frozen=True)
class Located(Generic[R]):
    """A record, and where it was read."""

    record: R
    path: Path
    line: int | None = None


def read_bytes(path: Path) -> bytes:
    """A whole hand-written file, without its byte-order mark."""
    try:
        with path.open("rb") as file:
            # Python allocates all that is asked for. A pipe has no size to go by.
            size = os.fstat(file.fileno()).st_size or MAX_RECORD_BYTES
            data = file.read(min(size, MAX_RECORD_BYTES) + 1)
    except OSError as error:
        raise BadRecord(Problem(path, None, error.strerror or str(error))) from None
    if len(data) > MAX_RECORD_BYTES:
        raise BadRecord(Problem(path, None, TOO_LARGE))
    return data.removeprefix(BOM_UTF8)


def read_record(kind: type[R], path: Path) -> R:
    return parse_record(kind, read_bytes(path), path)


def parse_record(kind: type[R], data: bytes, path: Path, line: int | None = None) -> R:
    """Raises a BadRecord that names the line. Give `line` only for a line of a JSONL file."""
    try:
        # Unlike orjson, this parser takes the bare NaN and Infinity that the format allows.
        return kind.model_validate(from_json(data))
    except ValueError as error:
        row = 1
        if data.startswith(LFS_HEADER):
            message = LFS_POINTER
        elif b"\0" in data[:4]:
            message = "is not UTF-8 text; save it as UTF-8"
        elif line and (data == b"{" or data.startswith(b"[") or b"}\r{" in data):
            message = "a JSONL file needs one whole record on each line, ended by LF or CRLF"
        elif isinstance(error, ValidationError):
            message, keys = explain(error)
            row = _line_of(keys, data)
        else:
            cause, _, place = str(error).partition(" at line ")
            number, _, column = place.partition(" column ")
            message, row = f"not valid UTF-8 JSON: {cause} at column {column}", int(number)
        raise BadRecord(Problem(path, line or row, message)) from None


def read_lines(
    kind: type[R], path: Path, spans: Iterable[Span] = (WHOLE_FILE,), mentioning: str = ""
) -> Iterator[Located[R] | Problem]:
    """Each line of a JSONL file as a record or a problem, if it has the word `mentioning`."""
    try:
        with path.open("rb") as file:
            for offset, first, length in spans:
                if offset:
                    file.seek(offset)
                for number, (data, size) in enumerate(islice(lines_of(file), length), first):
                    is_wanted = size > len(data) or not mentioning or mentions(data, mentioning)
                    if is_wanted and (found := parse_line(kind, data, size, path, number)):
                        yield found
    except OSError as error:
        yield Problem(path, None, error.strerror or str(error))


def parse_line(
    kind: type[R], data: bytes, size: int, path: Path, number: int
) -> Located[R] | Problem | None:
    """One line of a JSONL file, whose whole length is `size`. None if it is blank."""
    if size > MAX_RECORD_BYTES:
        return Problem(path, number, TOO_LARGE)
    try:
        text = data.removeprefix(BOM_UTF8).strip()
        return Located(parse_record(kind, text, path, number), path, number) if text else None
    except BadRecord as bad:
        return bad.problem


def lines_of(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Each line and its size. Of a line over the limit, only the start is kept in memory."""
    while data := file.readline(MAX_RECORD_BYTES):
        size, rest = len(data), data
        while len(rest) == MAX_RECORD_BYTES and not rest.endswith(b"\n"):
            size += len(rest := file.readline(MAX_RECORD_BYTES))
        yield data, size


def mentions(data: bytes, word: str) -> bool:
    """Whether a file that may be broken, or saved as UTF-16, has this word in any letter case."""
    text, wanted = data.replace(b"\0", b"").lower(), word.encode(errors="replace").lower()
    return wanted in text and bool(re.search(rb"(?<!\w)%b(?!\w)" % re.escape(wanted), text))


def explain(error: ValidationError) -> tuple[str, list[Any]]:
    """The first few faults in one line, and the keys that lead to the first."""
    faults = error.errors(include_url=False, include_input=False)
    sentences = []
    for fault in faults[:4]:
        place = ".".join(map(str, fault["loc"]))
        text = fault["msg"].removeprefix("Value error, ")
        sentences.append(f"{place}: {text}" if place else text)
    first = faults[0]
    return "; ".join(sentences), [*first["loc"], first.get("ctx", {}).get("key")]


def _line_of(keys: list[Any], data: bytes) -> int:
    offset = 0
    for key in keys:
        pattern = re.compile(rb'(?<!\\)"' + re.escape(str(key).encode()) + rb'"\s*:')
        if found := pattern.search(data, offset):
            offset = found.start()
    return data.count(b"\n", 0, offset) + 1


LFS_HEADER = b"version https://git-lfs"
LFS_POINTER = "is a Git LFS pointer, not the file itself; run `git lfs pull` in the dataset"
TOO_LARGE = f"is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB for one record"
