import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fibench.timing.stopping import MIN_SAMPLES, MIN_SLOW_SAMPLES, StoppingRule, estimate

RULE = StoppingRule(precision=0.01, budget_ms=10)


def sample(rule, draw, estimated_ms):
    samples, spent = [], 0
    while count := rule.next_count(samples, estimated_ms, spent):
        spent += count * estimated_ms if samples else 0
        samples += [draw() for _ in range(count)]
    return samples


def test_steady_times_stop_at_the_minimum_and_noisy_ones_at_the_budget():
    noise = random.Random(0)
    assert len(sample(RULE, lambda: 0.1, 0.1)) == MIN_SAMPLES
    noisy = sample(RULE, lambda: noise.uniform(0.05, 0.15), 0.1)
    assert len(noisy) == pytest.approx(MIN_SAMPLES + 100, abs=1)
    assert not RULE.summarise(noisy, "host")[1].stable


def test_slow_calls_get_fewer_samples_but_a_slow_warm_up_does_not():
    assert len(sample(RULE, lambda: 500, 500)) == MIN_SLOW_SAMPLES
    assert len(sample(RULE, lambda: 0.1, 500)) == MIN_SAMPLES


def test_iterations_fix_the_count():
    assert len(sample(StoppingRule(0.01, 10, iterations=50), lambda: 1, 1)) == 50


@pytest.mark.parametrize("count", [5, 12, 48])
def test_interval_holds_the_truth_about_19_times_in_20(count):
    noise = random.Random(count)
    estimates = [estimate([noise.gauss(1, 0.1) for _ in range(count)]) for _ in range(1000)]
    assert 920 <= sum(abs(mean - 1) <= margin for mean, margin in estimates) <= 985


@given(st.lists(st.floats(0.001, 1000), min_size=1, max_size=60))
def test_summary_is_ordered_and_within_the_samples(samples):
    mean, found = RULE.summarise(samples, "host")
    assert found.q05 <= found.q25 <= found.median <= found.q75 <= found.q95
    assert found.low <= mean <= found.high
    assert min(samples) * 0.99999 <= mean <= max(samples) * 1.00001


def test_outliers_do_not_move_the_estimate():
    assert estimate([1.0] * 9 + [50.0] * 3)[0] == 1
