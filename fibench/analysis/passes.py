"""A run with `--backward` is a result for each pass, and one may pass where the other fails."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pandas as pd

from fibench.analysis.load.columns import PASS_FIELDS, Column, Mask, Row, has, optional
from fibench.analysis.load.grouping import cells, groups_of, one_of_each

Pass = Literal["forward", "backward"]


def pass_of(time: str | None) -> Pass:
    return "backward" if time and time.startswith("backward_") else "forward"


def fails_only_backward(traces: pd.DataFrame) -> Mask:
    return has(traces, "forward_latency_ms")


def has_backward(traces: pd.DataFrame) -> Mask:
    """Which traces are of a run with `--backward`, even if its forward pass failed."""
    was_asked = map_settings(traces, lambda settings: settings.get("backward"))
    return was_asked | fails_only_backward(traces) | has(traces, "backward_latency_ms")


def map_settings(traces: pd.DataFrame, test: Callable[[Row], object]) -> Mask:
    groups = groups_of(traces, ["settings"])
    distinct = cells(traces, ["settings"], one_of_each(groups))
    return np.array([bool(test(settings or {})) for (settings,) in distinct], bool)[groups]


def as_pass(traces: pd.DataFrame, pass_: Pass) -> pd.DataFrame:
    """The traces that tell of one pass, with its status and figures in the usual columns."""
    if pass_ == "backward":
        traces = traces[has_backward(traces)]
        rows = np.ones(len(traces), bool)
    elif not (rows := fails_only_backward(traces)).any():
        return traces
    replaced = {
        name: with_values(optional(traces, name), rows, optional(traces, f"{pass_}_{name}"))
        for name in PASS_FIELDS
        if name in traces or f"{pass_}_{name}" in traces
    }
    if pass_ == "forward":
        outcome = {"status": "PASSED", "reason": None, "message": None}
        replaced |= {n: with_values(traces[n], rows, v) for n, v in outcome.items() if n in traces}
    return pd.DataFrame({name: traces[name] for name in traces.columns} | replaced)


def with_values(column: Column, rows: Mask, other: Any) -> Column:
    """`Series.mask`, also for values that are not among a column's categories."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column.mask(rows, other)
    names = np.where(rows, np.asarray(other, object), column.to_numpy(object))
    return pd.Series(names, column.index, "category")
