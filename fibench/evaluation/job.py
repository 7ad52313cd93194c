"""From the names that a user gives to a job for the judge."""

import secrets
from collections.abc import Iterable
from pathlib import Path

from fibench.catalog.families import matching_family, with_family_rules
from fibench.dataset import Dataset
from fibench.dataset.index import Stamp, stamp
from fibench.dataset.query import SolutionLike, WorkloadLike, find_solutions, find_workloads
from fibench.dataset.workload_check import all_faults, workload_hash
from fibench.errors import FibenchError
from fibench.evaluation.config import check_config, effective_settings
from fibench.evaluation.messages import Job, Skip
from fibench.schema import Definition, Settings, Workload

_MOST_CACHED = 10_000
_checked: dict[object, tuple[str | None, str]] = {}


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
    chosen_solutions = find_solutions(dataset, definition, solutions)
    ruled = with_family_rules(definition)
    family = matching_family(definition) if ruled is not definition else None
    if config:
        check_config(config, dataset, definition)
    effective = effective_settings(ruled, settings, config)
    runnable, hashes, skips = [], {}, []
    for workload in find_workloads(dataset, definition, workloads):
        fault, hashed = _check(definition, workload, dataset.root)
        if fault:
            skips.append(Skip(None, [workload.uuid], fault, is_fault=True))
        else:
            runnable.append(workload)
            hashes[workload.uuid] = hashed
    job = Job(
        root=dataset.root.absolute(),
        definition=ruled,
        definition_hash=definition.hash,
        family=family[0].name if family else None,
        own_definition=definition if family else None,
        rules_hash=ruled.hash,
        solutions=chosen_solutions,
        workloads=runnable,
        workload_hashes=hashes,
        settings=effective,
        # Small enough to survive tools that read every JSON number as a float.
        seed=secrets.randbits(52) if seed is None else seed,
    )
    return job, skips


def blob_stamps(workload: Workload, root: Path) -> tuple[tuple[str, Stamp], ...]:
    return tuple((path, stamp(root / path)) for path in sorted(workload.blob_paths))


def _check(definition: Definition, workload: Workload, root: Path) -> tuple[str | None, str]:
    """A workload's first fault, or its hash. Both are remembered, since both read its blobs."""
    key = (
        root,
        definition.hash,
        *definition.constraints,
        workload.to_json(),
        blob_stamps(workload, root),
    )
    if (known := _checked.get(key)) is None:
        faults = all_faults(definition, workload, root)
        if len(_checked) > _MOST_CACHED:
            _checked.clear()
        known = _checked[key] = (faults[0], "") if faults else (None, workload_hash(workload, root))
    return known
