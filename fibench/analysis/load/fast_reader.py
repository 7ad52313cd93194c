"""Turns lines into columns without building records. A line in doubt goes to `RecordReader`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, count
from typing import Any

import numpy as np
from msgspec import DecodeError
from msgspec.structs import astuple
from numpy.typing import NDArray
from pydantic import TypeAdapter
from pydantic_core import from_json

from fibench.analysis.load.chunks import Chunk, RecordReader
from fibench.analysis.load.columns import (
    Column,
    Keys,
    Positions,
    Table,
    kind_of,
    leaves,
    moments,
    table,
    taken,
    typed,
)
from fibench.analysis.load.decoder import Branch, Cell, Part, TraceDecoder
from fibench.dataset.problems import Problem
from fibench.dataset.reading import MAX_RECORD_BYTES
from fibench.schema import Trace


class _Parts(dict[bytes, int]):
    """Numbers each distinct value of one part, once its record has accepted it."""

    def __init__(self, part: Part) -> None:
        self._keys = part.keys
        self._adapter: TypeAdapter[Any] = TypeAdapter(part.annotation)
        self.rows: list[dict[Keys, Any]] = []
        self[b""] = -1

    def __missing__(self, text: bytes) -> int:
        value = self._adapter.dump_python(self._adapter.validate_python(from_json(text)))
        self.rows.append(dict(leaves({self._keys[-1]: value}, self._keys[:-1])))
        return self.setdefault(text, len(self.rows) - 1)


class FastReader:
    def __init__(self, report: Callable[[Problem], None], needs: Callable[[Keys], bool]) -> None:
        self._records, self._needs = RecordReader(report, needs), needs
        self._decoder = TraceDecoder()
        self._valid_shapes: set[tuple[str, bool, bool]] = set()
        self._parts: dict[Keys, _Parts] = {}
        self._distinct: dict[Keys, dict[Any, int]] = defaultdict(
            lambda: defaultdict(count().__next__, {None: -1})
        )
        self._pieces: dict[Keys, list[tuple[int, NDArray[Any]]]] = defaultdict(list)
        self._positions: list[Positions] = [np.arange(0)]
        self._length = 0

    def read(self, chunk: Chunk) -> None:
        try:
            structs, is_refused = self._decode(chunk)
            accepted = chunk.only([not no for no in is_refused]) if any(is_refused) else chunk
            self._check_shapes(structs, accepted)
            pieces = list(self._split(self._decoder.root, structs))
        except ValueError:
            # Well-formed JSON that breaks a record's rule is rare enough to cost its whole chunk.
            self._records.read(chunk)
            return
        for keys, piece in pieces:
            self._pieces[keys].append((self._length, piece))
        self._positions.append(accepted.positions)
        self._length += len(structs)
        if accepted is not chunk:
            self._records.read(chunk.only(is_refused))

    def tables(self) -> list[Table]:
        fast = Table(dict(self._columns()), np.concatenate(self._positions))
        return [fast, *self._records.tables()]

    def _decode(self, chunk: Chunk) -> tuple[list[Any], list[bool]]:
        # A line so long is the one that filled its chunk.
        if chunk.lines and len(chunk.lines[-1]) > MAX_RECORD_BYTES:
            raise ValueError("a line is too long")
        structs: list[Any] = []
        is_refused, refusals = [False] * len(chunk.lines), 0
        rest = map(self._decoder.decode, chunk.lines)
        while True:
            try:
                # A failed extend keeps what it has added, and `rest` goes on with the next line.
                structs.extend(rest)
                return structs, is_refused
            except (DecodeError, UnicodeDecodeError, RecursionError):
                index = len(structs) + refusals
            if isinstance(trace := chunk.parse(index), Trace) and self._decoder.learn(trace):
                return self._decode(chunk)
            is_refused[index] = True
            refusals += 1

    def _check_shapes(self, structs: list[Any], chunk: Chunk) -> None:
        """Has `Trace` validate one line of each status, since it knows which parts each needs."""
        evaluations = [struct.evaluation for struct in structs]
        shapes = [(e.status, e.correctness is None, e.performance is None) for e in evaluations]
        for shape in set(shapes) - self._valid_shapes:
            if not isinstance(chunk.parse(shapes.index(shape)), Trace):
                raise ValueError("a status lacks its parts")
            self._valid_shapes.add(shape)

    def _split(self, branch: Branch, structs: list[Any]) -> Iterator[tuple[Keys, NDArray[Any]]]:
        blank, nothing = branch.blank, [None] * len(structs)
        # One flat list is the quickest way from rows to columns.
        cells = list(chain.from_iterable(map(astuple, [struct or blank for struct in structs])))
        for index, child in enumerate(branch.children):
            if isinstance(child, Cell) and not self._needs(child.keys):
                continue
            if (values := cells[index :: len(branch.children)]) == nothing:
                continue
            if isinstance(child, Branch):
                yield from self._split(child, values)
            else:
                yield child.keys, self._encode(child, values)

    def _encode(self, child: Cell | Part, values: list[Any]) -> NDArray[Any]:
        keys, kind = child.keys, kind_of(child.keys)
        if isinstance(child, Part):
            if keys not in self._parts:
                self._parts[keys] = _Parts(child)
            return _codes(self._parts[keys], values, _as_bytes)
        if child.is_checked and kind in ("name", "int", "flag"):
            return _codes(self._distinct[keys], values, iter)
        if child.is_checked and kind in ("time", "float"):
            return np.array(values, float)
        if kind == "moment":
            return moments(values)
        return np.fromiter(values, object, len(values))

    def _columns(self) -> Iterator[tuple[Keys, Column]]:
        while self._pieces:
            keys, pieces = self._pieces.popitem()
            dtype = pieces[0][1].dtype
            cells = np.full(self._length, -1 if dtype == np.int32 else None, dtype)
            for start, piece in pieces:
                cells[start : start + len(piece)] = piece
            if keys in self._parts:
                for inner, column in table(self._parts[keys].rows).items():
                    if self._needs(inner):
                        yield inner, taken(column, cells)
            elif keys in self._distinct:
                yield keys, taken(typed(keys, list(self._distinct[keys])[1:]), cells)
            else:
                yield keys, typed(keys, cells)


def _codes(
    numbering: Mapping[Any, int], values: list[Any], keys_of: Callable[[list[Any]], Iterator[Any]]
) -> NDArray[np.int32]:
    cycle = values[: _period(values)]
    codes = np.fromiter(map(numbering.__getitem__, keys_of(cycle)), np.int32, len(cycle))
    return np.tile(codes, -(-len(values) // len(cycle)))[: len(values)]


def _period(values: list[Any]) -> int:
    """After how many values the list repeats. Lines often do, and comparing beats hashing."""
    with suppress(ValueError):
        period = values.index(values[0], 1)
        if values[period:] == values[:-period]:
            return period
    return len(values)


def _as_bytes(raws: list[Any]) -> Iterator[bytes]:
    # Adding to nothing copies a buffer more quickly than `bytes` does.
    return map(b"".__add__, [raw or b"" for raw in raws])
