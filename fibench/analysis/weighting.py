"""Boards on which each workload counts as often as a program called it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from fibench.analysis.boards import Board, mean_of_present
from fibench.analysis.noise import Floats

Calls = Mapping[tuple[str, str], int]
"""By definition and workload uuid, as `Dataset.calls` gives them."""


@dataclass(frozen=True)
class WeightedBoard(Board):
    weights: Floats

    @classmethod
    def of(cls, board: Board, results: pd.DataFrame, calls: Calls) -> "WeightedBoard":
        workloads = results.take(board.rows.max(axis=0))
        keys = zip(workloads["definition"], workloads["uuid"], strict=True)
        weights = np.array([calls[key] for key in keys], float)
        return cls(**{f.name: getattr(board, f.name) for f in fields(board)}, weights=weights)

    def mean(self, values: Floats) -> Floats:
        """Of each row, over what is present."""
        with np.errstate(invalid="ignore"):
            return np.asarray(
                np.nan_to_num(values) @ self.weights / (~np.isnan(values) @ self.weights)
            )

    @property
    def shares(self) -> Floats:
        usual = mean_of_present(np.where(self.passed, self.weights, np.nan))
        return np.asarray(self.weights / usual[:, None])


def called(results: pd.DataFrame, calls: Calls) -> pd.DataFrame:
    """The results on workloads that have a count."""
    return results[pd.MultiIndex.from_frame(results[["definition", "uuid"]]).isin(list(calls))]
