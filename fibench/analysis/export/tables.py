"""Traces as a flat table, and any table as a CSV or Parquet file."""

import json
from collections.abc import Collection, Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from fibench.analysis.load.columns import SWEEP_LABELS, Column
from fibench.analysis.report.text import as_csv
from fibench.dataset.writing import write_file
from fibench.errors import FibenchError
from fibench.schema import Definition
from fibench.schema.definition import dtype_of
from fibench.schema.workload import SWEEP_KEY


def flat_traces(traces: pd.DataFrame, definitions: Mapping[str, Definition]) -> pd.DataFrame:
    """`load_traces`' columns with one plain type each, and what a sweep varies besides axes.

    Lists and mappings become JSON.
    """
    facts = {
        name: {"dtype": dtype_of(definition)} | definition.const_axes
        for name, definition in definitions.items()
    }
    labels = traces[SWEEP_LABELS] if SWEEP_LABELS in traces else [None] * len(traces)
    # A definition that has changed since no longer tells what was measured.
    names = traces["definition"].astype(object).mask(traces["definition_changed"])
    parts = [
        traces.drop(columns=SWEEP_LABELS, errors="ignore").reset_index(drop=True),
        _spread(map(facts.get, names), "definition."),
        _spread(labels, f"{SWEEP_KEY}."),
    ]
    return pd.DataFrame(
        {
            # Only an axis can have such a name, which a spreadsheet might run as a formula.
            name if name[:1].isidentifier() else f"axes.{name}": _plain(part[name])
            for part in parts
            for name in part.columns
        }
    )


def require_rows(
    table: pd.DataFrame, solutions: Iterable[str] | None, models: Iterable[str] | None
) -> None:
    """Refuses a filter's name that has no row, which is most likely mistyped."""
    for name in solutions or ():
        if not any(is_among(solution, [name]) for solution in table["solution"]):
            raise FibenchError(f"there are no results for the solution {name!r} in this layout")
    for name in models or ():
        if name not in set(table["model"]):
            raise FibenchError(f"there are no results for the definition {name!r} in this layout")


def is_among(solution: str, names: Collection[str] | None) -> bool:
    """Whether the solution's name starts with one of these words. Without any, it is true."""
    return not names or f"{solution}_".startswith(tuple(f"{name}_" for name in names))


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Writes CSV or Parquet, according to the file's suffix."""
    is_csv = file_format(path) == "csv"
    if not is_csv and not find_spec("pyarrow"):
        raise FibenchError("Parquet needs pyarrow: pip install pyarrow")
    write_file(path, as_csv(table).encode() if is_csv else table.to_parquet(index=False))


def file_format(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in (".csv", ".parquet"):
        raise FibenchError(f"{path} must end in .csv or .parquet")
    return suffix[1:]


def _spread(mappings: Iterable[object], prefix: str) -> pd.DataFrame:
    rows = [mapping if isinstance(mapping, dict) else {} for mapping in mappings]
    return pd.DataFrame(rows).convert_dtypes().add_prefix(prefix)


def _plain(column: Column) -> Column:
    if column.dtype != object:
        return column
    is_text = all(isinstance(value, str) for value in column.dropna())
    return (column if is_text else column.map(json.dumps, na_action="ignore")).astype("string")
