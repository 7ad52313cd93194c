"""The evaluator's processes.

caller (no torch)  plans, and alone appends traces
  fork server      has imported torch, and never touches CUDA
    judge          one per device: inputs, reference, expected outputs, verdicts
    worker         a fresh, confined one per solution: builds it, calls it, times it

On Ray, an actor for each device stands between the caller and a fork server of its own.
"""

from fibench.sandbox.forkserver import ForkServer


def start_fork_server() -> ForkServer:
    """A command calls this first, so that the server's imports overlap its own."""
    return ForkServer("fibench.evaluation.preload")
