"""How many samples to take, and what they say. Only numbers come in, so no device is needed."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from fibench.schema import Measurement

MIN_SAMPLES = 12
MIN_SLOW_SAMPLES = 3
# Slow calls are steady, so their minimum is cut to what fits in this time.
MIN_SAMPLES_MS = 100
MAX_SAMPLES = 1000
# Two-sided 95% points of Student's t, by degrees of freedom.
_T = (12.7, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


def estimate(samples: Sequence[float]) -> tuple[float, float]:
    """The mean of the middle half, and the half-width of its 95% interval (Tukey-McLaughlin).

    It shrugs off outliers as a median does, but is not stuck on the clock's 32 ns steps.
    """
    ordered = sorted(samples)
    count, cut = len(ordered), (len(ordered) + 1) // 4
    middle = ordered[cut : count - cut]
    mean = statistics.fmean(middle)
    if len(middle) < 2:
        return mean, (ordered[-1] - ordered[0]) / 2
    winsorised = [middle[0]] * cut + middle + [middle[-1]] * cut
    centre = statistics.fmean(winsorised)
    freedom = len(middle) - 1
    error = math.sqrt(sum((x - centre) ** 2 for x in winsorised) / (len(middle) * freedom))
    return mean, error * (_T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.6 / freedom)


@dataclass(frozen=True)
class StoppingRule:
    precision: float
    """The estimate is stable once its interval is within this share of it."""
    budget_ms: float
    iterations: int | None = None
    resolution_ms: float = 0
    """It is also stable once its interval is within one step of the clock."""

    def first_count(self, estimated_ms: float) -> int:
        """How many samples to start with, if each takes about `estimated_ms`."""
        fitting = int(MIN_SAMPLES_MS / max(estimated_ms, 1e-6))
        return self.iterations or max(MIN_SLOW_SAMPLES, min(MIN_SAMPLES, fitting))

    def next_count(self, samples: Sequence[float], estimated_ms: float, spent_ms: float) -> int:
        """How many more to take, or 0. `spent_ms` is the time since the first were in."""
        # The minimum rests on the samples, so that a slow warm-up cannot lower it.
        missing = self.first_count(min(samples, default=estimated_ms)) - len(samples)
        if missing > 0 or self.iterations or self.is_stable(samples):
            return max(missing, 0)
        affordable = int((self.budget_ms - spent_ms) / max(estimated_ms, 1e-6))
        return max(0, min(len(samples), affordable, MAX_SAMPLES - len(samples)))

    def is_stable(self, samples: Sequence[float]) -> bool:
        mean, margin = estimate(samples)
        return margin <= max(self.precision * mean, self.resolution_ms)

    def summarise(
        self, samples: Sequence[float], clock: str, calls: int = 1
    ) -> tuple[float, Measurement]:
        mean, margin = estimate(samples)
        cuts = statistics.quantiles([*samples] * (1 + (len(samples) < 2)), n=20, method="inclusive")
        figures = {"low": max(mean - margin, 0), "high": mean + margin, "median": cuts[9]}
        figures |= {f"q{share:02}": cuts[share // 5 - 1] for share in (5, 20, 25, 75, 80, 95)}
        return _rounded(mean), Measurement(
            clock=clock,
            samples=len(samples),
            calls_per_sample=calls,
            stable=self.is_stable(samples),
            **{name: _rounded(value) for name, value in figures.items()},
        )


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")
