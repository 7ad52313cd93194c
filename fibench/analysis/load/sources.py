"""Where traces are read from, and what the files beside them say about them."""

import os
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from fibench.catalog.state import DatasetState
from fibench.dataset import Dataset, Problem
from fibench.dataset.dataset import is_dataset
from fibench.dataset.problems import summarize
from fibench.errors import FibenchError
from fibench.schema import Definition, Solution

Location = Dataset | str | os.PathLike[str]


class BadLineWarning(UserWarning):
    """A line or file could not be read. The rest were."""


class TraceSource:
    """A dataset, a folder of JSONL files or one such file. Only a dataset knows its solutions."""

    def __init__(self, location: Location) -> None:
        self.dataset = location if isinstance(location, Dataset) else None
        self.path = location.root if isinstance(location, Dataset) else Path(location).expanduser()
        if not self.dataset and not self.path.is_file():
            if not self.path.exists() and self.path.suffix == ".jsonl":
                raise FibenchError(f"there is no file {self.path}")
            if is_dataset(self.path) or not any(self.path.rglob("*.jsonl")):
                self.dataset = Dataset(self.path)
        self.problems = self.dataset.problems if self.dataset else []

    @cached_property
    def files(self) -> list[Path]:
        if self.dataset:
            return self.dataset.files("traces")
        return [self.path] if self.path.is_file() else jsonl_files(self.path)

    @cached_property
    def solutions(self) -> dict[str, Solution]:
        return {one.name: one for one in (self.dataset.solutions() if self.dataset else ())}

    @cached_property
    def definitions(self) -> dict[str, Definition]:
        return {one.name: one for one in (self.dataset.definitions() if self.dataset else ())}

    @cached_property
    def state(self) -> DatasetState:
        state = DatasetState(self.definitions.values(), self.solutions.values())
        return state.read_workloads(self.dataset) if self.dataset else state

    def report(self, problem: Problem) -> None:
        (self.dataset.report if self.dataset else self.problems.append)(problem)


def jsonl_files(folder: Path) -> list[Path]:
    """The JSONL files at any depth, without hidden ones."""
    return [p for p in sorted(folder.rglob("*.jsonl")) if "/." not in f"/{p.relative_to(folder)}"]


def warn_of(problems: Sequence[Problem]) -> None:
    """Tells the caller of a public function what could not be read."""
    for message in summarize(problem for problem in problems if problem.severity == "error"):
        warnings.warn(message, BadLineWarning, stacklevel=3)
