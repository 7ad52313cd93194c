"""The command that estimates times without a GPU."""

from argparse import Namespace
from pathlib import Path

from fibench.cli.options import (
    MANY,
    Commands,
    add_allow_loose,
    add_command,
    add_hardware,
    given_axes,
)
from fibench.cli.output import print_json, print_problems, warn
from fibench.cli.results import print_tables
from fibench.errors import FibenchError


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "predict", predict, json=True)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--definition", metavar="NAME")
    subject.add_argument(
        "--step", type=Path, metavar="FILE", help="sum the kernels that a YAML or JSON file lists"
    )
    parser.add_argument("--solution", metavar="NAME|LIBRARY", help="(default: the only one)")
    question = parser.add_mutually_exclusive_group()
    question.add_argument("--axis", metavar="NAME=SIZE", **MANY)
    question.add_argument("--errors", action="store_true", help="give only the held-out errors")
    add_hardware(parser)
    parser.add_argument(
        "--time",
        metavar="FIELD",
        help="kernel_ms, kernel_gpu_ms, latency_ms or e2e_ms (default: each that was measured)",
    )
    add_allow_loose(parser)


def predict(arguments: Namespace) -> None:
    """Estimate the times of a shape that was never run."""
    from fibench.analysis.load.sources import TraceSource
    from fibench.analysis.prediction import Accuracy, Prediction, Predictor, Step, text

    axes = given_axes(arguments.axis, int, "is not a name and a size, such as batch_size=32")
    if arguments.step and (arguments.solution or arguments.axis or arguments.errors):
        raise FibenchError("--solution, --axis and --errors go with --definition, not --step")
    source = TraceSource(arguments.dataset)
    predictor = Predictor(
        source, hardware=arguments.hardware, time=arguments.time, allow_loose=arguments.allow_loose
    )
    print_problems(source.problems)
    result: Prediction | Accuracy | Step
    if arguments.step:
        result = predictor.step(arguments.step)
    elif arguments.errors:
        result = predictor.accuracy(arguments.definition, arguments.solution)
    else:
        result = predictor.predict(arguments.definition, arguments.solution, axes)
    if arguments.json:
        print_json(result.to_dict())
    else:
        print_tables(text.tables_of(result), [], "table")
    for line in text.warnings_of(result):
        warn(line)
