"""The results of a sweep."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from fibench.dataset.browsing import cell
from fibench.evaluation.evaluator import Results
from fibench.evaluation.messages import Skip
from fibench.schema import Evaluation, Trace
from fibench.sweep.sampling import Coverage, Point

State = Literal["passed", "failed", "pruned", "unchecked", "unavailable", "not_run"]
LIMITS = ("out_of_memory", "unsupported", "timeout")
"""The reasons for failing that a larger case would share."""
Item = TypeVar("Item")
Key = TypeVar("Key")


@dataclass(frozen=True)
class Outcome:
    """One solution on one case. Only a pass and a failure have a trace."""

    point: Point
    definition: str
    solution: str
    label: str
    """The solution's name across the sweep's definitions."""
    state: State
    cause: str | None = None
    trace: Trace | None = None
    is_resumed: bool = False

    @property
    def evaluation(self) -> Evaluation:
        """The trace's evaluation. Only a pass and a failure have one."""
        assert self.trace
        assert self.trace.evaluation
        return self.trace.evaluation

    @property
    def is_limit(self) -> bool:
        return self.state == "unchecked" or (self.state == "failed" and self.cause in LIMITS)

    @property
    def is_fault(self) -> bool:
        """The reference or the workload is broken or too large, or the GPU was busy."""
        return self.state in ("unchecked", "not_run")

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"trace": self.trace and self.trace.to_dict()}


class Counterexample(NamedTuple):
    found: Outcome
    smallest: Outcome


class InvalidCase(NamedTuple):
    """A point of the grid that makes no valid workload."""

    point: Point
    cause: str


@dataclass
class Sweep:
    outcomes: list[Outcome]
    left_out: list[InvalidCase] = field(default_factory=list)
    counterexamples: list[Counterexample] = field(default_factory=list)
    coverage: Coverage | None = None

    def __repr__(self) -> str:
        passed = sum(outcome.state == "passed" for outcome in self.outcomes)
        return f"<Sweep: {passed} of {len(self.outcomes)} passed>"

    @property
    def traces(self) -> list[Trace]:
        return [outcome.trace for outcome in self.outcomes if outcome.trace]

    @property
    def has_failures(self) -> bool:
        return any(outcome.state == "failed" for outcome in self.outcomes)

    @property
    def passed(self) -> bool:
        """Something ran on each definition, all of it passed, and nothing went unchecked."""
        has_faults = any(outcome.is_fault for outcome in self.outcomes)
        each_passed = all(results.passed for results in self.by_definition().values())
        return bool(self.traces) and each_passed and not has_faults

    def by_definition(self) -> dict[str, Results]:
        """The traces, and the solutions that this machine cannot run."""
        groups = group_by(self.outcomes, lambda outcome: outcome.definition)
        return {name: _as_results(outcomes) for name, outcomes in groups.items()}

    def to_dict(self) -> dict[str, Any]:
        return {
            "outcomes": [outcome.to_dict() for outcome in self.outcomes],
            "left_out": [entry._asdict() for entry in self.left_out],
            "counterexamples": [
                {"found": found.to_dict(), "smallest": smallest.to_dict()}
                for found, smallest in self.counterexamples
            ],
            "coverage": self.coverage and self.coverage._asdict(),
        }


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _as_results(outcomes: list[Outcome]) -> Results:
    results = Results(seed=0, total=len(outcomes), skipped=[])
    results.extend(outcome.trace for outcome in outcomes if outcome.trace)
    results.resumed = sum(outcome.is_resumed for outcome in outcomes)
    unavailable = (outcome for outcome in outcomes if outcome.state == "unavailable")
    for (name, cause), group in group_by(unavailable, lambda o: (o.solution, o.cause)).items():
        results.skipped.append(Skip(name, [cell(outcome.point) for outcome in group], str(cause)))
    return results
