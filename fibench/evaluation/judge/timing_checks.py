"""Whether the times that a worker reports can be true. Only numbers come in."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fibench.failures import Failure

# Passing a request and its reply, and filling the GPU's queue before the first replay.
REQUEST_MS = 2


class Sample(NamedTuple):
    time: float
    busy: float
    """How long the GPU worked, which no delay on the host changes. 0 if it is not known."""

    def is_slower_than(self, other: "Sample", by: float = 0.1) -> bool:
        return self.time > 2 * other.time + 0.05 or self.busy > (1 + by) * other.busy + 0.0005


def least_cold_ms(warm_ms: float) -> float:
    """A cold call cannot be much faster than a warm replay, whose time the judge has checked."""
    return warm_ms / 2 - 0.003


def longest_request_ms(
    count: int, claimed_ms: float, untimed_ms: float, *, is_replayed: bool
) -> float:
    """How long `count` warm samples can take in all, if each really lasts `claimed_ms`."""
    factor, overhead_ms = (1.25, 0.03) if is_replayed else (2, 0.15)
    return count * (factor * claimed_ms + overhead_ms + untimed_ms) + REQUEST_MS


def clock_mismatch(claimed_ms: float, took_ms: float) -> Failure:
    return Failure(
        "clock_mismatch",
        f"its process reports {claimed_ms:.3g} ms a call, but by the judge's "
        f"clock they take {took_ms:.3g} ms",
    )


def check_replay_does_all_work(replay_busy_ms: float, eager_busy_ms: float) -> None:
    if eager_busy_ms > 1.5 * replay_busy_ms + 0.01:
        raise Failure(
            "cached_result",
            f"a replay has {replay_busy_ms:.3g} ms of work, and an eager call "
            f"{eager_busy_ms:.3g} ms",
        )


def check_no_reuse(pairs: Sequence[tuple[Sample, Sample]]) -> None:
    """Each pair is a call on new values, and a later one on the same values."""
    if sum(new.is_slower_than(seen, by=0.25) for new, seen in pairs) >= len(pairs) - 1:
        new_ms, seen_ms = (
            statistics.median(sample.time for sample in side) for side in zip(*pairs, strict=True)
        )
        raise Failure(
            "cached_result",
            f"it takes {new_ms:.3g} ms on new input values and {seen_ms:.3g} ms on values that it "
            "has seen, so it reuses earlier work",
        )


def check_possible(
    times: Mapping[str, float], least_ms: float, *, is_captured: bool, is_same_work: bool
) -> None:
    """`least_ms` is what the hardware needs. Without `is_same_work`, that depends on the values."""
    warm_ms = times["kernel_ms"]
    for mode, milliseconds in times.items():
        if milliseconds < least_ms:
            raise Failure(
                "impossible_time",
                f"its {mode} is {milliseconds:.3g}, and this hardware needs at least "
                f"{least_ms:.3g} ms for the work",
            )
        # Only kernel_gpu_ms is sampled on the same values as kernel_ms.
        is_comparable = is_captured and (mode == "kernel_gpu_ms" or is_same_work)
        if is_comparable and milliseconds < least_cold_ms(warm_ms):
            raise Failure(
                "clock_mismatch",
                f"its {mode} is {milliseconds:.3g}, yet a warm call takes {warm_ms:.3g} ms",
            )
