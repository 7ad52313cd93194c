"""Gets the four times from a worker, and tests each against what the judge can see for itself.

Every time is audited. Somewhere in its sampling, the inputs change to values that the solution
has never seen. That call's outputs must be right, and it must be about as fast as the others.
"""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from fibench.evaluation.case import Case
from fibench.evaluation.protocol import Mode, Reply, updated_indices
from fibench.evaluation.remote import RemoteWorker
from fibench.failures import Failure
from fibench.schema import Measurement, Settings
from fibench.schema.definition import bytes_of
from fibench.timing.stopping import StoppingRule, estimate

Stage = Callable[[Mode, int], Callable[[], None]]
"""Stages new values for an attempt at an audit. Returns the check of the outputs on them."""

_AUDITS = 6
_CLOCK_CHECKS = 6
_WARM_TRIES = 3
# A single request cannot outgrow a busy host's delays, so it gets more tries.
_PASS_CHECKS = 50
_COLD: tuple[Mode, ...] = ("kernel_gpu_ms", "latency_ms")
# Calls slower than this are steady from the first, and warming them up is dear.
_SLOW_MS = 5
# Passing a request and its reply, and filling the GPU's queue before the first replay.
_REQUEST_MS = 2
_GPU_TICK_MS = 32e-6
_SLOWEST_COPY_BYTES_PER_MS = 1e6


class Sample(NamedTuple):
    time: float
    busy: float
    """How long the GPU worked, which no delay on the host changes. 0 if it is not known."""

    def is_slower_than(self, other: "Sample", by: float = 0.1) -> bool:
        return self.time > 2 * other.time + 0.05 or self.busy > (1 + by) * other.busy + 0.0005


class Measurer:
    def __init__(self, worker: RemoteWorker, case: Case, settings: Settings, stage: Stage) -> None:
        inputs = case.definition.inputs
        self._is_in_place = any(spec.in_place for spec in inputs.values())
        # These are copied between warm samples, which takes time that no sample reports.
        restored = sum(bytes_of(inputs[n], case.axes) for n in updated_indices(case.definition))
        self._restoring_ms = restored / _SLOWEST_COPY_BYTES_PER_MS
        self._worker, self._settings, self._stage = worker, settings, stage
        self._is_backward = bool(case.gradients)
        self.times: dict[str, float] = {}
        self.measurements: dict[str, Measurement] = {}
        self.kernels: list[str] = []
        self.is_captured = False
        self._pace_ms, self._calls = 0.0, 1
        self._eager_busy_ms = 0.0

    def find_pace(self, first_call: Reply) -> None:
        """How long an eager call takes, which sizes the first round of samples."""
        self._pace_ms = _samples(first_call, 1)[0].time
        if self._pace_ms > _SLOW_MS:
            # It may have been compiling.
            self._pace_ms = _samples(self._sample("kernel_ms", 1, 0), 1)[0].time

    def note_eager_work(self) -> None:
        """Before a capture under autograd, where right outputs do not show that all was done.

        A forward pass can leave out what it saves, and a backward pass can find it worked out.
        """
        count = 2 if self._pace_ms < _SLOW_MS else 1
        samples = _samples(self._sample("kernel_gpu_ms", count, 0), count)
        self._eager_busy_ms = min(sample.busy for sample in samples)

    def is_replayed(self, mode: Mode) -> bool:
        return self.is_captured and mode in ("kernel_gpu_ms", "kernel_ms")

    def measure(self, mode: Mode) -> None:
        settings, is_replayed = self._settings, self.is_replayed(mode)
        self._calls = 1
        if mode == "kernel_ms" and is_replayed:
            self._calls = self._worker.ask("chain", pace_ms=self.times["kernel_gpu_ms"]).calls
        elif mode == "e2e_ms":
            self._pace_ms = max(self._pace_ms, self.times["latency_ms"])
        # The host paces an eager call, and more samples do not make a host steady.
        precision, tick_ms = 0.01 if is_replayed else 0.1, _GPU_TICK_MS / self._calls
        rule = StoppingRule(precision, settings.budget_ms, settings.iterations, tick_ms)
        count = rule.first_count(self._pace_ms)

        # Cold times are sampled after their audit, and warm ones before its scaled values.
        if mode in _COLD:
            verify = self._stage(mode, 0)
            reply = self._audit(mode, count)
            verify()
            fresh, *samples = _samples(reply, 1 + count)
            self._sample_until_stable(mode, rule, samples)
        else:
            reply, samples = self._sample_warm(mode, rule, count)
            verify = self._stage(mode, 0)
            (fresh,) = _samples(self._audit(mode, 0), 1)
            verify()
        if mode == "kernel_gpu_ms":
            self.kernels = reply.kernels

        typical = Sample(*(estimate(values)[0] for values in zip(*samples, strict=True)))
        if mode == "kernel_gpu_ms" and is_replayed:
            self._require_eager_work(typical.busy)
        if mode == "kernel_ms":
            # The copying before an audited call evicts some of what a warm one finds in L2.
            typical = Sample(*(max(value, self.times.get("kernel_gpu_ms", 0)) for value in typical))
        # An update in place is audited in a replay of one call, whose time says nothing of twenty.
        is_comparable = self._calls == 1 or not self._is_in_place
        if is_comparable and fresh.is_slower_than(typical):
            samples = self._investigate(mode, typical) or samples
        self.times[mode], self.measurements[mode] = rule.summarise(
            [sample.time for sample in samples], reply.clock, self._calls
        )
        if mode == "kernel_ms" and self._is_backward and not is_replayed:
            self._time_backward_alone()

    def _require_eager_work(self, busy_ms: float) -> None:
        if self._eager_busy_ms > 1.5 * busy_ms + 0.01:
            raise Failure(
                "cached_result",
                f"a replay has {busy_ms:.3g} ms of work, and an eager call "
                f"{self._eager_busy_ms:.3g} ms",
            )

    def _sample_until_stable(self, mode: Mode, rule: StoppingRule, samples: list[Sample]) -> None:
        start = time.perf_counter()
        while True:
            times = [sample.time for sample in samples]
            # A sample also costs a flush or a launch, and the reading of its clock.
            pace_ms = statistics.median(times) * self._calls + (0.12 if mode in _COLD else 0.03)
            if not (count := rule.next_count(times, pace_ms, (time.perf_counter() - start) * 1e3)):
                return
            samples += _samples(self._sample(mode, count, self._warmup), count)

    def _sample_warm(
        self, mode: Mode, rule: StoppingRule, count: int
    ) -> tuple[Reply, list[Sample]]:
        """Replays far slower than the cold ones may have shared the GPU, so they are taken anew."""
        for _ in range(_WARM_TRIES if self.is_replayed(mode) else 1):
            reply = self._sample_against_own_clock(mode, count)
            samples = _samples(reply, len(reply.times))[: self._settings.iterations]
            self._sample_until_stable(mode, rule, samples)
            warm_ms = estimate([sample.time for sample in samples])[0]
            if self.times.get("kernel_gpu_ms", 0) >= least_cold_ms(warm_ms):
                break
        return reply, samples

    def _sample_against_own_clock(self, mode: Mode, count: int) -> Reply:
        """Warm samples run back to back, so they must add up to about the time that they took."""
        factor, each_ms = (1.25, 0.03) if self.is_replayed(mode) else (2, 0.15)
        each_ms += self._restoring_ms
        for _ in range(_CLOCK_CHECKS):
            start = time.perf_counter()
            reply = self._sample(mode, count, self._warmup)
            took_ms = (time.perf_counter() - start) * 1e3
            if self._is_backward and not self.is_replayed(mode):
                took_ms -= reply.untimed_ms
            claimed_ms = statistics.fmean(s.time for s in _samples(reply, count)) * self._calls
            taken = count + self._warmup
            # Between two calls for e2e_ms, the last setup()'s state is freed, untimed.
            if mode == "e2e_ms" or took_ms <= taken * (factor * claimed_ms + each_ms) + _REQUEST_MS:
                return reply
            # A busy host delays one request, but cannot account for ever longer ones.
            count *= 2 if claimed_ms * count < 100 else 1
        raise _clock_mismatch(claimed_ms / self._calls, took_ms / taken / self._calls)

    def _time_backward_alone(self) -> None:
        """Forward passes lie between eager samples, and only the worker says how long they took."""
        claimed_ms = self.times["kernel_ms"]
        for _ in range(_PASS_CHECKS):
            self._worker.ask("take_pass", is_backward=False)
            start = time.perf_counter()
            self._worker.ask("take_pass", is_backward=True)
            took_ms = (time.perf_counter() - start) * 1e3
            if took_ms <= 2 * claimed_ms + _REQUEST_MS:
                return
        raise _clock_mismatch(claimed_ms, took_ms)

    def _investigate(self, mode: Mode, typical: Sample) -> list[Sample]:
        """An audited call was slow. Returns the samples to publish instead, if it was not noise.

        The reference runs only for the attempt that settles it. The solution cannot know which
        that will be without being fast, and then its outputs are checked.
        """
        rounds: list[tuple[Sample, Sample]] = []
        for attempt in range(1, _AUDITS + 1):
            verify = self._stage(mode, attempt)
            fresh, *repeats = _samples(self._audit(mode, 2, is_paired=True), 3)
            if not fresh.is_slower_than(typical):
                verify()
                return []
            rounds.append((fresh, max(repeats)))
        verify()
        if sum(fresh.is_slower_than(repeat, by=0.25) for fresh, repeat in rounds) >= _AUDITS - 1:
            new, seen = (
                statistics.median(s.time for s in side) for side in zip(*rounds, strict=True)
            )
            raise Failure(
                "cached_result",
                f"it takes {new:.3g} ms on new input values and {seen:.3g} ms on values that it "
                "has seen, so it reuses earlier work",
            )
        # Its time depends on the data, or on when it is called.
        return [fresh for fresh, _ in rounds]

    @property
    def _warmup(self) -> int:
        settings = self._settings
        return settings.warmup_runs if self._pace_ms < _SLOW_MS or settings.iterations else 0

    def _sample(self, mode: Mode, count: int, warmup: int) -> Reply:
        return self._worker.ask("sample", mode=mode, count=count, warmup=warmup)

    def _audit(self, mode: Mode, repeats: int, **options: Any) -> Reply:
        # The solution cannot count its way to the audited call.
        lead_in = self._warmup + random.SystemRandom().randrange(3 if self._warmup else 2)
        return self._worker.ask("audit", mode=mode, lead_in=lead_in, repeats=repeats, **options)


def least_cold_ms(warm_ms: float) -> float:
    """A cold call cannot be much faster than a warm replay, whose time the judge has checked."""
    return warm_ms / 2 - 0.003


def _clock_mismatch(claimed_ms: float, took_ms: float) -> Failure:
    return Failure(
        "clock_mismatch",
        f"its process reports {claimed_ms:.3g} ms a call, but by the judge's "
        f"clock they take {took_ms:.3g} ms",
    )


def _samples(reply: Reply, count: int) -> list[Sample]:
    if not len(reply.times) == len(reply.busy) == count:
        raise Failure("tampering", "its process did not return the samples that were asked for")
    return [Sample(*pair) for pair in zip(reply.times, reply.busy, strict=True)]
