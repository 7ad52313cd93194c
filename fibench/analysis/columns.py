"""Which column each field of a trace goes to, and how columns are typed and ordered."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import pandas as pd

from fibench.schema import TIMES, Measurement

Kind = Literal["name", "text", "time", "float", "int", "flag", "moment", "json"]
Keys = tuple[str, ...]


class Field(NamedTuple):
    keys: Keys
    kind: Kind


def _under(parent: str, **kinds: Kind) -> dict[str, Field]:
    return {name: Field((*filter(None, parent.split(".")), name), kinds[name]) for name in kinds}


_PERFORMANCE = "evaluation.performance"
_KINDS: dict[object, Kind] = {str: "name", int: "int", bool: "flag", float: "float"}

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
# The rest are there if some trace has them.
FIELDS = {
    **CORE,
    **_under("evaluation", warnings="json"),
    **_under("workload", inputs="json"),
    **_under("evaluation.environment", libs="json"),
    **_under("evaluation.correctness", extra="json"),
    **_under(_PERFORMANCE, kernels="json", library_only="flag", flops="float", bytes="float"),
    **_under(
        f"{_PERFORMANCE}.conditions", sm_clock_mhz="int", throttled_by="json", other_processes="int"
    ),
    **_under(
        "evaluation.provenance",
        seed="int",
        fibench="name",
        definition_hash="name",
        solution_hash="name",
        workload_hash="name",
        settings="json",
        confined="flag",
        reference_matmul_precision="name",
    ),
    **{
        f"{time}_{name}": Field(
            ("evaluation", "performance", "measurements", time, name), _KINDS[field.annotation]
        )
        for time in TIMES
        for name, field in Measurement.model_fields.items()
    },
}
DERIVED = ("author", "stale", "definition_changed", "solution_changed")
AXES: Keys = ("workload", "axes")

_NAMES = {field.keys: name for name, field in FIELDS.items()}
_BRANCHES = {keys[:depth] for keys in _NAMES for depth in range(len(keys))} | {AXES}


def leaves(record: Mapping[str, Any], parent: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """The values of a trace, or of the part of one at `parent`, that each get a cell."""
    for key, value in record.items():
        keys = (*parent, key)
        if value is not None:
            yield from leaves(value, keys) if keys in _BRANCHES else [(keys, value)]


def table(rows: Sequence[Mapping[Keys, Any]]) -> dict[Keys, "pd.Series[Any]"]:
    """Typed columns from rows of `leaves`."""
    present = {keys: None for row in rows for keys in row}
    return {keys: typed(keys, [row.get(keys) for row in rows]) for keys in present}


def kind_of(keys: Keys) -> Kind:
    if keys in _NAMES:
        return FIELDS[_NAMES[keys]].kind
    return "int" if keys[:-1] == AXES else "json"


def typed(keys: Keys, values: Sequence[Any]) -> "pd.Series[Any]":
    kind = kind_of(keys)
    if kind == "moment":
        return pd.Series(map(_moment, values), dtype="datetime64[us, UTC]")
    cells = pd.Series(values, dtype=object)
    if kind in ("time", "float"):
        numbers = pd.to_numeric(cells, errors="coerce").astype(float)
        # The format's writers put 0 for a time that they did not measure.
        return numbers.where(numbers > 0) if kind == "time" else numbers
    if kind == "int" and all(value is None or abs(value) < 2**63 for value in values):
        return cells.astype("Int64")
    if kind == "name":
        return pd.Series(pd.Categorical(values))
    return cells.astype("boolean") if kind == "flag" else cells


def named(columns: Mapping[Keys, "pd.Series[Any]"], length: int) -> pd.DataFrame:
    """The frame that users see. A key that fibench does not know is named by its dotted path."""
    frame = {}
    for name, field in FIELDS.items():
        if field.keys in columns:
            frame[name] = columns[field.keys]
        elif name in CORE:
            frame[name] = typed(field.keys, [None]).repeat(length).reset_index(drop=True)
        if name == "uuid":
            for keys in sorted(keys for keys in columns if keys[:-1] == AXES):
                axis = columns[keys]
                is_whole = axis.dtype == "Int64" and not axis.hasnans
                frame[axis_column(keys[-1])] = axis.astype("int64") if is_whole else axis
    for keys in sorted(columns.keys() - _NAMES.keys()):
        if keys[:-1] != AXES:
            frame[".".join(("trace", *keys) if len(keys) == 1 else keys)] = columns[keys]
    return pd.DataFrame(frame, copy=False)


def axis_column(axis: str) -> str:
    is_taken = axis in FIELDS or axis in DERIVED or "." in axis
    return f"axes.{axis}" if is_taken else axis


def _moment(text: str | None) -> datetime | None:
    """FlashInfer-Bench writes no zone, and UTC is the guess that is the same on every machine."""
    try:
        moment = datetime.fromisoformat(text or "")
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
