"""Checks that the rules which a definition took from a catalog family fit its own reference."""

import torch

from fibench.evaluation.judge.deadline import ReferenceFault
from fibench.evaluation.judge.expected import ExpectedCache, MemoryBudget
from fibench.evaluation.judge.reference import Reference
from fibench.evaluation.messages import Job
from fibench.evaluation.shared_buffers import bytes_needed
from fibench.timing.timers import HostClocks


def with_fitting_rules(job: Job, device: torch.device, clocks: HostClocks) -> Job:
    """The job, without its family's rules if the reference itself does not pass under them."""
    if not job.family or not job.own_definition:
        return job
    definition = job.definition
    smallest = min(job.workloads, key=lambda w: bytes_needed(definition, definition.axis_values(w)))
    reference = Reference(job, device, clocks)
    try:
        _ = ExpectedCache(reference, smallest, MemoryBudget(0)).inputs
    except ReferenceFault as fault:
        if fault.is_out_of_memory:
            return job
        misfit = str(fault)
    else:
        if not reference.is_inspected or reference.is_random == bool(definition.draws):
            return job
        misfit = f"the reference draws {'' if reference.is_random else 'no '}random numbers"
    return job.model_copy(update={"definition": job.own_definition, "family_misfit": misfit})
