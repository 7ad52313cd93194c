"""Choosing the best solution for a call, building it, and running it in the caller's process."""
