"""Chooses one solution for a call, or the original function, and says why."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from fibench.runtime.apply.results import Point, Result, ResultIndex
from fibench.schema import Performance, Solution, Workload
from fibench.schema.noise import is_clearly_faster
from fibench.schema.units import duration

# Roughly what it costs to wait for the GPU before and after a call.
_SYNCHRONIZE_MS = 0.04
_TIMES = ("kernel_gpu_ms", "kernel_ms", "latency_ms")


@dataclass(frozen=True, repr=False)
class Explanation:
    """What runs for a call, and why."""

    definition: str
    reason: str
    solution: str | None = None
    """None where the original function runs."""
    axes: Mapping[str, int] = field(default_factory=dict)
    workload: Workload | None = None
    """The measured workload whose times decided."""
    candidates: Mapping[str, str] = field(default_factory=dict)
    """For each solution, its time there or why it may not run."""
    is_capturable: bool = False

    def __repr__(self) -> str:
        call = " ".join([self.definition, *(f"{axis}={n}" for axis, n in self.axes.items())])
        lines = [f"{call}: {self.solution or 'the original function'}, as {self.reason}"]
        return "\n".join(lines + [f"  {name}: {note}" for name, note in self.candidates.items()])


class Time(NamedTuple):
    """A time in milliseconds, and the ends of its interval."""

    ms: float
    low: float
    high: float

    @classmethod
    def of(cls, results: Sequence[Result], name: str) -> "Time":
        """The mean over workloads that differ only in their tensors' contents."""
        rows = []
        for performance in _performances(results):
            ms, spread = getattr(performance, name) or 0, (performance.measurements or {}).get(name)
            if spread:
                # One stall can stretch an interval past the quickest sample.
                rows.append((ms, max(spread.low, spread.q05), min(spread.high, spread.q95)))
            else:
                rows.append((ms, ms, ms))
        return cls(*map(fmean, zip(*rows, strict=True)))

    def plus(self, ms: float) -> "Time":
        return Time(*(own + ms for own in self))

    def is_ahead(self, other: "Time", margin: float) -> bool:
        overlap = (self.high - self.ms) + (other.ms - other.low)
        return bool(is_clearly_faster(self.ms, other.ms, max(margin * self.ms, overlap)))


def choose(
    index: ResultIndex,
    axes: Mapping[str, int],
    point: Point,
    *,
    needs_gradients: bool,
    unusable: Mapping[str, str],
    baselines: Sequence[str] = (),
    validation_ms: Callable[[Workload], float] = lambda _: 0,
) -> Explanation:
    """The fastest solution that may run at `point`, if it is clearly ahead of the original.

    The original's time is that of the first of `baselines` that has one. Without any, it is the
    reference's.
    """
    config = index.config
    verdicts = index.backward if needs_gradients else index.forward
    absent = "has no passing backward pass" if needs_gradients else "has no result that counts"
    rejections = {
        name: unusable.get(name)
        or index.offences.get(name)
        or (
            region.rejection_reason(point, index.names, config.on_miss_policy) if region else absent
        )
        for name in index.solutions
        for region in [verdicts.regions.get(name)]
    }
    notes = {name: reason for name, reason in rejections.items() if reason}
    admitted = rejections.keys() - notes.keys()
    if not admitted:
        ignored = ", ".join(f"{count:,} {cause}" for cause, count in index.ignored.items())
        reason = f"no solution is known to pass this call on {index.hardware}"
        reason += f" (traces left out: {ignored})" if ignored else ""
        return Explanation(index.definition.name, reason, axes=axes, candidates=notes)

    measured = (at for at, passes in verdicts.passes.items() if not admitted.isdisjoint(passes))
    nearest = min(measured, key=lambda at: (point.distance(at), not point.is_same(at)))
    passes = verdicts.passes[nearest]
    # Only the backward pass's latency covers all that a training step pays for.
    wanted = ["latency_ms"] if needs_gradients else [*filter(None, [config.time]), *_TIMES]
    newest = max((r for name in admitted for r in passes.get(name, ())), key=lambda r: r.moment)
    time = next((name for name in wanted if getattr(newest.performance, name)), "latency_ms")
    times = {
        name: Time.of(alike, time)
        for name, own in passes.items()
        if (alike := [result for result in own if _clock(result, time) == _clock(newest, time)])
    }
    statuses = {
        name: _statuses([*passes[name], *index.forward.passes[nearest].get(name, ())])
        for name in admitted & times.keys()
    }
    stateful = {n for n in times if has_setup(index.solutions[n]) and not needs_gradients}
    extra = {
        name: (validation_ms(passes[name][0].workload) if name in stateful else 0)
        + _SYNCHRONIZE_MS * ("fallback_eager" in statuses[name])
        for name in statuses
    }
    costs = {name: times[name].plus(ms) for name, ms in extra.items()}
    order = sorted(costs, key=lambda name: (costs[name].ms, name))
    timed = {
        name: f"{time} {duration(times[name].ms)}"
        + (f", and about {duration(extra[name])} in checks and waits" if extra[name] else "")
        for name in order
    }
    untimed = dict.fromkeys(sorted(admitted - times.keys()), "has no comparable time there")
    best, workload = order[0], passes[order[0]][0].workload
    place = "this shape" if nearest.axes == point.axes else f"the nearest shape, {workload.label}"
    lost = Explanation(index.definition.name, "", None, axes, workload, timed | untimed | notes)

    given = [config.baseline] if config.baseline else baselines
    if rival := _baseline(given, times, index.solutions):
        if rival == best:
            return replace(lost, reason=f"{best}, which stands for it, is the fastest at {place}")
        own, other = costs[best], times[rival]
        # The original function does not pay for its stand-in's setup() at each call.
        if rival in stateful and not time.startswith("kernel"):
            own = Time.of(passes[best], "kernel_ms").plus(extra[best])
            other = Time.of(passes[rival], "kernel_ms")
    elif given:
        return replace(lost, reason=f"{given[0]!r}, which stands for it, has no time at {place}")
    else:
        # The reference is timed eagerly, launches and all. A setup() is paid for only once.
        eager = Time.of(passes[best], "latency_ms").plus(extra[best])
        own = costs[best] if best in stateful else eager
        rival, other = "the reference", Time.of(passes[best], "reference_latency_ms")
    figures = f"at {place}: {duration(own.ms)} against {duration(other.ms)}"
    if not own.is_ahead(other, config.margin):
        return replace(lost, reason=f"{best} is not clearly ahead of {rival} {figures}")
    return replace(
        lost,
        solution=best,
        reason=f"it is the fastest, and ahead of {rival} {figures}",
        is_capturable=statuses[best] == {"ok"},
    )


def has_setup(solution: Solution) -> bool:
    """Guesses from the source. It affects which solution is chosen, never how it is called."""
    source = solution.entry_source.content
    return not solution.spec.is_compiled and bool(re.search(r"(def|import|as|,) setup\b", source))


def _baseline(
    names: Sequence[str], times: Mapping[str, Time], solutions: Mapping[str, Solution]
) -> str | None:
    for name in names:
        if found := [one for one in times if name in (one, solutions[one].author)]:
            return min(found, key=times.__getitem__)
    return None


def _performances(results: Sequence[Result]) -> list[Performance]:
    return [result.performance for result in results if result.performance]


def _statuses(results: Sequence[Result]) -> set[str]:
    return {(p.kernel_ms_status or "").partition(":")[0] for p in _performances(results)}


def _clock(result: Result, time: str) -> tuple[bool, str | None]:
    assert result.performance
    measurement = (result.performance.measurements or {}).get(time)
    return bool(getattr(result.performance, time)), measurement.clock if measurement else None
