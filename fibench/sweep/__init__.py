"""Sweeps: grids, sampled cases and mixed batches, made into workloads and evaluated."""

from fibench.sweep.batches import sweep_batches
from fibench.sweep.outcomes import Counterexample, Outcome, Sweep
from fibench.sweep.shapes import sweep

__all__ = ["Counterexample", "Outcome", "Sweep", "sweep", "sweep_batches"]
