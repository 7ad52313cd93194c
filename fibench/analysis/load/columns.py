"""Which column each field of a trace goes to, and how columns are typed and ordered."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import union_categoricals

from fibench.schema import TIMES, Measurement, Record
from fibench.schema.roofline import Roofline
from fibench.schema.workload import SWEEP_KEY

Kind = Literal["name", "text", "time", "float", "int", "flag", "moment", "json"]
Keys = tuple[str, ...]
Column: TypeAlias = "pd.Series[Any]"
Row = dict[str, Any]
Positions = NDArray[np.integer[Any]]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


class Field(NamedTuple):
    keys: Keys
    kind: Kind


class Table(NamedTuple):
    columns: dict[Keys, Column]
    positions: Positions
    """Where each row's line is, as in `Chunk.positions`."""


def _under(parent: str, **kinds: Kind) -> dict[str, Field]:
    return {name: Field((*filter(None, parent.split(".")), name), kinds[name]) for name in kinds}


_PERFORMANCE = "evaluation.performance"
_KINDS: dict[object, Kind] = {str: "name", int: "int", bool: "flag"}


def _of_record(parent: str, record: type[Record], prefix: str = "") -> dict[str, Field]:
    """The columns of a record of plain values. All but text, counts and flags are floats."""
    return {
        prefix + name: Field(
            (*parent.split("."), name),
            _KINDS.get((get_args(field.annotation) or [field.annotation])[0], "float"),
        )
        for name, field in record.model_fields.items()
    }


def _of_pass(parent: str, prefix: str = "", times: Sequence[str] = TIMES) -> dict[str, Field]:
    """The fields of a `Performance`."""
    timed: dict[str, Kind] = dict.fromkeys((*times, "speedup_factor"), "time")
    fields = {
        **_under(parent, **timed, kernel_ms_status="name", kernel_gpu_ms_status="name"),
        **_under(parent, kernels="json", library_only="flag", flops="float", bytes="float"),
        **_of_record(f"{parent}.roofline", Roofline),
        **_under(parent, peak_memory_bytes="int", reference_peak_memory_bytes="int"),
        **_under(
            f"{parent}.conditions", sm_clock_mhz="int", throttled_by="json", other_processes="int"
        ),
    }
    for time in times:
        fields |= _of_record(f"{parent}.measurements.{time}", Measurement, f"{time}_")
    return {name if "backward" in name else prefix + name: fields[name] for name in fields}


# These are in every frame, in this order, with the axes after `uuid`.
CORE = {
    **_under("", definition="name", solution="name"),
    **_under("evaluation", status="name"),
    **_under("evaluation.environment", hardware="name"),
    **_under("workload", uuid="name"),
    **{name: Field(("evaluation", "performance", name), "time") for name in TIMES},
    **_under(_PERFORMANCE, speedup_factor="time"),
    **_under(_PERFORMANCE, kernel_ms_status="name", kernel_gpu_ms_status="name"),
    **_under("evaluation.correctness", max_relative_error="float", max_absolute_error="float"),
    **_under("evaluation", reason="name", message="text", timestamp="moment", log="text"),
}
PASS_FIELDS = _of_pass(_PERFORMANCE)
# The rest are there if some trace has them.
FIELDS = {
    **CORE,
    **_under("evaluation", warnings="json"),
    **_under("workload", inputs="json"),
    **_under("evaluation.environment", libs="json"),
    **_under("evaluation.correctness", extra="json"),
    **_under(
        "evaluation.provenance",
        seed="int",
        fibench="name",
        definition_hash="name",
        solution_hash="name",
        imports="json",
        workload_hash="name",
        settings="json",
        confined="flag",
        reference_matmul_precision="name",
    ),
    **PASS_FIELDS,
    **_of_pass(f"{_PERFORMANCE}.autograd", "autograd_"),
    **_of_pass(f"{_PERFORMANCE}.backward", "backward_", (*TIMES, "reference_backward_ms")),
    **_of_pass("evaluation.forward", "forward_"),
    **_of_pass("evaluation.forward.autograd", "forward_autograd_"),
}
# Columns that `load_traces` works out, then those that `timed` adds.
DERIVED = (
    *("author", "stale", "definition_changed", "solution_changed", "workload_changed"),
    *("swept", "looser_tolerance", "stricter_tolerance"),
    *("time", "clock", "ms", "floor", "spread"),
)
AXES: Keys = ("workload", "axes")
SWEEP_LABELS = f"workload.{SWEEP_KEY}"

_NAMES = {field.keys: name for name, field in FIELDS.items()}
BRANCHES = {keys[:depth] for keys in _NAMES for depth in range(len(keys))} | {AXES}
"""The parts of a trace whose own fields get columns."""


def leaves(record: Mapping[str, Any], parent: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Flattens a trace, or its part at `parent`, into the values that each get a cell."""
    for key, value in record.items():
        keys = (*parent, key)
        if value is not None:
            yield from leaves(value, keys) if keys in BRANCHES else [(keys, value)]


def kind_of(keys: Keys) -> Kind:
    if keys in _NAMES:
        return FIELDS[_NAMES[keys]].kind
    return "int" if keys[:-1] == AXES else "json"


def typed(keys: Keys, values: Collection[Any]) -> Column:
    kind = kind_of(keys)
    if kind == "moment":
        is_parsed = isinstance(values, np.ndarray) and values.dtype != object
        naive = np.asarray(values) if is_parsed else moments(values)
        return pd.Series(pd.DatetimeIndex(naive, tz="UTC"), copy=False)
    is_numeric = isinstance(values, np.ndarray) and values.dtype == float
    cells = pd.Series(values, dtype=float if is_numeric else object, copy=False)
    if kind in ("time", "float"):
        numbers = cells if is_numeric else pd.to_numeric(cells, errors="coerce").astype(float)
        # The format's writers put 0 for a time that they did not measure.
        return numbers.where(numbers > 0) if kind == "time" else numbers
    if kind == "int" and max(map(abs, filter(None, values)), default=0) < 2**63:
        return cells.astype("Int64")
    if kind == "name":
        names = pd.Index(sorted({str(name) for name in values if name is not None}), dtype=str)
        return pd.Series(pd.Categorical.from_codes(names.get_indexer(pd.Index(cells)), names))
    return cells.astype("boolean") if kind == "flag" else cells


def moments(texts: Collection[str]) -> NDArray[np.datetime64]:
    """Parses timestamps. One with no zone, as FlashInfer-Bench writes them, is taken as UTC."""
    try:
        parsed = np.fromiter(map(datetime.fromisoformat, texts), object, len(texts))
    except ValueError:
        parsed = np.fromiter(map(_moment, texts), object, len(texts))
    in_utc = pd.to_datetime(parsed, utc=True, errors="coerce", cache=False)
    return in_utc.to_numpy("datetime64[us]")


def table(rows: Sequence[Mapping[Keys, Any]]) -> dict[Keys, Column]:
    """Typed columns from rows of `leaves`."""
    present = {keys for row in rows for keys in row}
    return {keys: typed(keys, [row.get(keys) for row in rows]) for keys in present}


def taken(column: Column, positions: Positions) -> Column:
    """The cells at `positions`. A position of -1 gives an empty cell."""
    if column.dtype == object:
        return pd.Series(np.append(column.to_numpy(), [None])[positions], dtype=object, copy=False)
    return pd.Series(column.array.take(positions, allow_fill=True), copy=False)


def blank(keys: Keys, length: int) -> Column:
    return taken(typed(keys, []), np.full(length, -1))


def joined(tables: Sequence[Table]) -> Table:
    """All rows in the order of their positions. Empties `tables` as it goes, to save memory."""
    tables = [table for table in tables if len(table.positions)] or tables[:1]
    if len(tables) == 1:
        return tables[0]
    positions = np.concatenate([table.positions for table in tables])
    order = np.argsort(positions, kind="stable")
    is_in_order = bool((np.diff(positions) > 0).all())
    columns = {}
    for keys in {keys for table in tables for keys in table.columns}:
        parts = [
            table.columns.pop(keys) if keys in table.columns else blank(keys, len(table.positions))
            for table in tables
        ]
        if kind_of(keys) == "name":
            column = pd.Series(union_categoricals(parts, sort_categories=True))
        else:
            column = pd.concat(parts, ignore_index=True)
        columns[keys] = column if is_in_order else taken(column, order)
    return Table(columns, positions[order])


def named(
    columns: Mapping[Keys, Column], length: int, needs: Callable[[Keys], bool] = lambda _: True
) -> pd.DataFrame:
    """The frame that users see. A key that fibench does not know is named by its dotted path."""
    present = {keys: column for keys, column in columns.items() if _has_a_value(column)}
    frame = {}
    for name, field in FIELDS.items():
        if field.keys in present:
            frame[name] = _without_unused_names(present[field.keys])
        elif name in CORE and needs(field.keys):
            frame[name] = blank(field.keys, length)
        if name == "uuid":
            for keys in sorted(keys for keys in present if keys[:-1] == AXES):
                axis = present[keys]
                is_whole = axis.dtype == "Int64" and not axis.hasnans
                frame[axis_column(keys[-1])] = axis.astype("int64") if is_whole else axis
    for keys in sorted(present.keys() - _NAMES.keys()):
        if keys[:-1] != AXES:
            frame[".".join(("trace", *keys) if len(keys) == 1 else keys)] = present[keys]
    # pandas warns of each column that is added to a hundred separate ones. Copying joins them.
    return pd.DataFrame(frame, copy=sum(isinstance(c.dtype, np.dtype) for c in frame.values()) > 80)


def axis_column(axis: str) -> str:
    is_taken = axis in FIELDS or axis in DERIVED or "." in axis
    return f"axes.{axis}" if is_taken else axis


def axes_of(traces: pd.DataFrame) -> list[str]:
    """The axis columns in which these traces have a value."""
    others = (name for name in traces.columns if name not in FIELDS and name not in DERIVED)
    axes = (name for name in others if "." not in name or name.startswith("axes."))
    return [name for name in axes if _has_a_value(traces[name])]


def axis_values(traces: pd.DataFrame) -> list[dict[str, int]]:
    """Each trace's axes, as its workload has them."""
    return [
        {name.removeprefix("axes."): int(size) for name, size in row.items() if size is not None}
        for row in records(traces[axes_of(traces)])
    ]


def optional(traces: pd.DataFrame, name: str) -> Column:
    """A field's column, which is empty where no trace has the field."""
    if name in traces:
        return traces[name]
    return blank(FIELDS[name].keys, len(traces)).set_axis(traces.index)


def has(traces: pd.DataFrame, name: str) -> Mask:
    """Which traces have a value in a column that may be missing."""
    return traces[name].notna().to_numpy() if name in traces else np.zeros(len(traces), bool)


def flag(traces: pd.DataFrame, name: str) -> Mask:
    """Which traces have True in a column that may be missing."""
    return traces[name].eq(True).to_numpy(bool) if name in traces else np.zeros(len(traces), bool)


def records(frame: pd.DataFrame) -> list[Row]:
    """The rows as plain Python values, with None for what is missing."""
    names, cells = list(frame.columns), frame.astype(object).where(frame.notna(), None)
    return [dict(zip(names, row, strict=True)) for row in cells.to_numpy().tolist()]


def _moment(text: str) -> datetime | None:
    """Parses one timestamp. pandas 2 would give one with no zone the zone of the one before."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return None


def _has_a_value(column: Column) -> bool:
    return bool(column.iloc[:1].notna().any() or column.notna().any())


def _without_unused_names(column: Column) -> Column:
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column
    # Counting is far quicker than the sort in `remove_unused_categories`.
    uses = np.bincount(column.cat.codes.to_numpy(int) + 1, minlength=len(column.cat.categories) + 1)
    return column if uses[1:].all() else column.cat.remove_unused_categories()
