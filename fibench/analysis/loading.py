"""Traces as a flat DataFrame."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fibench.analysis import columns
from fibench.analysis.counting import mark
from fibench.analysis.lines import file_indices
from fibench.analysis.scanning import scan
from fibench.analysis.selection import Names, Selection
from fibench.analysis.sources import Location, TraceSource, warn_of
from fibench.errors import FibenchError, did_you_mean
from fibench.schema import Trace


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
    wanted = Selection.of(
        definition=definition, solution=solution, hardware=hardware, status=status
    )
    traces = read(opened, wanted)
    warn_of(opened.problems)
    return traces


def read(source: TraceSource, selection: Selection, *, fast: bool | None = None) -> pd.DataFrame:
    """Leaves what could not be read in `source.problems`. Both readers give the same frame."""
    table, positions = scan(source, selection, fast)
    traces = columns.named(table, len(positions), selection.needs)
    _add_authors(traces, source, file_indices(positions))
    mark(traces, source.state)
    return traces


def require_each(traces: pd.DataFrame, selection: Selection, source: TraceSource) -> None:
    """Refuses a filter's name that matched nothing, which is most likely mistyped."""
    for column, names in selection.allowed.items():
        for name in sorted(names):
            alone = Selection.of(**{column: name})
            if not any(alone.accepts(column, value) for value in traces[column].cat.categories):
                filed = {"definition": [*source.definitions], "solution": [*source.solutions]}
                known = filed.get(column, [])
                hint = "" if name in known else did_you_mean(name, known)
                others = " under these filters" if len(selection.allowed) > 1 else ""
                raise FibenchError(f"there are no results for the {column} {name!r}{others}{hint}")


def frame_of(traces: Sequence[Trace]) -> pd.DataFrame:
    """The fields' columns, for results that are in memory."""
    rows = [dict(columns.leaves(trace.model_dump())) for trace in traces]
    return columns.named(columns.table(rows), len(rows))


def _add_authors(traces: pd.DataFrame, source: TraceSource, files: columns.Positions) -> None:
    solutions = traces["solution"].cat
    file_of = np.zeros(len(solutions.categories), int)
    file_of[solutions.codes] = files
    authors = [
        filed.author
        if (filed := source.solutions.get(name))
        else source.author_by_path(source.files[file])
        for name, file in zip(solutions.categories, file_of, strict=True)
    ]
    column = columns.typed(columns.FIELDS["solution"].keys, authors)
    traces.insert(2, "author", columns.taken(column, solutions.codes.to_numpy()))
