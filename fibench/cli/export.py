"""The command that writes results as CSV or Parquet."""

from argparse import Namespace
from pathlib import Path

from fibench.cli.options import Commands, add_allow_loose, add_command
from fibench.cli.output import print_problems, say, warn
from fibench.errors import FibenchError

_LAYOUTS = ("traces", "attention-passes", "error-budgets", "mixed-batches")


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "export", export)
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help=".csv or .parquet (default: print CSV)"
    )
    parser.add_argument("--layout", choices=_LAYOUTS, default="traces")
    parser.add_argument("--definition", metavar="NAME", nargs="+", action="extend")
    parser.add_argument("--solution", metavar="NAME", nargs="+", action="extend")
    parser.add_argument("--hardware", metavar="NAME", help="a part of the name will do: H100")
    parser.add_argument("--latest", action="store_true", help="only current results, once each")
    parser.add_argument(
        "--time", metavar="FIELD", help="not for traces (default: kernel_gpu_ms or kernel_ms)"
    )
    add_allow_loose(parser)


def export(arguments: Namespace) -> None:
    """Write results as CSV or Parquet."""
    from fibench.analysis import counting, export, loading, passes, versions
    from fibench.analysis.selection import Selection
    from fibench.analysis.sources import TraceSource
    from fibench.analysis.tables import as_csv

    is_flat = arguments.layout == "traces"
    if arguments.time and is_flat:
        raise FibenchError("--time goes with another --layout; this one has every time")
    if arguments.output:
        export.file_format(arguments.output)
    source = TraceSource(arguments.dataset)
    wanted = Selection.of(
        hardware=arguments.hardware,
        definition=None if arguments.layout == "mixed-batches" else arguments.definition,
        solution=arguments.solution if is_flat else None,
    )
    traces = loading.read(source, wanted)
    print_problems(source.problems)
    loading.require_each(traces, wanted, source)
    if arguments.latest or not is_flat:
        outdated = versions.out_of_date(traces, source.definitions, source.solutions)
        _warn_of_outdated(
            [n for n in traces["solution"][outdated] if export.is_among(n, arguments.solution)]
        )
        traces = traces[~outdated]
        truths = arguments.layout in ("attention-passes", "error-budgets") and passes.has_truth(
            traces
        )
        if arguments.layout == "error-budgets":
            # This table is about the float64 truth, so a failure against it is shown.
            traces = traces.assign(stricter_tolerance=traces["stricter_tolerance"] & ~truths)
        counts = counting.tally(traces, allow_loose=arguments.allow_loose, apart=truths)
        for note in counts.notes:
            warn(note)
        traces = counts.counted
    if is_flat:
        table = export.flat_traces(traces, source.definitions)
    elif arguments.layout == "mixed-batches":
        table = export.mixed_batches(
            traces, arguments.time, models=arguments.definition, solutions=arguments.solution
        )
    else:
        is_budgets = arguments.layout == "error-budgets"
        lay_out = passes.error_budgets if is_budgets else passes.attention_passes
        table = lay_out(traces, source.definitions, arguments.time, solutions=arguments.solution)
    if not is_flat:
        models = arguments.definition if arguments.layout == "mixed-batches" else None
        export.require_rows(table, arguments.solution, models)
    if arguments.output:
        export.write_table(table, arguments.output)
        say(f"Wrote {len(table):,} rows to {arguments.output}")
    else:
        say(as_csv(table).rstrip("\r\n"))


def _warn_of_outdated(solutions: list[str]) -> None:
    """`solutions` has a name for each trace."""
    if names := sorted(set(solutions)):
        more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
        warn(
            f"left out {len(solutions):,} of the traces, of {', '.join(names[:3])}{more}: they "
            "measured another source or definition than the current one. The results of an "
            "edited file count once `fibench submit --force` has filed it"
        )
