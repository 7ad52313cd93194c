"""Each row of the table of retries, on a scripted GPU."""

import pytest

from fibench.evaluation import messages
from tests.support.scripted_worker import Script, judge
from tests.support.toys import DOUBLE


def count(script, kind):
    return sum(isinstance(request, kind) for request in script.requests)


@pytest.mark.parametrize(
    ("replay", "cause"),
    [("stale", "ReplayMismatch"), ("wrong", "ReplayMismatch"), ("cuda_fault", "CaptureCrash")],
)
def test_a_failure_in_a_graph_is_retried_eagerly_and_no_graph_is_tried_again(replay, cause):
    first, second = judge(script := Script(replay=replay), rows=(8, 9))
    statuses = {evaluation.performance.kernel_ms_status for evaluation in (first, second)}
    assert statuses == {f"fallback_eager:{cause}"}
    assert (script.workers, count(script, messages.Capture)) == (2, 1)
    assert "it is timed eagerly" in first.warnings[0]
    assert second.warnings is None


def test_a_capture_that_is_refused_needs_no_new_worker():
    [evaluation] = judge(script := Script(capture_error="RuntimeError"))
    assert evaluation.performance.kernel_ms_status == "fallback_eager:RuntimeError"
    assert (script.workers, count(script, messages.RepeatGraph)) == (1, 0)


@pytest.mark.parametrize(
    ("script", "reason"), [(Script(factor=3), "mismatch"), (Script(replay="timeout"), "timeout")]
)
def test_other_failures_are_not_retried(script, reason):
    [evaluation] = judge(script)
    assert (evaluation.reason, count(script, messages.Prepare)) == (reason, 1)


@pytest.mark.parametrize(
    ("throttles", "attempts", "is_warned"),
    [([["power_cap"]], 1, False), ([["idle"]], 2, False), ([["temperature"]] * 9, 2, True)],
)
def test_a_throttled_evaluation_is_repeated_once(throttles, attempts, is_warned):
    [evaluation] = judge(script := Script(throttles=throttles))
    assert count(script, messages.Prepare) == attempts
    assert ("throttled (temperature)" in str(evaluation.warnings)) == is_warned


def test_beside_a_busy_process_a_doubtful_time_is_not_run_but_a_wrong_output_fails():
    [skip] = judge(Script(real_ms=1.5, is_contended=True))
    assert (skip.is_fault, "another process" in skip.cause) == (True, True)
    assert judge(Script(factor=3, is_contended=True))[0].reason == "mismatch"


@pytest.mark.parametrize("failures", [1, 99])
def test_a_reference_that_runs_out_of_memory_is_run_again_without_the_worker(failures):
    reference = f"""import torch
calls = []
def run(x):
    calls.append(1)
    if len(calls) <= {failures}:
        raise torch.OutOfMemoryError
    return x * 2"""
    [outcome] = judge(
        script := Script(), definition=DOUBLE.model_copy(update={"reference": reference})
    )
    assert script.workers == 2
    assert outcome.status == "PASSED" if failures == 1 else outcome.is_out_of_memory
