"""A folder in FlashInfer Trace layout, read lazily."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from fibench.dataset.reading import (
    BadRecord,
    Filed,
    Problem,
    parse_record,
    read_bytes,
    read_lines,
    read_traces,
)
from fibench.dataset.writing import append_lines, file_name
from fibench.errors import FibenchError, did_you_mean
from fibench.schema import Definition, Solution, Trace, Workload
from fibench.schema.workload import CallCount

FOLDERS = {"definitions": ".json", "solutions": ".json", "workloads": ".jsonl", "traces": ".jsonl"}
_SUFFIXES = FOLDERS | {"calls": ".jsonl"}
STATE_FOLDER = ".fibench"
"""Where `fibench serve` keeps its tasks."""
PRIVATE = ("traces", STATE_FOLDER, ".env", ".git")
"""No solution may read these. Traces hold seeds, from which it could work out its inputs."""

Named = TypeVar("Named", Definition, Solution)


class Dataset:
    """A bad file or line is added to `problems` and passed over; it hides nothing else."""

    def __init__(self, root: str | os.PathLike[str] = ".") -> None:
        self.root = Path(root).expanduser()
        self.problems: list[Problem] = []
        self._reported: set[Problem] = set()
        if not self.root.is_dir():
            siblings = (str(path) for path in self.root.parent.glob("*") if path.is_dir())
            hint = did_you_mean(str(self.root), siblings, cutoff=0.8)
            raise FibenchError(f"there is no dataset folder at {self.root}{hint}")
        if not any((self.root / folder).is_dir() for folder in FOLDERS):
            raise FibenchError(
                f"{self.root.absolute()} is not a dataset: it has no definitions/ or traces/. "
                "Name one with --dataset, or make one with `fibench init DIR`"
            )

    def __repr__(self) -> str:
        return f"Dataset({str(self.root)!r})"

    def report(self, problem: Problem) -> None:
        if problem not in self._reported:
            self._reported.add(problem)
            self.problems.append(problem)

    def files(self, folder: str) -> list[Path]:
        """The record files at any depth, without hidden ones such as notebook checkpoints."""
        found = []
        for parent, folders, names in os.walk(self.root / folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            found += [
                Path(parent, name)
                for name in names
                if name.lower().endswith(_SUFFIXES[folder]) and not name.startswith(".")
            ]
        return sorted(found)

    def definitions(self) -> list[Definition]:
        return [filed.record for filed in self.filed_definitions()]

    def definition(self, name: str) -> Definition:
        return self._one(self.filed_definitions(name), "definition", name)

    def solutions(self, definition: str | None = None) -> list[Solution]:
        records = (filed.record for filed in self.filed_solutions(definition))
        return [record for record in records if definition in (None, record.definition)]

    def solution(self, name: str) -> Solution:
        return self._one(self.filed_solutions(name), "solution", name)

    def workloads(self, definition: str) -> list[Workload]:
        """From workloads/, or else from the definition's traces."""
        for folder in ("workloads", "traces"):
            found: dict[str, Workload] = {}
            for filed in self.filed_traces(folder, definition):
                workload = filed.record.workload
                first = found.setdefault(workload.uuid, workload)
                if folder == "workloads" and first != workload:
                    message = f"another workload already has the uuid {workload.uuid}"
                    self.report(Problem(filed.path, filed.line, message))
            if found:
                break
        return list(found.values())

    def traces(self, definition: str | None = None) -> Iterator[Trace]:
        """The results, in the order of their files and lines."""
        for filed in self.filed_traces("traces", definition):
            if filed.record.evaluation:
                yield filed.record

    def calls(self) -> Counter[tuple[str, str]]:
        """How many traced calls each workload stands for, by definition and uuid."""
        lines: dict[tuple[str, str, str], int] = {}
        for count in (filed.record for filed in self.filed_calls()):
            lines[count.key] = max(count.calls, lines.get(count.key, 0))
        totals: Counter[tuple[str, str]] = Counter()
        for (definition, uuid, _), calls in lines.items():
            totals[definition, uuid] += calls
        return totals

    def append(self, trace: Trace, definition: Definition, solution: Solution) -> None:
        append_lines(self.traces_path(definition, solution.author), trace.to_json())

    def append_workloads(
        self, definition: Definition, workloads: Iterable[Workload], suffix: str
    ) -> None:
        """To a file of their own beside the definition's, which ends in `suffix`."""
        lines = (
            Trace(definition=definition.name, workload=workload, solution=None, evaluation=None)
            for workload in workloads
        )
        path = self.workloads_path(definition).with_suffix(suffix)
        append_lines(path, b"".join(line.to_json() for line in lines))

    def definition_path(self, definition: Definition) -> Path:
        return self._path("definitions", definition.op_type, definition.name)

    def solution_path(self, definition: Definition, solution: Solution) -> Path:
        names = (solution.author, definition.op_type, definition.name, solution.name)
        return self._path("solutions", *names)

    def workloads_path(self, definition: Definition) -> Path:
        return self._path("workloads", definition.op_type, definition.name)

    def traces_path(self, definition: Definition, author: str) -> Path:
        return self._path("traces", author, definition.op_type, definition.name)

    def calls_path(self, definition: Definition) -> Path:
        return self._path("calls", definition.op_type, definition.name)

    def filed_calls(self) -> Iterator[Filed[CallCount]]:
        for path in self.files("calls"):
            for item in read_lines(CallCount, path):
                if isinstance(item, Problem):
                    self.report(item)
                else:
                    yield item

    def filed_definitions(self, mentioning: str | None = None) -> list[Filed[Definition]]:
        return self._named(Definition, "definitions", mentioning)

    def filed_solutions(self, mentioning: str | None = None) -> list[Filed[Solution]]:
        return self._named(Solution, "solutions", mentioning)

    def filed_traces(self, folder: str, definition: str | None = None) -> Iterator[Filed[Trace]]:
        for path in self.files(folder):
            # Every line of the definition's own file is parsed, so that a torn one is reported.
            needle = b"" if path.stem == definition else _needle(definition)
            for item in read_traces(path, needle):
                if isinstance(item, Problem):
                    self.report(item)
                elif definition in (None, item.record.definition):
                    yield item

    def _path(self, folder: str, *names: str) -> Path:
        *parents, stem = map(file_name, names)
        return self.root.joinpath(folder, *parents, stem + _SUFFIXES[folder])

    def _named(self, kind: type[Named], folder: str, mentioning: str | None) -> list[Filed[Named]]:
        """Paths may disagree with content, so each file is searched, but few are parsed."""
        found: dict[str, Filed[Named]] = {}
        needle = _needle(mentioning)
        for path in self.files(folder):
            in_its_place = mentioning in (None, path.stem, path.parent.name)
            data = b""
            try:
                data = read_bytes(path)
                if not in_its_place and needle not in data:
                    continue
                record = parse_record(kind, data, path)
            except BadRecord as bad:
                if kind is Solution and _is_stray(bad.problem, data):
                    self.report(Problem(path, None, "is not a solution, and is ignored", "warning"))
                elif in_its_place or data:
                    self.report(bad.problem)
                continue
            first = found.setdefault(record.name, Filed(record, path))
            if first.path != path:
                message = f"is ignored, as {first.path} has the same name, {record.name!r}"
                is_copy = first.record.hash == record.hash
                self.report(Problem(path, None, message, "warning" if is_copy else "error"))
        return list(found.values())

    def _one(self, candidates: list[Filed[Named]], noun: str, name: str) -> Named:
        for filed in candidates:
            if filed.record.name == name:
                return filed.record
        for problem in self.problems:
            if problem.path.stem == name:
                raise BadRecord(problem)
        hint = did_you_mean(name, (path.stem for path in self.files(f"{noun}s")))
        raise FibenchError(f"{self.root.absolute()} has no {noun} named {name!r}{hint}")


def _needle(name: str | None) -> bytes:
    """Bytes that any JSON holding `name` contains, or none if writers may escape it."""
    is_plain = name and name.isascii() and name.isprintable() and not set(name) & set('"\\/<>&')
    return f'"{name}"'.encode() if is_plain else b""


def _is_stray(problem: Problem, data: bytes) -> bool:
    """Well-formed JSON of some other kind, as generators leave beside their solutions."""
    is_json = bool(data) and not problem.message.startswith(("not valid", "is a Git LFS"))
    return is_json and b'"sources"' not in data and b'"entry_point"' not in data
