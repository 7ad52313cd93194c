"""Runs untrusted code in confined processes. It knows nothing of kernels or workloads."""
