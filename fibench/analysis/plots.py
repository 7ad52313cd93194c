"""Plot helpers for notebooks. Each takes a frame from `load_traces` and returns a Plotly figure.

A figure shows the latest results for one definition, hardware and clock.
"""

import pandas as pd
from plotly.graph_objects import Figure

from fibench.analysis.gpu_specs import Peaks
from fibench.analysis.leaderboard import rank
from fibench.analysis.matrix import ResultMatrix
from fibench.analysis.report import figures
from fibench.analysis.report.figures import Plotter
from fibench.errors import FibenchError, require_one_of

__all__ = ["Peaks", "roofline", "speedup_share", "time_against"]


def time_against(
    traces: pd.DataFrame,
    axis: str | None = None,
    *,
    time: str | None = None,
    allow_loose: bool = False,
) -> Figure:
    """Each solution's time against an axis, by default the one with the most values."""
    matrix, plotter = _only_matrix(traces, time, allow_loose)
    if not plotter.axes:
        raise FibenchError(f"{matrix.group['definition']} has no axis that varies")
    if axis is not None:
        require_one_of(axis, plotter.axes, f"these traces have no axis {axis!r}")
    return _drawn(plotter.time(axis or plotter.axes[0]), matrix)


def roofline(
    traces: pd.DataFrame,
    peaks: Peaks | None = None,
    *,
    time: str | None = None,
    allow_loose: bool = False,
) -> Figure:
    """Throughput against arithmetic intensity, under the hardware's peaks if they are known."""
    matrix, plotter = _only_matrix(traces, time, allow_loose)
    if not plotter.has_costs:
        raise FibenchError(
            "these traces have no `flops` and `bytes`. They come from the definition's `cost` "
            "hook, or you can add the two columns yourself"
        )
    return _drawn(plotter.roofline(peaks and Peaks(*peaks)), matrix)


def speedup_share(
    traces: pd.DataFrame,
    baseline: str | None = None,
    *,
    time: str | None = None,
    allow_loose: bool = False,
) -> Figure:
    """The share of workloads at or above each speedup, over a baseline or else the reference."""
    matrix, plotter = _only_matrix(traces, time, allow_loose, baseline, swept=False)
    return _drawn(plotter.share(matrix.baseline(baseline) if baseline else None), matrix)


def _only_matrix(
    traces: pd.DataFrame,
    time: str | None,
    allow_loose: bool,
    baseline: str | None = None,
    swept: bool = True,
) -> tuple[ResultMatrix, Plotter]:
    report = rank(traces, time=time, baseline=baseline, allow_loose=allow_loose, swept=swept)
    matrices = [matrix for matrix in report.matrices if matrix.passed.any()]
    if not matrices:
        raise FibenchError(
            " ".join(["there is no current, passing result to plot.", *report.notes])
        )
    if len(matrices) > 1:
        listing = "".join(
            f"\n  {', '.join(map(str, matrix.group.values()))}" for matrix in matrices[:10]
        )
        raise FibenchError(f"filter the traces to one definition, hardware and clock:{listing}")
    if baseline and matrices[0].baseline(baseline) is None:
        raise FibenchError(f"{baseline} has no current result among these traces")
    return matrices[0], Plotter(matrices[0], report.results)


def _drawn(figure: figures.Figure, matrix: ResultMatrix) -> Figure:
    title = f"{matrix.group['definition']} on {matrix.group['hardware']}"
    return Figure(figures.titled(figure, title)).update_layout(template="plotly_white")
