"""Commands that read results."""

import gc
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fibench.cli.options import (
    MANY,
    Commands,
    add_allow_loose,
    add_command,
    add_filters,
    add_hardware,
)
from fibench.cli.output import print_json, print_problems, print_table, say, warn
from fibench.errors import FibenchError

if TYPE_CHECKING:
    from fibench.analysis.comparison import Comparison
    from fibench.analysis.report.text import TextTable

_TIME_HELP = (
    "kernel_gpu_ms, kernel_ms, latency_ms or e2e_ms, or one of these after backward_ "
    "(default: kernel_gpu_ms or latency_ms)"
)


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "report", report)
    add_filters(parser)
    parser.add_argument(
        "--baseline", metavar="NAME", help="a solution or author (default: baseline)"
    )
    parser.add_argument(
        "--weighted", action="store_true", help="weight each workload by its traced calls"
    )
    parser.add_argument(
        "--swept", action="store_true", help="rank on swept workloads that only some have run too"
    )
    parser.add_argument(
        "--table",
        choices=["leaderboard", "best", "authors"],
        help="(default: all; in text, `best` only for a single definition; in CSV, the first)",
        **MANY,
    )
    parser.add_argument(
        "--html",
        nargs="?",
        const=Path("report.html"),
        type=Path,
        metavar="FILE",
        help="write one self-contained page instead (default: report.html)",
    )
    _add_shared_options(parser)

    parser = add_command(commands, "compare", compare)
    parser.add_argument("a", metavar="A", help="SOLUTION, SOLUTION@RUN or FILE.jsonl")
    parser.add_argument(
        "b", nargs="?", metavar="B", help="(default: A's last two runs are compared)"
    )
    parser.add_argument(
        "--fail-if-slower", type=_percent, metavar="PCT", help="exit 1 if B is this much slower"
    )
    add_hardware(parser)
    _add_shared_options(parser)
    group = parser.add_argument_group("measuring again")
    group.add_argument(
        "--remeasure", action="store_true", help="interleave A and B, which may be source files"
    )
    group.add_argument("--rounds", type=int, help="measurements of each side (default: 4)")
    group.add_argument("--definition", help="what source files implement")
    group.add_argument("--workload", metavar="UUID|AXIS=VALUE", **MANY)
    group.add_argument("--device", metavar="cpu|cuda:N", help="(default: the GPU, else the CPU)")

    parser = add_command(commands, "merge", merge, dataset=False, json=True)
    parser.add_argument("sources", type=Path, nargs="+", metavar="DATASET")
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="a new folder, or a dataset to add to",
    )
    parser.add_argument(
        "--keep-both", action="store_true", help="settle each conflict by renaming the later record"
    )


def _add_shared_options(parser: ArgumentParser) -> None:
    parser.add_argument("--time", metavar="FIELD", help=_TIME_HELP)
    add_allow_loose(parser)
    parser.add_argument("--format", choices=["table", "json", "csv", "markdown"], default="table")
    parser.add_argument(
        "--json",
        dest="format",
        action="store_const",
        const="json",
        help="the same as --format json",
    )


def _percent(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (percent := float(text.removesuffix("%"))) < float("inf"):
            return percent
    raise ArgumentTypeError(f"{text!r} is not a percentage such as 5 or 2.5")


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A report makes few cycles, and looking for them, at exit too, is a tenth of its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@_without_garbage_collection()
def report(arguments: Namespace) -> None:
    """Rank solutions and authors."""
    from fibench.analysis import leaderboard
    from fibench.analysis.load.filters import Filters
    from fibench.analysis.load.sources import TraceSource
    from fibench.analysis.load.traces import read, require_each
    from fibench.analysis.report import text
    from fibench.analysis.times import RANKING_COLUMNS

    if arguments.format == "csv" and len(arguments.table or ()) > 1:
        raise FibenchError("a CSV file holds one table; give --table one name")
    source = TraceSource(arguments.dataset)
    wanted = Filters.of(
        definition=arguments.definition, solution=arguments.solution, hardware=arguments.hardware
    )
    traces = read(source, wanted if arguments.html else wanted.of_columns(RANKING_COLUMNS))
    calls = source.dataset.calls() if arguments.weighted and source.dataset else None
    print_problems(source.problems)
    if arguments.weighted and not calls:
        raise FibenchError(
            f"{source.path} has no calls/ to weight by; `enable_tracing` counts them"
        )
    require_each(traces, wanted, source)
    ranked = leaderboard.rank(
        traces,
        time=arguments.time,
        baseline=arguments.baseline,
        calls=calls,
        allow_loose=arguments.allow_loose,
        swept=arguments.swept,
    )
    if arguments.html:
        from fibench.analysis.report.html import write_page

        write_page(ranked, source, arguments.html)
        say(f"Wrote {arguments.html}")
    elif arguments.format == "json":
        print_json(text.as_json(ranked, arguments.table or text.TABLES))
    elif arguments.format == "csv":
        _print_csv(text.as_csv(getattr(ranked, (arguments.table or text.TABLES)[0])), ranked.notes)
    else:
        texts = text.report_tables(ranked, arguments.table)
        print_tables(texts, text.report_notes(ranked, texts), arguments.format)


def compare(arguments: Namespace) -> int:
    """Say whether B is faster than A, workload by workload."""
    from fibench.analysis.report import text

    comparison = _remeasured(arguments) if arguments.remeasure else _stored(arguments)
    if arguments.format == "json":
        print_json(text.as_json(comparison))
    elif arguments.format == "csv":
        _print_csv(text.as_csv(comparison.workloads), comparison.notes)
    else:
        notes = [*comparison.notes, comparison.summary]
        print_tables([text.comparison_table(comparison)], notes, arguments.format)
    percent = arguments.fail_if_slower
    reasons = [] if percent is None else comparison.regressions(percent)
    for reason in reasons:
        warn(reason, "regression")
    return 1 if reasons else 0


def _stored(arguments: Namespace) -> "Comparison":
    from fibench.analysis.comparison import compare as compare_stored

    for option in ("rounds", "definition", "workload", "device"):
        if getattr(arguments, option) is not None:
            raise FibenchError(f"--{option} goes with --remeasure")
    options = {name: getattr(arguments, name) for name in ("hardware", "time", "allow_loose")}
    return compare_stored(
        arguments.a, arguments.b, arguments.dataset, on_problems=print_problems, **options
    )


def _remeasured(arguments: Namespace) -> "Comparison":
    from fibench.analysis.comparison import ROUNDS, remeasure
    from fibench.dataset.query import find_solution
    from fibench.evaluation.evaluator import Evaluator

    if arguments.hardware or not arguments.b:
        raise FibenchError("--remeasure takes two solutions, and --device in place of --hardware")
    with Evaluator(arguments.dataset, arguments.device, on_notice=warn) as evaluator:
        a = find_solution(evaluator.dataset, arguments.a, arguments.definition)
        b = find_solution(evaluator.dataset, arguments.b, a.definition)
        rounds = ROUNDS if arguments.rounds is None else arguments.rounds
        return remeasure(evaluator, a, b, arguments.workload, rounds=rounds, time=arguments.time)


def merge(arguments: Namespace) -> int:
    """Join datasets, without duplicates or loss."""
    from fibench.dataset import merging

    outcome = merging.merge(arguments.sources, arguments.output, keep_both=arguments.keep_both)
    if arguments.json:
        print_json(outcome.to_dict())
    else:
        print_problems(outcome.problems)
        say("\n".join(outcome.lines()))
    return 0 if outcome.is_whole else 1


def print_tables(texts: Sequence["TextTable"], notes: Sequence[str], style: str) -> None:
    from fibench.analysis.report.text import as_markdown

    if style == "markdown":
        say(as_markdown(texts, notes))
        return
    for table in texts:
        say(table.title.replace("\n", " "))
        print_table(table.header, table.rows, table.left)
        say()
    for note in notes:
        say(note)


def _print_csv(text: str, notes: Iterable[str]) -> None:
    say(text.rstrip("\r\n"))
    for note in notes:
        warn(note, "note")
