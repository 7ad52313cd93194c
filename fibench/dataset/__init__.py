"""Find, read, validate and write the files of a dataset. Nothing here imports torch."""

from fibench.dataset.dataset import Dataset
from fibench.dataset.problems import Problem

__all__ = ["Dataset", "Problem"]
