"""One pass of one solution over one workload, from its first call to its times."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fibench.evaluation import messages
from fibench.evaluation.judge import timing_checks
from fibench.evaluation.judge.conditions import GpuMonitor
from fibench.evaluation.judge.expected import ExpectedCache
from fibench.evaluation.judge.measure import TimeSampler
from fibench.evaluation.judge.stress import StressPlan
from fibench.evaluation.judge.trials import Trials
from fibench.evaluation.judge.verify import Verifier
from fibench.evaluation.judge.workers import WorkerHandle
from fibench.failures import Failure
from fibench.inputs.draw import Trial
from fibench.sandbox.channel import Done
from fibench.schema import Correctness
from fibench.schema.definition import bytes_of
from fibench.timing.device import Gpu

_REPEATS_S, _BRIEF_REPEATS_S = 0.3, 0.005
_FAULTS = ("exception", "crashed", "cuda_fault")


@dataclass
class History:
    """What one pass of a solution has shown on earlier workloads, which the next looks into."""

    stress: StressPlan = field(default_factory=StressPlan)
    is_steady: bool | None = None
    """Whether repeated calls have always been right. None until they have been made."""


@dataclass
class Attempt:
    """What a retry changes. See retries.py."""

    expected: ExpectedCache
    pass_: messages.Pass
    on_gpu: bool
    number: int = 0
    no_capture: str | None = None
    """Why no graph is to be tried."""
    failed_trial: Trial | None = None
    """The trial that a graph got wrong, which is now tried eagerly."""
    history: History = field(default_factory=History)

    @property
    def trials(self) -> Trials:
        definition, settings = self.expected.definition, self.expected.reference.job.settings
        return Trials(definition, settings, self.pass_, on_gpu=self.on_gpu, attempt=self.number)


@dataclass(frozen=True)
class Passed:
    correctness: Correctness
    performance: dict[str, Any]
    """Fields of `Performance`."""


class CaptureFailure(Failure):
    """A failure straight after a capture, which may be its cause."""

    def __init__(self, failure: Failure, trial: Trial | None) -> None:
        super().__init__(failure.reason, str(failure), failure.correctness)
        self.trial = trial


def evaluate_workload(worker: WorkerHandle, attempt: Attempt, monitor: GpuMonitor) -> Passed:
    """Raises a Failure if the solution is at fault, and a ReferenceFault if the definition is."""
    expected, trials, gpu = attempt.expected, attempt.trials, monitor.gpu
    settings, is_forward = expected.reference.job.settings, attempt.pass_ == "forward"
    verifier, history = Verifier(worker, expected), attempt.history
    sampler = TimeSampler(worker, expected, trials, verifier)

    with worker.paused():
        scalars = {name: _for_json(value) for name, value in expected.inputs.scalars.items()}
    worker.allow(settings.timeout)
    worker.ask(messages.Prepare(axes=expected.axes, scalars=scalars, pass_=attempt.pass_), Done)

    # Eager calls, each after a setup() of its own.
    for trial in filter(None, [attempt.failed_trial, *trials.first]):
        draws = (expected.definition.draws or 1) if trial == trials.first[0] else 1
        eager = _call(worker, verifier, trial, draws)
        verifier.verify("the first call", draws)
    sampler.estimate_time(eager)

    # Many calls on the same values, which show a race.
    if not expected.definition.draws and attempt.pass_ != "autograd":
        budget_s = _BRIEF_REPEATS_S if history.is_steady else _REPEATS_S
        was_steady, history.is_steady = history.is_steady is not False, False
        if worker.ask(messages.CallRepeatedly(budget_s=budget_s), messages.Repeats).differ:
            verifier.verify("one of many calls on values that an earlier call got right")
        history.is_steady = was_steady

    # The reference's runs are also its samples, and one after a pause can take 1 ms longer.
    if not expected.is_timed:
        with worker.paused():
            for trial in trials.usual:
                expected.precompute(trial)

    # The capture, and the first time that is taken from the graph.
    capture_error = attempt.no_capture
    if verifier.overwrites_cotangent:
        capture_error = capture_error or "CotangentOverwritten"
    if gpu and not capture_error:
        verifier.staged = None
        if not is_forward:
            sampler.measure_eager_work()
        try:
            capture_error = worker.ask(messages.Capture(), messages.Captured).error
            verifier.is_captured = capture_error is None
            sampler.measure("kernel_gpu_ms")
        except Failure as failure:
            skips_work = failure.reason == "cached_result" and not is_forward
            if skips_work or failure.reason in ("mismatch", "stale_output", *_FAULTS):
                raise CaptureFailure(failure, verifier.staged) from None
            raise

    # The other times. Each has a checked call among its samples.
    for mode in trials.modes:
        if mode not in sampler.times:
            sampler.measure(mode)
        if mode == "kernel_ms":
            monitor.observe()
    timing_checks.check_possible(
        sampler.times,
        _least_ms(expected, verifier.least_cost(), gpu),
        is_captured=verifier.is_captured,
        is_same_work=len(set(verifier.costs)) == 1 and not expected.definition.draws,
    )

    # Untimed calls on values that expose ordinary bugs, and one that shows stray writes.
    if attempt.pass_ != "autograd":
        stress = history.stress.trials(expected, trials.first[0])
        while stress_trial := _next_while_paused(worker, stress):
            _call(worker, verifier, stress_trial)
            try:
                verifier.verify("a call")
            except Failure:
                history.stress.record_failure(stress_trial)
                raise
    if is_forward:
        worker.ask(messages.CheckBounds(), Done)

    performance = _own_performance(sampler, worker.cupti_status, capture_error, on_gpu=bool(gpu))
    if gpu and settings.backward:
        performance["peak_memory_bytes"] = worker.ask(
            messages.MeasureMemory(), messages.PeakMemory
        ).bytes
    if attempt.pass_ != "autograd":
        if not expected.is_timed:
            with worker.paused():
                expected.timer.measure(expected.draw(trials.first[0]))
        own_ms, timer = performance["latency_ms"], expected.timer
        speedup = timer.fields["reference_latency_ms"] / own_ms if own_ms else 0
        performance |= timer.fields | verifier.least_cost() | {"speedup_factor": speedup}
        performance["measurements"] |= timer.measurements
    return Passed(verifier.correctness(), performance)


def _call(worker: WorkerHandle, verifier: Verifier, trial: Trial, draws: int = 1) -> messages.Times:
    verifier.stage(trial)
    try:
        return worker.ask(messages.Call(draws=draws), messages.Times)
    except Failure as failure:
        if failure.reason in _FAULTS:
            verifier.require_valid_inputs()
        raise


def _next_while_paused(worker: WorkerHandle, trials: Iterator[Trial]) -> Trial | None:
    """Choosing a trial runs the reference, whose time is not the solution's."""
    with worker.paused():
        return next(trials, None)


def _for_json(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _least_ms(expected: ExpectedCache, cost: dict[str, int], gpu: Gpu | None) -> float:
    """The time that the hardware needs, by the `cost` hook or else by the first output's size."""
    output = next(iter(expected.definition.outputs.values()), None)
    # A gradient can be its cotangent, which takes no work at all.
    written = bytes_of(output, expected.axes) if output and not expected.gradients else 0
    if not (moved := max(written, cost.get("bytes", 0))):
        return 0
    return gpu.least_ms(cost.get("flops", 0), moved) if gpu else 1e-5


def _own_performance(
    sampler: TimeSampler, cupti_status: str, capture_error: str | None, *, on_gpu: bool
) -> dict[str, Any]:
    times, measurements = dict(sampler.times), dict(sampler.measurements)
    # An empty workload launches nothing, so only the host's clock has anything to say.
    if times.get("kernel_gpu_ms") == 0:
        cupti_status = "cupti_no_samples"
        del times["kernel_gpu_ms"], measurements["kernel_gpu_ms"]
    if times.get("latency_ms") == 0:
        times["latency_ms"], measurements["latency_ms"] = times["e2e_ms"], measurements["e2e_ms"]
    gpu_status = f"fallback_eager:{capture_error}" if capture_error else "ok"
    return {
        **times,
        "kernel_ms_status": gpu_status if on_gpu else "host_clock",
        "kernel_gpu_ms_status": cupti_status,
        "measurements": measurements,
        **({"kernels": sampler.kernels} if cupti_status == "ok" else {}),
    }
