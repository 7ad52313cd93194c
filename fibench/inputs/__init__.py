"""From a workload and a seed to tensors."""
