"""What the judge makes of the times that a worker on a GPU reports."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fibench.evaluation import messages
from fibench.evaluation.judge import timing_checks
from fibench.failures import Failure
from tests.support.scripted_worker import TIMES, Script, judge


def test_honest_times_are_published_as_reported():
    [evaluation] = judge(script := Script())
    performance = evaluation.performance
    assert {mode: getattr(performance, mode) for mode in TIMES} == TIMES
    assert (performance.kernel_ms_status, performance.kernels) == ("ok", ["double"])
    assert performance.measurements["kernel_ms"].calls_per_sample == 20
    checked = [r.mode for r in script.requests if isinstance(r, messages.SampleChecked)]
    assert (checked, script.workers, evaluation.warnings) == (list(TIMES), 1, None)


def test_the_checked_call_has_no_fixed_place():
    judge(script := Script(), rows=range(1, 9))
    places = {r.calls_before for r in script.requests if isinstance(r, messages.SampleChecked)}
    assert len(places) > 1


@pytest.mark.parametrize(
    ("script", "reason", "message"),
    [
        (Script(real_ms=1.5), "clock_mismatch", "by the judge's clock"),
        (Script(times={"kernel_gpu_ms": 0.001}), "clock_mismatch", "yet a warm call takes 0.01"),
        (Script(times={"latency_ms": 0.001}), "clock_mismatch", "its latency_ms is 0.001"),
        (Script(least_ms=0.011), "impossible_time", "its kernel_ms is 0.01"),
        (Script(slowdowns=[10] * 7), "cached_result", "0.12 ms on new input values"),
    ],
)
def test_a_time_that_cannot_be_true_fails(script, reason, message):
    [evaluation] = judge(script)
    assert (evaluation.reason, evaluation.performance) == (reason, None)
    assert message in evaluation.message


def test_a_few_slow_checked_calls_are_noise():
    [evaluation] = judge(Script(slowdowns=[10, 10, 10]))
    assert evaluation.performance.kernel_gpu_ms == TIMES["kernel_gpu_ms"]


def test_a_kernel_that_is_a_little_slower_on_new_values_gets_that_time():
    [evaluation] = judge(Script(slowdowns=[1.2] * 7))
    assert evaluation.performance.kernel_gpu_ms == pytest.approx(1.2 * TIMES["kernel_gpu_ms"])


def test_a_workload_that_launches_nothing_has_only_the_hosts_time():
    nothing = dict.fromkeys(("kernel_gpu_ms", "kernel_ms", "latency_ms"), 0)
    [evaluation] = judge(Script(times=nothing, least_ms=0))
    performance = evaluation.performance
    assert (performance.kernel_gpu_ms, performance.latency_ms) == (None, TIMES["e2e_ms"])
    assert performance.kernel_gpu_ms_status == "cupti_no_samples"


@given(st.floats(0.001, 1000), st.floats(1, 100))
def test_a_replay_may_do_more_work_than_an_eager_call_but_not_far_less(busy_ms, factor):
    timing_checks.check_replay_does_all_work(busy_ms * factor, busy_ms)
    with pytest.raises(Failure, match="a replay has"):
        timing_checks.check_replay_does_all_work(busy_ms, 2 * busy_ms * factor + 0.02)
