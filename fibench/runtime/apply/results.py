"""The results of a definition's solutions on one kind of hardware, indexed by shape."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fibench.catalog.state import DatasetState
from fibench.dataset import Dataset
from fibench.dataset.current import Cause, Counted, is_backward, moment_of, tally
from fibench.failures import BROKEN_RULES, WRONG_OUTPUTS
from fibench.runtime.config import ApplyConfig
from fibench.schema import Definition, Evaluation, Performance, ScalarInput, Trace, Workload

ANY = "any"
"""A scalar that the workload draws at random."""


class Point(NamedTuple):
    """The variable axes and the scalars of a workload or a call, in the definition's order."""

    axes: tuple[int, ...]
    scalars: tuple[Any, ...]

    @classmethod
    def of(cls, axes: Mapping[str, int], scalars: Mapping[str, Any]) -> "Point":
        return cls(tuple(axes.values()), tuple(scalars.values()))

    def is_same(self, other: "Point") -> bool:
        return self.axes == other.axes and all(map(_is_same, self.scalars, other.scalars))

    def distance(self, other: "Point") -> float:
        pairs = zip(self.axes, other.axes, strict=True)
        return sum(abs(math.log2((a or 0.5) / (b or 0.5))) for a, b in pairs)


class Result(NamedTuple):
    point: Point
    workload: Workload
    performance: Performance | None
    """None for a failure."""
    moment: float


class Region:
    """Where a solution is known to pass: on each axis a range, and the step that its sizes share.

    A kernel that has met only multiples of its tile has not been tested on a partial one.
    """

    def __init__(self, results: Sequence[Result], wrong: Sequence[Point] = ()) -> None:
        """`wrong` has the points of removed workloads at which the solution's output was wrong."""
        self._wrong = wrong
        self._passes = [result.point for result in results if result.performance]
        self._failures = [result.point for result in results if not result.performance]
        self._sizes = [set(sizes) for sizes in zip(*(p.axes for p in self._passes), strict=True)]
        self._ranges = [(min(s), max(s), math.gcd(*s - {1}) or 1) for s in self._sizes]
        self._scalars = [set(v) for v in zip(*(p.scalars for p in self._passes), strict=True)]

    def rejection_reason(self, point: Point, names: Sequence[str], policy: str) -> str | None:
        """Why the solution may not run here. `names` are the axes' and then the scalars'."""
        if any(map(point.is_same, self._failures)):
            return "failed at this shape"
        if any(map(point.is_same, self._passes)):
            return None
        if any(map(point.is_same, self._wrong)):
            return "failed at this shape"
        if not self._passes:
            return "has passed nothing"
        if policy == "fallback_only":
            return "was not measured at this shape"
        if policy == "use_def_best" and not self._failures:
            return None
        if outside := self._outside(point, names):
            return outside
        if any(not self._outside(failure, names) for failure in self._failures):
            return "has failed between shapes that it passes, so only those count"
        return None

    def _outside(self, point: Point, names: Sequence[str]) -> str | None:
        for index, size in enumerate(point.axes):
            low, high, step = self._ranges[index]
            if not low <= size <= high:
                return f"has passed only with {names[index]} from {low} to {high}"
            if size % step and size not in self._sizes[index]:
                return f"has passed only with {names[index]} a multiple of {step}"
        for name, value, seen in zip(
            names[len(point.axes) :], point.scalars, self._scalars, strict=True
        ):
            # A whole number or a flag may select a code path, so only floats are interpolated.
            floats = [other for other in seen if isinstance(other, float)]
            is_between = floats and isinstance(value, float) and min(floats) < value < max(floats)
            if not is_between and not any(_is_same(value, other) for other in seen):
                return f"has not passed with {name}={value}"
        return None


class PassResults:
    """The results that count for one pass, forward or backward."""

    def __init__(
        self, results: Mapping[tuple[str, str], Result], wrong: Mapping[str, list[Point]]
    ) -> None:
        """`results` is keyed by the solution's name and the workload's uuid."""
        by_solution = defaultdict(list)
        self.passes: dict[Point, dict[str, list[Result]]] = {}
        for (name, _), result in results.items():
            by_solution[name].append(result)
            if result.performance:
                self.passes.setdefault(result.point, {}).setdefault(name, []).append(result)
        self.regions = {name: Region(own, wrong.get(name, ())) for name, own in by_solution.items()}


class ResultIndex:
    """Where each of a definition's solutions passed or failed, and how fast it was."""

    def __init__(
        self, dataset: Dataset, definition: Definition, hardware: str, config: ApplyConfig
    ) -> None:
        self.definition, self.hardware, self.config = definition, hardware, config
        self.solutions = {one.name: one for one in dataset.solutions(definition.name)}
        self.ignored: Counter[str] = Counter()
        """How many traces do not count, by the cause."""
        self._scalars = [name for name, spec in definition.inputs.items() if spec.shape is None]
        self.names = [*definition.var_axes, *self._scalars]
        self.offences: dict[str, str] = {}
        """Why a solution that broke a rule may not run."""
        state = DatasetState([definition], self.solutions.values(), runs_here=True)
        state.read_workloads(dataset, definition.name)
        counts = tally(self._usable(dataset), state, allow_loose=config.allow_loose)
        self.ignored.update(cause for _, cause in counts.left_out)
        wrong = defaultdict(list)
        for trace, cause in counts.left_out:
            if cause is Cause.WORKLOAD_CHANGED and _is_wrong(trace, state):
                wrong[str(trace.solution)].append(self._point(trace.workload))
        forward, backward = self._by_pass(counts.counted)
        self.forward = PassResults(forward, wrong)
        # A forward pass that has failed since takes the gradients' verdict with it.
        failed = {pair: result for pair, result in forward.items() if not result.performance}
        self.backward = PassResults(backward | failed, wrong)

    def _by_pass(self, counted: Sequence[Counted]) -> list[dict[tuple[str, str], Result]]:
        forward, backward = {}, {}
        for trace, evaluation, cancelled_by in counted:
            name, workload = str(trace.solution), trace.workload
            failure = (cancelled_by or trace).evaluation
            if failure and failure.reason in BROKEN_RULES:
                self.offences[name] = f"broke a rule ({failure.reason})"
            is_good = not cancelled_by and self._is_close_enough(evaluation)
            times = (evaluation.performance or evaluation.forward) if is_good else None
            result = Result(self._point(workload), workload, times, moment_of(evaluation.timestamp))
            forward[name, workload.uuid] = result
            if is_backward(evaluation):
                gradient_times = times.backward if times and evaluation.performance else None
                backward[name, workload.uuid] = result._replace(performance=gradient_times)
        return [forward, backward]

    def _usable(self, dataset: Dataset) -> Iterator[Trace]:
        """The traces that can be tied to a filed solution on this hardware."""
        for trace in dataset.traces(self.definition.name):
            assert trace.evaluation
            if trace.evaluation.environment.hardware != self.hardware:
                self.ignored[f"from {trace.evaluation.environment.hardware}"] += 1
            elif not trace.evaluation.provenance:
                self.ignored["without hashes"] += 1
            elif trace.solution not in self.solutions:
                self.ignored["of a solution that is not filed"] += 1
            elif not trace.workload.axes.keys() >= set(self.definition.var_axes):
                self.ignored["with an axis missing"] += 1
            else:
                yield trace

    def _is_close_enough(self, evaluation: Evaluation) -> bool:
        errors, config = evaluation.correctness, self.config
        return all(
            limit is None or (errors and getattr(errors, name) <= limit)
            for name, limit in (
                ("max_absolute_error", config.max_atol),
                ("max_relative_error", config.max_rtol),
            )
        )

    def _point(self, workload: Workload) -> Point:
        sources = (workload.inputs.get(name) for name in self._scalars)
        return Point(
            tuple(workload.axes[name] for name in self.definition.var_axes),
            tuple(s.value if isinstance(s, ScalarInput) else s and _drawn(s.type) for s in sources),
        )


def _is_wrong(trace: Trace, state: DatasetState) -> bool:
    """Whether its forward pass gave an output that the definition's tolerance refuses."""
    evaluation = trace.evaluation
    assert evaluation
    assert evaluation.provenance
    _, is_stricter = state.strictness(trace.definition, evaluation.provenance.settings)
    return evaluation.status in WRONG_OUTPUTS and not (evaluation.forward or is_stricter)


def _drawn(kind: str) -> str:
    """What stands for a scalar that has no stated value. One from a blob matches no call."""
    return kind if kind == "safetensors" else ANY


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        # Workloads often hold a scale after it was rounded to float32.
        return math.isclose(first, second, rel_tol=1e-6)
    return first == second or ANY in (first, second)
