"""A run with `--backward` is a result for each pass, and one may pass where the other fails."""

from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fibench.analysis.columns import PASS_FIELDS, Column, codes_of, one_of_each, optional

Pass = Literal["forward", "backward"]
Rows = NDArray[np.bool_]


def pass_of(time: str | None) -> Pass:
    return "backward" if time and time.startswith("backward_") else "forward"


def fails_only_backward(traces: pd.DataFrame) -> Rows:
    return optional(traces, "forward_latency_ms").notna().to_numpy()


def passes_backward(traces: pd.DataFrame) -> Rows:
    return optional(traces, "backward_latency_ms").notna().to_numpy()


def has_backward(traces: pd.DataFrame) -> Rows:
    """Only its settings show that a run whose forward pass failed was to have a backward pass."""
    found = fails_only_backward(traces) | passes_backward(traces)
    if "settings" in traces:
        codes = codes_of(traces["settings"])
        distinct = traces["settings"].to_numpy()[one_of_each(codes)]
        found |= np.array([isinstance(s, dict) and s.get("backward") for s in distinct], bool)[
            codes
        ]
    return found


def as_pass(traces: pd.DataFrame, pass_: Pass) -> pd.DataFrame:
    """The traces that tell of one pass, with its status and figures in the usual columns."""
    if pass_ == "backward":
        traces = traces[has_backward(traces)]
        rows = np.ones(len(traces), bool)
    elif not (rows := fails_only_backward(traces)).any():
        return traces
    cells = {
        name: _replaced(optional(traces, name), rows, optional(traces, f"{pass_}_{name}"))
        for name in PASS_FIELDS
        if name in traces or f"{pass_}_{name}" in traces
    }
    if pass_ == "forward":
        outcome = {"status": "PASSED", "reason": None, "message": None}
        cells |= {n: _replaced(traces[n], rows, v) for n, v in outcome.items() if n in traces}
    return pd.DataFrame({name: traces[name] for name in traces.columns} | cells)


def _replaced(column: Column, rows: Rows, other: "Column | str | None") -> Column:
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column.mask(rows, other)
    names = np.where(rows, np.asarray(other, object), column.to_numpy(object))
    return pd.Series(names, column.index, "category")
