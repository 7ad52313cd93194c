"""Traces as a flat DataFrame."""

import os
import warnings
from pathlib import Path

import pandas as pd

from fibench.analysis import columns
from fibench.dataset import Dataset, Problem
from fibench.dataset.dataset import FOLDERS
from fibench.dataset.reading import read_traces
from fibench.errors import FibenchError


def load_traces(source: Dataset | str | os.PathLike[str] = ".") -> pd.DataFrame:
    """A row for each trace of a dataset, a folder of JSONL files or one such file."""
    rows = []
    for path in _files(source):
        for item in read_traces(path):
            if isinstance(item, Problem):
                warnings.warn(str(item), stacklevel=2)
            elif item.record.evaluation:
                row = dict(columns.leaves(item.record.model_dump()))
                rows.append(row | {("evaluation", "status"): item.record.evaluation.status.value})
    return columns.named(columns.table(rows), len(rows))


def _files(source: Dataset | str | os.PathLike[str]) -> list[Path]:
    if isinstance(source, Dataset):
        return source.files("traces")
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir() or any((path / folder).is_dir() for folder in FOLDERS):
        return Dataset(path).files("traces")
    if files := sorted(path.rglob("*.jsonl")):
        return files
    raise FibenchError(f"{path.absolute()} is not a dataset, and holds no .jsonl file")
