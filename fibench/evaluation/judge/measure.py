"""Gets each of the four times from a worker, and checks a call among those that it timed.

Somewhere in the sampling, the inputs change to values that the solution has never seen. That
call's outputs must be right, and it must be about as fast as the others.
"""

import random
import statistics
import time

from fibench.evaluation import messages
from fibench.evaluation.judge import timing_checks
from fibench.evaluation.judge.expected import ExpectedCache
from fibench.evaluation.judge.timing_checks import Sample, least_cold_ms
from fibench.evaluation.judge.trials import Trials
from fibench.evaluation.judge.verify import Verifier
from fibench.evaluation.judge.workers import WorkerHandle
from fibench.evaluation.messages import Mode, Times
from fibench.evaluation.shared_buffers import updated_indices
from fibench.failures import Failure
from fibench.sandbox.channel import Done
from fibench.schema import Measurement
from fibench.schema.definition import bytes_of
from fibench.timing.stopping import StoppingRule, estimate

_REPEATS = 6
_CLOCK_CHECKS = 6
_WARM_TRIES = 3
# A single request cannot outgrow a busy host's delays, so it gets more tries.
_PASS_CHECKS = 50
_COLD: tuple[Mode, ...] = ("kernel_gpu_ms", "latency_ms")
# Calls slower than this are steady from the first, and warming them up is dear.
_SLOW_MS = 5
_GPU_TICK_MS = 32e-6
_SLOWEST_COPY_BYTES_PER_MS = 1e6


class TimeSampler:
    def __init__(
        self, worker: WorkerHandle, expected: ExpectedCache, trials: Trials, verifier: Verifier
    ) -> None:
        inputs = expected.definition.inputs
        self._is_in_place = any(spec.in_place for spec in inputs.values())
        # These are copied between warm samples, which takes time that no sample reports.
        restored = sum(
            bytes_of(inputs[n], expected.axes) for n in updated_indices(expected.definition)
        )
        self._restoring_ms = restored / _SLOWEST_COPY_BYTES_PER_MS
        self._worker, self._trials, self._verifier = worker, trials, verifier
        self._settings = expected.reference.job.settings
        self._is_backward = bool(expected.gradients)
        self.times: dict[str, float] = {}
        self.measurements: dict[str, Measurement] = {}
        self.kernels: list[str] = []
        self._estimated_ms, self._calls = 0.0, 1
        self._eager_busy_ms = 0.0

    def estimate_time(self, first_call: Times) -> None:
        """How long an eager call takes, which sizes the first round of samples."""
        self._estimated_ms = _samples(first_call, 1)[0].time
        if self._estimated_ms > _SLOW_MS:
            # It may have been compiling.
            self._estimated_ms = _samples(self._sample("kernel_ms", 1, 0), 1)[0].time

    def measure_eager_work(self) -> None:
        """Before a capture under autograd, where right outputs do not show that all was done.

        A forward pass can leave out what it saves, and a backward pass can find it worked out.
        """
        count = 2 if self._estimated_ms < _SLOW_MS else 1
        samples = _samples(self._sample("kernel_gpu_ms", count, 0), count)
        self._eager_busy_ms = min(sample.busy for sample in samples)

    def is_replayed(self, mode: Mode) -> bool:
        return self._verifier.is_captured and mode in ("kernel_gpu_ms", "kernel_ms")

    def measure(self, mode: Mode) -> None:
        settings, is_replayed = self._settings, self.is_replayed(mode)
        self._calls = 1
        if mode == "kernel_ms" and is_replayed:
            request = messages.RepeatGraph(estimated_ms=self.times["kernel_gpu_ms"])
            self._calls = self._worker.ask(request, messages.Repeated).calls
        elif mode == "e2e_ms":
            self._estimated_ms = max(self._estimated_ms, self.times["latency_ms"])
        # The host sets the speed of an eager call, and more samples do not make a host steady.
        precision, tick_ms = 0.01 if is_replayed else 0.1, _GPU_TICK_MS / self._calls
        rule = StoppingRule(precision, settings.budget_ms, settings.iterations, tick_ms)
        count = rule.first_count(self._estimated_ms)

        # Cold times are sampled after their checked call. Warm ones are sampled before it, since
        # its values are scaled.
        if mode in _COLD:
            reply = self._sample_checked(mode, count)
            self._verify(mode)
            checked, *samples = _samples(reply, 1 + count)
            self._sample_until_stable(mode, rule, samples)
        else:
            reply, samples = self._sample_warm(mode, rule, count)
            (checked,) = _samples(self._sample_checked(mode, 0), 1)
            self._verify(mode)
        if mode == "kernel_gpu_ms":
            self.kernels = reply.kernels

        typical = Sample(*(estimate(values)[0] for values in zip(*samples, strict=True)))
        if mode == "kernel_gpu_ms" and is_replayed:
            timing_checks.check_replay_does_all_work(typical.busy, self._eager_busy_ms)
        if mode == "kernel_ms":
            # The copying before a checked call evicts some of what a warm one finds in L2.
            typical = Sample(*(max(value, self.times.get("kernel_gpu_ms", 0)) for value in typical))
        # An update in place is checked in a replay of one call, whose time says nothing of twenty.
        is_comparable = self._calls == 1 or not self._is_in_place
        if is_comparable and checked.is_slower_than(typical):
            samples = self._investigate(mode, typical) or samples
        self.times[mode], self.measurements[mode] = rule.summarise(
            [sample.time for sample in samples], reply.clock, self._calls
        )
        if mode == "kernel_ms" and self._is_backward and not is_replayed:
            self._time_backward_alone()

    def _sample_until_stable(self, mode: Mode, rule: StoppingRule, samples: list[Sample]) -> None:
        start = time.perf_counter()
        while True:
            times = [sample.time for sample in samples]
            # A sample also costs a flush or a launch, and the reading of its clock.
            estimated_ms = statistics.median(times) * self._calls + (
                0.12 if mode in _COLD else 0.03
            )
            if not (
                count := rule.next_count(times, estimated_ms, (time.perf_counter() - start) * 1e3)
            ):
                return
            samples += _samples(self._sample(mode, count, self._warmup), count)

    def _sample_warm(
        self, mode: Mode, rule: StoppingRule, count: int
    ) -> tuple[Times, list[Sample]]:
        """Replays far slower than the cold ones may have shared the GPU, so they are taken anew."""
        for _ in range(_WARM_TRIES if self.is_replayed(mode) else 1):
            reply = self._sample_against_own_clock(mode, count)
            samples = _samples(reply, len(reply.times))[: self._settings.iterations]
            self._sample_until_stable(mode, rule, samples)
            warm_ms = estimate([sample.time for sample in samples])[0]
            if self.times.get("kernel_gpu_ms", 0) >= least_cold_ms(warm_ms):
                break
        return reply, samples

    def _sample_against_own_clock(self, mode: Mode, count: int) -> Times:
        """Warm samples run back to back, so they must add up to about the time that they took."""
        for _ in range(_CLOCK_CHECKS):
            start = time.perf_counter()
            reply = self._sample(mode, count, self._warmup)
            took_ms = (time.perf_counter() - start) * 1e3
            if self._is_backward and not self.is_replayed(mode):
                took_ms -= reply.untimed_ms
            claimed_ms = statistics.fmean(s.time for s in _samples(reply, count)) * self._calls
            taken = count + self._warmup
            longest_ms = timing_checks.longest_request_ms(
                taken, claimed_ms, self._restoring_ms, is_replayed=self.is_replayed(mode)
            )
            # Between two calls for e2e_ms, the last setup()'s state is freed, untimed.
            if mode == "e2e_ms" or took_ms <= longest_ms:
                return reply
            # A busy host delays one request, but cannot account for ever longer ones.
            count *= 2 if claimed_ms * count < 100 else 1
        raise timing_checks.clock_mismatch(claimed_ms / self._calls, took_ms / taken / self._calls)

    def _time_backward_alone(self) -> None:
        """Forward passes lie between eager samples, and only the worker says how long they took."""
        claimed_ms = self.times["kernel_ms"]
        for _ in range(_PASS_CHECKS):
            self._worker.ask(messages.RunPass(is_backward=False), Done)
            start = time.perf_counter()
            self._worker.ask(messages.RunPass(is_backward=True), Done)
            took_ms = (time.perf_counter() - start) * 1e3
            if took_ms <= 2 * claimed_ms + timing_checks.REQUEST_MS:
                return
        raise timing_checks.clock_mismatch(claimed_ms, took_ms)

    def _investigate(self, mode: Mode, typical: Sample) -> list[Sample]:
        """The checked call was slow. Returns the samples to publish instead, if it was not noise.

        The reference runs only for the repeat that settles it. The solution cannot know which
        that will be without being fast, and then its outputs are checked.
        """
        pairs: list[tuple[Sample, Sample]] = []
        for repeat in range(1, _REPEATS + 1):
            checked, *later = _samples(self._sample_checked(mode, 2, repeat), 3)
            if not checked.is_slower_than(typical):
                self._verify(mode)
                return []
            pairs.append((checked, max(later)))
        self._verify(mode)
        timing_checks.check_no_reuse(pairs)
        # Its time depends on the data, or on when it is called.
        return [checked for checked, _ in pairs]

    @property
    def _warmup(self) -> int:
        settings = self._settings
        return settings.warmup_runs if self._estimated_ms < _SLOW_MS or settings.iterations else 0

    def _sample(self, mode: Mode, count: int, warmup: int) -> Times:
        return self._worker.ask(messages.Sample(mode=mode, count=count, warmup=warmup), Times)

    def _sample_checked(self, mode: Mode, calls_after: int, repeat: int = 0) -> Times:
        self._verifier.stage(self._trials.timed(mode, repeat))
        # The solution cannot count its way to the checked call.
        before = self._warmup + random.SystemRandom().randrange(3 if self._warmup else 2)
        request = messages.SampleChecked(
            mode=mode, calls_before=before, calls_after=calls_after, is_paired=repeat > 0
        )
        return self._worker.ask(request, Times)

    def _verify(self, mode: Mode) -> None:
        eager = "a timed run()" if self._trials.timed(mode).base else "a timed setup() and run()"
        self._verifier.verify("a graph replay" if self.is_replayed(mode) else eager)


def _samples(reply: Times, count: int) -> list[Sample]:
    if not len(reply.times) == len(reply.busy) == count:
        raise Failure("tampering", "its process did not return the samples that were asked for")
    return [Sample(*pair) for pair in zip(reply.times, reply.busy, strict=True)]
