"""Reads the lines of many JSONL files in chunks, and parses them into columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fibench.analysis.load.columns import Keys, Positions, Table, leaves, table
from fibench.dataset import Problem
from fibench.dataset.reading import Located, parse_line
from fibench.schema import Trace

CHUNK_BYTES = 1 << 20
_LINE_BITS = 40

Place = tuple[int, int]
"""A file's index, and an offset in it."""


@dataclass(frozen=True)
class Chunk:
    path: Path
    file_index: int
    lines: Sequence[bytes]
    numbers: Positions

    @property
    def positions(self) -> Positions:
        """A number for each line, which grows from the first file's top to the last one's end."""
        return self.numbers + (self.file_index << _LINE_BITS)

    def only(self, is_kept: Sequence[bool]) -> "Chunk":
        numbers = self.numbers[np.array(is_kept, bool)]
        return Chunk(self.path, self.file_index, list(compress(self.lines, is_kept)), numbers)

    def parse(self, index: int) -> Trace | Problem | None:
        """Parses one line. It gives None for a blank one, and for a workload without a result."""
        line = self.lines[index]
        found = parse_line(Trace, line, len(line), self.path, int(self.numbers[index]))
        if isinstance(found, Located):
            return found.record if found.record.evaluation else None
        return found


class RecordReader:
    """Makes columns by way of `Trace` records, which decide what a valid line is."""

    def __init__(self, report: Callable[[Problem], None], needs: Callable[[Keys], bool]) -> None:
        self._report, self._needs = report, needs
        self._rows: list[dict[Keys, Any]] = []
        self._positions: list[int] = []

    def read(self, chunk: Chunk) -> None:
        for index, position in enumerate(chunk.positions.tolist()):
            parsed = chunk.parse(index)
            if isinstance(parsed, Problem):
                self._report(parsed)
            elif parsed:
                cells = leaves(parsed.model_dump())
                self._rows.append({keys: value for keys, value in cells if self._needs(keys)})
                self._positions.append(position)

    def tables(self) -> list[Table]:
        return [Table(table(self._rows), np.array(self._positions, dtype=np.int64))]


def file_indices(positions: Positions) -> Positions:
    return positions >> _LINE_BITS


def divide(sizes: Sequence[int], shares: int, other_work: int) -> list[tuple[Place, Place]]:
    """Divides the files' bytes among processes: where each share starts and stops.

    The first is smaller than the rest by `other_work` bytes.
    """
    starts = np.cumsum([0, *sizes])
    places = [(0, 0)]
    for share in range(1, shares):
        offset = max(0, (int(starts[-1]) + other_work) * share // shares - other_work)
        index = int(np.searchsorted(starts, offset, side="right")) - 1
        places.append((index, offset - int(starts[index])))
    return list(zip(places, [*places[1:], (len(sizes), 0)], strict=True))


def chunks(
    files: Sequence[Path], start: Place, stop: Place, report: Callable[[Problem], None]
) -> Iterator[Chunk]:
    """The chunks that begin in a share. Lines are numbered from the top of their file."""
    for index, path in list(enumerate(files))[start[0] : stop[0] + 1]:
        try:
            with path.open("rb", buffering=1 << 16) as file:
                first = 1
                while (place := (index, file.tell())) < stop:
                    if not (lines := file.readlines(CHUNK_BYTES)):
                        break
                    if place >= start:
                        yield Chunk(path, index, lines, np.arange(first, first + len(lines)))
                    first += len(lines)
        except OSError as error:
            report(Problem(path, None, error.strerror or str(error)))
