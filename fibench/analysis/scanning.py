"""Runs a reader over a source's lines, on several cores if there are many lines."""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fibench.analysis import columns
from fibench.analysis.columns import Table
from fibench.analysis.lines import Place, chunks, divide
from fibench.analysis.record_reader import RecordReader
from fibench.analysis.selection import Selection
from fibench.analysis.sources import TraceSource
from fibench.dataset import Problem

if TYPE_CHECKING:
    from fibench.analysis.fast_reader import FastReader

# Less than this is read before anyone notices, so the fast reader is not even imported.
FAST_FROM_BYTES = 2 << 20
BYTES_PER_PROCESS = 32 << 20
MAX_PROCESSES = 8
# This much of a traces file takes as long to read as one solution.
_BYTES_LIKE_A_SOLUTION = 40_000


def scan(source: TraceSource, selection: Selection, fast: bool | None) -> Table:
    sizes = [path.stat().st_size if path.exists() else 0 for path in source.files]
    is_fast = sum(sizes) >= FAST_FROM_BYTES if fast is None else fast
    if is_fast:
        from fibench.analysis.fast_reader import FastReader
    solutions = sum(len(names) for *_, names in os.walk(source.path / "solutions"))
    own, *others = divide(sizes, _processes(sum(sizes)), solutions * _BYTES_LIKE_A_SOLUTION)
    scan_share = partial(
        _scan_share, source.files, selection, FastReader if is_fast else RecordReader
    )
    if others:
        # A spawned process would import the user's script again, and pandas too.
        with ProcessPoolExecutor(len(others), multiprocessing.get_context("fork")) as pool:
            pending = pool.map(scan_share, others)
            first = scan_share(own)
            # They are needed next, so this process's share was made smaller to read them now.
            _ = source.state
            shares = [first, *pending]
    else:
        shares = [scan_share(own)]
    for _, problems in shares:
        for problem in problems:
            source.report(problem)
    return columns.joined([table for table, _ in shares])


def _processes(size: int) -> int:
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return max(1, min(size // BYTES_PER_PROCESS, len(os.sched_getaffinity(0)), MAX_PROCESSES))


def _scan_share(
    files: Sequence[Path],
    selection: Selection,
    kind: "type[FastReader | RecordReader]",
    share: tuple[Place, Place],
) -> tuple[Table, list[Problem]]:
    problems: list[Problem] = []
    reader = kind(problems.append, selection.needs)
    sieve = selection.sieve()
    for chunk in chunks(files, *share, problems.append):
        reader.read(chunk.only(list(map(sieve, chunk.lines))) if sieve else chunk)
    return _selected(columns.joined(reader.tables()), selection), problems


def _selected(table: Table, selection: Selection) -> Table:
    if not selection.allowed or not len(table.positions):
        return table
    is_chosen = np.ones(len(table.positions), bool)
    for name in selection.allowed:
        column = table.columns[columns.FIELDS[name].keys]
        names = [value for value in column.cat.categories if selection.accepts(name, value)]
        is_chosen &= column.isin(names).to_numpy()
    rows = np.flatnonzero(is_chosen)
    chosen = {keys: columns.taken(column, rows) for keys, column in table.columns.items()}
    return Table(chosen, table.positions[rows])
