"""A report or a comparison as tables of text, and as JSON, CSV and Markdown."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import groupby
from typing import Any

import pandas as pd

from fibench.analysis.comparison import Comparison, change
from fibench.analysis.leaderboard import Report
from fibench.analysis.load.columns import Row, records
from fibench.analysis.times import GROUP_KEYS
from fibench.dataset.browsing import cell
from fibench.schema.units import duration, factor

TABLES = ("leaderboard", "best", "authors")
SCOPE = "vs reference: includes setup() and launches, which a kernel time does not."
PARTIAL = "(In brackets): over only what was passed, so not comparable.  =: tied within the noise."


@dataclass(frozen=True)
class TextTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    left: int
    """How many columns hold words. The rest hold figures."""


def as_json(subject: Report | Comparison, tables: Collection[str] = TABLES) -> Row:
    if isinstance(subject, Report):
        return {name: records(getattr(subject, name)) for name in tables} | {"notes": subject.notes}
    values = {field.name: getattr(subject, field.name) for field in fields(subject)}
    return values | {"workloads": records(subject.workloads)}


def as_csv(frame: pd.DataFrame) -> str:
    text = io.StringIO()
    rows = ([_csv_cell(value) for value in row.values()] for row in records(frame))
    csv.writer(text).writerows([map(_csv_cell, frame.columns), *rows])
    return text.getvalue()


def as_markdown(tables: Sequence[TextTable], notes: Sequence[str]) -> str:
    blocks = []
    for table in tables:
        rule = ["---" if index < table.left else "--:" for index in range(len(table.header))]
        header, *body = ([_markdown(text) for text in row] for row in (table.header, *table.rows))
        lines = (f"| {' | '.join(row)} |" for row in (header, rule, *body))
        blocks += [f"### {_markdown(table.title)}", "\n".join(lines)]
    return "\n\n".join([*blocks, *map(_markdown, notes)])


def report_tables(report: Report, tables: Collection[str] | None = None) -> list[TextTable]:
    """Each group's tables together, and the authors last."""
    if tables is None:
        is_short = report.leaderboard["definition"].nunique() == 1
        tables = TABLES if is_short else ("leaderboard", "authors")
    found: dict[tuple[Any, ...], list[TextTable]] = {}
    for name, make in (("leaderboard", _leaderboard), ("best", _best), ("authors", _authors)):
        for group, rows in by_group(getattr(report, name)) if name in tables else ():
            found.setdefault(group, []).append(make(rows))
    return [table for some in found.values() for table in some]


def report_notes(report: Report, tables: Sequence[TextTable]) -> list[str]:
    ranked = (row for table in tables if table.header[0] == "rank" for row in table.rows)
    is_marked = any(row[0].endswith("=") or row[-2].startswith("(") for row in ranked)
    if not tables:
        return [*report.notes, "There is nothing to rank. `fibench eval` measures solutions."]
    by_kernel = report.leaderboard["time"].astype(str).str.contains("kernel").any()
    return [*[SCOPE] * bool(by_kernel), *[PARTIAL] * is_marked, *report.notes]


def by_group(frame: pd.DataFrame) -> Iterator[tuple[tuple[Any, ...], list[Row]]]:
    for group, rows in groupby(records(frame), lambda row: tuple(map(row.get, GROUP_KEYS))):
        yield group, list(rows)


def comparison_table(comparison: Comparison) -> TextTable:
    rows = [
        [
            workload_label(row),
            row["verdict"],
            *(duration(row[f"{s}_ms"]) if row[f"{s}_ms"] else row[f"{s}_status"] for s in "ab"),
            change(row["ratio"]) if row["ratio"] else "-",
            f"{change(row['low'])} to {change(row['high'])}" if row["ratio"] else "-",
        ]
        for row in records(comparison.workloads)
    ]
    title = f"{comparison.definition} on {_method(vars(comparison))}"
    header = ["workload", "B is", f"A: {comparison.a}", f"B: {comparison.b}", "change", "interval"]
    return TextTable(title, header, rows, 2)


def workload_label(row: Row) -> str:
    return cell(row["axes"]) or str(row["uuid"][:8])


def rank_labels(rows: Sequence[Row]) -> list[str]:
    """Each row's rank, with = for a tie. A row that passed nothing gets a dash."""
    ranks = [row["rank"] if row.get("passed", row.get("solved")) else None for row in rows]
    return [f"{rank}{'=' * (ranks.count(rank) > 1)}" if rank else "-" for rank in ranks]


def speedup_label(row: Row, over: str) -> str:
    partial = row[f"partial_speedup_over_{over}"]
    return f"({factor(partial)})" if partial else factor(row[f"speedup_over_{over}"])


def _leaderboard(rows: list[Row]) -> TextTable:
    first = rows[0]
    title = f"{first['definition']} on {_method(first)}"
    title += f", baseline {first['baseline']}" if first["baseline"] else ""
    gaps = ["failed", "not_run"] if any(row["not_run"] for row in rows) else []
    body = [
        [
            *(rank, row["solution"], row["author"] or "-", f"{row['passed']}/{row['workloads']}"),
            *(str(row[name]) for name in gaps),
            f"{row['passed'] * 100 // (row['passed'] + row['failed'])}%",
            *(str(row["best_on"]), duration(row["geomean_ms"])),
            *(speedup_label(row, over) for over in ("reference", "baseline")),
        ]
        for rank, row in zip(rank_labels(rows), rows, strict=True)
    ]
    header = ["rank", "solution", "author", "passed", *(name.replace("_", " ") for name in gaps)]
    header += ["rate", "best on", "geomean", "vs reference", "vs baseline"]
    return TextTable(title, header, body, 3)


def _best(rows: list[Row]) -> TextTable:
    body = [
        [
            *(workload_label(row), row["solution"] or "-"),
            *(", ".join(row["tied_with"]) or "-", duration(row["ms"])),
        ]
        for row in rows
    ]
    title = f"Best per workload of {rows[0]['definition']} on {_method(rows[0])}"
    return TextTable(title, ["workload", "solution", "tied with", "time"], body, 3)


def _authors(rows: list[Row]) -> TextTable:
    body = [
        [
            *(rank, row["author"], f"{row['solved']}/{row['definitions']}"),
            *(speedup_label(row, over) for over in ("reference", "baseline")),
        ]
        for rank, row in zip(rank_labels(rows), rows, strict=True)
    ]
    header = ["rank", "author", "solved", "vs reference", "vs baseline"]
    return TextTable(f"Authors on {_method(rows[0])}", header, body, 2)


def _method(row: Row) -> str:
    method = f", by {row['time']} (clock: {row['clock']})" if row["clock"] else ""
    return f"{row['hardware']}{method}"


def _csv_cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        value = ", ".join(value) if isinstance(value, list) else cell(value)
    # A spreadsheet would run text that starts like this as a formula.
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r\n]", value)
    return f"'{value}" if is_formula else value


def _markdown(text: str) -> str:
    # An underscore inside a word is never emphasis. The last three would become links.
    markup = r"[\\`*\[\]<>|&~#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(markup, r"\\\g<0>", re.sub(r"[\r\n]+", " ", text))
