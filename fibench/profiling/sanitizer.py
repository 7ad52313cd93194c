"""Runs solutions under Compute Sanitizer."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

from fibench.dataset.query import SolutionLike, WorkloadLike
from fibench.errors import FibenchError, require_one_of
from fibench.evaluation.messages import Job
from fibench.profiling.findings import Finding, read_report
from fibench.profiling.jobs import Request
from fibench.profiling.session import REPORT, Setback, require_tool
from fibench.schema import Definition, Solution

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
# Within a block of torch's allocator, every address would be valid.
_VARIABLES = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
# Padding keeps one tensor's end from being the next one's start. Libraries probe with calls that
# are meant to fail.
_MEMCHECK_OPTIONS = ("--padding", "4096", "--report-api-errors", "no")


@dataclass(frozen=True)
class Check:
    """What one tool found in one solution."""

    definition: str
    solution: str
    tool: str
    completed: list[str]
    """The workloads that ran to their end."""
    errors: int
    """The tool's own count. It describes only the first hundred."""
    findings: list[Finding]
    setbacks: list[Setback]

    @property
    def is_clean(self) -> bool:
        return not (self.errors or self.findings or self.setbacks)

    def to_dict(self) -> dict[str, Any]:
        return {"clean": self.is_clean} | asdict(self)


def sanitize(
    definition: str | Definition,
    solutions: Iterable[SolutionLike] | None = None,
    workloads: Iterable[WorkloadLike] | None = None,
    *,
    tools: Iterable[str] = ("memcheck",),
    **options: Any,
) -> list[Check]:
    """Calls each solution's `setup()` and `run()` once on each workload, under each tool.

    `options` are `dataset`, `device`, `timeout`, `allow_read`, `on_notice`, and a sweep's `axes`.
    """
    chosen = list(dict.fromkeys([tools] if isinstance(tools, str) else tools))
    for tool in chosen:
        require_one_of(tool, TOOLS, f"there is no tool {tool!r}")
    request, checks = Request(definition, solutions, workloads, **options), []
    invalid: list[Setback] = []
    with closing(request.jobs(invalid)) as jobs:
        for job in jobs:
            for solution in job.solutions:
                own = [setback for setback in invalid if setback.solution == solution.name]
                checks += [_check(request, job, solution, tool, own) for tool in chosen]
    if invalid and not checks:
        raise FibenchError(f"no workload can be run: {invalid[0].cause}")
    return checks


def command(tool: str) -> list[str]:
    return [
        require_tool("compute-sanitizer"),
        *("--tool", tool, "--log-file", REPORT, "--target-processes", "all"),
        # It would give up on a process that is slow to start CUDA.
        *("--launch-timeout", "0"),
        *(_MEMCHECK_OPTIONS if tool == "memcheck" else ()),
    ]


def _check(
    request: Request, job: Job, solution: Solution, tool: str, invalid: list[Setback]
) -> Check:
    uuids = [workload.uuid for workload in job.workloads]
    with request.session(job, _with_line_numbers(solution), command(tool), _VARIABLES) as session:
        with session.running(request.device, request.on_notice):
            completed = [uuids[place] for place, _ in session.each("check", job.workloads)]
        findings, errors, faults = read_report(session.report, uuids)
        if errors is None and not session.setbacks:
            faults.append(f"it gave no summary: {session.report[-1000:]}")
    setbacks = [*invalid, *session.setbacks]
    if faults:
        cause = f"the sanitizer may have missed errors: {faults[0]}"
        setbacks.append(Setback(solution.name, uuids, cause, is_fault=True))
    # The tool counts its own faults too.
    count = max((errors or 0) - len(faults), sum(finding.count for finding in findings))
    return Check(job.definition.name, solution.name, tool, completed, count, findings, setbacks)


def _with_line_numbers(solution: Solution) -> Solution:
    """Compiles a CUDA solution with line numbers, which Triton keeps anyway."""
    if solution.spec.language != "cuda":
        return solution
    flags = [*solution.spec.compile_flags, "-lineinfo"]
    return solution.edited(spec=solution.spec.edited(compile_flags=flags))
