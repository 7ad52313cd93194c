"""From CUPTI's activities to the time of each call, with no GPU."""

import pytest

from fibench.failures import Failure
from fibench.timing.cupti import Activity
from fibench.timing.timers import cupti_samples

OWN, DEFAULT, SIDE = 20, 7, 13
FLUSH = Activity(0, 5, OWN, "sum")


def after_flush(start_ns, *activities):
    """One sample: an untimed copy of the inputs, the flush, and the call's activities."""
    untimed = [(0, 5, OWN, None), (10, 20, OWN, "sum")]
    return [Activity(start_ns + a, start_ns + b, *rest) for a, b, *rest in (*untimed, *activities)]


def test_a_call_lasts_from_its_first_activity_to_its_last_on_any_stream():
    overlapping = (100, 4100, SIDE, "long"), (200, 1200, DEFAULT, "sum")
    with_gap = (100, 1100, DEFAULT, None), (5100, 6100, DEFAULT, "long")
    activities = [
        Activity(0, 900, DEFAULT, "before the first flush"),
        *after_flush(10_000, *overlapping),
        *after_flush(20_000, *with_gap),
        *after_flush(30_000),
    ]
    samples = cupti_samples(activities, FLUSH, 3)
    assert (samples.times, samples.busy) == ([0.004, 0.006, 0], [0.005, 0.002, 0])
    assert samples.kernels == ["long", "sum"]


@pytest.mark.parametrize("flushes", [0, 1, 3])
def test_lost_or_added_flushes_give_no_time(flushes):
    activities = [one for index in range(flushes) for one in after_flush(1000 * index)]
    with pytest.raises(Failure, match="records are incomplete"):
        cupti_samples(activities, FLUSH, 2)
