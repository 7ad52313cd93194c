"""The lines of many JSONL files, in chunks, and divided among processes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from fibench.analysis.columns import Positions
from fibench.dataset import Problem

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
        """Sorts the lines of all files into their order."""
        return self.numbers + (self.file_index << _LINE_BITS)

    def only(self, is_kept: Sequence[bool]) -> "Chunk":
        numbers = self.numbers[np.array(is_kept, bool)]
        return Chunk(self.path, self.file_index, list(compress(self.lines, is_kept)), numbers)


def file_indices(positions: Positions) -> Positions:
    return positions >> _LINE_BITS


def divide(sizes: Sequence[int], shares: int, other_work: int) -> list[tuple[Place, Place]]:
    """Where each share starts and stops, within a file if need be.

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
    """Those that begin in a share. Its first file is read from the top, to number the lines."""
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
