"""Workers that start, and solutions that compile, while another solution is being timed."""

import os
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from fibench.build.cache import cache_folder
from fibench.evaluation.arena import bytes_needed
from fibench.evaluation.protocol import Job, blob_paths
from fibench.evaluation.remote import RemoteWorker
from fibench.failures import Failure
from fibench.sandbox.paths import identity_of_paths
from fibench.sandbox.policy import Policy
from fibench.schema import Environment, Solution
from fibench.schema.record import digest
from fibench.timing.device import Gpu

# A CUDA context takes longer to make than a quick solution takes to evaluate.
_MOST_SPARES = 3
_BYTES_PER_COMPILER = 3 << 30
_LARGEST_REHEARSED_BYTES = 4 << 30
_LARGEST_BLOBS = 16 << 20
_PROPERTIES = (
    *("name", "major", "minor", "multi_processor_count", "total_memory", "L2_cache_size"),
    *("warp_size", "shared_memory_per_block", "shared_memory_per_block_optin"),
)


class Pool:
    """A spare worker has run no solution's code, so it can wait beside the one being timed."""

    def __init__(self, server: socket.socket, gpu: str, policy: Policy, judges: int) -> None:
        """`judges` share this host's cores and memory, this one included."""
        self._server, self._gpu, self._policy, self._judges = server, gpu, policy, judges
        self._readable = identity_of_paths(policy)
        self._spares: deque[RemoteWorker] = deque()
        self._ending: list[RemoteWorker] = []

    @property
    def size(self) -> int:
        """Workers that may hold a CUDA context, apart from the one in use."""
        return len(self._spares) + sum(worker.has_gpu for worker in self._ending)

    def room_for_compilers(self) -> int:
        cores = len(os.sched_getaffinity(0)) // self._judges
        by_memory = psutil.virtual_memory().available // self._judges // _BYTES_PER_COMPILER
        return max(1, min(cores - 3 if self._gpu else cores, by_memory))

    def drop_outdated_spares(self) -> None:
        """A worker cannot read a module that the user has added or replaced since it started."""
        before, self._readable = self._readable, identity_of_paths(self._policy)
        while self._spares and before != self._readable:
            self.retire(self._spares.pop())

    def keep_spares(self, wanted: int) -> None:
        while len(self._spares) < min(wanted, _MOST_SPARES if self._gpu else 1):
            self._spares.append(self.start())

    def start(self, *, with_gpu: bool = True) -> RemoteWorker:
        return RemoteWorker(self._server, self._gpu if with_gpu else "", self._policy)

    def peek(self) -> RemoteWorker:
        self.keep_spares(1)
        return self._spares[0]

    def take(self) -> RemoteWorker:
        self.keep_spares(1)
        return self._spares.popleft()

    def retire(self, worker: RemoteWorker) -> None:
        worker.kill()
        self._ending.append(worker)
        self.reap()

    def settle(self) -> None:
        """Waits until no worker is making or ending a CUDA context, which stalls the GPU."""
        self.reap(wait=True)
        for worker in self._spares:
            worker.wait_until_started()

    def reap(self, *, wait: bool = False) -> None:
        for worker in [worker for worker in self._ending if wait or worker.has_ended()]:
            self._ending.remove(worker)
            worker.close()


class Rehearsals:
    """Compiles solutions on spare cores, in workers that cannot reach the GPU."""

    def __init__(
        self,
        pool: Pool,
        job: Job,
        solutions: list[Solution],
        environment: Environment,
        gpu: Gpu | None,
    ) -> None:
        self._pool, self._job, self._environment, self._gpu = pool, job, environment, gpu
        self._running: dict[str, tuple[Solution, RemoteWorker, bool]] = {}
        self._waiting: deque[Solution] = deque()
        self._ready: deque[Solution] = deque()
        for solution in solutions:
            is_due = self._gains(solution, len(solutions)) and not self._marker(solution).exists()
            (self._waiting if is_due else self._ready).append(solution)
        self.failures: dict[str, tuple[Failure, str]] = {}
        """Builds that failed for good, with their logs."""
        self._most = pool.room_for_compilers()

    def __iter__(self) -> Iterator[Solution]:
        """Each solution once it is compiled, so a slow build holds up no other."""
        while self._waiting or self._running or self._ready:
            self.advance()
            # On a CPU, compilers would compete with the solution being timed.
            if self._ready and (self._gpu or not (self._running or self._waiting)):
                yield self._ready.popleft()
            else:
                time.sleep(0.005)

    def advance(self) -> None:
        for name, (solution, worker, is_begun) in list(self._running.items()):
            worker.drain()
            if not is_begun and worker.is_started():
                self._begin(solution, worker)
                self._running[name] = (solution, worker, True)
            elif is_begun and worker.is_idle():
                del self._running[name]
                self._finish(solution, worker)
        while self._waiting and len(self._running) < self._most:
            solution = self._waiting.popleft()
            self._running[solution.name] = (solution, self._pool.start(with_gpu=False), False)

    def close(self) -> None:
        while self._running:
            self._pool.retire(self._running.popitem()[1][1])

    def _gains(self, solution: Solution, among: int) -> bool:
        uses_triton = self._gpu is not None and solution.imports("triton")
        return solution.spec.is_compiled or (uses_triton and among > 1)

    def _marker(self, solution: Solution) -> Path:
        hashes = [] if solution.spec.is_compiled else sorted(self._job.workload_hashes.values())
        key = digest([hashes, self._job.settings.backward])
        return cache_folder(solution, self._environment) / f"rehearsed-{key}"

    def _begin(self, solution: Solution, worker: RemoteWorker) -> None:
        job, gpu = self._job, self._gpu
        sizes = {
            workload.uuid: bytes_needed(job.definition, job.definition.axis_values(workload))
            for workload in job.workloads
        }
        workloads = sorted(job.pending(solution), key=lambda workload: sizes[workload.uuid])
        workloads = [
            workload
            for workload in workloads
            if sizes[workload.uuid] < _LARGEST_REHEARSED_BYTES
            and sum((job.root / p).stat().st_size for p in blob_paths([workload])) < _LARGEST_BLOBS
            and not solution.spec.is_compiled
        ]
        worker.assign(solution, job.definition, cache_folder(solution, self._environment))
        worker.finish()
        worker.allow(job.settings.timeout)
        worker.begin(
            "rehearse",
            architecture=gpu and gpu.architecture,
            properties={name: getattr(gpu.properties, name) for name in _PROPERTIES} if gpu else {},
            workloads=[workload.to_dict() for workload in workloads],
            root=str(worker.lend_files(job.root, blob_paths(workloads))),
            backward=bool(job.settings.backward),
        )

    def _finish(self, solution: Solution, worker: RemoteWorker) -> None:
        try:
            worker.finish()
        except Failure as failure:
            # Only a compiler's verdict stands. Anything else may be due to the missing GPU.
            if solution.spec.is_compiled and failure.reason in ("compile_error", "timeout"):
                self.failures[solution.name] = (failure, worker.log.take())
        if solution.name not in self.failures:
            with suppress(OSError):
                self._marker(solution).touch()
        self._pool.retire(worker)
        self._ready.append(solution)
