"""The process that owns a device: it takes jobs from the caller, and sends back each result."""

import os
import socket
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial

import psutil
import torch

from fibench.build.cache import cache_limit, remove_old_scratch
from fibench.build.toolchain import why_unavailable
from fibench.errors import FibenchError
from fibench.evaluation.arena import bytes_needed
from fibench.evaluation.case import Case
from fibench.evaluation.guard import ReferenceFault, start_watchdog
from fibench.evaluation.pool import Pool, Rehearsals
from fibench.evaluation.protocol import Job, Skip
from fibench.evaluation.reference import Allowance, Reference
from fibench.evaluation.roofline import Roofs
from fibench.evaluation.turn import Bench, Turn
from fibench.sandbox.channel import Channel, Message
from fibench.sandbox.confinement import confinement_gap
from fibench.sandbox.policy import Policy
from fibench.schema import Environment, Trace
from fibench.timing.device import Gpu, exclusive, library_versions, processor, visible_gpu
from fibench.timing.timers import clocks_for


def main(channel: Channel, options: Message, server: int) -> None:
    try:
        judge = Judge(channel, socket.socket(fileno=server), options)
        # The caller ends the judge when it hears of a fault.
        start_watchdog(lambda cause: channel.send({"fault": cause}))
        channel.send({"environment": judge.environment.to_dict(), "gap": confinement_gap()})
        while True:
            request = channel.receive()
            for outcome in judge.run(Job.model_validate(request["job"]), request["is_last"]):
                if isinstance(outcome, Trace):
                    channel.send({"trace": outcome.to_dict()})
                else:
                    channel.send({"skip": asdict(outcome)})
            channel.send({"done": True})
            judge.rest()
    except (FibenchError, OSError, torch.OutOfMemoryError) as error:
        channel.send({"fault": str(error)})


class Judge:
    def __init__(self, channel: Channel, server: socket.socket, options: Message) -> None:
        self._channel, device = channel, options["device"]
        # Each process sees one GPU, so a solution that says "cuda" gets the right one.
        visible = os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpu(device)
        has_gpu = bool(visible) and torch.cuda.is_available()
        if device and device != "cpu" and not has_gpu:
            raise FibenchError(
                f"torch cannot use {device}; see `fibench doctor`, or use --device cpu"
            )
        policy = Policy(options["allow_read"], options["hidden"])
        self._pool = Pool(server, visible if has_gpu else "", policy, options["judges"])
        self._pool.keep_spares(1)
        cache_limit()  # A mistyped limit is reported before any work is done.
        remove_old_scratch()
        torch.set_grad_enabled(False)
        self._device = torch.device("cuda" if has_gpu else "cpu")
        self._gpu = Gpu() if has_gpu else None
        self._clocks = clocks_for(self._device)
        hardware = self._gpu.properties.name if self._gpu else processor()
        self.environment = Environment(hardware=hardware, libs=library_versions(has_gpu))
        self._roofs = Roofs(self._gpu, self.environment)

    def run(self, job: Job, is_last: bool) -> Iterator[Trace | Skip]:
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
            load = partial(Reference, job, self._device, self._clocks, Allowance(free // 5))
            reference, backward = load(), load(is_backward=True) if job.settings.backward else None
        except (ReferenceFault, FibenchError) as fault:
            yield Skip(
                None, [workload.uuid for workload in job.workloads], str(fault), is_fault=True
            )
            return
        cases, arena_bytes = {}, 0
        for workload in job.workloads:
            size = bytes_needed(
                (backward or reference).definition, job.definition.axis_values(workload)
            )
            # The judge needs two copies of the inputs, besides the arena's two.
            if 2 * size > free:
                cause = f"checking it needs {size * 2e-9:.1f} GB, and {free * 1e-9:.1f} are free"
                yield Skip(None, [workload.uuid], cause, is_fault=True, is_out_of_memory=True)
            else:
                gradients = Case(backward, workload, None) if backward else None
                cases[workload.uuid] = Case(reference, workload, gradients)
                arena_bytes = max(arena_bytes, size)
        rehearsals = Rehearsals(self._pool, job, solutions, self.environment, self._gpu)
        bench = Bench(
            job,
            self.environment,
            self._gpu,
            self._pool,
            rehearsals,
            cases,
            arena_bytes,
            self._roofs,
        )
        try:
            self._pool.keep_spares(len(solutions))
            for index, solution in enumerate(rehearsals, 1):
                to_come = len(solutions) - index
                with exclusive(self._gpu.uuid, self._say_waiting) if self._gpu else nullcontext():
                    spares = to_come + (not is_last)
                    yield from Turn(bench, solution, is_last=not to_come, spares=spares).run()
        finally:
            rehearsals.close()

    def rest(self) -> None:
        """Between jobs, gives back what others may need."""
        self._pool.reap(wait=True)
        if self._gpu:
            torch.cuda.empty_cache()

    def _say_waiting(self) -> None:
        self._channel.send({"notice": "waiting for another fibench command that is using this GPU"})
