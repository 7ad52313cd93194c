"""Evaluates cases from the smallest up, and prunes those larger than one that hit a limit."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import product
from typing import Any

from fibench.dataset.browsing import cell
from fibench.evaluation.evaluator import Evaluator, Results
from fibench.evaluation.messages import Skip
from fibench.schema import Trace, Workload
from fibench.sweep.results import Outcome, State, group_by
from fibench.sweep.saving import Saver, temporary_blobs
from fibench.sweep.workloads import SweepCase

# A job reserves the memory of its largest case throughout, which must not starve a small one.
_JOB_BYTES = 1 << 30
_JOB_CASES = 256

Pair = tuple[str, SweepCase]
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
        # All jobs share one seed, as one run. With `resume`, a seed would rule out other runs.
        if options.get("seed") is None and not options.get("resume"):
            options["seed"] = secrets.randbits(52)
        self._evaluator, self._prune, self._options = evaluator, prune, options
        self._is_sample, self._on_progress = is_sample, on_progress
        self._progress = Results(options.get("seed") or 0, 0, [])
        self._outcomes: dict[Pair, Outcome] = {}
        self._limits: dict[str, list[SweepCase]] = defaultdict(list)
        """For each solution, the cases of the current definition at which it hit a limit."""

    def run(
        self, cases: Sequence[SweepCase], only: str | None = None, **overrides: Any
    ) -> list[Outcome]:
        """Evaluates each solution, or only the one with a label. Outcomes keep the cases' order."""
        pairs = [(s, case) for case in cases for s in case.variant.solutions if only in (None, s)]
        self._progress.total += len(pairs)
        dataset = self._evaluator.dataset
        for variant, own in group_by(cases, lambda case: case.variant).items():
            self._limits.clear()
            saver = Saver(dataset, variant)
            for group in self._job_groups(own):
                pending = self._pending(product([only] if only else variant.solutions, group))
                generated = {case: case.generate() for case in {case for _, case in pending}}
                workloads = {case: workload for case, (workload, _) in generated.items()}
                blobs = {path: blob for _, new in generated.values() for path, blob in new.items()}
                with temporary_blobs(dataset.root, blobs, keep=saver.needed_blobs):
                    while pending := self._pending(pending):
                        self._run_job(pending, workloads, saver, self._options | overrides)
        return [self._outcomes[pair] for pair in pairs]

    def _job_groups(self, cases: list[SweepCase]) -> Iterator[list[SweepCase]]:
        """Splits cases into jobs. Small ones share a job; a large one has a device to itself."""
        cases = sorted(cases, key=lambda case: (case.nbytes, sum(case.sizes)))
        small = [case for case in cases if case.nbytes <= _JOB_BYTES]
        yield from (small[start : start + _JOB_CASES] for start in range(0, len(small), _JOB_CASES))
        large = cases[len(small) :]
        while large:
            devices = max(1, sum(not device.is_retired for device in self._evaluator.devices))
            yield large[:devices]
            large = large[devices:]

    def _pending(self, pairs: Iterable[Pair]) -> list[Pair]:
        """Records which pairs are pruned, and returns those that still have no outcome."""
        pairs = list(pairs)
        for label, case in pairs:
            for smaller in filter(case.contains, self._limits[label]):
                limit = self._outcomes[label, smaller]
                why = limit.cause if limit.trace else limit.state
                self._record(label, case, "pruned", f"{why} at {cell(limit.point)}")
        return [pair for pair in pairs if pair not in self._outcomes]

    def _run_job(
        self,
        pending: list[Pair],
        workloads: dict[SweepCase, Workload],
        saver: Saver,
        options: dict[str, Any],
    ) -> None:
        """Evaluates the first pending solution, and the others that have the same cases left."""
        by_label = group_by(pending, lambda pair: pair[0])
        left = {label: [case for _, case in pairs] for label, pairs in by_label.items()}
        cases = left[pending[0][0]]
        variant, by_uuid = cases[0].variant, group_by(cases, lambda case: workloads[case].uuid)
        labels = {variant.solutions[label].name: label for label in left if left[label] == cases}

        def record(outcome: Trace | Skip, *, is_resumed: bool = False) -> None:
            if isinstance(outcome, Trace):
                assert outcome.evaluation
                label, reason = labels[str(outcome.solution)], outcome.evaluation.reason
                if options.get("save", True):
                    saver.save(label, outcome.workload)
                state: State = "passed" if outcome.evaluation.performance else "failed"
                for case in by_uuid[outcome.workload.uuid]:
                    self._record(label, case, state, reason, outcome, is_resumed)
                return
            state = "not_run" if outcome.is_fault else "unavailable"
            state = "unchecked" if outcome.is_out_of_memory else state
            for name in [outcome.solution] if outcome.solution else labels:
                for case in (case for uuid in outcome.workloads for case in by_uuid[uuid]):
                    self._record(labels[name], case, state, outcome.cause)

        def has_pruned() -> bool:
            rest = [pair for pair in product(labels.values(), cases) if pair not in self._outcomes]
            return self._pending(rest) != rest

        solutions = [variant.solutions[label] for label in labels.values()]
        stream = self._evaluator.stream(
            variant.definition, solutions, [workloads[case] for case in cases], **options
        )
        # All of these are recorded first, so that a resumed limit prunes no resumed result.
        for trace in stream.resumed:
            record(trace, is_resumed=True)
        with closing(stream.outcomes):
            if has_pruned():
                return
            for outcome in stream.outcomes:
                limits = sum(map(len, self._limits.values()))
                record(outcome)
                if sum(map(len, self._limits.values())) > limits and has_pruned():
                    return
        assert all(pair in self._outcomes for pair in product(labels.values(), cases))

    def _record(
        self,
        label: str,
        case: SweepCase,
        state: State,
        cause: str | None,
        trace: Trace | None = None,
        is_resumed: bool = False,
    ) -> None:
        """Only the first outcome of a pair counts."""
        if (label, case) in self._outcomes:
            return
        definition, solution = case.variant.definition.name, case.variant.solutions[label].name
        outcome = Outcome(case.point, definition, solution, label, state, cause, trace, is_resumed)
        self._outcomes[label, case] = outcome
        # A sample's smallest and oddest sizes are just those that a kernel may not support.
        if self._prune and outcome.is_limit and not (self._is_sample and cause == "unsupported"):
            self._limits[label].append(case)
        if trace:
            self._progress.append(trace)
        else:
            self._progress.skipped.append(Skip(solution, [cell(case.point)], str(cause)))
        self._on_progress(self._progress)
