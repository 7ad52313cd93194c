"""The one time by which each result is ranked, with its clock and its uncertainty."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fibench.analysis.current import RULE_COLUMNS
from fibench.analysis.load.columns import Mask, has, optional
from fibench.analysis.passes import pass_of
from fibench.errors import require_one_of
from fibench.schema import noise

RANKED_TIMES = ("kernel_gpu_ms", "kernel_ms", "latency_ms", "e2e_ms")
TIMES_OF_BOTH_PASSES = (*RANKED_TIMES, *(f"backward_{time}" for time in RANKED_TIMES))
DEFAULT_TIMES = ("kernel_gpu_ms", "latency_ms")
BACKWARD_ALONE = (
    "Work can move from the backward pass to the forward; backward_latency_ms has both."
)
GROUP_KEYS = ["definition", "hardware", "time", "clock"]
"""Results are compared only where all of these agree."""


_FIGURES = (
    *(*RANKED_TIMES, "speedup_factor", "kernel_ms_status", "kernel_gpu_ms_status"),
    *(f"{time}_{name}" for time in RANKED_TIMES for name in ("clock", "low", "high")),
)
RANKING_COLUMNS = (
    *RULE_COLUMNS,
    *(prefix + name for prefix in ("", "forward_", "backward_") for name in _FIGURES),
)
"""All that the rankings read."""


def require_ranked(time: str | None, among: Sequence[str] = RANKED_TIMES) -> None:
    if time is not None:
        require_one_of(time, among, f"there is no time {time!r} to rank by")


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
        is_replayed, is_host = _is_replayed(traces, name)[rows], clocks[rows] == "host"
        gpu_floors = np.where(is_replayed, noise.REPLAYED_FLOOR, noise.EAGER_FLOOR)
        floors[rows] = np.where(is_host, noise.HOST_FLOOR, gpu_floors) + noise.JITTER_MS / ms[rows]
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
    """The clock of each time. FlashInfer-Bench records none, so its other fields must tell."""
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


def _is_replayed(traces: pd.DataFrame, time: str) -> Mask:
    """Whether fibench took the time from a CUDA graph."""
    prefix = "backward_" if pass_of(time) == "backward" else ""
    is_captured = (optional(traces, f"{prefix}kernel_ms_status") == "ok").to_numpy(bool)
    return is_captured & has(traces, f"{time}_clock") & ("kernel" in time)
