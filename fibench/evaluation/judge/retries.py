"""When an evaluation is tried again, because its outcome may not be the solution's doing."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from fibench.evaluation.judge.context import SolutionContext
from fibench.evaluation.judge.deadline import ReferenceFault
from fibench.evaluation.judge.evaluate import Attempt, CaptureFailure, Passed, evaluate_workload
from fibench.evaluation.judge.expected import ExpectedCache
from fibench.evaluation.messages import Pass
from fibench.failures import Failure

Outcome = Passed | Failure | ReferenceFault

_SPARE_BYTES = 1 << 30
# What `kernel_ms_status` names when a failure went away without the graph.
_CAPTURE_FAULTS = {
    "mismatch": "ReplayMismatch",
    "stale_output": "ReplayMismatch",
    "cached_result": "ReplaySkipsWork",
}


class GpuBusy(Exception):
    """Another process is at work on the GPU, so a doubtful time says nothing of the solution."""


@dataclass(frozen=True)
class Retry:
    applies: Callable[[SolutionContext, Outcome], bool]
    recover: Callable[[SolutionContext, Attempt, Outcome], None]


def evaluate_with_retries(context: SolutionContext, expected: ExpectedCache, pass_: Pass) -> Passed:
    """Each row of `RETRIES` is used at most once."""
    on_gpu = bool(context.monitor.gpu)
    attempt = Attempt(
        expected,
        pass_,
        on_gpu,
        no_capture=context.no_capture.get(pass_),
        history=context.history[pass_],
    )
    unused = list(RETRIES if on_gpu else ())
    while True:
        outcome: Outcome
        try:
            outcome = evaluate_workload(context.loaded_worker(), attempt, context.monitor)
        except (Failure, ReferenceFault) as error:
            # Its frames hold tensors, and the next attempt may need their memory.
            for raised in filter(None, [error, error.__context__]):
                traceback.clear_frames(raised.__traceback__)
            outcome = error
        if not (retry := next((row for row in unused if row.applies(context, outcome)), None)):
            break
        unused.remove(retry)
        attempt.number += 1
        retry.recover(context, attempt, outcome)
    if not isinstance(outcome, Passed):
        raise outcome
    if attempt.no_capture:
        context.no_capture[pass_] = attempt.no_capture
    return outcome


def _failed_in_graph(context: SolutionContext, outcome: Outcome) -> bool:
    return isinstance(outcome, CaptureFailure)


def _go_eager(context: SolutionContext, attempt: Attempt, outcome: Outcome) -> None:
    assert isinstance(outcome, CaptureFailure)
    context.retire_worker()
    attempt.no_capture = _CAPTURE_FAULTS.get(outcome.reason, "CaptureCrash")
    attempt.failed_trial = outcome.trial
    context.warnings.append(f"it is timed eagerly, as it fails in a CUDA graph: {outcome}")


def _lacked_memory(context: SolutionContext, outcome: Outcome) -> bool:
    """Neither side is to run out of memory for what torch keeps in the other's process."""
    if isinstance(outcome, Failure) and outcome.reason == "out_of_memory":
        return torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _SPARE_BYTES
    return isinstance(outcome, ReferenceFault) and outcome.is_out_of_memory


def _run_reference_alone(context: SolutionContext, attempt: Attempt, outcome: Outcome) -> None:
    context.retire_worker()
    context.shared.pool.reap(wait=True)
    expected, trials = attempt.expected, attempt.trials
    # The next attempt meets a fault again, if the solution gets so far.
    with suppress(ReferenceFault):
        for trial in trials.usual:
            expected.result(trial, expected.draw(trial))
        if not expected.is_timed:
            expected.timer.measure(expected.draw(trials.first[0]))
    torch.cuda.empty_cache()


def _was_throttled(context: SolutionContext, outcome: Outcome) -> bool:
    monitor = context.monitor
    return isinstance(outcome, Passed) and bool(monitor.throttles) and not monitor.has_cooled


def _cool_down(context: SolutionContext, attempt: Attempt, outcome: Outcome) -> None:
    context.monitor.cool_down()


def _failed_by_clock(context: SolutionContext, outcome: Outcome) -> bool:
    return isinstance(outcome, Failure) and outcome.reason in ("clock_mismatch", "cached_result")


def _skip_if_shared(context: SolutionContext, attempt: Attempt, outcome: Outcome) -> None:
    """This is never tried again: either the failure stands, or the workload counts as not run."""
    assert isinstance(outcome, Failure)
    context.retire_worker()
    raise GpuBusy if context.monitor.is_shared() else outcome


# The first row that applies is used. On a CPU, nothing is tried again.
RETRIES = (
    Retry(_failed_in_graph, _go_eager),
    Retry(_lacked_memory, _run_reference_alone),
    Retry(_was_throttled, _cool_down),
    Retry(_failed_by_clock, _skip_if_shared),
)
