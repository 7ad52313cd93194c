"""The one way to evaluate: the command line, Python, the service and Ray all come through here."""

import os
import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from fibench.check.tolerance import unused_parts
from fibench.dataset import Dataset
from fibench.dataset.dataset import PRIVATE
from fibench.dataset.query import SolutionLike, WorkloadLike
from fibench.errors import needing_extra
from fibench.evaluation.config import settings_from
from fibench.evaluation.devices import scheduler
from fibench.evaluation.devices.local import (
    DevicesLike,
    Host,
    JudgeHandle,
    device_names,
    local_judges,
)
from fibench.evaluation.devices.pool import Device, DevicePool
from fibench.evaluation.job import plan
from fibench.evaluation.messages import Job, JudgeOptions, Skip
from fibench.evaluation.resume import already_evaluated
from fibench.sandbox.forkserver import ForkServer
from fibench.sandbox.policy import PathsLike, existing_paths
from fibench.schema import Definition, Environment, Settings, Status, Trace

DatasetLike = str | os.PathLike[str] | Dataset


class Results(list[Trace]):
    """The traces of one `evaluate` call, and what it could not evaluate."""

    def __init__(self, seed: int, total: int, skipped: list[Skip]) -> None:
        super().__init__()
        self.seed, self.total, self.skipped = seed, total, skipped
        self.resumed = 0
        """How many of the traces are earlier results, taken over by `resume`."""

    @property
    def has_gaps(self) -> bool:
        """A fault left something out, or a solution ran on only some of its workloads."""
        ran = {trace.solution for trace in self}
        return any(skip.is_fault or skip.solution in ran for skip in self.skipped)

    @property
    def passed(self) -> bool:
        """Something was evaluated, all of it passed, and there are no gaps."""
        all_passed = all(t.evaluation and t.evaluation.status is Status.PASSED for t in self)
        return bool(self) and all_passed and not self.has_gaps


@dataclass(frozen=True)
class Stream:
    job: Job
    resumed: list[Trace]
    """Earlier results that are up to date, and so are not evaluated again."""
    outcomes: Generator[Trace | Skip]
    """The others, as they finish. Closing it ends the job."""
    is_sharded: bool
    """Several devices work on the job, so the outcomes come in no fixed order."""


class Evaluator:
    """Keeps torch imported and a worker waiting, so that each `evaluate` starts at once.

    `device` is "cpu" or "cuda:N", several of them, or "all"; the default is the first GPU, or else
    the CPU. With `ray`, the devices are those of the cluster at that address. Threads may share an
    evaluator, and each device serves one of them at a time.
    """

    def __init__(
        self,
        dataset: DatasetLike = ".",
        device: DevicesLike = None,
        *,
        ray: str | None = None,
        allow_read: PathsLike = (),
        hidden: Iterable[str | os.PathLike[str]] = (),
        must_confine: bool = False,
        on_notice: Callable[[str], None] = warnings.warn,
        stays_open: bool = True,
        server: ForkServer | None = None,
    ) -> None:
        """Solutions can read `allow_read` besides installed software, and never `hidden`.

        With `must_confine`, no host that cannot confine them is used. Without `stays_open`,
        nothing starts ahead of need.
        """
        names = device_names(device)
        self.dataset = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
        self._on_notice, self._stays_open = on_notice, stays_open
        private = (self.dataset.root / name for name in PRIVATE)
        paths = [os.path.abspath(path) for path in (*private, *hidden)]
        readable = existing_paths(allow_read)
        options = JudgeOptions(allow_read=readable, hidden=paths, must_confine=must_confine)
        with ExitStack() as stack:
            self._pool = DevicePool(_judges(stack, names, ray, server), options, on_notice)
            stack.callback(self._pool.close)
            if stays_open:
                self._pool.start()
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()
        self._report_problems()

    @property
    def environment(self) -> Environment:
        """The hardware and the libraries. It waits for the evaluator to be ready."""
        self._pool.start()
        return self._pool.environment()

    @property
    def devices(self) -> list[Device]:
        """Those that have been started, and whether each is fit for work. It does not wait."""
        return self._pool.devices()

    def evaluate(
        self,
        definition: str | Definition,
        solutions: Iterable[SolutionLike] | None = None,
        workloads: Iterable[WorkloadLike] | None = None,
        *,
        on_progress: Callable[[Results], None] = lambda _: None,
        **options: Any,
    ) -> Results:
        """Evaluates each solution on each workload. It takes the keywords of `stream`."""
        stream = self.stream(definition, solutions, workloads, **options)
        job = stream.job
        results = Results(job.seed, len(job.solutions) * len(job.workloads), [])
        results += stream.resumed
        results.resumed = len(results)
        on_progress(results)
        with closing(stream.outcomes):
            for outcome in stream.outcomes:
                if isinstance(outcome, Skip):
                    results.skipped.append(outcome)
                else:
                    results.append(outcome)
                on_progress(results)
        if stream.is_sharded:
            _put_in_order(results, job)
        return results

    def stream(
        self,
        definition: str | Definition,
        solutions: Iterable[SolutionLike] | None = None,
        workloads: Iterable[WorkloadLike] | None = None,
        *,
        seed: int | None = None,
        config: str | os.PathLike[str] | None = None,
        resume: bool = False,
        save: bool = True,
        should_stop: Callable[[], bool] = lambda: False,
        spread: bool = True,
        **settings: Any,
    ) -> Stream:
        """Plans a job, which runs as its outcomes are read. Each trace is appended as it finishes.

        Solutions are names, paths or records, and workloads are uuid prefixes, "axis=value"
        filters or records; both default to all. `settings` are the fields of `Settings` and of
        `Tolerance`, such as `timeout=60` or `rtol=0.02`. `should_stop` is asked several times a
        second, and ends the call with what has finished. Without `spread`, one device does it all.
        """
        flags: Settings = settings_from(settings, "settings")
        try:
            if isinstance(definition, str):
                definition = self.dataset.definition(definition)
            config_path = None if config is None else Path(config)
            job, skips = plan(
                self.dataset, definition, solutions, workloads, flags, config_path, seed
            )
        finally:
            self._report_problems()
        for notice in unused_parts(job.definition, job.settings.tolerance):
            self._on_notice(notice)
        resumed, shards = [], []
        if job.solutions and job.workloads:
            uses_triton = self._stays_open or any(s.imports("triton") for s in job.solutions)
            self._pool.start(with_triton=uses_triton)
            environment = self._pool.environment()
            if resume:
                resumed = already_evaluated(
                    self.dataset,
                    definition,
                    job,
                    environment,
                    same_seed=seed is not None,
                    on_notice=self._on_notice,
                )
                self._report_problems()
                job.done = {(str(trace.solution), trace.workload.uuid) for trace in resumed}
            shards = scheduler.shards(job, self._pool.count() if spread else 1)
        outcomes = self._run(job, shards, skips, should_stop, save=save)
        return Stream(job, resumed, outcomes, is_sharded=len(shards) > 1)

    def _run(
        self,
        job: Job,
        shards: list[Job],
        skips: list[Skip],
        should_stop: Callable[[], bool],
        *,
        save: bool,
    ) -> Generator[Trace | Skip]:
        yield from skips
        by_name = {solution.name: solution for solution in job.solutions}
        outcomes = scheduler.run(self._pool, shards, should_stop, stays_open=self._stays_open)
        with closing(outcomes):
            for outcome in outcomes:
                self._pool.flush_notices()
                if isinstance(outcome, str):
                    self._on_notice(outcome)
                    continue
                if save and isinstance(outcome, Trace):
                    self.dataset.append(outcome, job.definition, by_name[str(outcome.solution)])
                yield outcome
        self._pool.flush_notices()

    def _report_problems(self) -> None:
        for problem in self.dataset.new_problems():
            self._on_notice(problem)


def _judges(
    stack: ExitStack, names: list[str], ray: str | None, server: ForkServer | None
) -> Callable[[], list[JudgeHandle]]:
    if ray is None:
        return local_judges(names, stack.enter_context(closing(Host(server)))).copy
    if server:
        server.close()
    with needing_extra("ray"):
        from fibench.evaluation.devices.ray import Cluster
    return stack.enter_context(closing(Cluster(ray, names))).judges


def _put_in_order(results: Results, job: Job) -> None:
    """As if one device had done it all."""
    solutions = {solution.name: index for index, solution in enumerate(job.solutions)}
    workloads = {workload.uuid: index for index, workload in enumerate(job.workloads)}
    results[results.resumed :] = sorted(
        results[results.resumed :],
        key=lambda trace: (solutions[str(trace.solution)], workloads[trace.workload.uuid]),
    )
    merged: dict[object, Skip] = {}
    for skip in results.skipped:
        key = (skip.solution, skip.cause) if skip.solution else id(skip)
        earlier = merged[key].workloads if key in merged else []
        merged[key] = replace(skip, workloads=earlier + skip.workloads)
    results.skipped = list(merged.values())


def evaluate(
    definition: str | Definition,
    solutions: Iterable[SolutionLike] | None = None,
    workloads: Iterable[WorkloadLike] | None = None,
    *,
    dataset: DatasetLike = ".",
    device: DevicesLike = None,
    ray: str | None = None,
    allow_read: PathsLike = (),
    **options: Any,
) -> Results:
    """`Evaluator.evaluate`, on an evaluator of its own."""
    with Evaluator(dataset, device, ray=ray, allow_read=allow_read, stays_open=False) as evaluator:
        return evaluator.evaluate(definition, solutions, workloads, **options)
