"""The command that writes results as CSV or Parquet."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fibench.cli.options import (
    Commands,
    add_allow_loose,
    add_command,
    add_filters,
    add_table_output,
)
from fibench.cli.output import print_problems, say, warn
from fibench.errors import FibenchError

if TYPE_CHECKING:
    from pandas import DataFrame

    from fibench.analysis.load.sources import TraceSource


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "export", export)
    add_table_output(parser, "traces", "attention-passes", "error-budgets", "mixed-batches")
    add_filters(parser)
    parser.add_argument("--latest", action="store_true", help="only current results, once each")
    parser.add_argument(
        "--time", metavar="FIELD", help="not for traces (default: kernel_gpu_ms or kernel_ms)"
    )
    add_allow_loose(parser)


def export(arguments: Namespace) -> None:
    """Write results as CSV or Parquet."""
    from fibench.analysis.export import batches, passes, tables
    from fibench.analysis.load.filters import Filters
    from fibench.analysis.load.sources import TraceSource
    from fibench.analysis.load.traces import read, require_each

    layout, time, solutions = arguments.layout, arguments.time, arguments.solution
    if time and layout == "traces":
        raise FibenchError("--time goes with another --layout; this one has every time")
    write = table_writer(arguments.output)
    source = TraceSource(arguments.dataset)
    models = arguments.definition if layout == "mixed-batches" else None
    wanted = Filters.of(
        hardware=arguments.hardware,
        definition=None if models else arguments.definition,
        solution=solutions if layout == "traces" else None,
    )
    traces = read(source, wanted)
    print_problems(source.problems)
    require_each(traces, wanted, source)
    if arguments.latest or layout != "traces":
        traces = _counted(traces, source, arguments)
    if layout == "traces":
        write(tables.flat_traces(traces, source.definitions))
        return
    if layout == "mixed-batches":
        table = batches.mixed_batches(traces, time, models=models, solutions=solutions)
    else:
        lay_out = passes.error_budgets if layout == "error-budgets" else passes.attention_passes
        table = lay_out(traces, source.definitions, time, solutions=solutions)
    tables.require_rows(table, solutions, models)
    write(table)


def table_writer(path: Path | None) -> Callable[["DataFrame"], None]:
    """Checks the file's name before any work is done. Without a file, the table is printed."""
    from fibench.analysis.export.tables import file_format, write_table
    from fibench.analysis.report.text import as_csv

    def write(table: "DataFrame") -> None:
        if path:
            write_table(table, path)
        say(f"Wrote {len(table):,} rows to {path}" if path else as_csv(table).rstrip("\r\n"))

    if path:
        file_format(path)
    return write


def _counted(traces: "DataFrame", source: "TraceSource", arguments: Namespace) -> "DataFrame":
    from fibench.analysis.current import tally
    from fibench.analysis.export import passes, tables, versions

    outdated = versions.out_of_date(traces, source.definitions, source.solutions)
    names = traces["solution"][outdated]
    _warn_of_outdated([name for name in names if tables.is_among(name, arguments.solution)])
    traces = traces[~outdated]
    truths = arguments.layout in ("attention-passes", "error-budgets") and passes.has_truth(traces)
    if arguments.layout == "error-budgets":
        # This table is about the float64 truth, so a failure against it is shown.
        traces = traces.assign(stricter_tolerance=traces["stricter_tolerance"] & ~truths)
    counts = tally(traces, allow_loose=arguments.allow_loose, apart=truths)
    for note in counts.notes:
        warn(note)
    return counts.counted


def _warn_of_outdated(solutions: list[str]) -> None:
    """`solutions` has a name for each trace."""
    if names := sorted(set(solutions)):
        more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
        warn(
            f"left out {len(solutions):,} of the traces, of {', '.join(names[:3])}{more}: they "
            "measured another source, imported package or definition than the current one. The "
            "results of an edited file count once `fibench submit --force` has filed it"
        )
