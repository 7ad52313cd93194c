"""Finds the solutions and workloads that a user gives by name, path or filter."""

import os
from collections.abc import Iterable
from pathlib import Path

from fibench.dataset.dataset import Dataset
from fibench.dataset.packing import MANIFEST, load_solution
from fibench.errors import FibenchError, did_you_mean
from fibench.schema import Definition, Solution, Workload

SolutionLike = str | os.PathLike[str] | Solution
WorkloadLike = str | Workload


def find_solution(dataset: Dataset, given: SolutionLike, definition: str | None) -> Solution:
    """Takes a record, a path, or the name of a filed solution."""
    if isinstance(given, Solution):
        return given
    path = Path(given)
    is_path = os.sep in str(given) or bool(path.suffix)
    if not isinstance(given, str) or (is_path and os.path.exists(given)):
        return load_solution(path, default_definition=definition)
    try:
        filed = dataset.solution(str(given))
    except FibenchError:
        if os.path.exists(given) or os.sep in given:
            return load_solution(path, default_definition=definition)
        raise
    if os.path.isdir(given) and _has_other_sources(path, filed):
        raise FibenchError(
            f"{given!r} is both a filed solution and a folder with other sources. "
            f"Write ./{given} for the folder, or `fibench submit --force {given}` first"
        )
    return filed


def _has_other_sources(folder: Path, filed: Solution) -> bool:
    """False for a folder that holds no solution, and only happens to have the same name."""
    try:
        return load_solution(folder, default_definition=filed.definition).hash != filed.hash
    except FibenchError:
        if (folder / MANIFEST).exists():
            raise
        return False


def find_solutions(
    dataset: Dataset, definition: Definition, given: Iterable[SolutionLike] | None
) -> list[Solution]:
    """The given solutions, which must implement the definition. None stands for all filed ones."""
    if given is None:
        if not (filed := dataset.solutions(definition.name)):
            raise FibenchError(f"{definition.name} has no solution; start one with `fibench new`")
        return filed
    by_name: dict[str, Solution] = {}
    for item in [given] if isinstance(given, str | os.PathLike | Solution) else given:
        solution = find_solution(dataset, item, definition.name)
        if solution.definition != definition.name:
            raise FibenchError(
                f"{solution.name} implements {solution.definition}, not {definition.name}"
            )
        if by_name.setdefault(solution.name, solution).hash != solution.hash:
            raise FibenchError(f"two different solutions are named {solution.name!r}")
    return list(by_name.values())


def find_workloads(
    dataset: Dataset, definition: Definition, given: Iterable[WorkloadLike] | None
) -> list[Workload]:
    """The given workloads, or those that each string selects. None stands for all filed ones."""
    if given is None:
        if not (filed := dataset.workloads(definition.name)):
            raise FibenchError(f"{definition.name} has no workloads, in workloads/ or in traces/")
        return filed
    items = [given] if isinstance(given, str | Workload) else list(given)
    filed = dataset.workloads(definition.name) if any(isinstance(i, str) for i in items) else []
    return select_workloads(definition, filed, items)


def select_workloads(
    definition: Definition, filed: list[Workload], items: Iterable[WorkloadLike]
) -> list[Workload]:
    chosen: dict[str, Workload] = {}
    for item in items:
        found = [item] if isinstance(item, Workload) else _select(definition, filed, item)
        if not found:
            raise FibenchError(
                f"no workload matches {item!r}; "
                f"see `fibench list workloads --definition {definition.name}`"
            )
        chosen |= {workload.uuid: workload for workload in found}
    return list(chosen.values())


def _select(definition: Definition, workloads: list[Workload], selector: str) -> list[Workload]:
    """Selects by the start of a uuid, or by axis values such as `batch_size=16,num_pages=2708`."""
    if "=" not in selector:
        exact = [workload for workload in workloads if workload.uuid == selector]
        return exact or [w for w in workloads if w.uuid.lower().startswith(selector.lower())]
    for term in selector.split(","):
        axis, _, value = (part.strip() for part in term.partition("="))
        if axis not in definition.var_axes:
            hint = did_you_mean(axis, definition.var_axes)
            raise FibenchError(f"{definition.name} has no variable axis {axis!r}{hint}")
        workloads = [workload for workload in workloads if str(workload.axes.get(axis)) == value]
    return workloads
