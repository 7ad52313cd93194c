"""A check of a whole dataset that runs none of its code."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from fibench.dataset.dataset import FOLDERS, Dataset
from fibench.dataset.index import DATA_FILE, walk
from fibench.dataset.problems import Problem
from fibench.dataset.submission import source_fault
from fibench.dataset.workload_check import broken_constraints, is_checkable, workload_faults
from fibench.errors import did_you_mean
from fibench.schema import Definition, Workload


def validate(dataset: Dataset) -> list[Problem]:
    """Errors keep something from being evaluated or read; warnings do not."""
    filed_definitions, filed_solutions = dataset.filed_definitions(), dataset.filed_solutions()
    definitions = {filed.record.name: filed.record for filed in filed_definitions}
    problems = [
        Problem(filed.path, None, f"the key {key!r} means nothing to fibench", "warning")
        for group in (filed_definitions, filed_solutions)
        for filed in group
        for key in filed.record.unknown_keys()
    ]
    problems += [
        Problem(filed.path, None, f"the constraint `{constraint}` is not checked", "warning")
        for filed in filed_definitions
        for constraint in filed.record.constraints
        if not is_checkable(constraint)
    ]
    problems += [
        Problem(Path(path), None, "is not a record file, and is ignored", "warning")
        for folder in FOLDERS
        for path in walk(dataset.root / folder)
        if not DATA_FILE.search(path) and not path.lower().endswith(".md")
    ]

    is_broken = any(
        one.path.is_relative_to(dataset.root / "definitions") for one in dataset.problems
    )

    @cache
    def absent(name: str) -> str | None:
        if name in definitions:
            return None
        hint = did_you_mean(name, definitions)
        return f"there is no {'readable ' * is_broken}definition {name!r}{hint}"

    for filed in filed_solutions:
        faults = [absent(filed.record.definition), source_fault(filed.record)]
        problems += [Problem(filed.path, None, fault) for fault in faults if fault]
    problems += _workload_problems(dataset, definitions, absent)
    problems += _trace_problems(dataset, definitions, {f.record.name for f in filed_solutions})
    dataset.calls()  # Reading reports each bad line.
    return sorted(dataset.problems + problems, key=lambda found: (found.path, found.line or 0))


def _workload_problems(
    dataset: Dataset, definitions: dict[str, Definition], absent: Callable[[str], str | None]
) -> Iterator[Problem]:
    seen: dict[tuple[str, str], Workload] = {}
    for filed in dataset.filed_traces("workloads"):
        trace, workload = filed.record, filed.record.workload
        if fault := absent(trace.definition):
            faults = [fault]
        elif seen.setdefault((trace.definition, workload.uuid), workload) != workload:
            faults = [f"another workload already has the uuid {workload.uuid}"]
        else:
            case = (definitions[trace.definition], workload, dataset.root)
            faults = workload_faults(*case) or broken_constraints(*case)
        if trace.evaluation:
            faults.append("is a result, which belongs under traces/")
        yield from (Problem(filed.path, filed.line, fault) for fault in faults)


def _trace_problems(
    dataset: Dataset, definitions: dict[str, Definition], solutions: set[str]
) -> Iterator[Problem]:
    seen = set()
    for filed in dataset.filed_traces("traces"):
        trace = filed.record
        if trace.solution is None:
            note = "is a workload, which belongs under workloads/"
        elif trace.definition not in definitions:
            note = f"there is no definition {trace.definition!r}"
        elif trace.solution not in solutions:
            note = f"there is no solution {trace.solution!r}"
        else:
            continue
        if (filed.path, note) not in seen:
            seen.add((filed.path, note))
            yield Problem(filed.path, filed.line, note, "warning")
