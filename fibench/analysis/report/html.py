"""The report as one HTML file that needs nothing else, not even a network."""

import base64
import hashlib
from collections import defaultdict
from importlib.resources import files
from itertools import count
from pathlib import Path
from string import Template
from typing import Any

import orjson
import pandas as pd
from plotly.offline import get_plotlyjs

from fibench.analysis.leaderboard import Report
from fibench.analysis.load.columns import Row, optional, records
from fibench.analysis.load.sources import TraceSource
from fibench.analysis.matrix import ResultMatrix
from fibench.analysis.report import text
from fibench.analysis.report.figures import COLOURS, Plotter
from fibench.analysis.times import RANKED_TIMES
from fibench.schema import Solution
from fibench.schema.units import duration, factor
from fibench.version import __version__

MAX_LOG_CHARACTERS = 20_000
_DETAILS = ("status", "reason", "message", "log", "warnings", "kernels", "library_only")


def write_page(report: Report, source: TraceSource, path: Path) -> None:
    assets = files("fibench.analysis.report")
    markup, style, script = (
        assets.joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    plotly = get_plotlyjs()
    page = Template(markup).substitute(
        # Only these two scripts may run and nothing may be fetched, whatever the data holds.
        scripts=" ".join(f"'sha256-{_fingerprint(code)}'" for code in (plotly, script)),
        style=style,
        plotly=plotly,
        script=script,
        # With no "<" in it, the data cannot end its element.
        data=orjson.dumps(_content(report, source)).decode().replace("<", r"\u003c"),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(page.encode())


def _fingerprint(code: str) -> str:
    return base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()


def _content(report: Report, source: TraceSource) -> Row:
    """The page's data. Every figure is worked out and formatted here, not in the browser."""
    names = ("uuid", *_DETAILS, *RANKED_TIMES, "speedup_factor")
    results = records(pd.DataFrame({name: optional(report.results, name) for name in names}))
    # Hundreds of failures often have one log, and hundreds of passes one list of kernels.
    texts: dict[str, int] = defaultdict(count().__next__)
    best = dict(text.by_group(report.best))
    matrices = [
        _matrix(matrix, rows, best[group], results, texts)
        | {"figures": _figures(matrix, rows[0]["baseline"], report.results)}
        for matrix, (group, rows) in zip(
            report.matrices, text.by_group(report.leaderboard), strict=True
        )
    ]
    shown = {name for matrix in report.matrices for name in matrix.solutions}
    return {
        "title": source.path.resolve().name,
        "version": __version__,
        "newest": str(report.results["timestamp"].max())[:10] if len(results) else None,
        "results": len(results),
        "passed": sum(row["status"] == "PASSED" for row in results),
        "notes": report.notes,
        "boards": matrices,
        "authors": [_ranked(rows) for _, rows in text.by_group(report.authors)],
        "descriptions": [[name, one.description] for name, one in source.definitions.items()],
        "solutions": [_solution(one) for name, one in source.solutions.items() if name in shown],
        "texts": list(texts),
    }


def _ranked(rows: list[Row]) -> list[Row]:
    return [
        row
        | {"rank_label": rank, "geomean_label": duration(row.get("geomean_ms"))}
        | {f"{over}_label": text.speedup_label(row, over) for over in ("reference", "baseline")}
        for rank, row in zip(text.rank_labels(rows), rows, strict=True)
    ]


def _matrix(
    matrix: ResultMatrix,
    standings: list[Row],
    best: list[Row],
    results: list[Row],
    texts: dict[str, int],
) -> Row:
    columns = {results[row]["uuid"]: place for place, row in enumerate(matrix.workload_rows)}
    order = [columns[row["uuid"]] for row in best]
    solutions = [
        row
        | {"index": index, "colour": COLOURS[place % len(COLOURS)]}
        | {
            "cells": [
                _cell(results[at], texts) if at >= 0 else None for at in matrix.rows[index, order]
            ]
        }
        for place, (index, row) in enumerate(zip(matrix.order, _ranked(standings), strict=True))
    ]
    workloads = [
        {name: row[name] for name in ("uuid", "axes", "solution", "ms", "tied_with")}
        | {"label": text.workload_label(row), "ms_label": duration(row["ms"])}
        for row in best
    ]
    return matrix.group | {"solutions": solutions, "workloads": workloads}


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


def _clipped(log: str) -> str:
    """Keeps a long log's start, which has a compiler's first error, and its final traceback."""
    if (excess := len(log) - MAX_LOG_CHARACTERS) <= 0:
        return log
    half = MAX_LOG_CHARACTERS // 2
    return f"{log[:half]}\n[{excess:,} characters left out; the trace has them]\n{log[-half:]}"


def _figures(matrix: ResultMatrix, baseline: str | None, results: pd.DataFrame) -> Row | None:
    if not matrix.passed.any():
        return None
    plotter = Plotter(matrix, results)
    shares: list[Any] = [["the reference", plotter.share(None)]]
    if baseline and len(matrix.solutions) > 1:
        shares.insert(0, ["the baseline", plotter.share(matrix.baseline(baseline))])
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
