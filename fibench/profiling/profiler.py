"""Lists each launch with CUPTI, then counts what it did with Nsight Compute."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from fibench.dataset.query import SolutionLike, WorkloadLike
from fibench.dataset.writing import append_lines, file_name
from fibench.errors import FibenchError
from fibench.evaluation.messages import Job
from fibench.profiling import nsight
from fibench.profiling.jobs import Request
from fibench.profiling.messages import Launches
from fibench.profiling.session import Session, Setback
from fibench.schema import Definition, Environment, Solution
from fibench.schema.definition import dtype_of, shape_of
from fibench.schema.profile import FOLDER, Profile


class Profiles(list[Profile]):
    """The profiles of one `profile` call, and what it could not profile."""

    def __init__(self) -> None:
        super().__init__()
        self.setbacks: list[Setback] = []


def profile(
    definition: str | Definition,
    solutions: Iterable[SolutionLike] | None = None,
    workloads: Iterable[WorkloadLike] | None = None,
    *,
    ncu: bool = False,
    save: bool = True,
    **options: Any,
) -> Profiles:
    """Profiles each solution's `run()` on each workload, and appends the results to profiles/.

    `options` are `dataset`, `device`, `timeout`, `allow_read`, `on_notice`, and a sweep's `axes`.
    """
    request = Request(definition, solutions, workloads, **options)
    counter, results = nsight.command() if ncu else None, Profiles()
    with closing(request.jobs(results.setbacks)) as jobs:
        for job in jobs:
            for solution in job.solutions:
                found = _profile(request, job, solution, counter, results.setbacks)
                if save and found:
                    names = map(file_name, (job.definition.op_type, job.definition.name))
                    path = job.root / FOLDER / "{}/{}.jsonl".format(*names)
                    append_lines(path, b"".join(one.to_json() for one in found))
                results += found
    return results


def _profile(
    request: Request,
    job: Job,
    solution: Solution,
    counter: Sequence[str] | None,
    setbacks: list[Setback],
) -> list[Profile]:
    """Profiles one solution. Each tool needs its own process, and both start at once."""
    found: dict[int, Profile] = {}
    with ExitStack() as stack:
        tracing = stack.enter_context(request.session(job, solution))
        counting = None
        if counter:
            counting = request.session(job, solution, counter, nsight.VARIABLES, with_counters=True)
            stack.enter_context(counting)
        with tracing.running(request.device, request.on_notice) as environment:
            for place, reply in tracing.each("trace", job.workloads):
                try:
                    found[place] = _record(job, solution, place, environment, reply)
                except ValidationError:
                    uuids = [job.workloads[place].uuid]
                    setbacks.append(Setback(solution.name, uuids, "it spoilt its own profile"))
        setbacks += tracing.setbacks
        if counting and found:
            try:
                found |= _counted(request, counting, found)
            except FibenchError as error:
                uuids = [one.workload.uuid for one in found.values()]
                setbacks.append(Setback(solution.name, uuids, str(error), is_fault=True))
            setbacks += counting.setbacks
    return list(found.values())


def _counted(request: Request, session: Session, found: dict[int, Profile]) -> dict[int, Profile]:
    with session.running(request.device, request.on_notice):
        places = [place for place, _ in session.each("count", [p.workload for p in found.values()])]
    table, counted = nsight.read_table(session.report, session.log), {}
    for place in places:
        launches = nsight.with_counters(found[place].launches, table.get(place, []))
        counted[place] = found[place].model_copy(update={"launches": launches})
    kernels = [launch for one in counted.values() for launch in one.launches if launch.grid]
    missed = sum(not kernel.counters for kernel in kernels)
    if kernels and missed == len(kernels) and not session.setbacks:
        said = f"{session.report[:2000]}\n{session.log}".strip()
        raise FibenchError(f"Nsight Compute counted none of its kernels:\n{said}")
    if missed:
        request.on_notice(
            f"{missed} of {len(kernels)} kernels have no counters: under Nsight Compute they "
            "were launched differently, or from another thread"
        )
    return counted


def _record(
    job: Job, solution: Solution, place: int, environment: Environment, reply: Launches
) -> Profile:
    definition, workload = job.definition, job.workloads[place]
    axes = definition.axis_values(workload)
    return Profile.model_validate(
        {
            "format": 1,
            "definition": definition.name,
            "solution": solution.name,
            "workload": workload,
            "environment": environment,
            "timestamp": datetime.now().astimezone().isoformat(),
            "definition_hash": job.definition_hash,
            "solution_hash": solution.hash,
            "op_type": definition.op_type,
            "dtype": dtype_of(definition),
            "axes": axes,
            "output_elements": math.prod(shape_of(next(iter(definition.results.values())), axes)),
            "calls": reply.calls,
            "launches": reply.launches,
        }
    )
