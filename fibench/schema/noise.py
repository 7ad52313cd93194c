"""How far two times must differ before the difference means something.

Rankings compare times by their logarithms, so an uncertainty is a relative one. It is the
half-width of an interval that holds a repeat about 19 times in 20.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

# The least uncertainty of each kind of time. It is the variation between processes, as of
# addresses and clocks, which the samples within one process cannot show.
REPLAYED_FLOOR = 0.01
EAGER_FLOOR = 0.05
HOST_FLOOR = 0.10
JITTER_MS = 0.00005


def is_clearly_faster(time: Any, other: Any, *uncertainties: Any) -> Any:
    """Whether `time` is ahead by more than independent uncertainties, which add in quadrature.

    All are in one unit, such as milliseconds or their logarithms. Each may be an array.
    """
    return other - time > sum(part * part for part in uncertainties) ** 0.5


def of_mean(floors: Sequence[float], spreads: Sequence[float]) -> float:
    """The uncertainty of a mean over workloads.

    Their spreads average out. Their floors do not, as the workloads share a process.
    """
    return math.hypot(sum(floors), *spreads) / len(floors)


class Score(NamedTuple):
    """What a solution or an author is ranked by."""

    passed: int
    time: float
    uncertainty: float = 0

    @property
    def sort_key(self) -> tuple[int, float]:
        """Passing more always beats being faster."""
        return -self.passed, self.time


def ranks(scores: Sequence[Score]) -> list[int]:
    """A score shares the rank of its tier's leader, so near ties cannot chain into one tier."""
    found, leader, rank = [0] * len(scores), None, 0
    for place, index in enumerate(sorted(range(len(scores)), key=lambda i: scores[i].sort_key), 1):
        own = scores[index]
        if (
            leader is None
            or leader.passed > own.passed
            or is_clearly_faster(leader.time, own.time, leader.uncertainty, own.uncertainty)
        ):
            leader, rank = own, place
        found[index] = rank
    return found
