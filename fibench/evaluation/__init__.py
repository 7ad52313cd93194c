"""The evaluator. docs/architecture.md follows one evaluation through its processes.

caller (no torch)  plans a job, shards it over `devices/`, and alone appends traces
  fork server      has imported torch, and never touches CUDA
    judge/         one for each device: inputs, reference, expected outputs, verdicts
    worker/        a fresh, confined one for each solution: builds it, calls it, times it
"""

from fibench.sandbox.forkserver import ForkServer


def start_fork_server() -> ForkServer:
    """A command calls this first, so that the server's imports overlap its own."""
    return ForkServer("fibench.evaluation.preload")
