"""Which traces count, and the one time by which each is judged."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fibench.analysis import noise
from fibench.analysis.by_pass import Pass, as_pass, has_backward, pass_of
from fibench.analysis.columns import Positions, optional
from fibench.errors import FibenchError, did_you_mean

RANKED_TIMES = ("kernel_gpu_ms", "kernel_ms", "latency_ms", "e2e_ms")
TIMES_OF_BOTH_PASSES = (*RANKED_TIMES, *(f"backward_{time}" for time in RANKED_TIMES))
DEFAULT_TIMES = ("kernel_gpu_ms", "latency_ms")
BACKWARD_ALONE = (
    "Work can move from the backward pass to the forward; backward_latency_ms has both."
)
PAIR = ["definition", "hardware", "solution", "uuid"]
BASIS = ["definition", "hardware", "time", "clock"]
"""Results are compared only where all of these agree."""


_FIGURES = (
    *(*RANKED_TIMES, "speedup_factor", "kernel_ms_status", "kernel_gpu_ms_status"),
    *(f"{time}_{name}" for time in RANKED_TIMES for name in ("clock", "low", "high")),
)
RANKING_COLUMNS = (
    *(*PAIR, "status", "timestamp", "definition_hash", "solution_hash", "workload_hash"),
    *(prefix + name for prefix in ("", "forward_", "backward_") for name in _FIGURES),
)
"""All that this module and the rankings read, besides `settings` for the backward pass."""


def oldest_first(traces: pd.DataFrame) -> Positions:
    """Row numbers. Lines keep their order at equal times."""
    return np.argsort(_moments(traces), kind="stable")


def latest(traces: pd.DataFrame, pass_: Pass | None = None) -> pd.DataFrame:
    """The last result of each solution on each workload and hardware, unless it is out of date.

    A run with a backward pass and one without do not replace each other. With `pass_`, there is
    one row for each, which has the status and the figures of that pass.
    """
    if pass_ not in (None, "forward", "backward"):
        raise FibenchError(f"there is no pass {pass_!r}; use 'forward' or 'backward'")
    traces = latest_by(traces, PAIR)
    return last_of_pass(traces, pass_) if pass_ else traces


def latest_by(traces: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """As `latest`, where only results that agree in all of `keys` replace each other."""
    if "stale" in traces and traces["stale"].any():
        traces = traces[~traces["stale"]]
    return _of_current_workloads(traces.take(_newest(traces, keys, has_backward(traces))))


def last_of_pass(traces: pd.DataFrame, pass_: Pass) -> pd.DataFrame:
    traces = as_pass(traces, pass_)
    return traces.take(_newest(traces, PAIR))


def _of_current_workloads(traces: pd.DataFrame) -> pd.DataFrame:
    if "workload_hash" not in traces:
        return traces
    # A workload that was edited keeps its uuid, but is another piece of work.
    keys = ["definition", "uuid", "workload_hash"]
    hashed = traces[[*keys, "timestamp"]].dropna(subset=keys)
    current = pd.MultiIndex.from_frame(hashed.take(_newest(hashed, keys[:2]))[keys])
    return traces[
        traces["workload_hash"].isna() | pd.MultiIndex.from_frame(traces[keys]).isin(current)
    ]


def _newest(
    traces: pd.DataFrame, keys: list[str], apart: NDArray[np.bool_] | bool = False
) -> Positions:
    """Each group's row number, in their order. At equal times the later line is the newer."""
    names = [traces[key].astype("category").cat for key in keys]
    sizes = [len(column.categories) or 1 for column in names]
    # Quicker than `groupby`, which numbers each column anew.
    numbers = np.ravel_multi_index([column.codes for column in names], sizes)
    groups, distinct = pd.factorize(2 * numbers + apart)
    moments = _moments(traces)
    newest, rows = (np.full(len(distinct), np.iinfo(np.int64).min) for _ in range(2))
    np.maximum.at(newest, groups, moments)
    candidates = np.flatnonzero(moments == newest[groups])
    np.maximum.at(rows, groups[candidates], candidates)
    return np.sort(rows)


def _moments(traces: pd.DataFrame) -> Positions:
    """As integers, of which an unreadable time is the lowest."""
    return np.asarray(traces["timestamp"].dt.tz_localize(None)).view(np.int64)


def require_ranked(time: str | None, among: Sequence[str] = RANKED_TIMES) -> None:
    if time is not None and time not in among:
        hint = did_you_mean(time, among) or f"; use one of {', '.join(among)}"
        raise FibenchError(f"there is no time {time!r} to rank by{hint}")


def timed(traces: pd.DataFrame, time: str | None = None) -> pd.DataFrame:
    """Adds `time`, `clock`, `ms`, `floor` and `spread`, which are empty where there is no time.

    Unless `time` names one, each trace is judged by the first of `DEFAULT_TIMES` that it has.
    """
    require_ranked(time, TIMES_OF_BOTH_PASSES)
    names, clocks = (np.full(len(traces), None, object) for _ in range(2))
    ms, floors, spreads = (np.full(len(traces), np.nan) for _ in range(3))
    for name in (time,) if time else DEFAULT_TIMES:
        own = optional(traces, name).to_numpy(float)
        rows = np.isnan(ms) & ~np.isnan(own)
        names[rows], ms[rows] = name, own[rows]
        clocks[rows] = _clocks(traces, name)[rows]
        floors[rows] = noise.floor(
            ms[rows], _is_replayed(traces, name)[rows], clocks[rows] == "host"
        )
        width = optional(traces, f"{name}_high") - optional(traces, f"{name}_low")
        spreads[rows] = np.nan_to_num(width.abs().to_numpy()[rows] / 2 / ms[rows], posinf=0)
    return traces.assign(
        time=pd.Categorical(names),
        clock=pd.Categorical(clocks),
        ms=ms,
        floor=floors,
        spread=spreads,
    )


def _clocks(traces: pd.DataFrame, time: str) -> NDArray[np.object_]:
    """FlashInfer-Bench records no clock, but its other fields tell its methods apart."""
    clocks = np.full(len(traces), "unrecorded", object)
    is_first_two_mode = (traces["kernel_ms"].notna() & traces["e2e_ms"].isna()).to_numpy()
    if time == "kernel_gpu_ms":
        status = traces["kernel_gpu_ms_status"]
        for name in status.dropna().unique():
            is_cupti = not name.startswith(("cupti_fallback", "no_cupti"))
            clocks[(status == name).to_numpy()] = "cupti" if is_cupti else "cuda_events"
    elif time == "kernel_ms":
        clocks[:] = "cuda_events_eager"
        clocks[is_first_two_mode] = "cuda_events"
    elif time == "latency_ms":
        clocks[is_first_two_mode] = "cuda_events_with_copies"
    recorded = optional(traces, f"{time}_clock")
    is_recorded = recorded.notna().to_numpy()
    clocks[is_recorded] = recorded[is_recorded].to_numpy(object)
    return clocks


def _is_replayed(traces: pd.DataFrame, time: str) -> NDArray[np.bool_]:
    is_fibench = optional(traces, f"{time}_clock").notna()
    prefix = "backward_" if pass_of(time) == "backward" else ""
    is_captured = is_fibench & (optional(traces, f"{prefix}kernel_ms_status") == "ok")
    return (is_captured & ("kernel" in time)).to_numpy(bool)
