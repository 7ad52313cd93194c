"""What the predictor returns."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from fibench.analysis.prediction.training import TIMES, Refusal

COVERAGE = 0.9
"""The share of measurements that an interval is meant to hold."""


class Estimate(NamedTuple):
    ms: float
    low: float
    high: float


@dataclass(frozen=True)
class HeldOutError:
    """Statistics of |estimated / measured - 1| on samples that were held out."""

    mean: float
    median: float
    worst: float
    within_interval: float
    held_out: int
    """How many shapes or definitions."""


@dataclass(frozen=True)
class Accuracy:
    """A model's errors for each time, which are None where there was too little to hold out."""

    definition: str
    solution: str
    hardware: str
    held_out_shapes: dict[str, HeldOutError | None]
    held_out_definitions: dict[str, HeldOutError | None]
    refused: list[Refusal]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Prediction:
    axes: dict[str, int]
    times: dict[str, Estimate]
    extrapolation: list[str]
    """Each way in which the shape lies outside what was measured."""
    assumed: list[str]
    """The axes that were not given."""
    accuracy: Accuracy

    @property
    def extrapolates(self) -> bool:
        return bool(self.extrapolation)

    def to_dict(self) -> dict[str, Any]:
        return {
            **_flat(self.times),
            "extrapolates": self.extrapolates,
            "extrapolation": self.extrapolation,
            "axes": self.axes,
            "assumed": self.assumed,
            **self.accuracy.to_dict(),
        }


@dataclass(frozen=True)
class Step:
    """Kernels that run one after another, each with its number of calls."""

    kernels: list[tuple[int, Prediction]]

    @property
    def hardware(self) -> str:
        return self.kernels[0][1].accuracy.hardware

    @property
    def extrapolates(self) -> bool:
        return any(kernel.extrapolates for _, kernel in self.kernels)

    @property
    def times(self) -> dict[str, Estimate]:
        """The totals of the times that every kernel has. Bounds add, as errors may correlate."""
        shared = [t for t in TIMES if all(t in kernel.times for _, kernel in self.kernels)]
        return {time: self._total(time) for time in shared}

    def _total(self, time: str) -> Estimate:
        parts = ([count * ms for ms in kernel.times[time]] for count, kernel in self.kernels)
        return Estimate(*map(sum, zip(*parts, strict=True)))

    def to_dict(self) -> dict[str, Any]:
        return {
            **_flat(self.times),
            "extrapolates": self.extrapolates,
            "hardware": self.hardware,
            "kernels": [{"count": count, **kernel.to_dict()} for count, kernel in self.kernels],
        }


def _flat(times: dict[str, Estimate]) -> dict[str, float]:
    """Named like the columns of `load_traces`."""
    return {
        time + suffix: ms
        for time, estimate in times.items()
        for suffix, ms in zip(("", "_low", "_high"), estimate, strict=True)
    }
