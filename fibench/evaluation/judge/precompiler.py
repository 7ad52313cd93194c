"""Compiles solutions on spare cores, in workers that cannot reach the GPU."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fibench.build.cache import cache_folder
from fibench.evaluation.judge.workers import WorkerHandle, WorkerPool
from fibench.evaluation.messages import Job, Precompile
from fibench.evaluation.shared_buffers import bytes_needed
from fibench.failures import Failure
from fibench.sandbox.channel import Done
from fibench.schema import Environment, Solution
from fibench.schema.record import digest
from fibench.timing.device import Gpu

# Triton compiles as it is called, so inputs are made for it, and blobs are copied into its sandbox.
_LARGEST_BYTES, _LARGEST_BLOB_BYTES = 4 << 30, 16 << 20
_PROPERTIES = (
    *("name", "major", "minor", "multi_processor_count", "total_memory", "L2_cache_size"),
    *("warp_size", "shared_memory_per_block", "shared_memory_per_block_optin"),
)


class Precompiler:
    def __init__(
        self,
        pool: WorkerPool,
        job: Job,
        solutions: list[Solution],
        environment: Environment,
        gpu: Gpu | None,
    ) -> None:
        self._pool, self._job, self._environment, self._gpu = pool, job, environment, gpu
        self._running: dict[str, tuple[Solution, WorkerHandle, bool]] = {}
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
        return cache_folder(solution, self._environment) / f"precompiled-{key}"

    def _begin(self, solution: Solution, worker: WorkerHandle) -> None:
        job, gpu, triton_inputs = self._job, self._gpu, []
        for workload in [] if solution.spec.is_compiled else job.pending(solution):
            size = bytes_needed(job.definition, job.definition.axis_values(workload))
            stored = sum((job.root / path).stat().st_size for path in workload.blob_paths)
            if size < _LARGEST_BYTES and stored < _LARGEST_BLOB_BYTES:
                triton_inputs.append((size, workload))
        workloads = [workload for _, workload in sorted(triton_inputs, key=lambda pair: pair[0])]
        worker.assign(solution, job.definition, cache_folder(solution, self._environment))
        worker.reply(Done)
        request = Precompile(
            architecture=gpu.architecture if gpu else None,
            properties={name: getattr(gpu.properties, name) for name in _PROPERTIES} if gpu else {},
            workloads=workloads,
            root=worker.lend_files(job.root, {path for w in workloads for path in w.blob_paths}),
            backward=bool(job.settings.backward),
        )
        worker.allow(job.settings.timeout)
        worker.send(request)

    def _finish(self, solution: Solution, worker: WorkerHandle) -> None:
        try:
            worker.reply(Done)
        except Failure as failure:
            # Only a compiler's verdict stands. Anything else may be due to the missing GPU.
            if solution.spec.is_compiled and failure.reason in ("compile_error", "timeout"):
                self.failures[solution.name] = (failure, worker.log.take())
        if solution.name not in self.failures:
            with suppress(OSError):
                self._marker(solution).touch()
        self._pool.retire(worker)
        self._ready.append(solution)
