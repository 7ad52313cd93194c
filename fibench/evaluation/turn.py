"""One solution's time on the device: its workloads in order, on a worker that may be replaced."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import torch

from fibench.build.cache import cache_folder
from fibench.errors import FibenchError
from fibench.evaluation.case import Case
from fibench.evaluation.exam import CaptureSuspected, Exam, Trials
from fibench.evaluation.guard import ReferenceFault
from fibench.evaluation.pool import Pool, Rehearsals
from fibench.evaluation.protocol import Job, Pass, Skip
from fibench.evaluation.remote import RemoteWorker
from fibench.evaluation.roofline import Roofs
from fibench.failures import STATUS_OF, UNAVAILABLE, Failure
from fibench.sandbox.confinement import is_confined
from fibench.schema import (
    Conditions,
    Correctness,
    Environment,
    Evaluation,
    Performance,
    Provenance,
    Solution,
    Status,
    Trace,
)
from fibench.timing.device import Gpu
from fibench.version import __version__

_TIMEOUTS_IN_A_ROW = 2
_COOLING_S = 0.5
_SPARE_BYTES = 1 << 30
# Clocks change more slowly than this, and NVML waits while any process makes a context.
_OBSERVATION_S = 0.25
_FOUND_BY_CLOCK = ("clock_mismatch", "cached_result")
_DISTURBED = "another process is at work on the GPU, so its times cannot be checked"
# What `kernel_ms_status` names when a failure went away without the graph.
_CAPTURE_FAULTS = {
    "mismatch": "ReplayMismatch",
    "stale_output": "ReplayMismatch",
    "cached_result": "ReplaySkipsWork",
}


@dataclass
class Bench:
    """What the turns of one job share."""

    job: Job
    environment: Environment
    gpu: Gpu | None
    pool: Pool
    rehearsals: Rehearsals
    cases: dict[str, Case]
    arena_bytes: int
    roofs: Roofs


class BuildFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Turn:
    def __init__(self, bench: Bench, solution: Solution, *, is_last: bool, spares: int) -> None:
        self._bench, self._job, self._solution = bench, bench.job, solution
        self._is_last, self._spares = is_last, spares
        self._worker: RemoteWorker | None = None
        self._no_capture: dict[Pass, str] = {}
        """Why no graph is tried any more."""
        self._conditions: Conditions | None = None
        self._has_cooled, self._observed_at = False, -math.inf
        self._log = ""
        self._imports: dict[str, str] = {}
        """Those of the last worker, which a failure may have ended."""
        self._warnings: list[str] = []
        self._cases = [
            bench.cases[w.uuid] for w in self._job.pending(solution) if w.uuid in bench.cases
        ]

    def run(self) -> Iterator[Trace | Skip]:
        timeouts = 0
        try:
            for index, case in enumerate(self._cases):
                rest = self._cases[index:]
                if timeouts == _TIMEOUTS_IN_A_ROW:
                    yield self._skip(rest, f"it timed out on {timeouts} workloads in a row")
                    return
                try:
                    outcome = self._evaluate(case)
                except ReferenceFault as fault:
                    _require_working_device(self._bench.gpu, fault)
                    del self._bench.cases[case.workload.uuid]
                    case.release(for_good=True)
                    yield Skip(None, [case.workload.uuid], str(fault), True, fault.is_out_of_memory)
                    continue
                except BuildFailed as stop:
                    if stop.failure.reason == UNAVAILABLE:
                        yield self._skip(rest, str(stop.failure))
                    else:
                        log = self._take_log()
                        yield from (self._failed(case, stop.failure, log) for case in rest)
                    return
                case.release(for_good=self._is_last)
                yield outcome
                evaluation = outcome.evaluation if isinstance(outcome, Trace) else None
                timeouts = timeouts + 1 if evaluation and evaluation.status is Status.TIMEOUT else 0
                self._bench.rehearsals.advance()
        finally:
            self._retire()

    def _evaluate(self, case: Case) -> Trace | Skip:
        self._warnings, forward = [], None
        try:
            correctness, performance = self._examine(case, "forward")
            if case.backward:
                forward = performance
                _, autograd = self._examine(case, "autograd")
                forward = forward.model_copy(update={"autograd": autograd})
                of_gradients, backward = self._examine(case.backward, "backward")
                correctness = _joined(correctness, of_gradients)
                performance = forward.model_copy(update={"backward": backward})
        except Failure as failure:
            if failure.reason == UNAVAILABLE:
                raise BuildFailed(failure) from None
            log = self._take_log()
            if failure.reason in _FOUND_BY_CLOCK and self._is_disturbed():
                return Skip(self._solution.name, [case.workload.uuid], _DISTURBED, is_fault=True)
            return self._failed(case, failure, log, forward)
        return self._trace(
            case,
            status=Status.PASSED,
            log=self._take_log(),
            correctness=correctness,
            performance=performance,
            **({"warnings": list(dict.fromkeys(self._warnings))} if self._warnings else {}),
        )

    def _examine(self, case: Case, pass_: Pass) -> tuple[Correctness, Performance]:
        exam, performance = self._sit_with_room(case, pass_)
        conditions = self._conditions
        if conditions and _is_passing_throttle(conditions) and not self._has_cooled:
            self._has_cooled, self._observed_at = True, -math.inf
            time.sleep(0 if "idle" in (conditions.throttled_by or ()) else _COOLING_S)
            exam, performance = self._sit(case, pass_, 2)
            conditions = self._conditions
        assert self._worker
        if pass_ == "forward":
            performance |= self._bench.roofs.place(case, performance, self._worker.paused)
        warnings = self._warnings
        if conditions:
            performance["conditions"] = conditions
            warnings += _disturbances(conditions)
        if not case.inputs.can_change:
            warnings.append("no input can be given new values, so a stored result would pass")
        if case.is_trivial:
            warnings.append("a constant would pass this workload, so a pass says little")
        if "kernels" in performance and self._solution.spec.language in ("triton", "cuda"):
            performance["library_only"] = not self._launches_own(performance["kernels"])
        return exam.correctness(), Performance(**performance)

    def _sit_with_room(self, case: Case, pass_: Pass) -> tuple[Exam, dict[str, Any]]:
        """Neither side is out of memory for what torch keeps in the other's process."""
        try:
            return self._sit(case, pass_, 0)
        except ReferenceFault as fault:
            if not (fault.is_out_of_memory and self._bench.gpu):
                raise
        except Failure as failure:
            if not (failure.reason == "out_of_memory" and self._bench.gpu and _holds_spare()):
                raise
        self._retire()
        self._bench.pool.reap(wait=True)
        trials = Trials(case, self._job.settings, pass_, sitting=4)
        with suppress(ReferenceFault):  # The exam meets it again, if the solution gets so far.
            for trial in trials.due(self._bench.gpu):
                case.answer(trial, case.draw(trial))
            case.measure(trials.first[0])
        torch.cuda.empty_cache()
        return self._sit(case, pass_, 4)

    def _sit(self, case: Case, pass_: Pass, sitting: int) -> tuple[Exam, dict[str, Any]]:
        """An exam, and the next sitting on a new worker if the capture may have spoilt it."""
        settings, gpu = self._job.settings, self._bench.gpu
        exam = Exam(self._loaded_worker(), case, pass_, settings, gpu, sitting)
        try:
            return exam, exam.sit(self._no_capture.get(pass_), None, self._observe)
        except CaptureSuspected as suspicion:
            failure, disputed = suspicion.failure, suspicion.trial
        self._retire()
        cause = _CAPTURE_FAULTS.get(failure.reason, "CaptureCrash")
        exam = Exam(self._loaded_worker(), case, pass_, settings, gpu, sitting + 1)
        performance = exam.sit(cause, disputed, self._observe)
        self._no_capture[pass_] = cause
        self._warnings.append(f"it is timed eagerly, as it fails in a CUDA graph: {failure}")
        return exam, performance

    def _is_disturbed(self) -> bool:
        """Asked once all of the solution's processes have ended, so that it cannot be the cause."""
        gpu, pool = self._bench.gpu, self._bench.pool
        if not gpu:
            return False
        self._retire()
        pool.settle()
        others = gpu.conditions(own_processes=1 + pool.size).other_processes
        return others != 0 and gpu.is_contended()

    def _observe(self) -> None:
        gpu, now = self._bench.gpu, time.monotonic()
        if gpu and now > self._observed_at + _OBSERVATION_S:
            self._conditions = gpu.conditions(own_processes=2 + self._bench.pool.size)
            self._observed_at = now

    def _loaded_worker(self) -> RemoteWorker:
        if self._worker and self._worker.is_usable:
            return self._worker
        self._retire()
        bench, solution = self._bench, self._solution
        if solution.name in bench.rehearsals.failures:
            failure, self._log = bench.rehearsals.failures[solution.name]
            raise BuildFailed(failure)
        answers = self._answers_ahead()
        while not bench.pool.peek().is_started() and next(answers, False):
            pass
        worker = self._worker = bench.pool.take()
        worker.assign(solution, self._job.definition, cache_folder(solution, bench.environment))
        bench.pool.keep_spares(self._spares)
        while not worker.is_idle() and next(answers, False):
            pass
        architecture = bench.gpu.architecture if bench.gpu else None
        if bench.gpu and torch.cuda.mem_get_info()[0] < 4 * bench.arena_bytes:
            bench.pool.reap(wait=True)
            torch.cuda.empty_cache()
        try:
            worker.load(architecture, bench.arena_bytes, self._job.settings.timeout)
        except Failure as failure:
            raise BuildFailed(failure) from None
        return worker

    def _answers_ahead(self) -> Iterator[bool]:
        """Steps of the reference's work, to do on a GPU while a worker is starting."""
        gpu = self._bench.gpu
        for case in self._cases if gpu else ():
            for trial in Trials(case, self._job.settings, "forward").due(gpu):
                try:
                    if case.learn(trial):
                        yield True
                except ReferenceFault:
                    return  # It is reported when that workload's turn comes.
            case.release(for_good=False)

    def _retire(self) -> None:
        if self._worker:
            self._log += self._worker.log.take()
            self._imports = self._worker.imports
            self._bench.pool.retire(self._worker)
            self._worker = None

    def _take_log(self) -> str:
        log, self._log = self._log + (self._worker.log.take() if self._worker else ""), ""
        return log

    def _launches_own(self, kernels: list[str]) -> bool:
        """A label, never a verdict: whether a launched kernel is named in the sources."""
        pattern = r"(?:\bdef|__global__[^;{]{0,300}?)\s{1,80}(?!__launch_bounds__)(\w+)\s*\("
        own = {n for source in self._solution.sources for n in re.findall(pattern, source.content)}
        # C++ spells a name with its length in front.
        return any(
            kernel == name or f"{len(name)}{name}" in kernel for kernel in kernels for name in own
        )

    def _skip(self, cases: list[Case], cause: str) -> Skip:
        return Skip(self._solution.name, [case.workload.uuid for case in cases], cause)

    def _failed(
        self, case: Case, failure: Failure, log: str, forward: Performance | None = None
    ) -> Trace:
        where = ""
        if forward:
            where = "in the backward pass, " if forward.autograd else "with autograd on, "
        return self._trace(
            case,
            status=STATUS_OF[failure.reason],
            log=log,
            correctness=failure.correctness,
            performance=None,
            reason=failure.reason,
            message=f"{where}{failure}",
            **({"forward": forward} if forward else {}),
        )

    def _trace(self, case: Case, **fields: Any) -> Trace:
        job = self._job
        evaluation = Evaluation(
            environment=self._bench.environment,
            timestamp=datetime.now().astimezone().isoformat(),
            provenance=Provenance(
                fibench=__version__,
                definition_hash=job.definition_hash,
                solution_hash=self._solution.hash,
                workload_hash=job.workload_hashes[case.workload.uuid],
                imports=self._worker.imports if self._worker else self._imports,
                seed=job.seed,
                settings=job.recorded_settings(),
                confined=is_confined(),
                reference_matmul_precision=torch.get_float32_matmul_precision(),
            ),
            **fields,
        )
        return Trace(
            definition=job.definition.name,
            workload=case.workload,
            solution=self._solution.name,
            evaluation=evaluation,
        )


def _joined(forward: Correctness, backward: Correctness) -> Correctness:
    """The backward pass checks the outputs too, so it has every rule. Each error is the worse."""
    first, second = forward.extra or {}, backward.extra or {}
    extra = second | {key: max(first[key], second[key]) for key in ("relative_l2_error", "trivial")}
    extra["input_scales"] = first["input_scales"] + second["input_scales"]
    for name, figures in first.get("errors", {}).items():
        extra["errors"][name] = {k: max(v, second["errors"][name][k]) for k, v in figures.items()}
    return Correctness(
        max_absolute_error=max(forward.max_absolute_error, backward.max_absolute_error),
        max_relative_error=max(forward.max_relative_error, backward.max_relative_error),
        extra=extra,
    )


def _holds_spare() -> bool:
    return torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _SPARE_BYTES


def _is_passing_throttle(conditions: Conditions) -> bool:
    """The power cap is the steady state of a busy GPU, so waiting would not help."""
    return bool(set(conditions.throttled_by or ()) - {"power_cap"})


def _disturbances(conditions: Conditions) -> list[str]:
    found = []
    if _is_passing_throttle(conditions):
        causes = ", ".join(conditions.throttled_by or ())
        found.append(f"the GPU was throttled ({causes}), so its times may be too long")
    if conditions.other_processes:
        found.append("another process was using the GPU, so its times may be too long")
    return found


def _require_working_device(gpu: Gpu | None, fault: ReferenceFault) -> None:
    try:
        if gpu:
            torch.cuda.synchronize()
    except RuntimeError:
        raise FibenchError(f"{fault}\nThat fault ended the judge's use of the GPU.") from None
