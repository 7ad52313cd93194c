"""Which earlier results a job can keep, by the rule of `dataset.current`."""

from collections.abc import Callable

from fibench.catalog.state import DatasetState
from fibench.dataset import Dataset
from fibench.dataset.current import is_backward, is_lasting, oldest_first, tally, version_of
from fibench.evaluation.messages import CHECKS_VERSION, Job
from fibench.failures import BROKEN_RULES
from fibench.sandbox.policy import SANDBOX_ADVICE
from fibench.schema import Definition, Environment, Evaluation, Trace


def already_evaluated(
    dataset: Dataset,
    definition: Definition,
    job: Job,
    environment: Environment,
    *,
    same_seed: bool,
    on_notice: Callable[[str], None],
) -> list[Trace]:
    """A result for each solution and workload that needs no evaluating.

    That is a failure that stands under the job's tolerance, whatever its seed and other settings.
    Otherwise it is the last result with the job's settings, if it agrees with the one that counts.
    """
    history = oldest_first(dataset.traces(definition.name))
    settings = job.recorded_settings()
    tolerance = job.settings.tolerance
    state = DatasetState([definition], job.solutions, runs_here=True, tolerance=tolerance)
    names = {solution.name for solution in job.solutions}
    traces = [
        (trace, evaluation)
        for trace, evaluation in history
        if trace.solution in names and _bears_on(job, trace, evaluation, environment)
    ]
    counts = tally((trace for trace, _ in traces), state)
    left_out = {id(trace) for trace, _ in counts.left_out}
    alike = {
        (trace.solution, trace.workload.uuid): (trace, evaluation)
        for trace, evaluation in traces
        if id(trace) not in left_out
        and (origin := evaluation.provenance)
        and origin.settings == settings
        and (origin.seed == job.seed or not same_seed)
    }
    replaced = _replaced(dataset, job, history, environment.hardware)
    kept, standing = {}, {}
    for trace, evaluation, _ in counts.counted:
        pair, is_offence = (trace.solution, trace.workload.uuid), evaluation.reason in BROKEN_RULES
        is_relevant = is_offence or job.settings.backward or not evaluation.forward
        if not _has_workload(job, trace, evaluation):
            continue
        if is_relevant and is_lasting(evaluation.status, evaluation.reason):
            standing[pair] = trace
        elif is_backward(evaluation) == bool(job.settings.backward) and pair in alike:
            own, outcome = alike[pair]
            is_current = outcome.status == evaluation.status and trace.solution not in replaced
            if is_current and not _was_refused(outcome):
                kept[pair] = own
    offenders = {cause.solution: cause for *_, cause in counts.counted if cause}
    for name, cause in offenders.items():
        if cause.evaluation and not _has_workload(job, cause, cause.evaluation):
            on_notice(
                f"{name} broke a rule ({cause.evaluation.reason}) on {cause.workload.label}, "
                "so none of its passes count until its code changes"
            )
    return list((kept | standing).values())


def _bears_on(job: Job, trace: Trace, evaluation: Evaluation, environment: Environment) -> bool:
    """Whether it was judged as the job will be. A broken rule bears on every workload."""
    origin = evaluation.provenance
    return (
        origin is not None
        and evaluation.environment == environment
        and origin.settings.get("rules_hash") == job.rules_hash
        and origin.settings.get("checks_version") == CHECKS_VERSION
        and (_has_workload(job, trace, evaluation) or evaluation.reason in BROKEN_RULES)
    )


def _has_workload(job: Job, trace: Trace, evaluation: Evaluation) -> bool:
    origin = evaluation.provenance
    return bool(origin and origin.workload_hash == job.workload_hashes.get(trace.workload.uuid))


def _was_refused(evaluation: Evaluation) -> bool:
    """Whether the sandbox may have failed it. No trace says what `--allow-read` allowed."""
    # A compiler, or a library that raises an error of its own, gives only the system's words.
    text = f"{evaluation.message}\n{evaluation.log}"
    return not evaluation.performance and (SANDBOX_ADVICE in text or "Permission denied" in text)


def _replaced(
    dataset: Dataset, job: Job, history: list[tuple[Trace, Evaluation]], hardware: str
) -> set[str]:
    """The unfiled solutions of which another source was measured last, and so would be reported."""
    versions = (version_of(trace) for trace, _ in history)
    last = {
        v.solution: v.solution_hash for v in versions if v.hardware == hardware and v.solution_hash
    }
    names = {one.name for one in job.solutions if last.get(one.name, one.hash) != one.hash}
    return names and names - {one.name for one in dataset.solutions(job.definition.name)}
