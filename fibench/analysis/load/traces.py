"""Reads traces into a flat DataFrame."""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np
import pandas as pd

from fibench.analysis.current import mark
from fibench.analysis.load import columns
from fibench.analysis.load.chunks import Place, RecordReader, chunks, divide, file_indices
from fibench.analysis.load.columns import Table
from fibench.analysis.load.filters import Filters, Names
from fibench.analysis.load.grouping import one_of_each
from fibench.analysis.load.sources import Location, TraceSource, warn_of
from fibench.dataset import Problem
from fibench.errors import FibenchError, did_you_mean
from fibench.schema import Trace

if TYPE_CHECKING:
    from fibench.analysis.load.fast_reader import FastReader

# Less than this is read before anyone notices, so the fast reader is not even imported.
FAST_FROM_BYTES = 2 << 20
BYTES_PER_PROCESS = 32 << 20
MAX_PROCESSES = 8
# This much of a traces file takes as long to read as one solution.
_BYTES_LIKE_A_SOLUTION = 40_000


def load_traces(
    source: Location = ".",
    *,
    definition: Names = None,
    solution: Names = None,
    hardware: Names = None,
    status: Names = None,
) -> pd.DataFrame:
    """A row for each trace of a dataset, a folder of JSONL files or one such file.

    Each filter takes a name or several, and for `hardware` a part of the name will do. A line
    that cannot be read raises a `BadLineWarning` with its path and number, and is passed over.
    """
    opened = TraceSource(source)
    wanted = Filters.of(definition=definition, solution=solution, hardware=hardware, status=status)
    traces = read(opened, wanted)
    warn_of(opened.problems)
    return traces


def read(source: TraceSource, filters: Filters, *, fast: bool | None = None) -> pd.DataFrame:
    """Reads the traces, and leaves bad lines in `source.problems`. `fast` chooses the reader."""
    table, positions = _scan(source, filters, fast)
    traces = columns.named(table, len(positions), filters.needs)
    _add_authors(traces, source, file_indices(positions))
    mark(traces, source.state)
    return traces


def require_each(traces: pd.DataFrame, filters: Filters, source: TraceSource) -> None:
    """Refuses a filter's name that matched nothing, which is most likely mistyped."""
    for column, names in filters.allowed.items():
        for name in sorted(names):
            alone = Filters.of(**{column: name})
            if not any(alone.accepts(column, value) for value in traces[column].cat.categories):
                filed = {"definition": [*source.definitions], "solution": [*source.solutions]}
                known = filed.get(column, [])
                hint = "" if name in known else did_you_mean(name, known)
                others = " under these filters" if len(filters.allowed) > 1 else ""
                raise FibenchError(f"there are no results for the {column} {name!r}{others}{hint}")


def frame_of(traces: Sequence[Trace]) -> pd.DataFrame:
    """The fields' columns, for results that are in memory."""
    rows = [dict(columns.leaves(trace.model_dump())) for trace in traces]
    return columns.named(columns.table(rows), len(rows))


def _add_authors(traces: pd.DataFrame, source: TraceSource, files: columns.Positions) -> None:
    solutions = traces["solution"].cat
    authors = [
        filed.author if (filed := source.solutions.get(name)) else _author_in(source.files[file])
        for name, file in zip(
            solutions.categories, files[one_of_each(solutions.codes.to_numpy(int))], strict=True
        )
    ]
    column = columns.typed(columns.FIELDS["solution"].keys, authors)
    traces.insert(2, "author", columns.taken(column, solutions.codes.to_numpy()))


def _author_in(path: Path) -> str | None:
    """The author in a path such as traces/<author>/<op_type>/<definition>.jsonl."""
    parents = path.absolute().parents
    return unquote(parents[1].name) if len(parents) > 2 and parents[2].name == "traces" else None


def _scan(source: TraceSource, filters: Filters, fast: bool | None) -> Table:
    """Runs a reader over the source's lines, on several cores if there are many."""
    sizes = [path.stat().st_size if path.exists() else 0 for path in source.files]
    is_fast = sum(sizes) >= FAST_FROM_BYTES if fast is None else fast
    if is_fast:
        from fibench.analysis.load.fast_reader import FastReader
    solutions = sum(len(names) for *_, names in os.walk(source.path / "solutions"))
    own, *others = divide(sizes, _processes(sum(sizes)), solutions * _BYTES_LIKE_A_SOLUTION)
    scan_share = partial(
        _scan_share, source.files, filters, FastReader if is_fast else RecordReader
    )
    if others:
        # A spawned process would import the user's script again, and pandas too.
        with ProcessPoolExecutor(len(others), multiprocessing.get_context("fork")) as pool:
            pending = pool.map(scan_share, others)
            first = scan_share(own)
            # It is needed next, and this process's share was made smaller to read it now.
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
    filters: Filters,
    kind: "type[FastReader | RecordReader]",
    share: tuple[Place, Place],
) -> tuple[Table, list[Problem]]:
    problems: list[Problem] = []
    reader = kind(problems.append, filters.needs)
    prefilter = filters.prefilter()
    for chunk in chunks(files, *share, problems.append):
        reader.read(chunk.only(list(map(prefilter, chunk.lines))) if prefilter else chunk)
    return _selected(columns.joined(reader.tables()), filters), problems


def _selected(table: Table, filters: Filters) -> Table:
    if not filters.allowed or not len(table.positions):
        return table
    is_chosen = np.ones(len(table.positions), bool)
    for name in filters.allowed:
        column = table.columns[columns.FIELDS[name].keys]
        names = [value for value in column.cat.categories if filters.accepts(name, value)]
        is_chosen &= column.isin(names).to_numpy()
    rows = np.flatnonzero(is_chosen)
    chosen = {keys: columns.taken(column, rows) for keys, column in table.columns.items()}
    return Table(chosen, table.positions[rows])
