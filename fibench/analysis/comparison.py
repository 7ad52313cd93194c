"""Compares two solutions, or two runs of one, workload by workload."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd

from fibench.analysis import sweeps
from fibench.analysis.current import last_of_pass, tally
from fibench.analysis.load.columns import axis_values, has, optional
from fibench.analysis.load.grouping import oldest_first
from fibench.analysis.load.sources import Location, warn_of
from fibench.analysis.load.traces import frame_of
from fibench.analysis.passes import fails_only_backward, pass_of
from fibench.analysis.runs import traces_of
from fibench.analysis.times import (
    BACKWARD_ALONE,
    DEFAULT_TIMES,
    TIMES_OF_BOTH_PASSES,
    require_ranked,
    timed,
)
from fibench.dataset import Problem
from fibench.errors import FibenchError
from fibench.failures import BROKEN_RULES
from fibench.schema import Solution, Trace, Workload, noise

ROUNDS = 4
NOT_RUN = "NOT_RUN"
_INTERVAL = ("ratio", "low", "high")
_COLUMNS = ["uuid", "axes", "a_status", "b_status", "a_ms", "b_ms", *_INTERVAL, "verdict"]


@dataclass(frozen=True, repr=False)
class Comparison:
    a: str
    b: str
    definition: str
    hardware: str
    time: str
    clock: str | None
    ratio: float
    """B's time over A's: the geometric mean over the workloads that both passed."""
    low: float
    high: float
    verdict: str
    """B is `faster`, `slower`, or there is `no clear difference`. It is `incomplete` if it does
    not pass all that A passes, so that it cannot win by leaving hard workloads out."""
    workloads: pd.DataFrame
    notes: list[str]
    lost_backward: int = 0
    """On how many workloads A's backward pass is right and B's fails, if forward times are used."""

    def __repr__(self) -> str:
        return f"<Comparison: {self.summary}>"

    @property
    def lost(self) -> int:
        """How many workloads A passes and B does not."""
        a, b = (self.workloads[f"{side}_status"] == "PASSED" for side in "ab")
        return int((a & ~b).sum())

    @property
    def not_run(self) -> int:
        """How many of the lost workloads B has no result on."""
        a, b = self.workloads["a_status"], self.workloads["b_status"]
        return int(((a == "PASSED") & (b == NOT_RUN)).sum())

    @property
    def summary(self) -> str:
        text = f"{self.b} against {self.a}: {self.verdict}"
        if not math.isnan(self.ratio):
            text += f", time {change(self.ratio)} ({change(self.low)} to {change(self.high)})"
        text += f", with {self.lost} of the workloads lost" if self.lost else ""
        return text + (f" ({self.not_run} not run)" if self.not_run else "")

    def regressions(self, percent: float) -> list[str]:
        """Why B fails a gate that lets it be `percent` slower. Empty if it does not."""
        limit, reasons = 1 + percent / 100, []
        for verb, count in (
            ("does not pass", self.lost - self.not_run),
            ("was not run on", self.not_run),
        ):
            if count:
                reasons.append(f"{self.b} {verb} {count} of the workloads that {self.a} passes")
        if self.lost_backward:
            reasons.append(
                f"the backward pass of {self.b} fails on {self.lost_backward} of the workloads "
                f"that {self.a} passes"
            )
        if self.low > 1 and self.ratio > limit:
            reasons.append(f"the time overall is {change(self.ratio)}")
        # With many workloads some look slow by chance, so one counts only if its whole interval is.
        if count := int((self.workloads["low"] > limit).sum()):
            reasons.append(f"the time is clearly over {change(limit)} on {count} of the workloads")
        if math.isnan(self.ratio) and not reasons:
            reasons.append("there is no workload that both pass")
        return reasons


def change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}"


def compare(
    a: str,
    b: str | None = None,
    dataset: Location = ".",
    *,
    hardware: str | None = None,
    time: str | None = None,
    allow_loose: bool = False,
    on_problems: Callable[[list[Problem]], None] = warn_of,
) -> Comparison:
    """Compares stored results. Each side is a solution, `solution@RUN` or a JSONL file.

    With no `b`, the last run of `a` is compared with the one before. With `allow_loose`, a pass
    under a looser tolerance than the definition's counts. `on_problems` gets what cannot be read.
    """
    names = (a, b) if b else (f"{a}@-2", f"{a}@-1")
    require_ranked(time, TIMES_OF_BOTH_PASSES)
    problems: list[Problem] = []
    try:
        tallies = [traces_of(name, dataset, hardware, allow_loose, problems) for name in names]
    finally:
        on_problems(problems)
    stored = [counts.counted for counts in tallies]
    first, second = (last_of_pass(side, pass_of(time)) for side in stored)
    for name, side in zip(names, (first, second), strict=True):
        if side.empty and pass_of(time) == "backward":
            raise FibenchError(f"{name} has no result with a backward pass. Add --remeasure")
    both = pd.concat([first.assign(side="a"), second.assign(side="b")])
    is_unshared = sweeps.unshared(both, "side")
    in_first, in_second = np.split(is_unshared, [len(first)])
    if in_first.all() or in_second.all():
        is_unshared[:] = False
    comparison = _compare(names, first[~in_first], second[~in_second], time)
    comparison.notes.extend(sweeps.notes_on(both[is_unshared]))
    for name, counts in zip(names, tallies, strict=True):
        comparison.notes.extend(f"{name}: {note}" for note in counts.notes)
    return comparison if pass_of(time) == "backward" else _with_backward_faults(comparison, *stored)


def _with_backward_faults(comparison: Comparison, *sides: pd.DataFrame) -> Comparison:
    """Adds the failures of the backward pass, which a gate on forward times must also catch."""
    first, second = (side[side["hardware"] == comparison.hardware] for side in sides)
    failed = [{*side["uuid"][fails_only_backward(side)]} for side in (first, second)]
    notes = [
        f"The backward pass of {name} fails on {len(uuids)} of the workloads."
        for name, uuids in zip((comparison.a, comparison.b), failed, strict=True)
        if uuids
    ]
    lost = len(failed[1] & {*first["uuid"][has(first, "backward_latency_ms")]})
    return replace(comparison, notes=comparison.notes + notes, lost_backward=lost)


class _Evaluator(Protocol):
    """`fibench.Evaluator`, which this package must not import."""

    @property
    def evaluate(self) -> Callable[..., Any]: ...


def remeasure(
    evaluator: _Evaluator,
    a: Solution,
    b: Solution,
    workloads: Sequence[str | Workload] | None = None,
    *,
    rounds: int = ROUNDS,
    time: str | None = None,
) -> Comparison:
    """Measures each side once a round, as A B B A, so that a drifting clock favours neither.

    Each measurement has a process of its own. Nothing is saved.
    """
    require_ranked(time, TIMES_OF_BOTH_PASSES)
    if rounds < 1:
        raise FibenchError("there must be at least one round")
    if a.definition != b.definition:
        raise FibenchError(_different("definitions", [a.definition], [b.definition]))
    backward = pass_of(time) == "backward"
    measured: tuple[list[Trace], list[Trace]] = ([], [])
    for number in range(rounds):
        for side in (1, 0) if number % 2 else (0, 1):
            solution = (a, b)[side]
            results = evaluator.evaluate(
                a.definition, [solution], workloads, save=False, backward=backward
            )
            if results.skipped:
                raise FibenchError(f"{solution.name} was not measured: {results.skipped[0].cause}")
            measured[side].extend(results)
    # Every round counts, unless the solution broke a rule in one.
    first, second = (
        tally(side).counted if side["reason"].isin(BROKEN_RULES).any() else side
        for side in map(frame_of, measured)
    )
    return _compare((a.name, b.name), first, second, time)


def _compare(
    names: tuple[str, str], first: pd.DataFrame, second: pd.DataFrame, time: str | None
) -> Comparison:
    """Compares two sets of results. Several on one workload are repeats, and all count."""
    definition = _shared("definition", "definitions", first, second)
    hardware = _shared("hardware", "hardware", first, second)
    first, second = (
        side[(side["definition"] == definition) & (side["hardware"] == hardware)]
        for side in (first, second)
    )
    if time is None:
        passes = [side[side["status"] == "PASSED"] for side in (first, second)]
        has_default = all(side[DEFAULT_TIMES[0]].notna().all() for side in passes)
        time = DEFAULT_TIMES[0 if has_default else 1]
    sides = [timed(side.take(oldest_first(side)), time) for side in (first, second)]
    for name, side in zip(names, sides, strict=True):
        if ((side["status"] == "PASSED") & side["ms"].isna()).any():
            raise FibenchError(f"some results of {name} have no {time}; choose another --time")
    clocks = [sorted(side["clock"].dropna().unique()) for side in sides]
    if len({*clocks[0], *clocks[1]}) > 1:
        raise FibenchError(f"{_different('clocks', *clocks)}. Add --remeasure")
    estimates = [_estimates(side) for side in sides]
    rows = [
        _row(uuid, *(side.get(uuid) for side in estimates)) for uuid in estimates[0] | estimates[1]
    ]
    workloads = pd.DataFrame(
        sorted(rows, key=lambda row: [*row["axes"].values()]), columns=_COLUMNS
    )
    both = [row["uuid"] for row in rows if not math.isnan(row["ratio"])]
    overall = _interval(*([side[uuid] for uuid in both] for side in estimates))
    if any(row["verdict"] == "only A passes" for row in rows) or not both:
        overall["verdict"] = "incomplete"
    clock = next(iter(clocks[0] + clocks[1]), None)
    notes = _notes(first, second, workloads)
    if time.startswith("backward_kernel"):
        notes.append(BACKWARD_ALONE)
    return Comparison(
        *names, definition, hardware, time, clock, **overall, workloads=workloads, notes=notes
    )


@dataclass(frozen=True)
class _Estimate:
    """One side's time on one workload, over all its repeats."""

    axes: dict[str, int]
    status: str
    workload_hash: str
    """Empty if it was not recorded."""
    log_ms: float
    floor: float
    spread: float


def _estimates(side: pd.DataFrame) -> dict[str, _Estimate]:
    axes, statuses = axis_values(side), side["status"].to_numpy()
    hashes = optional(side, "workload_hash").to_numpy(object, na_value="")
    logs, floors, spreads = np.log(side["ms"].to_numpy()), *side[["floor", "spread"]].to_numpy().T
    estimates = {}
    for uuid, rows in side.groupby("uuid", observed=True).indices.items():
        # Repeats show noise that the samples within each do not, such as a busy neighbour's.
        between = 2 * logs[rows].std(ddof=1) if len(rows) > 1 else 0
        spread = max(between, spreads[rows].mean()) / math.sqrt(len(rows))
        status = next((status for status in statuses[rows] if status != "PASSED"), "PASSED")
        estimates[str(uuid)] = _Estimate(
            axes[rows[0]], status, hashes[rows[0]], logs[rows].mean(), floors[rows].mean(), spread
        )
    return estimates


def _row(uuid: str, a: _Estimate | None, b: _Estimate | None) -> dict[str, Any]:
    row: dict[str, Any] = {"uuid": uuid, **_interval([], [])}
    for label, side in (("b", b), ("a", a)):
        row |= {f"{label}_status": side.status if side else NOT_RUN}
        row |= {f"{label}_ms": math.exp(side.log_ms), "axes": side.axes} if side else {}
    passing = [label for label in "AB" if row[f"{label.lower()}_status"] == "PASSED"]
    if not (a and b) or len(passing) < 2:
        return row | {"verdict": f"only {passing[0]} passes" if passing else "neither passes"}
    if a.axes != b.axes or len({a.workload_hash, b.workload_hash} - {""}) > 1:
        return row | {"verdict": "workload changed"}
    return row | _interval([a], [b])


def _interval(a: Sequence[_Estimate], b: Sequence[_Estimate]) -> dict[str, Any]:
    if not a:
        return dict.fromkeys(_INTERVAL, math.nan)
    log_ratio = float(np.mean([y.log_ms - x.log_ms for x, y in zip(a, b, strict=True)]))
    margin = math.hypot(
        *(noise.of_mean([e.floor for e in side], [e.spread for e in side]) for side in (a, b))
    )
    verdict = "slower" if log_ratio > 0 else "faster"
    return {
        "ratio": math.exp(log_ratio),
        "low": math.exp(log_ratio - margin),
        # Capped, as an absurd spread in a trace would overflow.
        "high": math.exp(min(log_ratio + margin, 700)),
        "verdict": verdict
        if noise.is_clearly_faster(0, abs(log_ratio), margin)
        else "no clear difference",
    }


def _shared(column: str, plural: str, first: pd.DataFrame, second: pd.DataFrame) -> str:
    ours, theirs = (sorted(side[column].unique()) for side in (first, second))
    common = sorted({*ours} & {*theirs})
    if not common:
        raise FibenchError(_different(plural, ours, theirs))
    if len(common) > 1:
        advice = "; choose one with --hardware" if column == "hardware" else ""
        raise FibenchError(f"both have results for {' and '.join(common)}{advice}")
    return str(common[0])


def _different(plural: str, ours: Sequence[str], theirs: Sequence[str]) -> str:
    return f"different {plural} cannot be compared: {', '.join(ours)} against {', '.join(theirs)}"


def _notes(first: pd.DataFrame, second: pd.DataFrame, workloads: pd.DataFrame) -> list[str]:
    notes = []
    for column, what in (("definition_hash", "definition"), ("libs", "library versions")):
        ours, theirs = ([*optional(side, column).dropna()][-1:] for side in (first, second))
        if ours and theirs and ours != theirs:
            notes.append(f"The {what} changed between the two measurements.")
    if count := int((workloads["verdict"] == "workload changed").sum()):
        notes.append(f"Left out, as they changed between the two: {count} of the workloads.")
    return notes
