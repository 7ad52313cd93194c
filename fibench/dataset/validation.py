"""Checks a whole dataset without running any of its code."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from fibench.dataset.dataset import FOLDERS, Dataset
from fibench.dataset.index import DATA_FILE, walk
from fibench.dataset.problems import Problem
from fibench.dataset.reading import Located
from fibench.dataset.submission import source_fault
from fibench.dataset.workload_check import all_faults, is_checkable
from fibench.errors import did_you_mean
from fibench.schema import Definition, Solution, Workload


def validate(dataset: Dataset) -> list[Problem]:
    """Errors keep something from being evaluated or read; warnings do not."""
    definitions, solutions = dataset.filed_definitions(), dataset.filed_solutions()
    found = [*_errors(dataset, definitions, solutions)]
    found += (Problem(*place, "warning") for place in _warnings(dataset, definitions, solutions))
    dataset.calls()  # Reading reports each bad line.
    return sorted(dataset.problems + found, key=lambda problem: (problem.path, problem.line or 0))


def _errors(
    dataset: Dataset, definitions: list[Located[Definition]], solutions: list[Located[Solution]]
) -> Iterator[Problem]:
    by_name = {filed.record.name: filed.record for filed in definitions}
    has_broken = any(p.path.is_relative_to(dataset.root / "definitions") for p in dataset.problems)

    @cache
    def absent(name: str) -> list[str]:
        message = f"there is no {'readable ' * has_broken}definition {name!r}"
        return [] if name in by_name else [message + did_you_mean(name, by_name)]

    for filed in solutions:
        faults = [*absent(filed.record.definition), *filter(None, [source_fault(filed.record)])]
        yield from (Problem(filed.path, None, fault) for fault in faults)
    seen: dict[tuple[str, str], Workload] = {}
    for line in dataset.filed_traces("workloads"):
        name, workload = line.record.definition, line.record.workload
        if seen.setdefault((name, workload.uuid), workload) != workload:
            faults = [f"another workload already has the uuid {workload.uuid}"]
        else:
            faults = [*absent(name)] or all_faults(by_name[name], workload, dataset.root)
        if line.record.evaluation:
            faults.append("is a result, which belongs under traces/")
        yield from (Problem(line.path, line.line, fault) for fault in faults)


def _warnings(
    dataset: Dataset, definitions: list[Located[Definition]], solutions: list[Located[Solution]]
) -> Iterator[tuple[Path, int | None, str]]:
    for group in (definitions, solutions):
        for path, key in ((one.path, key) for one in group for key in one.record.unknown_keys()):
            yield path, None, f"the key {key!r} means nothing to fibench"
    for filed in definitions:
        for constraint in filed.record.constraints:
            if not is_checkable(constraint):
                yield filed.path, None, f"the constraint `{constraint}` is not checked"
    for file in (file for folder in FOLDERS for file in walk(dataset.root / folder)):
        if not DATA_FILE.search(file) and not file.lower().endswith(".md"):
            yield Path(file), None, "is not a record file, and is ignored"
    defined = {filed.record.name for filed in definitions}
    solved = {filed.record.name for filed in solutions}
    first_lines: dict[tuple[Path, str], int | None] = {}
    for line in dataset.filed_traces("traces"):
        if (trace := line.record).solution is None:
            note = "is a workload, which belongs under workloads/"
        elif trace.definition not in defined:
            note = f"there is no definition {trace.definition!r}"
        elif trace.solution not in solved:
            note = f"there is no solution {trace.solution!r}"
        else:
            continue
        first_lines.setdefault((line.path, note), line.line)
    yield from ((path, number, note) for (path, note), number in first_lines.items())
