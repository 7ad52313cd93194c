"""Commands that sweep shapes and batches, and that export results."""

import signal
from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fibench.cli.evaluate import add_evaluation_options, evaluation_options, progress_bar
from fibench.cli.options import Commands, add_command
from fibench.cli.output import figure, print_json, print_table, say, warn
from fibench.errors import FibenchError

if TYPE_CHECKING:
    from fibench.analysis.projection import Projection
    from fibench.schema import Performance
    from fibench.sweep import Outcome, Sweep

_MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}
_LAYOUTS = ("traces", "attention-passes", "error-budgets", "mixed-batches")


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "sweep", sweep, json=True)
    parser.add_argument("--definition", metavar="NAME")
    parser.add_argument("--family", metavar="NAME", help="one that `fibench define` lists")
    parser.add_argument(
        "--solution", "--solutions", metavar="NAME|FILE|LIBRARY", help="(default: all)", **_MANY
    )
    parser.add_argument(
        "--axis",
        type=_axis,
        metavar="NAME=VALUES",
        help="a size or a family's constant: rows=1,3,4k or rows=1..4k or rows=10..1000x10",
        **_MANY,
    )
    parser.add_argument(
        "--case",
        type=_case,
        metavar="NAME=VALUE,...",
        help="values that go together: rows=8,hidden_size=96,dtype=float32",
        **_MANY,
    )
    parser.add_argument("--dtype", metavar="DTYPE", help="bfloat16, float16, float32", **_MANY)
    parser.add_argument(
        "--sample", type=int, metavar="N", help="draw cases that find bugs, and shrink failures"
    )
    parser.add_argument(
        "--batch-spec", metavar="SPEC", help="mixed batches, such as q64_8q1s512", **_MANY
    )
    parser.add_argument("--tp", metavar="N,N", help="tensor-parallel sizes (default: 1)")
    parser.add_argument(
        "--prune",
        action=BooleanOptionalAction,
        default=True,
        help="skip cases beyond one that ran out of memory or time, or was unsupported",
    )
    add_evaluation_options(parser)

    parser = add_command(commands, "export", export)
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help=".csv or .parquet (default: print CSV)"
    )
    parser.add_argument("--layout", choices=_LAYOUTS, default="traces")
    parser.add_argument("--definition", metavar="NAME", **_MANY)
    parser.add_argument("--solution", metavar="NAME", **_MANY)
    parser.add_argument("--hardware", metavar="NAME", help="a part of the name will do: H100")
    parser.add_argument("--latest", action="store_true", help="only current results, once each")
    parser.add_argument(
        "--time", metavar="FIELD", help="not for traces (default: kernel_gpu_ms or kernel_ms)"
    )


def sweep(arguments: Namespace) -> int:
    """Evaluate solutions on a grid of shapes, on sampled cases, or on mixed batches."""
    from fibench.evaluation.processes import ForkServer

    axes = dict(arguments.axis or ())
    if len(axes) < len(arguments.axis or ()):
        raise FibenchError("give each axis once, with all its values: rows=1,2,4")
    if arguments.batch_spec and arguments.sample is not None:
        raise FibenchError("--sample does not go with --batch-spec")
    if arguments.batch_spec and arguments.case:
        raise FibenchError("--case does not go with --batch-spec")
    if arguments.tp is not None and not arguments.batch_spec:
        raise FibenchError("--tp goes with --batch-spec")
    # It starts its imports while this process does its own.
    server = ForkServer() if arguments.ray is None else None
    from fibench import sweep as library
    from fibench.evaluation.evaluator import Evaluator

    with (
        _unwinding_on_sigterm(),
        Evaluator(
            arguments.dataset, arguments.device, ray=arguments.ray, on_notice=warn, server=server
        ) as evaluator,
        progress_bar(arguments.definition or arguments.family or "batches") as on_progress,
    ):
        options: dict[str, Any] = evaluation_options(arguments) | {
            "definition": arguments.definition,
            "family": arguments.family,
            "axes": axes,
            "solutions": arguments.solution,
            "dtypes": arguments.dtype and ",".join(arguments.dtype),
            "prune": arguments.prune,
            "on_progress": on_progress,
        }
        if arguments.batch_spec:
            tp = 1 if arguments.tp is None else arguments.tp
            found = library.sweep_batches(evaluator, arguments.batch_spec, tp=tp, **options)
        else:
            found = library.sweep(
                evaluator, cases=arguments.case, sample=arguments.sample, **options
            )
    batches = _projections(found) if arguments.batch_spec else []
    if arguments.json:
        print_json(found.to_dict() | {"batches": [row.to_dict() for row in batches]})
    else:
        _print_sweep(found)
        _print_batches(batches)
    return 1 if found.has_failures else 0 if found.passed else 2


def export(arguments: Namespace) -> None:
    """Write results as CSV or Parquet."""
    from fibench.analysis import export, latest, loading, passes, versions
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
    for problem in source.problems:
        warn(str(problem))
    loading.require_each(traces, wanted, source)
    if arguments.latest or not is_flat:
        outdated = versions.out_of_date(traces, source.definitions, source.solutions)
        _warn_of_outdated(
            [n for n in traces["solution"][outdated] if export.is_among(n, arguments.solution)]
        )
        traces = traces[~outdated]
    if is_flat:
        table = export.flat_traces(
            latest(traces) if arguments.latest else traces, source.definitions
        )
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


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """As on Ctrl-C, so that a sweep takes back the blobs that it lent to the dataset."""

    def unwind(number: int, _: object) -> None:
        # `timeout` signals the process and then its group, which must not cut the cleanup short.
        signal.signal(number, signal.SIG_IGN)
        raise SystemExit(128 + number)

    previous = signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _warn_of_outdated(solutions: list[str]) -> None:
    """`solutions` has a name for each trace."""
    if names := sorted(set(solutions)):
        more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
        warn(
            f"left out {len(solutions):,} of the traces, of {', '.join(names[:3])}{more}: they "
            "measured another source or definition than the current one. The results of an "
            "edited file count once `fibench submit --force` has filed it"
        )


def _axis(text: str) -> tuple[str, str]:
    name, has_values, values = text.partition("=")
    if not has_values:
        raise ArgumentTypeError(f"{text!r} must look like rows=1,2,4")
    return name.strip(), values


def _case(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(",")]
    case = {name.strip(): value for name, has_value, value in pairs if has_value}
    if len(case) < len(pairs):
        raise ArgumentTypeError(f"{text!r} must look like rows=8,dtype=float32, each name once")
    return case


def _projections(found: "Sweep") -> list["Projection"]:
    from fibench.analysis.export import projections
    from fibench.analysis.loading import frame_of

    return projections(frame_of(found.traces))


def _print_sweep(found: "Sweep") -> None:
    from fibench.cli.summary import print_summary
    from fibench.dataset.browsing import cell

    for definition, results in found.by_definition().items():
        print_summary(definition, results)
        say()
    _print_grids(found.outcomes)
    for (state, cause), (first, *others) in found.unmeasured().items():
        more = f" and {len(others)} more" if others else ""
        say(f"\n{state.upper()} {first.label} on {cell(first.point)}{more}: {cause}")
    for cause, (point, *rest) in found.left_out_by_cause().items():
        say(f"\nLEFT OUT {cell(point)}{f' and {len(rest)} more' if rest else ''}: {cause}")
    if found.coverage:
        covered, total, of = found.coverage
        say(f"\nThe sample covers {covered:,} of {total:,} {of}.")
    for original, smallest in found.counterexamples:
        say(f"\nSMALLEST FAILURE {smallest.label} ({smallest.cause}) on {cell(smallest.point)}")
        if smallest is not original:
            say(f"  It was shrunk from {cell(original.point)}.")
        evaluation = smallest.evaluation
        assert smallest.trace
        assert evaluation.provenance
        say(f"  {evaluation.message}")
        say(
            f"  To replay it, give `fibench eval` the solution and: "
            f"--definition {smallest.definition} "
            f"--workload {smallest.trace.workload.uuid} --seed {evaluation.provenance.seed}"
        )


def _print_grids(outcomes: list["Outcome"]) -> None:
    runnable = [outcome for outcome in outcomes if outcome.state != "unavailable"]
    forward = {
        key: times
        for key, outcome in enumerate(runnable)
        if outcome.trace and (times := outcome.evaluation.performance or outcome.evaluation.forward)
    }
    backward = {key: times.backward for key, times in forward.items() if times.backward}
    time = "kernel_gpu_ms" if any(p.kernel_gpu_ms for p in forward.values()) else "kernel_ms"
    passes = {"those that passed": forward}
    if backward or any(o.trace and o.evaluation.forward for o in runnable):
        passes = {"the forward pass": forward, "the backward pass alone": backward}
    for name, measured in passes.items():
        if measured is backward:
            say()
        cells = {key: _cell(times, time) for key, times in measured.items()}
        _print_grid(f"Each case, with the {time} of {name}:", runnable, cells)
    if any(times.peak_memory_bytes is not None for times in forward.values()):
        say("In brackets is the peak memory in MiB: of the forward pass, and then of both.")


def _cell(times: "Performance", time: str) -> str:
    peak, milliseconds = times.peak_memory_bytes, getattr(times.autograd or times, time)
    return figure(milliseconds) + ("" if peak is None else f" ({figure(peak / 2**20)})")


def _print_grid(title: str, outcomes: list["Outcome"], cells: dict[int, str]) -> None:
    """A row for each case and a column for each solution. `cells` is by position in `outcomes`."""
    labels = list(dict.fromkeys(outcome.label for outcome in outcomes))
    rows: dict[tuple[object, ...], dict[str, str]] = {}
    for index, outcome in enumerate(outcomes):
        why = str(outcome.cause) if outcome.state == "failed" else outcome.state
        rows.setdefault(tuple(outcome.point.values()), {})[outcome.label] = cells.get(index, why)
    if rows:
        names = list(outcomes[0].point)
        say(title)
        body = ([*point, *(row.get(label, "-") for label in labels)] for point, row in rows.items())
        print_table([*names, *labels], body, left=len(names))


def _print_batches(batches: list["Projection"]) -> None:
    if not batches:
        return
    header = ["solution", "tp", "batch_spec", "T", "P", "D", "append", "prefill", "decode"]
    rows = [
        [
            *(row.fused.solution, row.fused.tp, row.fused.spec),
            *map(
                figure, (row.fused.ms, row.prefill_ms, row.decode_ms, row.append and row.append.ms)
            ),
            *map(figure, (row.projected_prefill_ms, row.projected_decode_ms, row.ratio)),
        ]
        for row in batches
    ]
    say()
    print_table([*header, "T/(P+D)"], rows, left=3)
    say("In ms: T is the fused call, and P and D are its prefills and its decodes alone.")
    say("`prefill` and `decode` split T as P to D. Trust that only where T/(P+D) is near 1.")
