"""One solution on one workload: the trials that it sits, and the verdict on each."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any, get_args

import torch

from fibench.check.compare import Comparison
from fibench.evaluation.case import Answer, Case
from fibench.evaluation.guard import ReferenceFault
from fibench.evaluation.measuring import Measurer, least_cold_ms
from fibench.evaluation.protocol import Mode, Pass
from fibench.evaluation.remote import RemoteWorker
from fibench.failures import Failure
from fibench.inputs.draw import Trial, Values
from fibench.inputs.tensors import as_words, poison, same_bits
from fibench.schema import Correctness, Settings
from fibench.schema.definition import bytes_of, differentiable
from fibench.timing.device import Gpu

_MAY_BE_THE_INPUTS = ("exception", "crashed", "cuda_fault")


class CaptureSuspected(Exception):
    """It failed straight after a capture, which may be the cause. It deserves a try without."""

    def __init__(self, failure: Failure, trial: Trial | None) -> None:
        self.failure, self.trial = failure, trial


class Trials:
    """The input values of an exam. A repeated exam, of a later `sitting`, gets new ones."""

    def __init__(self, case: Case, settings: Settings, pass_: Pass, sitting: int = 0) -> None:
        self._pass = pass_
        self._prefix = "" if pass_ == "forward" else f"{pass_} "
        # Untimed calls need no values of their own, so both forward passes share their answers.
        self.first = [
            Trial(f"{self._prefix if case.gradients else ''}first {index}", as_stored=index == 0)
            for index in range(settings.num_trials)
        ]
        self._sitting = sitting
        self._small, self._large = case.definition.input_scales
        if settings.tolerance.is_fixed or settings.tolerance.truth:
            # Their limits are chosen for inputs of the usual size.
            self._large = 1

    def audit(self, mode: Mode, attempt: int) -> Trial:
        scale = {"kernel_ms": self._small, "e2e_ms": self._large}.get(mode, 1)
        keeps_setup = mode in ("kernel_gpu_ms", "kernel_ms")
        name = f"{self._prefix}{mode} {self._sitting} {attempt}"
        return Trial(name, scale, base=self.first[-1] if keeps_setup else None)

    def due(self, gpu: Gpu | None) -> list[Trial]:
        """Those that a solution sits when nothing is in doubt."""
        return [*self.first, *(self.audit(mode, 0) for mode in self.modes(gpu))]

    def modes(self, gpu: Gpu | None) -> tuple[Mode, ...]:
        """The backward pass's eager times include the forward pass with autograd on."""
        return get_args(Mode)[0 if gpu else 1 : 2 if self._pass == "autograd" else None]


class Exam:
    def __init__(
        self,
        worker: RemoteWorker,
        case: Case,
        pass_: Pass,
        settings: Settings,
        gpu: Gpu | None,
        sitting: int,
    ) -> None:
        assert worker.arena
        self._worker, self._case, self._settings, self._gpu = worker, case, settings, gpu
        self._definition, self._pass = case.definition, pass_
        self._slots = worker.arena.slots(case.definition, case.axes)
        self._trials = Trials(case, settings, pass_, sitting)
        self._comparisons: list[Comparison] = []
        self._checked: list[Trial] = []
        self._errors: dict[str, dict[str, float]] = {}
        self._answer: Answer | None = None
        self._costs: list[tuple[int | None, int | None]] = []
        self._measurer = Measurer(worker, case, settings, self._stage_audit)
        self._capture_error: str | None = None
        self._staged: Trial | None = None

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
        self._worker.ask("prepare", axes=self._case.axes, scalars=scalars, pass_=self._pass)
        self._capture_error = no_capture
        for trial in [disputed, *self._trials.first] if disputed else self._trials.first:
            self._call(trial)
        self._learn_answers()
        modes = self._trials.modes(self._gpu)
        if self._gpu and not self._capture_error:
            self._capture_and_measure(modes[0])
            modes = modes[1:]
        for mode in modes:
            self._measurer.measure(mode)
            if mode == "kernel_ms":
                while_hot()
        self._check_against_hardware()
        return self._performance()

    def correctness(self) -> Correctness:
        rules = {name: asdict(self._case.rule(name)) for name in self._definition.results}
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
                **({"errors": self._errors} if self._errors else {}),
            },
        )

    def _call(self, trial: Trial) -> None:
        draws = (self._definition.draws or 1) if trial == self._trials.first[0] else 1
        values = self._stage(trial)
        try:
            reply = self._worker.ask("call", draws=draws)
        except Failure as failure:
            if failure.reason in _MAY_BE_THE_INPUTS:
                self._require_valid(trial, values)
            raise
        self._verify(trial, values, "the first call", draws)
        if trial == self._trials.first[-1]:
            self._measurer.find_pace(reply)

    def _require_valid(self, trial: Trial, values: Values) -> None:
        """A solution is not to blame for inputs on which the reference fails too."""
        try:
            with self._worker.paused():
                self._case.answer(trial, values)
        except ReferenceFault as fault:
            if not fault.is_out_of_memory:
                raise

    def _learn_answers(self) -> None:
        """The reference's runs are also its samples. One after a pause can take 1 ms longer."""
        if not self._case.is_timed:
            with self._worker.paused():
                for trial in self._trials.due(self._gpu):
                    self._case.learn(trial)

    def _capture_and_measure(self, mode: Mode) -> None:
        self._staged = None
        if self._pass != "forward":
            self._measurer.note_eager_work()
        try:
            self._capture_error = self._worker.ask("capture").capture_error
            self._measurer.is_captured = self._capture_error is None
            self._measurer.measure(mode)
        except Failure as failure:
            suspect = ("mismatch", "stale_output", "crashed", "exception", "cuda_fault")
            is_lighter = self._pass != "forward" and failure.reason == "cached_result"
            if failure.reason not in suspect and not is_lighter:
                raise
            raise CaptureSuspected(failure, self._staged) from None

    def _stage_audit(self, mode: Mode, attempt: int) -> Callable[[], None]:
        trial = self._trials.audit(mode, attempt)
        where = "a timed run()" if trial.base else "a timed setup() and run()"
        if self._measurer.is_replayed(mode):
            where = "a graph replay"
        return partial(self._verify, trial, self._stage(trial), where)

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
        self._check_inputs(values)
        results = {name: tensor[:draws] for name, tensor in self._slots.results.items()}
        comparisons = case.compare(answer, trial, values, results)
        if any(c.fault for c in comparisons if c.name in answer.budgets):
            with self._worker.paused():
                answer = case.with_worst_budgets(answer, trial.scale)
            comparisons = case.compare(answer, trial, values, results)
        if any(c.fault for c in comparisons if c.name in case.gradients):
            with self._worker.paused():
                comparisons = case.excuse_cancelling(answer, trial, results, comparisons)
                comparisons = case.excuse_kinks(answer, trial, values, results, comparisons)
        self._checked.append(trial)
        fault = next((c.fault for c in comparisons if c.fault), None)
        if trial.scale == 1 or fault:
            self._comparisons += comparisons
            self._keep_worst(answer, comparisons)
        if not fault:
            return
        wrong = next(c.name for c in comparisons if c.fault)
        if wrong in case.gradients:
            source = wrong.removeprefix("grad_")
            state = "wrong" if results[wrong].any() else "missing or all zeros"
            fault = f"the gradient of the input {source} is {state}. {fault}"
            fault += self._advice_on_outputs()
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

    def _check_inputs(self, values: Values) -> None:
        for name, live in self._slots.live.items():
            if self._definition.inputs[name].in_place or same_bits(live, values[name]):
                continue
            if name not in self._case.cotangents or self._measurer.is_captured:
                raise Failure(
                    "input_modified",
                    f"it changed its input {name}, which is not declared `in_place`",
                )
            # Replays follow each other with nothing put back.
            self._capture_error = self._capture_error or "CotangentOverwritten"

    def _advice_on_outputs(self) -> str:
        outputs = differentiable(self._definition.outputs)
        targets = [name for name in outputs if name not in self._case.gradients]
        if len(targets) < 2:
            return ""
        return (
            f". Gradients are owed through each of {', '.join(targets)}. If the solution detaches "
            'one or ignores its cotangent, the definition must give it `"differentiable": false`'
        )

    def _keep_worst(self, answer: Answer, comparisons: list[Comparison]) -> None:
        for comparison in (c for c in comparisons if c.name in answer.budgets):
            figures = (comparison.max_absolute_error, *answer.budgets[comparison.name])
            worst = self._errors.setdefault(comparison.name, {})
            for key, figure in zip(("err", "budget", "scale"), figures, strict=True):
                worst[key] = max(figure, worst.get(key, 0))

    def _least_cost(self) -> dict[str, int]:
        flops, moved = zip(*self._costs, strict=True)
        counts = {"flops": flops, "bytes": moved}
        return {key: min(found) for key, found in counts.items() if None not in found}

    def _check_against_hardware(self) -> None:
        cost = self._least_cost()
        first_output = next(iter(self._definition.outputs.values()), None)
        written = bytes_of(first_output, self._case.axes) if first_output else 0
        # A gradient can be its cotangent, which takes no work at all.
        written = 0 if self._case.gradients else written
        moved = max(written, cost.get("bytes", 0))
        least_ms = self._gpu.least_ms(cost.get("flops", 0), moved) if self._gpu else 1e-5
        warm_ms = self._measurer.times["kernel_ms"]
        replayed_ms = least_cold_ms(warm_ms) if self._measurer.is_captured else 0
        is_same_work = len(set(self._costs)) == 1 and not self._definition.draws
        for mode, milliseconds in self._measurer.times.items():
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
                    f"its {mode} is {milliseconds:.3g}, yet a warm call takes {warm_ms:.3g} ms",
                )

    def _performance(self) -> dict[str, Any]:
        times, status = self._measurer.times, self._worker.cupti_status
        measurements = self._measurer.measurements
        memory = {}
        if self._gpu and self._settings.backward:
            memory["peak_memory_bytes"] = self._worker.ask("weigh").peak_bytes
        if not self._gpu:
            kernel_status = "host_clock"
        else:
            kernel_status = f"fallback_eager:{self._capture_error}" if self._capture_error else "ok"
        if times.get("kernel_gpu_ms") == 0:
            # An empty workload launches nothing, so only the host's clock has anything to say.
            status = "cupti_no_samples"
            del times["kernel_gpu_ms"], measurements["kernel_gpu_ms"]
        reference = {} if self._pass == "autograd" else self._beside_reference()
        return {
            **times,
            **reference,
            **memory,
            "kernel_ms_status": kernel_status,
            "kernel_gpu_ms_status": status,
            "measurements": measurements,
            **({"kernels": self._measurer.kernels} if status == "ok" else {}),
        }

    def _beside_reference(self) -> dict[str, Any]:
        times, measurements = self._measurer.times, self._measurer.measurements
        with nullcontext() if self._case.is_timed else self._worker.paused():
            reference, how = self._case.measure(self._trials.first[0])
        measurements |= how
        if not times["latency_ms"]:
            times["latency_ms"] = times["e2e_ms"]
            measurements["latency_ms"] = measurements["e2e_ms"]
        own_ms = times["latency_ms"]
        speedup = reference["reference_latency_ms"] / own_ms if own_ms else 0
        return {**reference, "speedup_factor": speedup, **self._least_cost()}
