"""The judge's loop: it takes jobs from the caller, and sends back each outcome."""

import os
import socket
from collections.abc import Iterator
from contextlib import closing, nullcontext
from typing import Any

import psutil
import torch

from fibench.build.cache import cache_limit, remove_old_scratch
from fibench.build.toolchain import why_unavailable
from fibench.errors import FibenchError
from fibench.evaluation.judge.context import JobContext, SolutionContext
from fibench.evaluation.judge.deadline import ReferenceFault, start_watchdog
from fibench.evaluation.judge.expected import ExpectedCache, MemoryBudget
from fibench.evaluation.judge.family_rules import with_fitting_rules
from fibench.evaluation.judge.precompiler import Precompiler
from fibench.evaluation.judge.reference import Reference
from fibench.evaluation.judge.roofline import RooflineModel
from fibench.evaluation.judge.solution import evaluate_solution
from fibench.evaluation.judge.workers import WorkerPool
from fibench.evaluation.messages import (
    Fault,
    Job,
    JobDone,
    JudgeOptions,
    JudgeStarted,
    Notice,
    Result,
    Skip,
)
from fibench.evaluation.shared_buffers import bytes_needed
from fibench.sandbox.channel import Channel
from fibench.sandbox.confinement import confinement_gap
from fibench.sandbox.policy import Policy
from fibench.schema import Environment, Trace
from fibench.timing.device import Gpu, exclusive, hardware_name, library_versions, visible_gpu
from fibench.timing.timers import clocks_for


def main(channel: Channel, options: dict[str, Any], server: int) -> None:
    try:
        judge = Judge(channel, socket.socket(fileno=server), JudgeOptions(**options))
        # The caller ends the judge when it hears of a fault.
        start_watchdog(lambda cause: channel.send(Fault(cause=cause)))
        channel.send(JudgeStarted(environment=judge.environment, confinement_gap=confinement_gap()))
        while True:
            for outcome in judge.run(channel.receive(Job)):
                channel.send(Result(outcome=outcome))
            channel.send(JobDone())
            judge.free_memory()
    except (FibenchError, OSError, torch.OutOfMemoryError) as error:
        channel.send(Fault(cause=str(error)))


class Judge:
    def __init__(self, channel: Channel, server: socket.socket, options: JudgeOptions) -> None:
        self._channel, device = channel, options.device
        # Each process sees one GPU, so a solution that says "cuda" gets the right one.
        visible = os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpu(device)
        has_gpu = bool(visible) and torch.cuda.is_available()
        if device and device != "cpu" and not has_gpu:
            raise FibenchError(
                f"torch cannot use {device}; see `fibench doctor`, or use --device cpu"
            )
        policy = Policy(options.allow_read, options.hidden)
        self._pool = WorkerPool(server, visible if has_gpu else "", policy, options.judges)
        self._pool.keep_spares(1)
        cache_limit()  # A mistyped limit is reported before any work is done.
        remove_old_scratch()
        torch.set_grad_enabled(False)
        self._device = torch.device("cuda" if has_gpu else "cpu")
        self._gpu = Gpu() if has_gpu else None
        self._clocks = clocks_for(self._device)
        hardware = hardware_name(self._device)
        self.environment = Environment(hardware=hardware, libs=library_versions(has_gpu))
        self._roofline = RooflineModel(self._gpu, self.environment)

    def run(self, job: Job) -> Iterator[Trace | Skip]:
        self._pool.drop_outdated_spares()
        solutions = []
        for solution in job.solutions:
            pending = [workload.uuid for workload in job.pending(solution)]
            if pending and (cause := why_unavailable(solution, has_gpu=bool(self._gpu))):
                yield Skip(solution.name, pending, cause)
            elif pending:
                solutions.append(solution)
        if not solutions:
            return
        free = torch.cuda.mem_get_info()[0] if self._gpu else psutil.virtual_memory().available
        try:
            job = with_fitting_rules(job, self._device, self._clocks)
            references = [
                Reference(job, self._device, self._clocks, is_backward=is_backward)
                for is_backward in ([False, True] if job.settings.backward else [False])
            ]
        except (ReferenceFault, FibenchError) as fault:
            yield Skip(None, [w.uuid for w in job.workloads], str(fault), is_fault=True)
            return
        expected, shared_bytes, budget = {}, 0, MemoryBudget(free // 5)
        for workload in job.workloads:
            size = bytes_needed(references[-1].definition, job.definition.axis_values(workload))
            # The judge needs two copies of the inputs, besides the two that it shares.
            if 2 * size > free:
                cause = f"checking it needs {size * 2e-9:.1f} GB, and {free * 1e-9:.1f} are free"
                yield Skip(None, [workload.uuid], cause, is_fault=True, is_out_of_memory=True)
            else:
                forward = ExpectedCache(references[0], workload, budget)
                backward = [ExpectedCache(r, workload, budget, forward) for r in references[1:]]
                expected[workload.uuid] = [forward, *backward]
                shared_bytes = max(shared_bytes, size)
        pool, environment, gpu = self._pool, self.environment, self._gpu
        with closing(Precompiler(pool, job, solutions, environment, gpu)) as precompiler:
            shared = JobContext(
                job, environment, gpu, pool, precompiler, self._roofline, expected, shared_bytes
            )
            pool.keep_spares(len(solutions))
            for index, solution in enumerate(precompiler, 1):
                to_come = len(solutions) - index
                context = SolutionContext(shared, solution, to_come + (not job.is_last))
                with exclusive(gpu.uuid, self._say_waiting) if gpu else nullcontext():
                    try:
                        yield from evaluate_solution(context, is_last=not to_come)
                    finally:
                        context.retire_worker()

    def free_memory(self) -> None:
        """Between jobs, gives back what others may need."""
        self._pool.reap(wait=True)
        if self._gpu:
            torch.cuda.empty_cache()

    def _say_waiting(self) -> None:
        self._channel.send(
            Notice(text="waiting for another fibench command that is using this GPU")
        )
