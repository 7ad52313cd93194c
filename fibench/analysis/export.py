"""Traces as CSV or Parquet, in fibench's columns or as a table of mixed batches."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from fibench.analysis.columns import Column, optional
from fibench.analysis.counting import last_of_pass
from fibench.analysis.projection import Projection, Timing, project
from fibench.analysis.results import require_ranked, timed
from fibench.analysis.tables import as_csv, records
from fibench.dataset.writing import write_file
from fibench.errors import FibenchError
from fibench.schema import Definition
from fibench.schema.batch_spec import BatchSpec
from fibench.schema.definition import dtype_of
from fibench.schema.workload import SWEEP_KEY

_LABELS = f"workload.{SWEEP_KEY}"


def flat_traces(traces: pd.DataFrame, definitions: Mapping[str, Definition]) -> pd.DataFrame:
    """`load_traces`' columns with one plain type each, and what a sweep varies besides axes.

    Lists and mappings become JSON.
    """
    facts = {
        name: {"dtype": dtype_of(definition)} | definition.const_axes
        for name, definition in definitions.items()
    }
    labels = traces[_LABELS] if _LABELS in traces else [None] * len(traces)
    # A definition that has changed since no longer tells what was measured.
    names = traces["definition"].astype(object).mask(traces["definition_changed"])
    parts = [
        traces.drop(columns=_LABELS, errors="ignore").reset_index(drop=True),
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


def projections(traces: pd.DataFrame, time: str | None = None) -> list[Projection]:
    """From the results that count. Without a GPU, the default time is `kernel_ms`."""
    require_ranked(time)
    if _LABELS not in traces:
        return []
    current = last_of_pass(traces[traces[_LABELS].notna()], "forward")
    is_cold = current["kernel_gpu_ms"].notna()
    return project(
        timing
        for name, rows in (("kernel_gpu_ms", current[is_cold]), ("kernel_ms", current[~is_cold]))
        for timing in _timings(rows, time or name)
    )


def mixed_batches(
    traces: pd.DataFrame,
    time: str | None = None,
    *,
    models: Collection[str] | None = None,
    solutions: Collection[str] | None = None,
) -> pd.DataFrame:
    """A row for each solution on each batch and tensor-parallel size.

    A row draws on several definitions and solutions, so rows are filtered here and not as traces:
    by the undivided model's definition, and by a solution's name or its first words, such as `fa3`.
    """
    table = pd.DataFrame(
        row.to_dict()
        for row in projections(traces, time)
        if (not models or row.fused.model in models) and is_among(row.fused.solution, solutions)
    )
    if table.empty:
        filters = " under these filters" if models or solutions else ""
        raise FibenchError(f"there are no results on batch specs{filters}; see `fibench sweep`")
    figures = (name for name in table.columns if name.endswith(("_ms", "_size", "_ratio")))
    return table.astype(dict.fromkeys(figures, float))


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
    """A name's first words will do. No names stand for all."""
    return not names or f"{solution}_".startswith(tuple(f"{name}_" for name in names))


def write_table(table: pd.DataFrame, path: Path) -> None:
    """In the format that the file's name ends in."""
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


def _timings(traces: pd.DataFrame, time: str) -> Iterator[Timing]:
    extras = {name: optional(traces, name) for name in ("solution_hash", f"{time}_median")}
    for row in records(timed(traces, time).assign(**extras)):
        match row[_LABELS]:
            case {
                "model": str(model),
                "tp": int(tp),
                "batch_spec": str(spec),
                "operation": str(op),
            }:
                # The key is free for other tools to use, in ways of their own.
                with suppress(FibenchError):
                    yield Timing(
                        *(model, tp, BatchSpec.parse(spec), op),
                        *(row["hardware"], row["solution"], row["solution_hash"]),
                        *(row["time"], row["clock"], row["ms"], row[f"{time}_median"]),
                    )
