"""The dataset's definitions and workloads, read again only when their files change."""

import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

from fibench.dataset import Dataset
from fibench.dataset.index import stamp
from fibench.errors import FibenchError
from fibench.schema import Definition, Solution, Workload
from fibench.serve.bodies import Refusal

_FRESH_S = 1.0


class Shelf:
    def __init__(self, root: Path, on_notice: Callable[[str], None]) -> None:
        self._dataset, self._on_notice = Dataset(root), on_notice
        self._lock = threading.RLock()
        self._checked_at = -math.inf
        self._stamps: object = None
        self._definitions: dict[str, Definition] = {}
        self._workloads: dict[str, list[Workload]] = {}

    def definitions(self) -> dict[str, Definition]:
        with self._lock:
            if time.monotonic() > self._checked_at + _FRESH_S:
                stamps = folder_stamps(self._dataset, "definitions", "workloads")
                if stamps != self._stamps:
                    self._dataset.refresh()
                    self._definitions = {one.name: one for one in self._dataset.definitions()}
                    self._stamps, self._workloads = stamps, {}
                    self._tell_problems()
                self._checked_at = time.monotonic()
            return self._definitions

    def definition(self, name: str, status: int = 404) -> Definition:
        definitions = self.definitions()
        if name not in definitions:
            hint = self._dataset.why_absent(name[:240], Definition)
            raise Refusal(status, f"Definition not found: {name}{hint}")
        return definitions[name]

    def workloads(self, definition: str) -> list[Workload]:
        with self._lock:
            self.definition(definition)
            if definition not in self._workloads:
                self._workloads[definition] = self._dataset.workloads(definition)
                self._tell_problems()
            return self._workloads[definition]

    def solution(self, name: str) -> Solution:
        try:
            return self._dataset.solution(name[:240])
        except FibenchError:
            hint = self._dataset.why_absent(name[:240], Solution)
            raise Refusal(404, f"Solution not found: {name}{hint}") from None

    def _tell_problems(self) -> None:
        for problem in self._dataset.new_problems():
            self._on_notice(problem)


def folder_stamps(dataset: Dataset, *folders: str) -> object:
    return [(path, stamp(path)) for folder in folders for path in dataset.files(folder)]
