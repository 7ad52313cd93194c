"""From the names that a user gives to a job for the judge."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from fibench.catalog import with_family_rules
from fibench.dataset import Dataset
from fibench.dataset.index import Stamp, stamp
from fibench.dataset.packing import load_solution
from fibench.dataset.workload_check import broken_constraints, workload_faults, workload_hash
from fibench.errors import FibenchError, did_you_mean
from fibench.evaluation.config import check_config, config_layers
from fibench.evaluation.protocol import Job, Skip
from fibench.schema import BlobInput, Definition, Settings, Solution, Workload

SolutionLike = str | os.PathLike[str] | Solution
WorkloadLike = str | Workload

_MOST_EXAMINED = 10_000
_examined: dict[object, tuple[str | None, str]] = {}


def plan(
    dataset: Dataset,
    definition: Definition,
    solutions: Iterable[SolutionLike] | None,
    workloads: Iterable[WorkloadLike] | None,
    settings: Settings,
    config: Path | None,
    seed: int | None,
) -> tuple[Job, list[Skip]]:
    """The job, and the workloads that were left out of it because they cannot run."""
    if seed is not None and not 0 <= seed < 1 << 63:
        raise FibenchError("a seed is a whole number from 0 to 2**63 - 1")
    chosen_solutions = _solutions(dataset, definition, solutions)
    ruled = with_family_rules(definition)
    if config:
        check_config(config, dataset, definition)
    effective = effective_settings(ruled, settings, config)
    runnable, hashes, skips = [], {}, []
    for workload in _workloads(dataset, definition, workloads):
        fault, hashed = _examine(definition, workload, dataset.root)
        if fault:
            skips.append(Skip(None, [workload.uuid], fault, is_fault=True))
        else:
            runnable.append(workload)
            hashes[workload.uuid] = hashed
    job = Job(
        root=dataset.root.absolute(),
        definition=ruled,
        definition_hash=definition.hash,
        solutions=chosen_solutions,
        workloads=runnable,
        workload_hashes=hashes,
        settings=effective,
        # Small enough to survive tools that read every JSON number as a float.
        seed=secrets.randbits(52) if seed is None else seed,
    )
    return job, skips


def effective_settings(definition: Definition, flags: Settings, config: Path | None) -> Settings:
    effective = Settings(tolerance=definition.tolerance)
    for layer in (*(config_layers(config, definition) if config else ()), flags):
        effective = effective.overridden_by(layer)
    return effective


def blob_stamps(workload: Workload, root: Path) -> tuple[tuple[str, Stamp], ...]:
    paths = {source.path for source in workload.inputs.values() if isinstance(source, BlobInput)}
    return tuple((path, stamp(root / path)) for path in sorted(paths))


def find_solution(dataset: Dataset, given: SolutionLike, definition: str | None) -> Solution:
    """A record, a path, or the name of a filed solution."""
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
    if (
        os.path.isdir(given)
        and load_solution(path, default_definition=definition).hash != filed.hash
    ):
        raise FibenchError(
            f"{given!r} is both a filed solution and a folder with other sources. "
            f"Write ./{given} for the folder, or `fibench submit --force {given}` first"
        )
    return filed


def _solutions(
    dataset: Dataset, definition: Definition, given: Iterable[SolutionLike] | None
) -> list[Solution]:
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


def _workloads(
    dataset: Dataset, definition: Definition, given: Iterable[WorkloadLike] | None
) -> list[Workload]:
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
    """By the start of a uuid, or by axis values such as `batch_size=16,num_pages=2708`."""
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


def _examine(definition: Definition, workload: Workload, root: Path) -> tuple[str | None, str]:
    """A workload's first fault, or its hash. Both are remembered, since both read its blobs."""
    key = (
        root,
        definition.hash,
        *definition.constraints,
        workload.to_json(),
        blob_stamps(workload, root),
    )
    if (known := _examined.get(key)) is None:
        case = (definition, workload, root)
        faults = workload_faults(*case) or broken_constraints(*case)
        if len(_examined) > _MOST_EXAMINED:
            _examined.clear()
        known = _examined[key] = (
            (faults[0], "") if faults else (None, workload_hash(workload, root))
        )
    return known
