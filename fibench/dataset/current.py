"""The one rule for which results count. Every command that reads results applies it.

1. Only one version of a solution counts: its filed source, or else the last one measured.
2. Results on a workload that was removed or edited do not count.
3. A pass under a looser tolerance than the definition's counts only when asked for, and a
   mismatch under a stricter one never does.
4. Of the rest, the newest on each workload counts. But a wrong output or a broken rule stands
   until the solution is evaluated under other checks or other libraries.
5. A solution that broke a rule on any workload passes none.

Each kind of hardware is judged on its own. `analysis.current` applies these functions to a
DataFrame.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

from fibench.failures import BROKEN_RULES, WRONG_OUTPUTS
from fibench.schema import Evaluation, Status, Trace, Workload

Imports = tuple[tuple[str, str], ...]


class Cause(StrEnum):
    """Why a trace is left out. Each value follows a count, as in "3 traces ..."."""

    CODE_CHANGED = "of a solution, imported package or definition that has changed since"
    WORKLOAD_CHANGED = "on a workload that was removed or edited"
    LOOSER = "passed under a looser tolerance than the definition's"
    STRICTER = "failed under a stricter tolerance than the definition's"


class Version(NamedTuple):
    """The code that a trace measured. The last three are None where it does not say."""

    definition: str
    hardware: str
    solution: str
    definition_hash: str | None
    solution_hash: str | None
    imports: Imports | None


class State(Protocol):
    """What a dataset holds now. `catalog.state.DatasetState` reads it."""

    def has_definition_changed(self, version: Version) -> bool: ...

    def has_solution_changed(self, version: Version) -> bool: ...

    def has_workload_changed(
        self, definition: str, workload: Workload, measured_hash: str | None
    ) -> bool: ...

    def strictness(self, definition: str, settings: Mapping[str, Any]) -> tuple[bool, bool]: ...


class Result(NamedTuple):
    """What `decide` needs to know of one trace."""

    solution: tuple[str, str, str]
    """Its definition, hardware and name."""
    workload: str
    kind: Hashable
    """Results of different kinds do not replace each other."""
    status: str
    reason: str | None
    checks: Hashable
    """From `checks_of`. None for a trace without provenance, whose code may have changed."""
    tolerance: Hashable
    fails_only_backward: bool
    is_looser: bool
    is_stricter: bool
    has_current_workload: bool

    @property
    def pair(self) -> Hashable:
        return self.solution, self.workload

    @property
    def has_times(self) -> bool:
        return self.status == Status.PASSED or self.fails_only_backward

    @property
    def breaks_rule(self) -> bool:
        return self.reason in BROKEN_RULES

    def left_out_for(self, *, allow_loose: bool) -> Cause | None:
        if self.breaks_rule:
            return None
        if self.is_stricter and self.status == Status.INCORRECT_NUMERICAL:
            return Cause.STRICTER
        return Cause.LOOSER if self.is_looser and self.has_times and not allow_loose else None


def is_lasting(status: str, reason: str | None) -> bool:
    """Whether a failure outlasts a rerun. A timeout or a crash may be the machine's doing."""
    return status in WRONG_OUTPUTS or reason in BROKEN_RULES


def checks_of(
    fibench: str | None, settings: Mapping[str, Any], libs: Mapping[str, str]
) -> Hashable:
    """What a verdict depends on besides the solution, the workload and the tolerance."""
    return fibench and (fibench, str(settings.get("rules_hash")), *sorted(libs.items()))


def tolerance_of(settings: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    limits = settings.get("tolerance")
    items = limits.items() if isinstance(limits, dict) else ()
    return frozenset((name, str(value)) for name, value in items if value is not None)


def last_versions(versions: Sequence[Version]) -> set[Version]:
    """Of versions that are listed oldest first, those that agree with their solution's last.

    Workloads may import different packages, so only a package that both have can disagree.
    """
    hashes: dict[Hashable, Hashable] = {}
    packages: defaultdict[Hashable, dict[str, str]] = defaultdict(dict)
    agreeing = {version for version in versions if version.solution_hash is None}
    for version in reversed(versions):
        own, known = version[3:5], packages[version[:3]]
        if version in agreeing or hashes.setdefault(version[:3], own) != own:
            continue
        if version.imports is None:
            # It is from before imports were recorded, and the packages may have changed since.
            agreeing.update([] if known else [version])
        elif all(known.get(name, digest) == digest for name, digest in version.imports):
            known.update(version.imports)
            agreeing.add(version)
    return agreeing


def decide(results: Sequence[Result], *, allow_loose: bool = False) -> dict[int, int | None]:
    """Rules 3 to 5, for results of current code that are listed oldest first.

    The keys are the indices of the results that count. Where another result's failure cancels
    one's times, the value is the index of that failure.
    """
    admitted = _admitted(results, allow_loose)
    newest = {(r.pair, r.kind): index for index, r in admitted.items() if r.has_current_workload}
    failures: defaultdict[Hashable, list[int]] = defaultdict(list)
    offences = {}
    for index in _standing(admitted, set(newest.values())):
        result = results[index]
        if result.has_current_workload:
            failures[result.pair].append(index)
        if result.breaks_rule:
            offences[result.solution] = index

    def severity(index: int) -> tuple[bool, bool, int]:
        return results[index].breaks_rule, not results[index].fails_only_backward, index

    counted: dict[int, int | None] = {}
    for (pair, kind), index in newest.items():
        own = [i for i in failures[pair] if results[i].kind == kind]
        shown = max(own, key=severity, default=index)
        # A wrong forward pass is wrong in a run of any kind.
        forward = [i for i in failures[pair] if not results[i].fails_only_backward]
        cause = offences.get(results[shown].solution, max(forward, default=None))
        counted[shown] = cause if results[shown].has_times else None
    return counted


def _admitted(results: Sequence[Result], allow_loose: bool) -> dict[int, Result]:
    admitted = {i: r for i, r in enumerate(results) if not r.left_out_for(allow_loose=allow_loose)}
    # Where a loose pass counts, its tolerance is the one that the workload is judged by.
    loose = {
        r.pair: r.tolerance
        for r in admitted.values()
        if r.is_looser and r.status == Status.PASSED and r.has_current_workload
    }
    return {
        index: r
        for index, r in admitted.items()
        if r.status != Status.INCORRECT_NUMERICAL or loose.get(r.pair, r.tolerance) == r.tolerance
    }


def _standing(results: Mapping[int, Result], newest: set[int]) -> Iterable[int]:
    """The lasting failures that no run under other checks has followed."""
    recorded = [result for result in results.values() if result.checks]
    of_pair = {r.pair: r.checks for r in recorded if r.has_current_workload}
    of_solution = {r.solution: r.checks for r in recorded}
    for index, r in results.items():
        if not r.checks:
            stands = r.breaks_rule and index in newest
        elif r.has_current_workload:
            stands = r.checks == of_pair[r.pair]
        else:
            stands = r.checks == of_solution[r.solution]
        if stands and is_lasting(r.status, r.reason):
            yield index


class Counted(NamedTuple):
    trace: Trace
    evaluation: Evaluation
    cancelled_by: Trace | None
    """The failure, on this workload or another, because of which its times do not count."""


@dataclass(frozen=True)
class Tally:
    counted: list[Counted]
    """Oldest first. A solution has one on a workload with a backward pass, and one without."""
    left_out: list[tuple[Trace, Cause]]
    """The traces that rules 1 to 3 exclude, but not those that a newer result has replaced."""


def tally(traces: Iterable[Trace], state: State, *, allow_loose: bool = False) -> Tally:
    """The whole rule, for traces in memory."""
    found = [(trace, evaluation, version_of(trace)) for trace, evaluation in oldest_first(traces)]
    versions = list(dict.fromkeys(version for *_, version in reversed(found)))[::-1]
    current = last_versions(
        [
            v
            for v in versions
            if not (state.has_definition_changed(v) or state.has_solution_changed(v))
        ]
    )
    left_out = [(trace, Cause.CODE_CHANGED) for trace, _, v in found if v not in current]
    is_current = _has_current_workload([trace for trace, *_ in found], state)
    kept = [
        (trace, evaluation, _result(trace, evaluation, version, state, has_workload))
        for (trace, evaluation, version), has_workload in zip(found, is_current, strict=True)
        if version in current
    ]
    for trace, _, result in kept:
        if not result.has_current_workload:
            left_out.append((trace, Cause.WORKLOAD_CHANGED))
        elif cause := result.left_out_for(allow_loose=allow_loose):
            left_out.append((trace, cause))
    decided = decide([result for *_, result in kept], allow_loose=allow_loose)
    counted = [
        Counted(*kept[index][:2], None if cause is None else kept[cause][0])
        for index, cause in sorted(decided.items())
    ]
    return Tally(counted, left_out)


def oldest_first(traces: Iterable[Trace]) -> list[tuple[Trace, Evaluation]]:
    """Each trace with its evaluation, sorted by time. Traces keep their order at equal times."""
    found = ((trace, trace.evaluation) for trace in traces if trace.evaluation)
    return sorted(found, key=lambda pair: moment_of(pair[1].timestamp))


def version_of(trace: Trace) -> Version:
    assert trace.evaluation
    names = (trace.definition, trace.evaluation.environment.hardware, str(trace.solution))
    if not (origin := trace.evaluation.provenance):
        return Version(*names, None, None, None)
    return Version(*names, origin.definition_hash, origin.solution_hash, imports_of(origin.imports))


def imports_of(digests: object) -> Imports | None:
    return tuple(sorted(digests.items())) if isinstance(digests, dict) else None


def is_backward(evaluation: Evaluation) -> bool:
    """Whether it is of a run with `--backward`, even if its forward pass failed."""
    origin, times = evaluation.provenance, evaluation.performance
    was_asked = origin and origin.settings.get("backward")
    return bool(was_asked or evaluation.forward or (times and times.backward))


def moment_of(timestamp: str) -> float:
    """Seconds since 1970. A time with no zone is in UTC, and an unreadable one is the oldest."""
    try:
        moment = datetime.fromisoformat(timestamp)
    except ValueError:
        return -math.inf
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _has_current_workload(traces: Sequence[Trace], state: State) -> list[bool]:
    """Whether each trace's workload is current. Of an unfiled one, the last content counts."""
    last: dict[tuple[str, str], str] = {}
    flags = []
    for trace in reversed(traces):
        origin = trace.evaluation.provenance if trace.evaluation else None
        digest, key = (
            origin.workload_hash if origin else None,
            (trace.definition, trace.workload.uuid),
        )
        has_changed = state.has_workload_changed(trace.definition, trace.workload, digest)
        flags.append(not has_changed and (not digest or last.setdefault(key, digest) == digest))
    return flags[::-1]


def _result(
    trace: Trace, evaluation: Evaluation, version: Version, state: State, has_workload: bool
) -> Result:
    origin = evaluation.provenance
    settings = origin.settings if origin else {}
    return Result(
        version[:3],
        trace.workload.uuid,
        is_backward(evaluation),
        evaluation.status,
        evaluation.reason,
        checks_of(origin.fibench if origin else None, settings, evaluation.environment.libs),
        tolerance_of(settings),
        evaluation.forward is not None,
        *state.strictness(trace.definition, settings),
        has_workload,
    )
