"""One solution on one workload: what the judge asks of the worker, and what it concludes.

Every time is audited. Somewhere in its sampling, the inputs change to values that the solution
has never seen. That call's outputs must be right, and it must be about as fast as the others.
"""

import math
import random
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, get_args

import torch

from fibench.check.compare import Comparison
from fibench.check.rule import rule_for
from fibench.evaluation.protocol import Mode, Reply
from fibench.evaluation.reference import Answer, Case
from fibench.evaluation.remote import RemoteWorker
from fibench.failures import Failure
from fibench.inputs.draw import Trial, Values
from fibench.inputs.tensors import as_words, poison
from fibench.schema import Correctness, Definition, Measurement, Settings
from fibench.schema.definition import bytes_of
from fibench.timing.clocks import MAX_BLOCK_MS
from fibench.timing.hardware import Gpu
from fibench.timing.stopping import StoppingRule, estimate

_AUDITS = 6
_CLOCK_CHECKS = 6
# How much slower an audited call may be, as a factor and in milliseconds.
_GPU_LEEWAY = (1.25, 0.001)
_HOST_LEEWAY = (2.0, 0.05)
_COLD: tuple[Mode, ...] = ("kernel_gpu_ms", "latency_ms")
_PHASES = {
    "kernel_gpu_ms": "a timed run()",
    "kernel_ms": "a timed run()",
    "latency_ms": "a timed setup() and run()",
    "e2e_ms": "a timed setup() and run()",
}


class CaptureSuspected(Exception):
    """It failed straight after a capture, which may be the cause. It deserves a try without."""

    def __init__(self, failure: Failure, trial: Trial | None) -> None:
        self.failure, self.trial = failure, trial


class Trials:
    """The input values of an exam. A repeated exam, of a later `sitting`, gets new ones."""

    def __init__(self, definition: Definition, settings: Settings, sitting: int = 0) -> None:
        self.first = [
            Trial(f"first {index}", as_stored=index == 0) for index in range(settings.num_trials)
        ]
        self._sitting = sitting
        self._small, self._large = definition.input_scales
        if settings.tolerance.is_fixed:
            # A fixed atol is chosen for inputs of the usual size.
            self._large = 1

    def audit(self, mode: Mode, attempt: int) -> Trial:
        scale = {"kernel_ms": self._small, "e2e_ms": self._large}.get(mode, 1)
        keeps_setup = mode in ("kernel_gpu_ms", "kernel_ms")
        name = f"{mode} {self._sitting} {attempt}"
        return Trial(name, scale, base=self.first[-1] if keeps_setup else None)


def modes_on(gpu: Gpu | None) -> tuple[Mode, ...]:
    return get_args(Mode)[0 if gpu else 1 :]


class Exam:
    def __init__(
        self, worker: RemoteWorker, case: Case, settings: Settings, gpu: Gpu | None, sitting: int
    ) -> None:
        assert worker.arena
        self._worker, self._case, self._settings, self._gpu = worker, case, settings, gpu
        self._definition = case.definition
        self._slots = worker.arena.slots(case.definition, case.axes)
        self._trials = Trials(case.definition, settings, sitting)
        self._comparisons: list[Comparison] = []
        self._checked: list[Trial] = []
        self._answer: Answer | None = None
        self._costs: list[tuple[int | None, int | None]] = []
        self._times: dict[str, float] = {}
        self._measurements: dict[str, Measurement] = {}
        self._capture_error: str | None = None
        self._staged: Trial | None = None
        self._kernels: list[str] = []
        self._pace_ms, self._calls = 0.0, 1

    def sit(
        self, no_capture: str | None, disputed: Trial | None, while_hot: Callable[[], None]
    ) -> dict[str, Any]:
        """Returns the fields of `Performance`, or raises a Failure.

        `no_capture` is why no graph is to be tried, and `disputed` a trial that one got wrong.
        """
        scalars = {
            name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in self._case.inputs.scalars.items()
        }
        self._worker.allow(self._settings.timeout)
        self._worker.ask("prepare", axes=self._case.axes, scalars=scalars)
        for trial in [disputed, *self._trials.first] if disputed else self._trials.first:
            self._call(trial)
        self._capture_error = no_capture
        modes = modes_on(self._gpu)
        if self._gpu and not no_capture:
            self._capture_and_measure(modes[0])
            modes = modes[1:]
        for mode in modes:
            self._measure(mode)
            if mode == "kernel_ms":
                while_hot()
        self._check_against_hardware()
        return self._performance()

    def correctness(self) -> Correctness:
        tolerance = self._settings.tolerance
        rules = {
            name: asdict(rule_for(self._definition, name, tolerance, 1))
            for name in self._definition.results
        }
        # Errors on scaled inputs would not be comparable with other tools' figures.
        usual = self._comparisons
        return Correctness(
            max_absolute_error=max((c.max_absolute_error for c in usual), default=0),
            max_relative_error=max((c.max_relative_error for c in usual), default=0),
            extra={
                "relative_l2_error": max((c.relative_l2_error for c in usual), default=0),
                "input_scales": [trial.scale for trial in self._checked],
                "rule": "hook" if self._case.has_own_rule else rules,
                "trivial": bool(self._case.is_trivial),
            },
        )

    @property
    def _is_captured(self) -> bool:
        return self._gpu is not None and self._capture_error is None

    def _call(self, trial: Trial) -> None:
        draws = (self._definition.draws or 1) if trial == self._trials.first[0] else 1
        values = self._stage(trial)
        reply = self._worker.ask("call", draws=draws)
        self._verify(trial, values, "the first call", draws)
        if trial == self._trials.first[-1]:
            # The first call may have compiled; a slow one is timed again to find the pace.
            self._pace_ms = min(reply.times, default=0)
            if self._pace_ms > 5:
                self._pace_ms = self._times_of(self._sample("kernel_ms", 1, 0), 1)[0]

    def _capture_and_measure(self, mode: Mode) -> None:
        self._staged = None
        try:
            self._capture_error = self._worker.ask("capture").capture_error
            self._measure(mode)
        except Failure as failure:
            suspect = ("mismatch", "stale_output", "crashed", "exception", "cuda_fault")
            if failure.reason not in suspect:
                raise
            raise CaptureSuspected(failure, self._staged) from None
        if self._is_captured:
            self._calls = self._worker.ask("chain", pace_ms=self._times[mode]).calls

    def _measure(self, mode: Mode) -> None:
        is_replayed = self._is_captured and mode in ("kernel_gpu_ms", "kernel_ms")
        settings = self._settings
        rule = StoppingRule(
            0.0075 if is_replayed else 0.03, settings.budget_ms, settings.iterations
        )
        calls = self._calls if mode == "kernel_ms" else 1
        if mode == "e2e_ms":
            self._pace_ms = max(self._pace_ms, self._times["latency_ms"])
        count = rule.first_count(
            self._times["kernel_gpu_ms"] * calls if calls > 1 else self._pace_ms
        )
        # Cold times are sampled on the audit's values, and warm ones before its scaled values.
        if mode in _COLD:
            fresh, samples, reply = self._audit(mode, 0, count, verify=True)
            if min(samples) == 0 and reply.clock == "cupti":
                self._refuse_idle(fresh)
        else:
            reply = self._sample_against_own_clock(mode, count)
            samples = self._times_of(reply, len(reply.times))
        self._sample_until_stable(mode, rule, samples, calls)
        if mode not in _COLD:
            fresh = self._audit(mode, 0, 0, verify=True)[0]
        if mode == "kernel_gpu_ms":
            self._kernels = reply.kernels
        # The copying before an audited call evicts some of what a warm call would find in L2.
        typical = max(estimate(samples)[0], self._times.get("kernel_gpu_ms", 0))
        leeway = _GPU_LEEWAY if reply.clock == "cupti" or is_replayed else _HOST_LEEWAY
        if _is_slower(fresh, typical, leeway):
            samples = self._investigate(mode, typical, leeway) or samples
        self._times[mode], self._measurements[mode] = rule.summarise(samples, reply.clock, calls)

    def _refuse_idle(self, fresh: float) -> None:
        if fresh > 0:
            raise Failure("cached_result", "on inputs that it has seen, it does no work on the GPU")

    def _sample_until_stable(
        self, mode: Mode, rule: StoppingRule, samples: list[float], calls: int
    ) -> None:
        start = time.perf_counter()
        while True:
            spent_ms = (time.perf_counter() - start) * 1e3
            # A sample also costs a flush or a launch, and the reading of its clock.
            pace_ms = statistics.median(samples) * calls + (0.2 if mode in _COLD else 0.03)
            if not (count := rule.next_count(samples, pace_ms, spent_ms)):
                return
            samples += self._times_of(self._sample(mode, count, int(pace_ms < 5)), count)

    def _sample_against_own_clock(self, mode: Mode, count: int) -> Reply:
        """Warm samples run back to back, so they must add up to about the time that they took."""
        warmup = self._settings.warmup_runs if self._pace_ms < 5 else 0
        if mode != "kernel_ms":
            return self._sample(mode, count, warmup)
        for _ in range(_CLOCK_CHECKS):
            start = time.perf_counter()
            reply = self._sample(mode, count, warmup)
            took_ms = (time.perf_counter() - start) * 1e3
            claimed_ms = statistics.fmean(self._times_of(reply, count)) * self._calls
            factor, each_ms = (1.25, 0.03) if self._is_captured else (2, 0.15)
            if took_ms <= (count + warmup) * (factor * claimed_ms + each_ms) + MAX_BLOCK_MS:
                reply.times = reply.times[: self._settings.iterations]
                return reply
            # A busy host delays one request, but cannot account for ever longer ones.
            count = count * 2 if claimed_ms * count < 100 else count
        raise Failure(
            "clock_mismatch",
            f"its process reports {claimed_ms / self._calls:.3g} ms a call, but by the judge's "
            f"clock they take {took_ms / (len(reply.times) + warmup) / self._calls:.3g} ms",
        )

    def _investigate(self, mode: Mode, typical: float, leeway: tuple[float, float]) -> list[float]:
        """An audited call was slow. Returns the samples to publish instead, if it was not noise."""
        rounds: list[tuple[float, list[float]]] = []
        for attempt in range(1, _AUDITS + 1):

            def is_clear(fresh: float, is_last: bool = attempt == _AUDITS) -> bool:
                return is_last or not _is_slower(fresh, typical, leeway)

            fresh, repeats, _ = self._audit(mode, attempt, 2, verify=is_clear)
            if not _is_slower(fresh, typical, leeway):
                return []
            rounds.append((fresh, repeats))
        if all(_is_slower(fresh, max(repeats), leeway) for fresh, repeats in rounds[1:]):
            new = statistics.median(fresh for fresh, _ in rounds)
            seen = statistics.median(max(repeats) for _, repeats in rounds)
            raise Failure(
                "cached_result",
                f"it takes {new:.3g} ms on new input values and {seen:.3g} ms on values that it "
                "has seen, so it reuses earlier work",
            )
        # Its time depends on the data, or on when it is called.
        return [fresh for fresh, _ in rounds]

    def _sample(self, mode: Mode, count: int, warmup: int) -> Reply:
        return self._worker.ask("sample", mode=mode, count=count, warmup=warmup)

    def _audit(
        self, mode: Mode, attempt: int, repeats: int, verify: bool | Callable[[float], bool]
    ) -> tuple[float, list[float], Reply]:
        """The time of the call on new values, and the times of the repeats after it."""
        trial = self._trials.audit(mode, attempt)
        values = self._stage(trial)
        # The solution cannot count its way to the audited call.
        fewest = self._settings.warmup_runs if self._pace_ms < 5 else 0
        lead_in = max(fewest, 1) + random.randrange(3) if fewest else random.randrange(2)
        reply = self._worker.ask(
            "audit", mode=mode, lead_in=lead_in, repeats=repeats, is_paired=attempt > 0
        )
        fresh, *others = self._times_of(reply, 1 + repeats)
        if verify is True or (callable(verify) and verify(fresh)):
            replayed = self._is_captured and mode in ("kernel_gpu_ms", "kernel_ms")
            self._verify(trial, values, "a graph replay" if replayed else _PHASES[mode])
        return fresh, others, reply

    def _times_of(self, reply: Reply, count: int) -> list[float]:
        if len(reply.times) != count or not count:
            raise Failure("tampering", "its process did not return the samples that were asked for")
        return reply.times

    def _stage(self, trial: Trial) -> Values:
        self._staged = trial
        values = self._case.draw(trial)
        for name, staged in self._slots.staged.items():
            as_words(staged).copy_(as_words(values[name]))
        for result in self._slots.results.values():
            poison(result)
        if self._gpu:
            torch.cuda.synchronize()
        return values

    def _verify(self, trial: Trial, values: Values, where: str, draws: int = 1) -> None:
        case, earlier = self._case, self._answer
        with nullcontext() if case.knows(trial) else self._worker.paused():
            answer = self._answer = case.answer(trial, values)
        self._costs.append((answer.flops, answer.moved_bytes))
        for name, live in self._slots.live.items():
            is_kept = not self._definition.inputs[name].in_place
            if is_kept and not torch.equal(as_words(live), as_words(values[name])):
                raise Failure("input_modified", f"it changed its input {name}")
        results = {name: tensor[:draws] for name, tensor in self._slots.results.items()}
        comparisons = case.compare(answer, trial, values, results)
        self._checked.append(trial)
        fault = next((c.fault for c in comparisons if c.fault), None)
        if trial.scale == 1 or fault:
            self._comparisons += comparisons
        if not fault:
            return
        if trial.scale != 1:
            where += f", with its data scaled by {trial.scale:g}"
        reason, message = "mismatch", f"{fault}. This was {where}."
        if earlier and not case.has_own_rule:
            stale = case.compare(earlier, self._checked[-2], values, results)
            if any(
                new.fault and not old.fault for new, old in zip(comparisons, stale, strict=True)
            ):
                reason = "stale_output"
                message = (
                    f"{where} gave the result of earlier inputs. Data changes in place after "
                    f"setup(), so no result may be kept by address or computed there. {fault}."
                )
        raise Failure(reason, message, self.correctness())

    def _least_cost(self) -> dict[str, int]:
        flops, moved = zip(*self._costs, strict=True)
        counts = {"flops": flops, "bytes": moved}
        return {key: min(found) for key, found in counts.items() if None not in found}

    def _check_against_hardware(self) -> None:
        cost = self._least_cost()
        first_output = next(iter(self._definition.outputs.values()), None)
        written = bytes_of(first_output, self._case.axes) if first_output else 0
        moved = max(written, cost.get("bytes", 0))
        least_ms = self._gpu.least_ms(cost.get("flops", 0), moved) if self._gpu else 1e-5
        # A cold call cannot be much faster than a warm one, whose time the judge has checked.
        replayed_ms = self._times["kernel_ms"] / 2 - 0.002 if self._is_captured else 0
        is_same_work = len(set(self._costs)) == 1 and not self._definition.draws
        for mode, milliseconds in self._times.items():
            if moved and milliseconds < least_ms:
                raise Failure(
                    "impossible_time",
                    f"its {mode} is {milliseconds:.3g}, and this hardware needs at least "
                    f"{least_ms:.3g} ms for the work",
                )
            # Only kernel_gpu_ms is sampled on the same values, and the work may depend on them.
            if milliseconds < replayed_ms and (mode == "kernel_gpu_ms" or is_same_work):
                raise Failure(
                    "clock_mismatch",
                    f"its {mode} is {milliseconds:.3g}, yet a warm call takes "
                    f"{self._times['kernel_ms']:.3g} ms",
                )

    def _performance(self) -> dict[str, Any]:
        with nullcontext() if self._case.is_timed else self._worker.paused():
            reference_ms, measurement = self._case.time(self._trials.first[0])
        times, status = self._times, self._worker.cupti_status
        if not self._gpu:
            kernel_status = "host_clock"
        else:
            kernel_status = f"fallback_eager:{self._capture_error}" if self._capture_error else "ok"
        if times.get("kernel_gpu_ms") == 0:
            # An empty workload launches nothing, so only the host's clock has anything to say.
            status = "cupti_no_samples"
            del times["kernel_gpu_ms"], self._measurements["kernel_gpu_ms"]
        if not times["latency_ms"]:
            times["latency_ms"] = times["e2e_ms"]
            self._measurements["latency_ms"] = self._measurements["e2e_ms"]
        return {
            **times,
            "reference_latency_ms": reference_ms,
            "speedup_factor": reference_ms / times["latency_ms"] if times["latency_ms"] else 0,
            "kernel_ms_status": kernel_status,
            "kernel_gpu_ms_status": status,
            "measurements": self._measurements | {"reference_latency_ms": measurement},
            **({"kernels": self._kernels} if status == "ok" else {}),
            **self._least_cost(),
        }


def _is_slower(time_ms: float, than_ms: float, leeway: tuple[float, float]) -> bool:
    return time_ms > leeway[0] * than_ms + leeway[1]
