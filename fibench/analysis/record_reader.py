"""Lines to columns by way of `Trace` records. This reader decides what a valid line is."""

from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any

import numpy as np

from fibench.analysis.columns import Keys, Table, leaves, table
from fibench.analysis.lines import Chunk
from fibench.dataset.problems import BadRecord, Problem
from fibench.dataset.reading import MAX_RECORD_BYTES, parse_record
from fibench.schema import Trace


class RecordReader:
    def __init__(self, report: Callable[[Problem], None], needs: Callable[[Keys], bool]) -> None:
        self._report, self._needs = report, needs
        self._rows: list[dict[Keys, Any]] = []
        self._positions: list[int] = []

    def read(self, chunk: Chunk) -> None:
        for index, position in enumerate(chunk.positions.tolist()):
            parsed = parse(chunk, index)
            if isinstance(parsed, Problem):
                self._report(parsed)
            elif parsed:
                cells = leaves(parsed.model_dump())
                self._rows.append({keys: value for keys, value in cells if self._needs(keys)})
                self._positions.append(position)

    def tables(self) -> list[Table]:
        return [Table(table(self._rows), np.array(self._positions, dtype=np.int64))]


def parse(chunk: Chunk, index: int) -> Trace | Problem | None:
    """None for a blank line, and for a workload without a result."""
    line, number = chunk.lines[index], int(chunk.numbers[index])
    if len(line) > MAX_RECORD_BYTES:
        return Problem(chunk.path, number, f"is longer than {MAX_RECORD_BYTES >> 20} MiB")
    if not (text := line.removeprefix(BOM_UTF8).strip()):
        return None
    try:
        trace = parse_record(Trace, text, chunk.path, number)
    except BadRecord as bad:
        return bad.problem
    return trace if trace.evaluation else None
