"""The command that sweeps grids, samples and mixed batches."""

import signal
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fibench.cli.evaluate import (
    add_evaluation_options,
    evaluation_options,
    open_evaluator,
    progress_bar,
)
from fibench.cli.options import (
    MANY,
    Commands,
    add_command,
    assignment,
    given_grid,
)
from fibench.cli.output import print_json, warn
from fibench.errors import FibenchError


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "sweep", sweep, json=True)
    parser.add_argument("--definition", metavar="NAME")
    parser.add_argument("--family", metavar="NAME", help="one that `fibench define` lists")
    parser.add_argument(
        "--solution", "--solutions", metavar="NAME|FILE|LIBRARY", help="(default: all)", **MANY
    )
    parser.add_argument(
        "--axis",
        metavar="NAME=VALUES",
        help="a size or a family's constant: rows=1,3,4k or rows=1..4k or rows=10..1000x10",
        **MANY,
    )
    parser.add_argument(
        "--case",
        metavar="NAME=VALUE,...",
        help="values that go together: rows=8,hidden_size=96,dtype=float32",
        **MANY,
    )
    parser.add_argument("--dtype", metavar="DTYPE", help="bfloat16, float16, float32", **MANY)
    parser.add_argument(
        "--sample", type=int, metavar="N", help="draw cases that find bugs, and shrink failures"
    )
    parser.add_argument(
        "--batch-spec", metavar="SPEC", help="mixed batches, such as q64_8q1s512", **MANY
    )
    parser.add_argument("--tp", metavar="N,N", help="tensor-parallel sizes (default: 1)")
    parser.add_argument(
        "--prune",
        action=BooleanOptionalAction,
        default=True,
        help="skip cases beyond one that ran out of memory or time, or was unsupported",
    )
    add_evaluation_options(parser)


def sweep(arguments: Namespace) -> int:
    """Evaluate solutions on a grid of shapes, on sampled cases, or on mixed batches."""
    axes, cases = given_grid(arguments.axis), arguments.case and list(map(_case, arguments.case))
    if arguments.batch_spec and arguments.sample is not None:
        raise FibenchError("--sample does not go with --batch-spec")
    if arguments.batch_spec and arguments.case:
        raise FibenchError("--case does not go with --batch-spec")
    if arguments.tp is not None and not arguments.batch_spec:
        raise FibenchError("--tp goes with --batch-spec")
    with (
        _unwinding_on_sigterm(),
        open_evaluator(arguments, on_notice=warn) as evaluator,
        progress_bar(arguments.definition or arguments.family or "batches") as on_progress,
    ):
        from fibench import sweep as library
        from fibench.cli.sweep_summary import print_batches, print_sweep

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
            found = library.sweep(evaluator, cases=cases, sample=arguments.sample, **options)
    batches = []
    if arguments.batch_spec:
        from fibench.analysis.export.batches import projections
        from fibench.analysis.load.traces import frame_of

        batches = projections(frame_of(found.traces))
    if arguments.json:
        print_json(found.to_dict() | {"batches": [row.to_dict() for row in batches]})
    else:
        print_sweep(found)
        if batches:
            print_batches(batches)
    return 1 if found.has_failures else 0 if found.passed else 2


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Handles SIGTERM like Ctrl-C, so that a sweep still removes its temporary blobs."""

    def unwind(number: int, _: object) -> None:
        # `timeout` signals the process and then its group, which must not cut the cleanup short.
        signal.signal(number, signal.SIG_IGN)
        raise SystemExit(128 + number)

    previous = signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _case(text: str) -> dict[str, str]:
    advice, parts = "must look like rows=8,dtype=float32, with each name once", text.split(",")
    case = dict(assignment(part, str, advice) for part in parts)
    if len(case) < len(parts):
        raise FibenchError(f"{text!r} {advice}")
    return case
