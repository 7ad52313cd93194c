"""From names, or from a sweep's axes, to the solutions and workloads to run."""

import os
import re
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fibench.dataset import Dataset
from fibench.dataset.query import SolutionLike, WorkloadLike
from fibench.errors import FibenchError
from fibench.evaluation.config import settings_from
from fibench.evaluation.job import plan
from fibench.evaluation.messages import Job
from fibench.profiling.session import Session, Setback
from fibench.sandbox.confinement import confinement_gap
from fibench.sandbox.policy import PathsLike, existing_paths
from fibench.schema import Definition, Solution, Workload
from fibench.sweep.grid import Grid
from fibench.sweep.results import group_by
from fibench.sweep.saving import temporary_blobs
from fibench.sweep.target import SweepTarget, Variant
from fibench.sweep.values import ValuesLike
from fibench.sweep.workloads import GeneratedWorkload


@dataclass(frozen=True)
class Request:
    """What `profile` and `sanitize` both take."""

    definition: str | Definition
    solutions: Iterable[SolutionLike] | None = None
    workloads: Iterable[WorkloadLike] | None = None
    axes: Mapping[str, ValuesLike] | None = None
    dataset: str | os.PathLike[str] | Dataset = "."
    device: str | None = None
    timeout: float | None = None
    allow_read: PathsLike = ()
    on_notice: Callable[[str], None] = warnings.warn

    def session(self, job: Job, solution: Solution, *tool: Any, **options: Any) -> Session:
        return Session(job, solution, *tool, allow_read=existing_paths(self.allow_read), **options)

    def jobs(self, setbacks: list[Setback]) -> Generator[Job]:
        """One for each definition that the axes span. Invalid workloads go to `setbacks`."""
        if self.device and not re.fullmatch(r"cuda(:\d+)?", self.device):
            raise FibenchError(f"the device is a GPU, such as cuda:0, and not {self.device!r}")
        if self.axes and self.workloads is not None:
            raise FibenchError("give workloads or axes, not both")
        settings = settings_from({"timeout": self.timeout}, "settings")
        dataset = self.dataset if isinstance(self.dataset, Dataset) else Dataset(self.dataset)
        target = SweepTarget(dataset, self.definition, None, self.solutions)
        for notice in filter(None, [confinement_gap(), *dataset.new_problems()]):
            self.on_notice(str(notice))
        for variant, made in self._variants(target).items():
            blobs = {path: data for _, own in made for path, data in own.items()}
            swept: list[Workload] = [workload for workload, _ in made]
            solutions = variant.solutions.values()
            with temporary_blobs(dataset.root, blobs):
                chosen = swept or self.workloads
                job, skips = plan(dataset, variant.definition, solutions, chosen, settings, None, 0)
                setbacks += [
                    Setback(solution.name, skip.workloads, skip.cause, is_fault=True)
                    for solution in solutions
                    for skip in skips
                ]
                if job.workloads:
                    yield job

    def _variants(self, target: SweepTarget) -> dict[Variant, list[GeneratedWorkload]]:
        if not self.axes:
            return {target.variant({}): []}
        cases, left_out = Grid(target, self.axes).cases()
        if left_out:
            self.on_notice(f"{len(left_out)} cases are left out: {left_out[0].cause}")
        groups = group_by(cases, lambda case: case.variant)
        return {variant: [case.generate() for case in own] for variant, own in groups.items()}
