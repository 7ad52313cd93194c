"""Plot helpers for notebooks. Each takes a frame from `load_traces` and returns a Plotly figure.

A figure shows the latest results for one definition, hardware and clock.
"""

import pandas as pd
from plotly.graph_objects import Figure

from fibench.analysis import figures
from fibench.analysis.boards import Board
from fibench.analysis.data_sheets import Peaks
from fibench.analysis.figures import Plotter
from fibench.analysis.leaderboard import rank
from fibench.errors import FibenchError, did_you_mean

__all__ = ["Peaks", "roofline", "speedup_share", "time_against"]


def time_against(
    traces: pd.DataFrame,
    axis: str | None = None,
    *,
    time: str | None = None,
    allow_loose: bool = False,
) -> Figure:
    """Each solution's time against an axis, by default the one with the most values."""
    board, plotter = _only_board(traces, time, allow_loose)
    if not plotter.axes:
        raise FibenchError(f"{board.basis['definition']} has no axis that varies")
    if axis is not None and axis not in plotter.axes:
        hint = did_you_mean(axis, plotter.axes) or f"; use one of {', '.join(plotter.axes)}"
        raise FibenchError(f"these traces have no axis {axis!r}{hint}")
    return _drawn(plotter.time(axis or plotter.axes[0]), board)


def roofline(
    traces: pd.DataFrame,
    peaks: Peaks | None = None,
    *,
    time: str | None = None,
    allow_loose: bool = False,
) -> Figure:
    """Throughput against arithmetic intensity, under the hardware's peaks if they are known."""
    board, plotter = _only_board(traces, time, allow_loose)
    if not plotter.has_costs:
        raise FibenchError(
            "these traces have no `flops` and `bytes`. They come from the definition's `cost` "
            "hook, or you can add the two columns yourself"
        )
    return _drawn(plotter.roofline(peaks and Peaks(*peaks)), board)


def speedup_share(
    traces: pd.DataFrame,
    baseline: str | None = None,
    *,
    time: str | None = None,
    allow_loose: bool = False,
) -> Figure:
    """The share of workloads at or above each speedup, over a baseline or else the reference."""
    board, plotter = _only_board(traces, time, allow_loose, baseline, swept=False)
    return _drawn(plotter.share(board.baseline(baseline) if baseline else None), board)


def _only_board(
    traces: pd.DataFrame,
    time: str | None,
    allow_loose: bool,
    baseline: str | None = None,
    swept: bool = True,
) -> tuple[Board, Plotter]:
    report = rank(traces, time=time, baseline=baseline, allow_loose=allow_loose, swept=swept)
    boards = [board for board in report.boards if board.passed.any()]
    if not boards:
        raise FibenchError(
            " ".join(["there is no current, passing result to plot.", *report.notes])
        )
    if len(boards) > 1:
        listing = "".join(
            f"\n  {', '.join(map(str, board.basis.values()))}" for board in boards[:10]
        )
        raise FibenchError(f"filter the traces to one definition, hardware and clock:{listing}")
    if baseline and boards[0].baseline(baseline) is None:
        raise FibenchError(f"{baseline} has no current result among these traces")
    return boards[0], Plotter(boards[0], report.results)


def _drawn(figure: figures.Figure, board: Board) -> Figure:
    title = f"{board.basis['definition']} on {board.basis['hardware']}"
    return Figure(figures.titled(figure, title)).update_layout(template="plotly_white")
