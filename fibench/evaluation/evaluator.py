"""The one way to evaluate: the command line and the Python API both come through here."""

import os
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from fibench.dataset import Dataset
from fibench.errors import FibenchError
from fibench.evaluation.channel import Message
from fibench.evaluation.config import settings_from
from fibench.evaluation.plan import SolutionLike, WorkloadLike, already_evaluated, plan
from fibench.evaluation.processes import Child, ForkServer, describe_exit, is_readable
from fibench.evaluation.protocol import Job, Skip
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
    def passed(self) -> bool:
        """Something was evaluated, all of it passed, and nothing was left out by a fault."""
        all_passed = all(t.evaluation and t.evaluation.status is Status.PASSED for t in self)
        return bool(self) and all_passed and not any(skip.is_fault for skip in self.skipped)


class Evaluator:
    """Keeps torch imported and a worker waiting, so that each `evaluate` starts at once.

    It serves one thread at a time. `device` is "cpu" or "cuda:N"; the default is the first GPU,
    or else the CPU.
    """

    def __init__(
        self,
        dataset: DatasetLike = ".",
        device: str | None = None,
        *,
        on_notice: Callable[[str], None] = warnings.warn,
        stays_open: bool = True,
        server: ForkServer | None = None,
    ) -> None:
        """Without `stays_open`, nothing is started ahead of need."""
        self._device = None if device is None else str(device).lower()
        if self._device and not re.fullmatch(r"cpu|cuda(:\d+)?", self._device):
            raise FibenchError(f"the device is cpu or cuda:N, not {device!r}")
        self.dataset = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
        self._on_notice, self._stays_open = on_notice, stays_open
        self._judge: Child | None = None
        self._environment: Environment | None = None
        self._server = server or ForkServer()
        if stays_open:
            self._start_judge(with_triton=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop_judge()
        self._server.close()

    @property
    def environment(self) -> Environment:
        """The hardware and the libraries. It waits for the evaluator to be ready."""
        if self._environment is None:
            self._start_judge(with_triton=True)
            greeting = self._receive()
            self._environment = Environment.model_validate(greeting["environment"])
            if greeting["gap"]:
                self._on_notice(greeting["gap"])
        return self._environment

    def evaluate(
        self,
        definition: str | Definition,
        solutions: Iterable[SolutionLike] | None = None,
        workloads: Iterable[WorkloadLike] | None = None,
        *,
        seed: int | None = None,
        config: str | os.PathLike[str] | None = None,
        resume: bool = False,
        save: bool = True,
        on_progress: Callable[[Results], None] = lambda _: None,
        **settings: Any,
    ) -> Results:
        """Evaluates each solution on each workload, and appends each trace as it finishes.

        Solutions are names, paths or records, and workloads are uuid prefixes, "axis=value"
        filters or records; both default to all. `settings` are the fields of `Settings` and of
        `Tolerance`, such as `timeout=60` or `rtol=0.02`.
        """
        flags: Settings = settings_from(settings, "settings")
        known_problems = len(self.dataset.problems)
        try:
            if isinstance(definition, str):
                definition = self.dataset.definition(definition)
            config_path = None if config is None else Path(config)
            job, skips = plan(
                self.dataset, definition, solutions, workloads, flags, config_path, seed
            )
        finally:
            self._tell_problems(known_problems)
        if "def compare" in (job.definition.hooks or "") and job.settings.tolerance.is_fixed:
            self._on_notice(f"{definition.name} has a rule of its own, which takes no tolerances")
        results = Results(job.seed, len(job.solutions) * len(job.workloads), skips)
        if not results.total:
            return results
        try:
            self._start_judge(with_triton=any(s.imports("triton") for s in job.solutions))
            environment = self.environment
            if resume:
                known_problems = len(self.dataset.problems)
                results += already_evaluated(
                    self.dataset, job, environment, same_seed=seed is not None
                )
                self._tell_problems(known_problems)
                results.resumed = len(results)
                job.done = {(str(trace.solution), trace.workload.uuid) for trace in results}
            self._run(job, results, save, on_progress)
        except BaseException:
            # The judge is in the middle of a job. The next call starts a new one.
            self._stop_judge()
            raise
        return results

    def _run(
        self, job: Job, results: Results, save: bool, on_progress: Callable[[Results], None]
    ) -> None:
        assert self._judge
        solutions = {solution.name: solution for solution in job.solutions}
        request = job.model_dump(mode="json", exclude_unset=True)
        self._judge.channel.send({"job": request, "is_last": not self._stays_open})
        on_progress(results)
        while "done" not in (message := self._receive()):
            if "notice" in message:
                self._on_notice(message["notice"])
                continue
            if "skip" in message:
                results.skipped.append(Skip(**message["skip"]))
            else:
                trace = Trace.model_validate(message["trace"])
                if save:
                    self.dataset.append(trace, job.definition, solutions[str(trace.solution)])
                results.append(trace)
            on_progress(results)

    def _tell_problems(self, known: int) -> None:
        for problem in self.dataset.problems[known:]:
            self._on_notice(str(problem))

    def _start_judge(self, *, with_triton: bool) -> None:
        if self._judge is None:
            # Traces hold seeds, from which a solution could work out its inputs ahead of time.
            hidden = [
                str(self.dataset.root.absolute() / name) for name in ("traces", ".env", ".git")
            ]
            options = {
                "device": self._device,
                "hidden": hidden,
                "with_triton": with_triton and self._device != "cpu",
            }
            server = self._server.socket
            self._judge = Child(server, "judge", options, [server.fileno()])

    def _stop_judge(self) -> None:
        if self._judge:
            self._judge.abandon()
        self._judge = self._environment = None

    def _receive(self) -> Message:
        assert self._judge
        try:
            message = self._judge.channel.receive()
        except EOFError:
            is_readable(self._judge.lifeline, timeout=5)
            message = {
                "fault": f"the judge {describe_exit(self._judge.wait())}; see `fibench doctor`"
            }
        if "fault" in message:
            self._stop_judge()
            raise FibenchError(message["fault"])
        return message


def evaluate(
    definition: str | Definition,
    solutions: Iterable[SolutionLike] | None = None,
    workloads: Iterable[WorkloadLike] | None = None,
    *,
    dataset: DatasetLike = ".",
    device: str | None = None,
    **options: Any,
) -> Results:
    """`Evaluator.evaluate`, on an evaluator of its own."""
    with Evaluator(dataset, device, stays_open=False) as evaluator:
        return evaluator.evaluate(definition, solutions, workloads, **options)
