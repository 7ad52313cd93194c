"""Commands that run solutions."""

import sys
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from fibench.cli.options import (
    MANY,
    Commands,
    add_allow_read,
    add_command,
)
from fibench.cli.output import print_json, printable, say, warn
from fibench.errors import FibenchError, needing_extra

if TYPE_CHECKING:
    from fibench.dataset import Dataset
    from fibench.evaluation.evaluator import Evaluator, Results
    from fibench.schema import Solution

_SETTINGS: dict[str, tuple[type, str]] = {
    "timeout": (float, "seconds to build, and again for each workload (default: 300)"),
    "precision": (str, "the coarsest float type that a solution may compute in"),
    "truth": (str, "float64: judge against the reference run in float64, within its own error"),
    "rtol": (float, "judge by a fixed relative tolerance, as FlashInfer-Bench does"),
    "atol": (float, "judge by a fixed absolute tolerance, as FlashInfer-Bench does"),
    "required_matched_ratio": (float, "the share of elements that must be within those"),
    "num_trials": (int, "eager checks before timing (default: 1; timing adds four more)"),
    "warmup_runs": (int, "untimed calls before each time (default: 2)"),
    "iterations": (int, "samples for each time (default: until it is stable)"),
    "budget_ms": (float, "how long to keep sampling an unstable time (default: 10)"),
}


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "eval", eval_, json=True)
    parser.add_argument("--definition", "--definitions", metavar="NAME", **MANY)
    parser.add_argument(
        "--solution", "--solutions", metavar="NAME|FILE", help="(default: all)", **MANY
    )
    parser.add_argument(
        "--workload", "--workloads", metavar="UUID|AXIS=N", help="(default: all)", **MANY
    )
    parser.add_argument("--all", action="store_true", help="every definition that has a solution")
    parser.add_argument("--remote", metavar="URL", help="a `fibench serve`; set FIBENCH_TOKEN")
    add_evaluation_options(parser)
    add_command(commands, "doctor", doctor, dataset=False, json=True)


def add_evaluation_options(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, help="replay the inputs of an earlier run")
    parser.add_argument("--resume", action="store_true", help="keep results that are up to date")
    add_evaluator_options(parser, "the first GPU, else the CPU")


def add_evaluator_options(parser: ArgumentParser, default_device: str) -> None:
    """The options that `eval`, `sweep` and `serve` share."""
    parser.add_argument(
        "--device", "--devices", metavar="cpu|cuda:N,...|all", help=f"(default: {default_device})"
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="use the GPUs of this Ray cluster")
    add_allow_read(parser)
    parser.add_argument("--config", metavar="YAML", help="settings by op type and definition")
    parser.add_argument(
        "--backward", action="store_true", default=None, help="check and time the gradients too"
    )
    parser.add_argument(
        "--save-results", action=BooleanOptionalAction, default=True, help="append the traces"
    )
    for name in _SETTINGS:
        add_setting(parser, name)
    # FlashInfer-Bench's. Workers are always isolated, and timing the reference costs nothing more.
    for flag in ("--use-isolated-runner", "--no-profile-baseline"):
        parser.add_argument(flag, action="store_true", help=SUPPRESS)
    parser.add_argument("--log-level", help=SUPPRESS)


def add_setting(parser: ArgumentParser, name: str) -> None:
    kind, text = _SETTINGS[name]
    metavar = "DTYPE" if kind is str else "N"
    parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=text)


def open_evaluator(arguments: Namespace, **options: Any) -> "Evaluator":
    """Call it before importing anything slow, so that the fork server's imports overlap."""
    from fibench.evaluation import start_fork_server

    server = start_fork_server() if arguments.ray is None else None

    from fibench.evaluation.evaluator import Evaluator

    options |= {"ray": arguments.ray, "allow_read": arguments.allow_read, "server": server}
    return Evaluator(arguments.dataset, arguments.device, **options)


def evaluation_options(arguments: Namespace) -> dict[str, Any]:
    """The keywords for `Evaluator.evaluate`."""
    others = {name: getattr(arguments, name) for name in ("seed", "config", "resume")}
    return given_settings(arguments) | others | {"save": arguments.save_results}


def given_settings(arguments: Namespace) -> dict[str, Any]:
    settings = {name: getattr(arguments, name) for name in (*_SETTINGS, "backward")}
    return {name: value for name, value in settings.items() if value is not None}


def eval_(arguments: Namespace) -> int:
    """Check and time solutions, and append their traces."""
    if arguments.remote is not None:
        return _eval_remotely(arguments)

    options = evaluation_options(arguments)
    everything: list[Results] = []
    with open_evaluator(arguments, on_notice=warn, stays_open=False) as evaluator:
        from fibench.cli.summary import print_summary, warn_of_standing_failures

        dataset = evaluator.dataset
        targets = _targets(dataset, arguments)
        for definition, solutions in targets.items():
            try:
                with progress_bar(definition) as on_progress:
                    results = evaluator.evaluate(
                        definition,
                        solutions,
                        arguments.workload,
                        on_progress=on_progress,
                        **options,
                    )
            except FibenchError as error:
                if len(targets) == 1:
                    raise
                warn(str(error), "error")
                continue
            everything.append(results)
            if not arguments.json:
                print_summary(definition, results)
            # --resume shows the failures that stand among its results.
            if not arguments.resume:
                warn_of_standing_failures(dataset, definition, results)
    has_unread = any(
        problem.severity == "error" and not problem.path.is_relative_to(dataset.root / "traces")
        for problem in dataset.problems
    )
    if has_unread:
        warn("what could not be read was not evaluated; `fibench validate` lists it", "error")
    return _conclude(arguments, everything, is_broken=has_unread or len(everything) < len(targets))


def _eval_remotely(arguments: Namespace) -> int:
    for name in ("device", "ray", "config", "resume", "all", "allow_read"):
        if getattr(arguments, name):
            raise FibenchError(f"--{name.replace('_', '-')} does not go with --remote")
    names = arguments.definition or []
    if not arguments.solution:
        raise FibenchError("--remote needs a --solution")
    from fibench.cli.summary import print_summary

    with needing_extra("serve"):
        from fibench.serve.client import Client

    everything: list[Results] = []
    with Client(arguments.remote, on_notice=warn) as client:
        default = names[0] if len(names) == 1 else None
        solutions = [client.find_solution(given, default) for given in arguments.solution]
        for definition, own in _by_definition(solutions, names).items():
            with progress_bar(definition) as on_progress:
                results = client.evaluate(
                    own,
                    arguments.workload,
                    seed=arguments.seed,
                    save=arguments.save_results,
                    on_progress=on_progress,
                    **given_settings(arguments),
                )
            everything.append(results)
            if not arguments.json:
                print_summary(definition, results)
    return _conclude(arguments, everything, is_broken=False)


def _conclude(arguments: Namespace, everything: list["Results"], *, is_broken: bool) -> int:
    """Prints the JSON if it is wanted, and returns the exit code."""
    traces = [trace for results in everything for trace in results]
    skips = [skip for results in everything for skip in results.skipped]
    if arguments.json:
        print_json({"traces": [t.to_dict() for t in traces], "skipped": list(map(asdict, skips))})
    if any(trace.evaluation and trace.evaluation.status != "PASSED" for trace in traces):
        return 1
    return 2 if not traces or is_broken or any(results.has_gaps for results in everything) else 0


def doctor(arguments: Namespace) -> int:
    """Check the driver, CUPTI, compilers, cache and confinement."""
    from fibench.cli.doctor import examine

    findings = examine()
    if arguments.json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            say(f"{finding.state:8}{finding.subject:13}{finding.detail}")
            if finding.remedy:
                say(f"{'':21}To mend: {finding.remedy}")
    return 2 if any(finding.state == "broken" for finding in findings) else 0


def _targets(dataset: "Dataset", arguments: Namespace) -> dict[str, Any]:
    """The solutions to evaluate for each definition, or None for all of them."""
    from fibench.dataset.query import find_solution

    names = arguments.definition or []
    if arguments.solution and len(names) == 1:
        return {names[0]: arguments.solution}
    if arguments.solution:
        return _by_definition([find_solution(dataset, s, None) for s in arguments.solution], names)
    if not names and not arguments.all:
        raise FibenchError("name a --definition or a --solution, or give --all; see `fibench list`")
    return dict.fromkeys(names or sorted({s.definition for s in dataset.solutions()}))


def _by_definition(solutions: list["Solution"], names: list[str]) -> dict[str, list["Solution"]]:
    groups: dict[str, list[Solution]] = {}
    for solution in solutions:
        if names and solution.definition not in names:
            raise FibenchError(
                f"{solution.name} implements {solution.definition}, which is not named"
            )
        groups.setdefault(solution.definition, []).append(solution)
    return groups


@contextmanager
def progress_bar(definition: str) -> Iterator[Callable[["Results"], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    title = TextColumn("{task.description}", markup=False)
    columns = (title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(printable(definition), total=None)

        def update(results: "Results") -> None:
            skipped = sum(len(skip.workloads) for skip in results.skipped if skip.solution)
            progress.update(task, total=results.total - skipped, completed=len(results))

        yield update
