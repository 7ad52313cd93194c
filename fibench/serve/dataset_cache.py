"""The dataset's definitions and workloads, read again only when their files change."""

import math
import threading
import time
from collections.abc import Callable

from fibench.dataset import Dataset
from fibench.dataset.index import stamp, walk
from fibench.errors import FibenchError
from fibench.schema import Definition, Solution, Workload
from fibench.serve.models import HTTPError

_FRESH_S = 1.0


class DatasetCache:
    def __init__(self, dataset: Dataset, on_notice: Callable[[str], None]) -> None:
        self.dataset, self._on_notice, self._lock = dataset, on_notice, threading.RLock()
        self._checked_at = -math.inf
        self._stamps: object = None
        self._definitions: dict[str, Definition] = {}
        self._workloads: dict[str, list[Workload]] = {}

    def definitions(self) -> dict[str, Definition]:
        with self._lock:
            if time.monotonic() > self._checked_at + _FRESH_S:
                stamps = folder_stamps(self.dataset, "definitions", "workloads")
                if stamps != self._stamps:
                    self.dataset.refresh()
                    self._definitions = {one.name: one for one in self.dataset.definitions()}
                    self._stamps, self._workloads = stamps, {}
                    self._tell_problems()
                self._checked_at = time.monotonic()
            return self._definitions

    def definition(self, name: str, status: int = 404) -> Definition:
        if found := self.definitions().get(name):
            return found
        hint = self.dataset.why_absent(name[:240], Definition)
        raise HTTPError(status, f"Definition not found: {name}{hint}")

    def workloads(self, definition: str) -> list[Workload]:
        with self._lock:
            self.definition(definition)
            if definition not in self._workloads:
                self._workloads[definition] = self.dataset.workloads(definition)
                self._tell_problems()
            return self._workloads[definition]

    def solution(self, name: str) -> Solution:
        try:
            # No name is this long, and looking for one like it takes time.
            return self.dataset.solution(name[:241])
        except FibenchError:
            hint = self.dataset.why_absent(name[:240], Solution)
            raise HTTPError(404, f"Solution not found: {name}{hint}") from None

    def _tell_problems(self) -> None:
        for problem in self.dataset.new_problems():
            self._on_notice(problem)


def folder_stamps(dataset: Dataset, *folders: str) -> object:
    """A value that changes when any file in these folders does."""
    return [(path, stamp(path)) for folder in folders for path in walk(dataset.root / folder)]
