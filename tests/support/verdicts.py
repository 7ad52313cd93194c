"""Traces with chosen outcomes and times, so that a test decides which solution is the best."""

from itertools import count

import torch

from fibench import Trace, Workload
from fibench.dataset.workload_check import workload_hash
from fibench.dataset.writing import write_file
from fibench.timing.device import hardware_name
from tests.support.toys import solve, write_dataset

_seconds = count()


def times(ms, reference_ms=1.0, **more):
    return {"kernel_ms": ms, "latency_ms": ms, "reference_latency_ms": reference_ms, **more}


def record(dataset, definition, solution, case, ms, device="cpu", *, backward=False, **evaluation):
    """Files the solution and a result: a pass in `ms`, or a failure if that is None."""
    if not isinstance(case, Workload):
        case = Workload(axes={"rows": case}, inputs={}, uuid=f"rows-{case}")
    passed = {"correctness": {}, "performance": times(ms, kernel_ms_status="ok")} if ms else {}
    if ms and backward:
        passed["performance"]["backward"] = times(ms)
    is_filed = any(line.record.workload == case for line in dataset.filed_traces("workloads"))
    fields = {
        "status": "PASSED" if ms else "RUNTIME_ERROR",
        "environment": {"hardware": hardware_name(torch.empty(0, device=device).device)},
        "timestamp": f"2026-01-01T00:00:00.{next(_seconds):06}",
        "provenance": {
            "fibench": "0",
            "definition_hash": definition.hash,
            "solution_hash": solution.hash,
            "workload_hash": workload_hash(case, dataset.root) if is_filed else case.uuid,
            "seed": 0,
            "settings": {"backward": backward},
            "confined": True,
            "reference_matmul_precision": "highest",
        },
    }
    write_file(dataset.solution_path(definition, solution), solution.to_json())
    trace = Trace(
        definition=definition.name,
        workload=case,
        solution=solution.name,
        evaluation=fields | passed | evaluation,
    )
    dataset.append(trace, definition, solution)


def won_by(root, definition, source, cases=(1, 7, 16, 64), device="cpu", **options):
    """A dataset in which this source is ten times ahead of the reference."""
    dataset = write_dataset(root, definition)
    solution = solve(definition, source) if isinstance(source, str) else source
    for case in cases:
        record(dataset, definition, solution, case, 0.1, device, **options)
    return dataset
