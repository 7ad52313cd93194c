"""A folder in FlashInfer Trace layout, read lazily."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, product
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from fibench.dataset.index import DATA_FILE, UNNAMED, FolderIndex, names_in_path, walk
from fibench.dataset.locks import locked
from fibench.dataset.problems import BadRecord, Problem, summarize
from fibench.dataset.reading import (
    WHOLE_FILE,
    Filed,
    mentions,
    parse_record,
    read_bytes,
    read_lines,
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

_FOLDER_OF: dict[type, str] = {Definition: "definitions", Solution: "solutions"}
_RECORD_KEYS = (b'"sources"', b'"entry_point"', b'"axes"', b'"calls"')

T = TypeVar("T")
Named = TypeVar("Named", bound=Definition | Solution)


class Dataset:
    """A bad file or line is added to `problems` and passed over; it hides nothing else."""

    def __init__(self, root: str | os.PathLike[str] = ".") -> None:
        self.root = Path(root).expanduser()
        self.problems: list[Problem] = []
        self._reported: set[Problem] = set()
        self._told = 0
        self._indexes = {name: FolderIndex(self.root / name, s) for name, s in _SUFFIXES.items()}
        if not self.root.is_dir():
            siblings = (str(path) for path in self.root.parent.glob("*") if path.is_dir())
            hint = did_you_mean(str(self.root), siblings, cutoff=0.8)
            raise FibenchError(f"there is no dataset folder at {self.root}{hint}")
        if not any((self.root / folder).is_dir() for folder in FOLDERS):
            raise FibenchError(
                f"{self.root.absolute()} is not a dataset: it has no definitions/ or traces/, "
                "in lower case. Name one with --dataset, or make one with `fibench init DIR`"
            )
        for path in sorted(self.root.glob("*/")):
            folder = f"{path.name.lower().removesuffix('s')}s"
            if folder in FOLDERS and path.name != folder and any(path.rglob("*.[jJ][sS]*")):
                self.report(Problem(path, None, f"is not read; rename it to {folder}/", "warning"))

    def __repr__(self) -> str:
        return f"Dataset({str(self.root)!r})"

    def report(self, *problems: Problem) -> None:
        for problem in problems:
            if problem not in self._reported:
                self._reported.add(problem)
                self.problems.append(problem)

    def new_problems(self) -> list[str]:
        """A line for each cause among the problems that were found since the last call."""
        new = self.problems[self._told :]
        self._told += len(new)
        return summarize(new)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds off other processes that look before they write, and sees all that they wrote."""
        with locked(self.root):
            self.refresh()
            yield

    def refresh(self) -> None:
        """Makes the next lookup see every new file, even amid many lookups in a large dataset."""
        for index in self._indexes.values():
            index.expire()

    def files(self, folder: str) -> list[Path]:
        """The record files at any depth. Data files with another suffix are reported."""
        paths = sorted(map(Path, filter(DATA_FILE.search, walk(self.root / folder))))
        return list(self._readable(_wrong_suffix(folder, path) or path for path in paths))

    def definitions(self) -> list[Definition]:
        return [filed.record for filed in self.filed_definitions()]

    def definition(self, name: str) -> Definition:
        return self.find(name, Definition)

    def solutions(self, definition: str | None = None) -> list[Solution]:
        found = self.filed_solutions(definition)
        for filed in found:
            if definition not in (None, filed.record.definition):
                self._report_misnamed(filed, str(definition))
        return [filed.record for filed in found if definition in (None, filed.record.definition)]

    def solution(self, name: str) -> Solution:
        return self.find(name, Solution)

    def find(self, name: str, *kinds: type[Named]) -> Named:
        """The record with this name. If there is none, the error gives the likely cause."""
        for is_retry, kind in product((False, True), kinds):
            if is_retry:
                self.refresh()
            found, problems = self._read_named(kind, name)
            if name in found:
                self.report(*(problem for problem in problems if _may_hold(problem.path, name)))
                return found[name].record
        nouns = " or ".join(kind.__name__.lower() for kind in kinds)
        hint = self.why_absent(name, *kinds)
        raise FibenchError(f"{self.root.absolute()} has no {nouns} named {name!r}{hint}")

    def why_absent(self, name: str, *kinds: type[Named]) -> str:
        """Ends a message that `name` was not found, with a broken file or a similar name."""
        suspects, names = [], set[str]()
        for kind in kinds:
            found, problems = self._read_named(kind, name)
            if name in found:
                return ""
            suspects += [p for p in problems if p.severity == "error" or p.path.stem == name]
            stems = (Path(path).stem for path in walk(self.root / _FOLDER_OF[kind]))
            names.update(found, (unquote(stem) for stem in stems if stem != name))
        if likely := [problem for problem in suspects if _may_hold(problem.path, name)]:
            return f"; the likely cause is {likely[0]}"
        unread = f"; it may be in a file that cannot be read: {suspects[0]}" if suspects else ""
        return did_you_mean(name, names) + unread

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
            yield from self._readable(read_lines(CallCount, path))

    def filed_definitions(self, mentioning: str | None = None) -> list[Filed[Definition]]:
        return self._named(Definition, mentioning)

    def filed_solutions(self, mentioning: str | None = None) -> list[Filed[Solution]]:
        return self._named(Solution, mentioning)

    def solution_files(self, mentioning: str) -> dict[Path, Solution]:
        """Unlike `filed_solutions`, this includes a file that an earlier one of its name hides."""
        paths = (path for path, _ in self._indexes["solutions"].find(mentioning))
        read = {path: _wrong_suffix("solutions", path) or _read(Solution, path) for path in paths}
        return {path: record for path, record in read.items() if isinstance(record, Solution)}

    def filed_traces(self, folder: str, definition: str | None = None) -> Iterator[Filed[Trace]]:
        if definition is None:
            for path in self.files(folder):
                yield from self._readable(read_lines(Trace, path))
            return
        named = dict(self._indexes[folder].find(definition))
        unnamed = dict(self._indexes[folder].find(UNNAMED))
        for path in sorted(named | unnamed):
            if problem := _wrong_suffix(folder, path):
                if _may_hold(path, definition):
                    self.report(problem)
                continue
            lines = read_lines(Trace, path, named.get(path, ()))
            if path in unnamed and named.get(path) != [WHOLE_FILE]:
                lines = chain(lines, read_lines(Trace, path, unnamed[path], definition))
            for filed in self._readable(lines):
                if filed.record.definition == definition:
                    yield filed
                elif folder == "workloads":
                    self._report_misnamed(filed, definition)

    def _path(self, folder: str, *names: str) -> Path:
        *parents, stem = map(file_name, names)
        return self.root.joinpath(folder, *parents, stem + _SUFFIXES[folder])

    def _readable(self, items: Iterable[T | Problem]) -> Iterator[T]:
        for item in items:
            if isinstance(item, Problem):
                self.report(item)
            else:
                yield item

    def _report_misnamed(self, filed: Filed[Trace] | Filed[Solution], meant: str) -> None:
        """Reports a record that is filed under `meant`, but names no existing definition."""
        named = filed.record.definition
        is_meant = meant.casefold() in (named.casefold(), *names_in_path(filed.path))
        if is_meant and not self._has_definition(named) and self._has_definition(meant):
            message = f"there is no definition {named!r}; did you mean {meant!r}?"
            self.report(Problem(filed.path, filed.line, message))

    def _has_definition(self, name: str) -> bool:
        return name in self._read_named(Definition, name)[0]

    def _named(self, kind: type[Named], name: str | None) -> list[Filed[Named]]:
        found, problems = self._read_named(kind, name)
        self.report(*(one for one in problems if name is None or _may_hold(one.path, name)))
        return list(found.values())

    def _read_named(
        self, kind: type[Named], name: str | None
    ) -> tuple[dict[str, Filed[Named]], list[Problem]]:
        """Reads the files that may hold `name`, or all of them."""
        folder = _FOLDER_OF[kind]
        if name is None:
            paths = self.files(folder)
        else:
            index = self._indexes[folder]
            paths = sorted({path for key in (name, UNNAMED) for path, _ in index.find(key)})
        found: dict[str, Filed[Named]] = {}
        problems = []
        for path in paths:
            record = _wrong_suffix(folder, path) or _read(kind, path)
            if isinstance(record, Problem):
                problems.append(record)
            elif (first := found.setdefault(record.name, Filed(record, path))).path != path:
                message = f"is ignored, as {first.path} has the same name, {record.name!r}"
                is_copy = first.record.hash == record.hash
                problems.append(Problem(path, None, message, "warning" if is_copy else "error"))
        return found, problems


def _read(kind: type[Named], path: Path) -> Named | Problem:
    data = b""
    try:
        return parse_record(kind, data := read_bytes(path), path)
    except BadRecord as bad:
        # Generators leave well-formed JSON of other kinds beside their solutions.
        is_json = data and not bad.problem.message.startswith(("not valid", "is a Git", "is not"))
        if kind is Solution and is_json and not any(key in data for key in _RECORD_KEYS[:2]):
            return Problem(path, None, "is not a solution, and is ignored", "warning")
        return bad.problem


def _wrong_suffix(folder: str, path: Path) -> Problem | None:
    """An error if the file looks like a record, and otherwise a warning."""
    suffix = _SUFFIXES[folder]
    if os.path.isdir(path):
        return Problem(path, None, "this folder cannot be read; check its permissions")
    if path.suffix.lower() == suffix:
        return None
    layout = "one record in each" if suffix == ".json" else "one record on each line"
    message = f"is not read, as {folder}/ takes only {suffix} files, with {layout}"
    start = _start_of(path)
    return Problem(
        path, None, message, "error" if any(k in start for k in _RECORD_KEYS) else "warning"
    )


def _may_hold(path: Path, name: str) -> bool:
    return name.casefold() in names_in_path(path) or mentions(_start_of(path), name)


def _start_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(1 << 20)
    return b""
