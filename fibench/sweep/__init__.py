"""Sweeps: generating workloads for grids, samples and mixed batches, and evaluating on them."""

from fibench.sweep.api import sweep
from fibench.sweep.batches import sweep_batches
from fibench.sweep.results import Counterexample, Outcome, Sweep

__all__ = ["Counterexample", "Outcome", "Sweep", "sweep", "sweep_batches"]
