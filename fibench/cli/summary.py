"""What `eval` prints: what passed, how fast, and why anything failed."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter
from textwrap import indent

from fibench.catalog.state import DatasetState
from fibench.cli.output import print_table, say, warn
from fibench.dataset import Dataset
from fibench.dataset.current import is_lasting, tally, version_of
from fibench.dataset.problems import cause_of
from fibench.evaluation.evaluator import Results
from fibench.evaluation.messages import Skip
from fibench.failures import BROKEN_RULES
from fibench.schema import Evaluation, Performance, Trace
from fibench.schema.noise import Score
from fibench.schema.units import figure

_TIMES = ("kernel_ms", "kernel_gpu_ms", "latency_ms", "e2e_ms", "speedup_factor")
_COLUMNS: dict[str, Callable[[Performance], float | None]] = {
    **{name: attrgetter(name) for name in _TIMES},
    "speed_of_light": lambda p: p.roofline.speed_of_light if p.roofline else None,
    "backward_kernel_ms": lambda p: p.backward.kernel_ms if p.backward else None,
    # The backward pass's peak includes what the forward pass saved for it.
    "peak_MiB": lambda p: (peak := (p.backward or p).peak_memory_bytes) and peak / 2**20,
}
_LOG_LINES = 12


def print_summary(definition: str, results: Results) -> None:
    by_solution: dict[str, list[Trace]] = {}
    for trace in results:
        by_solution.setdefault(str(trace.solution), []).append(trace)
    say(
        f"{definition} on {_evaluation(results[0]).environment.hardware}" if results else definition
    )
    times = _performances(results)
    columns = [name for name, of in _COLUMNS.items() if any(of(p) is not None for p in times)]
    if len(by_solution) == 1:
        rows = [
            [t.workload.uuid[:8], t.workload.label, _evaluation(t).status, *_means([t], columns)]
            for t in results
        ]
        say()
        print_table(["workload", "axes", "status", *columns], rows, left=3)
    if results:
        rows = [
            [name, f"{len(_performances(traces))}/{len(traces)}", *_means(traces, columns)]
            for name, traces in sorted(by_solution.items(), key=lambda item: _rank(item[1]))
        ]
        say()
        print_table(["solution", "passed", *columns], rows)
        if times and len(results) > len(by_solution):
            say("Each figure is the geometric mean over that solution's passes.")
    extras = (c.extra or {} for trace in results if (c := _evaluation(trace).correctness))
    if family := next((extra["family"] for extra in extras if "family" in extra), None):
        say(f'The rules of the family {family} were used. To use none, set "hooks": "".')
    if results.resumed:
        say(f"{results.resumed} of these results were already up to date.")
    for name, traces in by_solution.items():
        _print_failures(name, traces)
        _print_notes(name, traces)
    alike: dict[object, list[Skip]] = {}
    for skip in results.skipped:
        alike.setdefault((skip.solution, skip.is_fault, cause_of(skip.cause)), []).append(skip)
    for skips in alike.values():
        skip, uuids = skips[0], [uuid for one in skips for uuid in one.workloads]
        what = skip.solution or f"workload {', '.join(uuid[:8] for uuid in uuids[:3])}"
        count = f" ({len(uuids)} workloads)" if len(uuids) > 1 else ""
        say(f"\n{'NOT RUN' if skip.is_fault else 'SKIPPED'} {what}{count}: {skip.cause}")


def warn_of_standing_failures(dataset: Dataset, definition: str, results: Results) -> None:
    """Names each solution that has just passed, but whose earlier failure still counts."""

    def place(trace: Trace) -> tuple[str | None, str, str]:
        return trace.solution, _evaluation(trace).environment.hardware, trace.workload.uuid

    suspects = dataset.failed_solutions(definition)
    passes = {
        place(trace)
        for trace in results
        if _evaluation(trace).performance and version_of(trace).solution_hash in suspects
    }
    if not (names := {name for name, *_ in passes}):
        return
    history = [trace for trace in dataset.traces(definition) if trace.solution in names]
    state = DatasetState([dataset.definition(definition)], [])
    failures = {}
    # A loose pass is admitted, so that it is compared only with runs under its own tolerance.
    for trace, _, cancelled_by in tally([*history, *results], state, allow_loose=True).counted:
        outcome = _evaluation(failure := cancelled_by or trace)
        stands = is_lasting(outcome.status, outcome.reason) and not outcome.forward
        if stands and place(trace) in passes and failure not in results:
            failures[trace.solution] = failure
    for name, failure in failures.items():
        warn(
            f"{name} passed now, but its earlier failure ({_evaluation(failure).reason} on "
            f"{failure.workload.label}) counts in `report` and `apply` until its code changes"
        )


def _evaluation(trace: Trace) -> Evaluation:
    assert trace.evaluation
    return trace.evaluation


def _performances(traces: Iterable[Trace]) -> list[Performance]:
    return [found for trace in traces if (found := _evaluation(trace).performance)]


def _mean(traces: list[Trace], column: str) -> float | None:
    values = [value for p in _performances(traces) if (value := _COLUMNS[column](p))]
    return statistics.geometric_mean(values) if values else None


def _means(traces: list[Trace], columns: list[str]) -> list[str]:
    means = {column: _mean(traces, column) for column in columns}
    return [
        f"{figure(100 * mean)}%" if mean and column == "speed_of_light" else figure(mean)
        for column, mean in means.items()
    ]


def _rank(traces: list[Trace]) -> tuple[int, float]:
    passed = 0 if _broke_a_rule(traces) else len(_performances(traces))
    time = _mean(traces, "kernel_gpu_ms") or _mean(traces, "kernel_ms") or 0
    return Score(passed, time).sort_key


def _broke_a_rule(traces: list[Trace]) -> bool:
    return any(_evaluation(trace).reason in BROKEN_RULES for trace in traces)


def _print_failures(solution: str, traces: list[Trace]) -> None:
    """The first failure of each kind."""
    by_reason: dict[str | None, list[Trace]] = {}
    for trace in traces:
        if not _evaluation(trace).performance:
            by_reason.setdefault(_evaluation(trace).reason, []).append(trace)
    for reason, (first, *others) in by_reason.items():
        evaluation = _evaluation(first)
        more = f" and {len(others)} more" if others else ""
        say(f"\n{evaluation.status} {solution} ({reason}) on {first.workload.label}{more}")
        say(indent(evaluation.message or "", "  "))
        if evaluation.forward:
            say(f"  Its forward pass was right: {evaluation.forward.summary}")
        for line in evaluation.log.rstrip().splitlines()[-_LOG_LINES:]:
            say(f"  | {line[:200]}")
        if evaluation.correctness and evaluation.provenance:
            seed = evaluation.provenance.seed
            say(f"  To replay it, add: --workload {first.workload.uuid} --seed {seed}")


def _print_notes(solution: str, traces: list[Trace]) -> None:
    notes = Counter(warning for trace in traces for warning in _evaluation(trace).warnings or ())
    broke_a_rule = _broke_a_rule(traces)
    for performance in _performances(traces):
        if broke_a_rule:
            notes["these passes do not count, as it broke a rule on another workload"] += 1
        status = performance.kernel_ms_status or ""
        if status.startswith("fallback_eager"):
            notes[f"it is not captured in a CUDA graph, so kernel_ms is eager ({status})"] += 1
        if performance.kernel_gpu_ms_status == "cupti_fallback:cuda_events":
            notes["without CUPTI, cold times are a few µs too long; see `fibench doctor`"] += 1
        if performance.library_only:
            notes["it launches only library kernels, none of its own"] += 1
    for note, count in notes.items():
        say(f"\nNOTE {solution} ({count} of {len(traces)}): {note}")
