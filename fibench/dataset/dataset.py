"""A folder in FlashInfer Trace layout, read lazily."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote
from uuid import UUID

from fibench.dataset.folder import RecordFolder
from fibench.dataset.index import UNNAMED, names_in_path, walk
from fibench.dataset.locks import locked
from fibench.dataset.problems import Problem, summarize
from fibench.dataset.reading import Located
from fibench.dataset.writing import append_lines, file_name
from fibench.errors import FibenchError, did_you_mean
from fibench.schema import Definition, Solution, Trace, Workload
from fibench.schema.workload import CallCount

FOLDERS = ("definitions", "solutions", "workloads", "traces")
STATE_FOLDER = ".fibench"
"""Where `fibench serve` keeps its tasks."""
PRIVATE = (*FOLDERS, "blob", "calls", "profiles", STATE_FOLDER, ".env", ".git")
"""No solution may read these, even if the dataset lies in a folder that it may read."""

T = TypeVar("T")
Named = TypeVar("Named", bound=Definition | Solution)


def is_dataset(path: Path) -> bool:
    return any((path / folder).is_dir() for folder in FOLDERS)


def blob_path(definition: Definition, identity: UUID) -> str:
    """Where the tensors of a generated or captured workload go, within a dataset."""
    op_type, name = file_name(definition.op_type), file_name(definition.name)
    return f"blob/workloads/{op_type}/{name}/{name[:200]}_{identity.hex}.safetensors"


class Dataset:
    """Reads and writes a dataset. A bad file or line goes to `problems`, and hides no other."""

    def __init__(self, root: str | os.PathLike[str] = ".") -> None:
        self.root = Path(root).expanduser()
        self.problems: list[Problem] = []
        self._reported: set[Problem] = set()
        self._told = 0
        self._folders: dict[str, RecordFolder[Any]] = {
            "definitions": RecordFolder(self.root / "definitions", Definition, ".json"),
            "solutions": RecordFolder(self.root / "solutions", Solution, ".json"),
            "workloads": RecordFolder(self.root / "workloads", Trace, ".jsonl"),
            "traces": RecordFolder(self.root / "traces", Trace, ".jsonl"),
            "calls": RecordFolder(self.root / "calls", CallCount, ".jsonl"),
        }
        if not self.root.is_dir():
            siblings = (str(path) for path in self.root.parent.glob("*") if path.is_dir())
            hint = did_you_mean(str(self.root), siblings, cutoff=0.8)
            raise FibenchError(f"there is no dataset folder at {self.root}{hint}")
        if not is_dataset(self.root):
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
                self._reported |= {problem, problem.as_warning()}
                self.problems.append(problem)

    def new_problems(self) -> list[str]:
        """A line for each cause among the problems that were found since the last call."""
        new = self.problems[self._told :]
        self._told += len(new)
        return summarize(new)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the dataset for a check followed by a write. Lookups then see every new file."""
        with locked(self.root):
            self.refresh()
            yield

    def refresh(self) -> None:
        """Makes the next lookup see every new file, even amid many lookups in a large dataset."""
        for folder in self._folders.values():
            folder.index.expire()

    def files(self, folder: str) -> list[Path]:
        """The record files at any depth. Data files with another suffix are reported."""
        return list(self._readable(self._folders[folder].files()))

    def records(self, folder: str, name: str | None = None) -> Iterator[Located[Any]]:
        """All of a folder's records, or at least those that have or refer to `name`."""
        return self._readable(self._folders[folder].read(name))

    def definitions(self) -> list[Definition]:
        return [filed.record for filed in self.filed_definitions()]

    def definition(self, name: str) -> Definition:
        return self.find(name, Definition)

    def solutions(self, definition: str | None = None) -> list[Solution]:
        found = self._of_definition(definition, self.filed_solutions(definition))
        return [filed.record for filed in found]

    def solution(self, name: str) -> Solution:
        return self.find(name, Solution)

    def find(self, name: str, *kinds: type[Named]) -> Named:
        """The record with this name. If there is none, the error gives the likely cause."""
        for is_retry, kind in product((False, True), kinds):
            if is_retry:
                self.refresh()
            items = list(self._folder_of(kind).read(name))
            if any(isinstance(item, Located) and item.record.name == name for item in items):
                found: dict[str, Located[Named]] = self._first_of_each_name(self._readable(items))
                return found[name].record
        nouns = " or ".join(kind.__name__.lower() for kind in kinds)
        hint = self.why_absent(name, *kinds)
        raise FibenchError(f"{self.root.absolute()} has no {nouns} named {name!r}{hint}")

    def why_absent(self, name: str, *kinds: type[Named]) -> str:
        """Ends a message that `name` was not found, with a broken file or a similar name."""
        names, unread = set[str](), list[Problem]()
        for folder in map(self._folder_of, kinds):
            items = list(folder.read(name))
            names.update(item.record.name for item in items if isinstance(item, Located))
            if name in names:
                return ""
            for problem in (item for item in items if isinstance(item, Problem)):
                if problem.severity == "error" or problem.path.stem == name:
                    return f"; the likely cause is {problem}"
            unread += (item for item in folder.read(UNNAMED) if isinstance(item, Problem))
            names |= {unquote(Path(path).stem) for path in walk(folder.path)} - {name}
        errors = [problem for problem in unread if problem.severity == "error"]
        cause = f"; it may be in a file that cannot be read: {errors[0]}" if errors else ""
        return did_you_mean(name, names) + cause

    def workloads(self, definition: str) -> list[Workload]:
        """The definition's workloads under workloads/. If it has none, those in its traces."""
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

    def unfiled_workloads(self, definition: str) -> list[Workload]:
        """Those that only its traces have. The first one under workloads/ would hide them."""
        return [] if any(self.filed_traces("workloads", definition)) else self.workloads(definition)

    def traces(self, definition: str | None = None) -> Iterator[Trace]:
        """The results, in the order of their files and lines."""
        for filed in self.filed_traces("traces", definition):
            if filed.record.evaluation:
                yield filed.record

    def failed_solutions(self, definition: str) -> set[str]:
        """The hashes of the solutions that have ever failed. It does not parse the passes."""
        traces = self._folders["traces"].mentioning(definition, '"reason"')
        failures = (t.evaluation for t in traces if t.evaluation and t.evaluation.reason)
        return {one.provenance.solution_hash for one in failures if one.provenance}

    def calls(self) -> Counter[tuple[str, str]]:
        """How many traced calls each workload stands for, by definition and uuid."""
        lines: dict[tuple[str, str, str], int] = {}
        for count in (filed.record for filed in self.records("calls")):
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
        """Appends to a file beside the definition's own, whose name ends in `suffix`."""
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

    def filed_definitions(self, name: str | None = None) -> list[Located[Definition]]:
        return list(self._first_of_each_name(self.records("definitions", name)).values())

    def filed_solutions(self, name: str | None = None) -> list[Located[Solution]]:
        return list(self._first_of_each_name(self.records("solutions", name)).values())

    def filed_traces(self, folder: str, definition: str | None = None) -> Iterator[Located[Trace]]:
        """The lines under workloads/ or traces/."""
        return self._of_definition(definition, self.records(folder, definition))

    def _folder_of(self, kind: type[Named]) -> RecordFolder[Named]:
        return self._folders[f"{kind.__name__.lower()}s"]

    def _path(self, folder: str, *names: str) -> Path:
        *parents, stem = map(file_name, names)
        return self.root.joinpath(folder, *parents, stem + self._folders[folder].suffix)

    def _readable(self, items: Iterable[T | Problem]) -> Iterator[T]:
        for item in items:
            if isinstance(item, Problem):
                self.report(item)
            else:
                yield item

    def _first_of_each_name(self, records: Iterable[Located[Named]]) -> dict[str, Located[Named]]:
        found: dict[str, Located[Named]] = {}
        for filed in records:
            if (first := found.setdefault(filed.record.name, filed)) is not filed:
                message = f"is ignored, as {first.path} has the same name, {filed.record.name!r}"
                problem = Problem(filed.path, None, message)
                self.report(
                    problem.as_warning() if first.record.hash == filed.record.hash else problem
                )
        return found

    def _of_definition(
        self, name: str | None, records: Iterable[Located[Any]]
    ) -> Iterator[Located[Any]]:
        """The records of this definition. One that seems to misspell its name is reported."""
        for filed in records:
            if name is None or (named := filed.record.definition) == name:
                yield filed
            elif (
                name.casefold() in (named.casefold(), *names_in_path(filed.path))
                and not getattr(filed.record, "evaluation", None)
                and not self._is_defined(named)
                and self._is_defined(name)
            ):
                message = f"there is no definition {named!r}; did you mean {name!r}?"
                self.report(Problem(filed.path, filed.line, message))

    def _is_defined(self, name: str) -> bool:
        return any(filed.record.name == name for filed in self.filed_definitions(name))
