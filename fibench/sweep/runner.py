"""Evaluates cases from the smallest up, and prunes those beyond one that hit a limit."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from fibench.dataset.browsing import cell
from fibench.evaluation.evaluator import Evaluator, Results
from fibench.evaluation.protocol import Skip
from fibench.schema import Trace, Workload
from fibench.sweep.filing import Filing
from fibench.sweep.layouts import Shape
from fibench.sweep.outcomes import Outcome, State
from fibench.sweep.variants import Variant

# A job reserves the memory of its largest case throughout, which must not starve a small one.
_JOB_BYTES = 1 << 30
_JOB_CASES = 256

Pair = tuple[str, Shape]
"""A solution's label, and a case."""


class Runner:
    def __init__(
        self,
        evaluator: Evaluator,
        *,
        prune: bool = True,
        is_sample: bool = False,
        on_progress: Callable[[Results], None] = lambda _: None,
        **options: Any,
    ) -> None:
        """`options` are those of `Evaluator.evaluate`."""
        # One seed makes the sweep one run. To `resume`, though, a seed means that no other will do.
        if options.get("seed") is None and not options.get("resume"):
            options["seed"] = secrets.randbits(52)
        self._evaluator, self._prune, self._options = evaluator, prune, options
        self._is_sample, self._on_progress = is_sample, on_progress
        self._progress = Results(options.get("seed") or 0, 0, [])

    def run(
        self, shapes: Sequence[Shape], only: str | None = None, **overrides: Any
    ) -> dict[Pair, Outcome]:
        """The outcomes, in the order of `shapes`, of each solution or of the one with a label."""
        pairs = [
            (label, shape)
            for shape in shapes
            for label in shape.variant.solutions
            if only in (None, label)
        ]
        self._progress.total += len(pairs)
        by_variant: dict[Variant, list[Pair]] = {}
        for pair in pairs:
            by_variant.setdefault(pair[1].variant, []).append(pair)
        outcomes: dict[Pair, Outcome] = {}
        options = self._options | overrides
        for variant, own in by_variant.items():
            climb = _Climb(self._evaluator, variant, options, self._prunes, self._count)
            outcomes |= climb.run(own)
        return {pair: outcomes[pair] for pair in pairs}

    def _prunes(self, outcome: Outcome) -> bool:
        # A sample's smallest and oddest sizes are just those that a kernel may not support.
        is_spared = self._is_sample and outcome.cause == "unsupported"
        return self._prune and outcome.is_limit and not is_spared

    def _count(self, outcome: Outcome) -> None:
        if outcome.trace:
            self._progress.append(outcome.trace)
        else:
            skip = Skip(outcome.solution, [cell(outcome.point)], str(outcome.cause))
            self._progress.skipped.append(skip)
        self._on_progress(self._progress)


class _Pruned(Exception):
    """Ends a job that still holds cases which a result has just ruled out."""


class _Climb:
    """The cases of one definition."""

    def __init__(
        self,
        evaluator: Evaluator,
        variant: Variant,
        options: dict[str, Any],
        prunes: Callable[[Outcome], bool],
        on_outcome: Callable[[Outcome], None],
    ) -> None:
        self._evaluator, self._variant, self._options = evaluator, variant, options
        self._prunes, self._on_outcome = prunes, on_outcome
        self._filing = Filing(evaluator.dataset, variant)
        self._labels = {solution.name: label for label, solution in variant.solutions.items()}
        self._outcomes: dict[Pair, Outcome] = {}
        self._limits: list[Pair] = []

    def run(self, pairs: list[Pair]) -> dict[Pair, Outcome]:
        labels = list(dict.fromkeys(label for label, _ in pairs))
        for group in _jobs(dict.fromkeys(shape for _, shape in pairs), self._evaluator):
            pending = self._pending([(label, shape) for label in labels for shape in group])
            made = {shape: shape.make() for shape in {shape for _, shape in pending}}
            blobs = {path: data for _, own in made.values() for path, data in own.items()}
            with self._filing.lending(blobs):
                while pending := self._pending(pending):
                    self._evaluate(pending, {shape: made[shape][0] for shape in made})
        return self._outcomes

    def _pending(self, pairs: list[Pair]) -> list[Pair]:
        """Settles what is pruned, and returns what is left."""
        for label, shape in pairs:
            for limited, smaller in self._limits:
                if limited == label and shape.contains(smaller):
                    limit = self._outcomes[limited, smaller]
                    why = limit.cause if limit.trace else limit.state
                    self._settle(label, shape, "pruned", f"{why} at {cell(limit.point)}")
        return [pair for pair in pairs if pair not in self._outcomes]

    def _evaluate(self, pending: list[Pair], workloads: dict[Shape, Workload]) -> None:
        """One job: the first solution, and the others that have the same cases left."""
        left: dict[str, list[Shape]] = {}
        for label, shape in pending:
            left.setdefault(label, []).append(shape)
        shapes = left[pending[0][0]]
        job = _Job([label for label in left if left[label] == shapes], shapes, workloads)
        with suppress(_Pruned):
            results = self._evaluator.evaluate(
                self._variant.definition,
                [self._variant.solutions[label] for label in job.labels],
                [workloads[shape] for shape in shapes],
                on_progress=partial(self._take, job),
                **self._options,
            )
            self._take(job, results)
            assert all(pair in self._outcomes for pair in job.pairs)

    def _take(self, job: "_Job", results: Results) -> None:
        limits = len(self._limits)
        for index in range(job.traces_taken, len(results)):
            self._take_trace(job, results[index], is_resumed=index < results.resumed)
        for skip in results.skipped[job.skips_taken :]:
            self._take_skip(job, skip)
        job.traces_taken, job.skips_taken = len(results), len(results.skipped)
        if len(self._limits) > limits:
            unsettled = [pair for pair in job.pairs if pair not in self._outcomes]
            if self._pending(unsettled) != unsettled:
                raise _Pruned

    def _take_trace(self, job: "_Job", trace: Trace, *, is_resumed: bool) -> None:
        assert trace.evaluation
        label = self._labels[str(trace.solution)]
        if self._options.get("save", True):
            self._filing.keep(label, trace.workload)
        state: State = "passed" if trace.evaluation.performance else "failed"
        for shape in job.shapes[trace.workload.uuid]:
            self._settle(label, shape, state, trace.evaluation.reason, trace, is_resumed)

    def _take_skip(self, job: "_Job", skip: Skip) -> None:
        state: State = "not_run" if skip.is_fault else "unavailable"
        for label in [self._labels[skip.solution]] if skip.solution else job.labels:
            for shape in (shape for uuid in skip.workloads for shape in job.shapes[uuid]):
                self._settle(
                    label, shape, "unchecked" if skip.is_out_of_memory else state, skip.cause
                )

    def _settle(
        self,
        label: str,
        shape: Shape,
        state: State,
        cause: str | None,
        trace: Trace | None = None,
        is_resumed: bool = False,
    ) -> None:
        """The first word on a pair stands."""
        if (label, shape) not in self._outcomes:
            names = (self._variant.definition.name, self._variant.solutions[label].name, label)
            outcome = Outcome(shape.point, *names, state, cause, trace, is_resumed)
            self._outcomes[label, shape] = outcome
            if self._prunes(outcome):
                self._limits.append((label, shape))
            self._on_outcome(outcome)


class _Job:
    def __init__(
        self, labels: list[str], shapes: list[Shape], workloads: dict[Shape, Workload]
    ) -> None:
        self.labels = labels
        self.pairs = [(label, shape) for label in labels for shape in shapes]
        self.shapes: dict[str, list[Shape]] = {}
        for shape in shapes:
            self.shapes.setdefault(workloads[shape].uuid, []).append(shape)
        self.traces_taken = self.skips_taken = 0


def _jobs(shapes: Iterable[Shape], evaluator: Evaluator) -> Iterator[list[Shape]]:
    """Small cases share a job, and with it a worker. A large one has a device to itself."""
    ordered = sorted(shapes, key=lambda shape: (shape.nbytes, sum(shape.sizes)))
    small = [shape for shape in ordered if shape.nbytes <= _JOB_BYTES]
    yield from (small[start : start + _JOB_CASES] for start in range(0, len(small), _JOB_CASES))
    large = ordered[len(small) :]
    while large:
        devices = max(1, sum(not device.is_retired for device in evaluator.devices))
        yield large[:devices]
        large = large[devices:]
