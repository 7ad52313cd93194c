"""What the page shows, as JSON. All figures are worked out and spelt here, not in the browser."""

from collections import defaultdict
from itertools import count
from typing import Any

import pandas as pd

from fibench.analysis import tables
from fibench.analysis.boards import Board
from fibench.analysis.columns import optional
from fibench.analysis.figures import COLOURS, Plotter
from fibench.analysis.leaderboard import Report
from fibench.analysis.results import RANKED_TIMES
from fibench.analysis.sources import TraceSource
from fibench.analysis.tables import Row
from fibench.schema import Solution
from fibench.schema.units import duration, factor
from fibench.version import __version__

MAX_LOG_CHARACTERS = 20_000
_DETAILS = ("status", "reason", "message", "log", "warnings", "kernels", "library_only")


def content(report: Report, source: TraceSource) -> Row:
    names = ("uuid", *_DETAILS, *RANKED_TIMES, "speedup_factor")
    results = tables.records(pd.DataFrame({name: optional(report.results, name) for name in names}))
    # Hundreds of failures often have one log, and hundreds of passes one list of kernels.
    texts: dict[str, int] = defaultdict(count().__next__)
    best = dict(tables.by_basis(report.best))
    boards = [
        _board(board, rows, best[basis], results, texts)
        | {"figures": _figures(board, rows[0]["baseline"], report.results)}
        for board, (basis, rows) in zip(
            report.boards, tables.by_basis(report.leaderboard), strict=True
        )
    ]
    shown = {name for board in report.boards for name in board.solutions}
    return {
        "title": source.path.resolve().name,
        "version": __version__,
        "newest": str(report.results["timestamp"].max())[:10] if len(results) else None,
        "results": len(results),
        "passed": sum(row["status"] == "PASSED" for row in results),
        "notes": report.notes,
        "boards": boards,
        "authors": [_ranked(rows) for _, rows in tables.by_basis(report.authors)],
        "descriptions": [[name, one.description] for name, one in source.definitions.items()],
        "solutions": [_solution(one) for name, one in source.solutions.items() if name in shown],
        "texts": list(texts),
    }


def _ranked(rows: list[Row]) -> list[Row]:
    return [
        row
        | {"rank_label": rank, "geomean_label": duration(row.get("geomean_ms"))}
        | {f"{over}_label": tables.speedup_label(row, over) for over in ("reference", "baseline")}
        for rank, row in zip(tables.rank_labels(rows), rows, strict=True)
    ]


def _board(
    board: Board, standings: list[Row], best: list[Row], results: list[Row], texts: dict[str, int]
) -> Row:
    columns = {results[row]["uuid"]: place for place, row in enumerate(board.rows.max(axis=0))}
    order = [columns[row["uuid"]] for row in best]
    solutions = [
        row
        | {"index": index, "colour": COLOURS[place % len(COLOURS)]}
        | {
            "cells": [
                _cell(results[at], texts) if at >= 0 else None for at in board.rows[index, order]
            ]
        }
        for place, (index, row) in enumerate(zip(board.order, _ranked(standings), strict=True))
    ]
    workloads = [
        {name: row[name] for name in ("uuid", "axes", "solution", "ms", "tied_with")}
        | {"label": tables.workload_label(row), "ms_label": duration(row["ms"])}
        for row in best
    ]
    return board.basis | {"solutions": solutions, "workloads": workloads}


def _cell(result: Row, texts: dict[str, int]) -> Row:
    cell: Row = {
        name: result[name] for name in ("status", "reason", "library_only") if result[name]
    }
    for name in (*RANKED_TIMES, "speedup_factor"):
        if value := result[name]:
            cell[name] = [value, factor(value) if name == "speedup_factor" else duration(value)]
    for name in ("message", "log", "warnings", "kernels"):
        if value := result[name]:
            cell[name] = texts[_clipped("\n".join(value) if isinstance(value, list) else value)]
    return cell


def _clipped(text: str) -> str:
    """A compiler's first error is at the top of a log, and a traceback at its end."""
    if (excess := len(text) - MAX_LOG_CHARACTERS) <= 0:
        return text
    half = MAX_LOG_CHARACTERS // 2
    return f"{text[:half]}\n[{excess:,} characters left out; the trace has them]\n{text[-half:]}"


def _figures(board: Board, baseline: str | None, results: pd.DataFrame) -> Row | None:
    if not board.passed.any():
        return None
    plotter = Plotter(board, results)
    shares: list[Any] = [["the reference", plotter.share(None)]]
    if baseline and len(board.solutions) > 1:
        shares.insert(0, ["the baseline", plotter.share(board.baseline(baseline))])
    return {
        "time": [[axis, plotter.time(axis)] for axis in plotter.axes],
        "share": shares,
        "roofline": [["", plotter.roofline()]] if plotter.has_costs else [],
    }


def _solution(solution: Solution) -> Row:
    return {
        "name": solution.name,
        "description": solution.description,
        "language": solution.spec.language,
        "entry_point": solution.spec.entry_point,
        "sources": [{"path": one.path, "content": one.content} for one in solution.sources],
    }
