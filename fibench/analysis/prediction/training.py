"""Selects the traces that a model is trained on, and refuses impossible ones."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fibench.analysis.gpu_specs import peaks_of
from fibench.analysis.load.columns import axis_values, optional
from fibench.analysis.prediction.work import Axes, Work, least_ms, least_work, likely_work
from fibench.analysis.times import timed
from fibench.errors import FibenchError, did_you_mean
from fibench.schema import Definition

TIMES = ("kernel_ms", "kernel_gpu_ms", "latency_ms", "e2e_ms")
WARM_TIMES = ("kernel_ms", "e2e_ms")


@dataclass(frozen=True)
class Shape:
    """All that a model sees of a workload."""

    definition: str
    axes: Axes
    sizes: Axes
    """The values of all axes, the constant ones included."""
    work: Work

    @classmethod
    def of(cls, name: str, definition: Definition | None, axes: Axes) -> "Shape":
        sizes = definition.with_constants(axes) if definition else axes
        return cls(name, axes, sizes, likely_work(definition, axes))

    @property
    def key(self) -> tuple[str, tuple[tuple[str, int], ...]]:
        return self.definition, tuple(sorted(self.axes.items()))


@dataclass(frozen=True)
class Sample:
    shape: Shape
    ms: float


@dataclass(frozen=True)
class Refusal:
    definition: str
    solution: str
    uuid: str
    reason: str


@dataclass(frozen=True)
class Training:
    """One solution's samples on one GPU model, with those of its library on like definitions."""

    solution: str
    hardware: str
    samples: dict[str, list[Sample]]
    """Keyed by the names in `TIMES`."""
    refused: list[Refusal]
    notes: list[str]


def library_of(solution: str, definition: str) -> str:
    """A solution's name without its definition's name and without a hash at the end."""
    return re.sub(r"_[0-9a-f]{6,}$", "", solution.replace(definition, "")).strip("_")


def gather(
    traces: pd.DataFrame,
    definitions: Mapping[str, Definition],
    name: str,
    solution: str | None,
    hardware: str | None,
) -> Training:
    """Selects one solution's samples from `traces`, which must be current passes."""
    if name not in definitions and not (traces["definition"] == name).any():
        hint = did_you_mean(name, {*definitions, *traces["definition"]})
        raise FibenchError(f"there is no definition {name!r}, and no passing trace of it{hint}")
    traces = traces[traces["definition"].isin(_like_definitions(definitions, name))]
    solution, traces = _of_library(traces, name, solution)
    own = traces[traces["definition"] == name]
    hardware = _one_hardware(
        {*(own if len(own) and not hardware else traces)["hardware"]}, hardware
    )
    traces = traces[traces["hardware"] == hardware]

    shapes = list(_shapes(traces, definitions))
    reasons = _reasons_to_refuse(traces, shapes, definitions, hardware)
    names = traces[["definition", "solution", "uuid"]].to_dict("list")
    refused = [
        Refusal(names["definition"][row], names["solution"][row], names["uuid"][row], reason)
        for row, reason in reasons.items()
    ]
    kept = [row for row in range(len(traces)) if row not in reasons]
    samples, notes = _by_time(traces.take(kept), [shapes[row] for row in kept], name)
    return Training(solution, hardware, samples, refused, notes)


def _like_definitions(definitions: Mapping[str, Definition], name: str) -> list[str]:
    def kind(definition: Definition) -> tuple[str, list[str]]:
        return definition.op_type, [spec.dtype for spec in definition.inputs.values()][:1]

    if name not in definitions:
        return [name]
    return [other for other, one in definitions.items() if kind(one) == kind(definitions[name])]


def _of_library(traces: pd.DataFrame, name: str, solution: str | None) -> tuple[str, pd.DataFrame]:
    is_own = (traces["definition"] == name).to_numpy()
    pairs = zip(traces["solution"], traces["definition"], strict=True)
    libraries = np.array([library_of(*pair) for pair in pairs], object)
    own = sorted({*traces["solution"][is_own]})
    known = own or sorted({*libraries})
    if not known:
        raise FibenchError(f"there is no current, passing trace of {name} or a like definition")
    matches = [one for one in known if solution in (None, one, library_of(one, name))]
    if solution in matches:
        matches = [solution]
    if len(matches) > 1:
        raise FibenchError(f"name one solution of {name}: {', '.join(matches)}")
    chosen = matches[0] if matches else str(solution)
    is_like = ~is_own & (libraries == library_of(chosen, name))
    traces = traces[is_like | (is_own & (traces["solution"] == chosen).to_numpy())]
    if traces.empty:
        hint = did_you_mean(chosen, known) or f"; use one of {', '.join(known)}"
        raise FibenchError(f"there is no current, passing trace of {chosen!r} for {name}{hint}")
    return chosen, traces


def _one_hardware(measured: Collection[str], wanted: str | None) -> str:
    part = (wanted or "").casefold()
    found = [one for one in measured if one.casefold() == part]
    found = found or [one for one in measured if part in one.casefold()]
    if len(found) != 1:
        fault = "times of GPU models are never pooled" if found else f"no trace is from {wanted!r}"
        raise FibenchError(f"{fault}; give as --hardware one of: {', '.join(sorted(measured))}")
    return found[0]


def _shapes(traces: pd.DataFrame, definitions: Mapping[str, Definition]) -> Iterator[Shape]:
    rows = list(zip(traces["definition"], traces["uuid"], axis_values(traces), strict=True))
    undeclared = sorted({axis for _, _, axes in rows for axis in axes})
    for name, uuid, axes in rows:
        definition = definitions.get(name)
        needed = definition.var_axes if definition else undeclared
        if missing := [axis for axis in needed if axis not in axes]:
            raise FibenchError(f"the trace of {name} on {uuid} has no axis {missing[0]}")
        yield Shape.of(name, definition, {axis: int(axes[axis]) for axis in needed})


def _reasons_to_refuse(
    traces: pd.DataFrame,
    shapes: Sequence[Shape],
    definitions: Mapping[str, Definition],
    hardware: str,
) -> dict[int, str]:
    """Why each impossible trace is refused, by row number."""
    peaks, reasons = peaks_of(hardware), {}
    counts = [optional(traces, name).fillna(0).tolist() for name in Work._fields]
    times = traces[list(TIMES)].to_numpy(float)
    for row, shape in enumerate(shapes):
        definition = definitions.get(shape.definition)
        least = least_work(definition, shape.axes)
        work = Work(max(least.flops, counts[0][row]), max(least.bytes, counts[1][row]))
        for time, ms in zip(TIMES, times[row], strict=True):
            if 0 < ms < least_ms(work, peaks, definition):
                reasons[row] = (
                    f"its {time} implies {work.flops / ms / 1e9:,.0f} TFLOP/s and "
                    f"{work.bytes / ms / 1e9:,.2f} TB/s, against peaks of {peaks.tflops:g} and "
                    f"{peaks.terabytes_per_s:g}"
                )
                break
    # Times that were paired with the wrong shapes are all wrong, though some look possible.
    if len(reasons) > len(shapes) / 2:
        company = f"{len(reasons)} of the {len(shapes)} traces that it came with are impossible"
        reasons |= {row: company for row in range(len(shapes)) if row not in reasons}
    return reasons


def _by_time(
    traces: pd.DataFrame, shapes: Sequence[Shape], name: str
) -> tuple[dict[str, list[Sample]], list[str]]:
    samples, notes = {}, []
    for time in TIMES:
        measured = timed(traces, time)[["clock", "ms"]].to_numpy()
        rows = [
            (clock, Sample(shape, ms))
            for shape, (clock, ms) in zip(shapes, measured, strict=True)
            if 0 < ms < np.inf
        ]
        if not rows:
            continue
        own_clocks = Counter(clock for clock, sample in rows if sample.shape.definition == name)
        [(chosen, _)] = (own_clocks or Counter(clock for clock, _ in rows)).most_common(1)
        samples[time] = [sample for clock, sample in rows if clock == chosen]
        if others := len(rows) - len(samples[time]):
            notes.append(f"{time} is by the clock {chosen}; traces by others left out: {others}")
    return samples, notes
