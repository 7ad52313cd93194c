"""How far two times must differ before the difference means something.

Times are compared by their logarithms, so an uncertainty is a relative one. It is the half-width
of an interval that holds a repeat about 19 times in 20.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Verdict = Literal["faster", "slower", "no clear difference"]

# What a new process changes, such as addresses and clocks, and no samples within one can show.
REPLAYED_FLOOR = 0.01
EAGER_FLOOR = 0.05
HOST_FLOOR = 0.10
JITTER_MS = 0.00005


def floor(ms: Floats, is_replayed: NDArray[np.bool_], is_host: NDArray[np.bool_]) -> Floats:
    relative = np.where(is_host, HOST_FLOOR, np.where(is_replayed, REPLAYED_FLOOR, EAGER_FLOOR))
    return relative + JITTER_MS / ms


def of_mean(floors: Floats, spreads: Floats) -> float:
    """Spreads average out over workloads. Floors do not, as the workloads share a process."""
    return math.hypot(sum(floors.tolist()), *spreads.tolist()) / len(floors)


def verdict(log_ratio: float, margin: float) -> Verdict:
    if abs(log_ratio) <= margin:
        return "no clear difference"
    return "slower" if log_ratio > 0 else "faster"


def ranks(standings: Sequence[tuple[int, float, float]]) -> list[int]:
    """From (how much was passed, log time, uncertainty). More passed always beats faster.

    An entry shares the rank of its tier's leader, so a chain of near ties cannot join everything.
    """
    result = [0] * len(standings)
    order = sorted(range(len(standings)), key=lambda i: (-standings[i][0], standings[i][1]))
    leader = None
    for place, index in enumerate(order, 1):
        if leader is None or _is_ahead(standings[leader], standings[index]):
            leader, result[index] = index, place
        else:
            result[index] = result[leader]
    return result


def _is_ahead(leader: tuple[int, float, float], other: tuple[int, float, float]) -> bool:
    margin = math.hypot(leader[2], other[2])
    return leader[0] > other[0] or verdict(other[1] - leader[1], margin) == "slower"
