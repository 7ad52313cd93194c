"""One solution on each of its workloads, and the traces that say how it did."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import torch

from fibench.errors import FibenchError
from fibench.evaluation.judge.context import BuildFailed, SolutionContext
from fibench.evaluation.judge.deadline import DefinitionFault, ReferenceFault
from fibench.evaluation.judge.expected import ExpectedCache
from fibench.evaluation.judge.inspection import blames_definition
from fibench.evaluation.judge.retries import GpuBusy, evaluate_with_retries
from fibench.evaluation.messages import Pass, Skip
from fibench.failures import STATUS_OF, UNAVAILABLE, Failure
from fibench.sandbox.confinement import is_confined
from fibench.schema import (
    Correctness,
    Evaluation,
    Performance,
    Provenance,
    Solution,
    Status,
    Trace,
    Workload,
)
from fibench.version import __version__

_TIMEOUTS_IN_A_ROW = 2


def evaluate_solution(context: SolutionContext, *, is_last: bool) -> Iterator[Trace | Skip]:
    """With `is_last`, no later solution needs the expected outputs."""
    shared, name, timeouts = context.shared, context.solution.name, 0
    for index, workload in enumerate(context.workloads):
        rest = context.workloads[index:]
        if timeouts == _TIMEOUTS_IN_A_ROW:
            cause = f"it timed out on {timeouts} workloads in a row"
            yield Skip(name, [other.uuid for other in rest], cause)
            return
        passes = shared.expected[workload.uuid]
        outcome: Trace | Skip
        try:
            outcome = _evaluate_passes(context, *passes)
        except GpuBusy:
            context.take_log()
            cause = "another process is at work on the GPU, so its times cannot be checked"
            outcome = Skip(name, [workload.uuid], cause, is_fault=True)
        except DefinitionFault as fault:
            context.take_log()
            outcome = Skip(name, [workload.uuid], str(fault), is_fault=True)
        except ReferenceFault as fault:
            _require_working_device(passes[0].reference.device, fault)
            del shared.expected[workload.uuid]
            outcome = Skip(None, [workload.uuid], str(fault), True, fault.is_out_of_memory)
        except BuildFailed as stop:
            if stop.failure.reason == UNAVAILABLE:
                yield Skip(name, [other.uuid for other in rest], str(stop.failure))
            else:
                log = context.take_log()
                yield from (_failed(context, other, stop.failure, log) for other in rest)
            return
        for expected in passes:
            expected.release(for_good=is_last or workload.uuid not in shared.expected)
        yield outcome
        evaluation = outcome.evaluation if isinstance(outcome, Trace) else None
        timeouts = timeouts + 1 if evaluation and evaluation.status is Status.TIMEOUT else 0
        shared.precompiler.advance()


def _evaluate_passes(
    context: SolutionContext, expected: ExpectedCache, gradients: ExpectedCache | None = None
) -> Trace:
    context.warnings, forward = [], None
    try:
        correctness, performance = _evaluate_pass(context, expected, "forward")
        if gradients:
            forward = performance
            _, autograd = _evaluate_pass(context, expected, "autograd")
            forward = forward.model_copy(update={"autograd": autograd})
            of_gradients, backward = _evaluate_pass(context, gradients, "backward")
            correctness = _joined(correctness, of_gradients)
            performance = forward.model_copy(update={"backward": backward})
    except Failure as failure:
        if failure.reason == UNAVAILABLE:
            raise BuildFailed(failure) from None
        if cause := blames_definition(expected.definition, context.solution):
            raise DefinitionFault(cause) from None
        return _failed(context, expected.workload, failure, context.take_log(), forward)
    return _trace(
        context,
        expected.workload,
        status=Status.PASSED,
        log=context.take_log(),
        correctness=correctness,
        performance=performance,
        **({"warnings": list(dict.fromkeys(context.warnings))} if context.warnings else {}),
    )


def _evaluate_pass(
    context: SolutionContext, expected: ExpectedCache, pass_: Pass
) -> tuple[Correctness, Performance]:
    """Adds to a pass what does not bear on the verdict: its roofline, labels and warnings."""
    passed = evaluate_with_retries(context, expected, pass_)
    performance, warnings = passed.performance, context.warnings
    if pass_ == "forward":
        paused = context.loaded_worker().paused
        performance |= context.shared.roofline.roofline_for(expected, performance, paused)
    if conditions := context.monitor.conditions:
        performance["conditions"] = conditions
        warnings += context.monitor.warnings()
    if not expected.inputs.can_change:
        warnings.append("no input can be given new values, so a stored result would pass")
    if expected.is_trivial:
        warnings.append("a constant would pass this workload, so a pass says little")
    elif names := [n for n in expected.constant_outputs or () if n not in expected.gradients]:
        warnings.append(f"a constant would pass for {', '.join(names)}, so that is barely checked")
    for name in expected.unused_inputs or ():
        warnings.append(
            f"the input {name} does not affect the outputs, so a kernel could ignore it"
        )
    if (job := context.shared.job).family_misfit:
        warnings.append(
            f"it has the signature of the family {job.family}, whose rules were not used, since "
            f"{job.family_misfit}"
        )
    if "kernels" in performance and context.solution.spec.language in ("triton", "cuda"):
        performance["library_only"] = not _launches_own(context.solution, performance["kernels"])
    return passed.correctness, Performance(**performance)


def _launches_own(solution: Solution, kernels: list[str]) -> bool:
    """A label, never a verdict: whether a launched kernel is named in the sources."""
    pattern = r"(?:\bdef|__global__[^;{]{0,300}?)\s{1,80}(?!__launch_bounds__)(\w+)\s*\("
    own = {n for source in solution.sources for n in re.findall(pattern, source.content)}
    # C++ spells a name with its length in front.
    return any(
        kernel == name or f"{len(name)}{name}" in kernel for kernel in kernels for name in own
    )


def _failed(
    context: SolutionContext,
    workload: Workload,
    failure: Failure,
    log: str,
    forward: Performance | None = None,
) -> Trace:
    where = ""
    if forward:
        where = "in the backward pass, " if forward.autograd else "with autograd on, "
    return _trace(
        context,
        workload,
        status=STATUS_OF[failure.reason],
        log=log,
        correctness=failure.correctness,
        performance=None,
        reason=failure.reason,
        message=f"{where}{failure}",
        **({"forward": forward} if forward else {}),
    )


def _trace(context: SolutionContext, workload: Workload, **fields: Any) -> Trace:
    job = context.shared.job
    evaluation = Evaluation(
        environment=context.shared.environment,
        timestamp=datetime.now().astimezone().isoformat(),
        provenance=Provenance(
            fibench=__version__,
            definition_hash=job.definition_hash,
            solution_hash=context.solution.hash,
            workload_hash=job.workload_hashes[workload.uuid],
            imports=context.imports,
            seed=job.seed,
            settings=job.recorded_settings(),
            confined=is_confined(),
            reference_matmul_precision=torch.get_float32_matmul_precision(),
        ),
        **fields,
    )
    return Trace(
        definition=job.definition.name,
        workload=workload,
        solution=context.solution.name,
        evaluation=evaluation,
    )


def _joined(forward: Correctness, backward: Correctness) -> Correctness:
    """The backward pass checks the outputs too, so it has every rule. Each error is the worse."""
    first, second = forward.extra or {}, backward.extra or {}
    extra = second | {key: max(first[key], second[key]) for key in ("relative_l2_error", "trivial")}
    extra["input_scales"] = first["input_scales"] + second["input_scales"]
    for name, figures in first.get("errors", {}).items():
        extra["errors"][name] = {k: max(v, second["errors"][name][k]) for k, v in figures.items()}
    return Correctness(
        max_absolute_error=max(forward.max_absolute_error, backward.max_absolute_error),
        max_relative_error=max(forward.max_relative_error, backward.max_relative_error),
        extra=extra,
    )


def _require_working_device(device: torch.device, fault: ReferenceFault) -> None:
    try:
        if device.type == "cuda":
            torch.cuda.synchronize()
    except RuntimeError:
        raise FibenchError(f"{fault}\nThat fault ended the judge's use of the GPU.") from None
