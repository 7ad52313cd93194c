"""What the judge keeps while it works through one job, and through one solution of it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fibench.build.cache import cache_folder
from fibench.evaluation.judge.conditions import GpuMonitor
from fibench.evaluation.judge.deadline import ReferenceFault
from fibench.evaluation.judge.evaluate import Attempt, History
from fibench.evaluation.judge.expected import ExpectedCache
from fibench.evaluation.judge.precompiler import Precompiler
from fibench.evaluation.judge.roofline import RooflineModel
from fibench.evaluation.judge.workers import WorkerHandle, WorkerPool
from fibench.evaluation.messages import Job, Pass
from fibench.failures import Failure
from fibench.schema import Environment, Solution
from fibench.timing.device import Gpu


@dataclass
class JobContext:
    job: Job
    environment: Environment
    gpu: Gpu | None
    pool: WorkerPool
    precompiler: Precompiler
    roofline: RooflineModel
    expected: dict[str, list[ExpectedCache]]
    """For each workload that can be run, by uuid: its forward pass, and any backward pass."""
    shared_bytes: int
    """The shared memory that the largest workload needs."""


class BuildFailed(Exception):
    """The solution cannot be loaded, so it fails on all of its workloads."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class SolutionContext:
    """Holds the solution's worker, and replaces it when a failure has ended it."""

    def __init__(self, shared: JobContext, solution: Solution, spare_workers: int) -> None:
        """`spare_workers` is how many later solutions are to have a worker started ahead."""
        self.shared, self.solution, self._spare_workers = shared, solution, spare_workers
        self.workloads = [w for w in shared.job.pending(solution) if w.uuid in shared.expected]
        self.monitor = GpuMonitor(shared.gpu, shared.pool)
        self.no_capture: dict[Pass, str] = {}
        """For each pass, why no graph is tried any more."""
        self.history: defaultdict[Pass, History] = defaultdict(History)
        self.warnings: list[str] = []
        """Those of the current workload."""
        self.imports: dict[str, str] = {}
        self._worker: WorkerHandle | None = None
        self._log = ""

    def loaded_worker(self) -> WorkerHandle:
        if self._worker and self._worker.is_usable:
            return self._worker
        self.retire_worker()
        shared, solution, pool = self.shared, self.solution, self.shared.pool
        if solution.name in shared.precompiler.failures:
            failure, self._log = shared.precompiler.failures[solution.name]
            raise BuildFailed(failure)
        steps = self._precompute_steps()
        while not pool.peek().is_started() and next(steps, False):
            pass
        worker = self._worker = pool.take()
        self.imports = worker.imports
        worker.assign(solution, shared.job.definition, cache_folder(solution, shared.environment))
        pool.keep_spares(self._spare_workers)
        while not worker.is_idle() and next(steps, False):
            pass
        if shared.gpu and torch.cuda.mem_get_info()[0] < 4 * shared.shared_bytes:
            pool.reap(wait=True)
            torch.cuda.empty_cache()
        architecture = shared.gpu.architecture if shared.gpu else None
        try:
            worker.load(architecture, shared.shared_bytes, shared.job.settings.timeout)
        except Failure as failure:
            raise BuildFailed(failure) from None
        return worker

    def retire_worker(self) -> None:
        if self._worker:
            self._log += self._worker.log.take()
            self.shared.pool.retire(self._worker)
            self._worker = None

    def take_log(self) -> str:
        """What the solution has printed since the last call."""
        log, self._log = self._log + (self._worker.log.take() if self._worker else ""), ""
        return log

    def _precompute_steps(self) -> Iterator[bool]:
        """Runs of the reference, to do on a GPU while a worker is starting."""
        for workload in self.workloads if self.shared.gpu else ():
            for expected in self.shared.expected.get(workload.uuid, [])[:1]:
                for trial in Attempt(expected, "forward", on_gpu=True).trials.usual:
                    try:
                        if expected.precompute(trial):
                            yield True
                    except ReferenceFault:
                        return  # It is reported when that workload is reached.
                expected.release(for_good=False)
