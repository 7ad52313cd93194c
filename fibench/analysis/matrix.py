"""The results that may be ranked together, as a matrix of solutions by workloads."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fibench.analysis.load.columns import Floats, Mask, Positions
from fibench.analysis.times import GROUP_KEYS
from fibench.schema import noise


@dataclass(frozen=True)
class ResultMatrix:
    group: dict[str, str | None]
    """The values of `GROUP_KEYS`. Where nothing passed, there is no time and no clock."""
    solutions: list[str]
    authors: list[str | None]
    rows: Positions
    """Each cell's row in the results, or -1 where the solution was not run on the workload."""
    weights: Floats
    """How much each workload counts in a mean."""
    ms: Floats
    """NaN unless the solution passed, as in the fields that follow."""
    over_reference: Floats
    floors: Floats
    spreads: Floats

    @property
    def workload_rows(self) -> Positions:
        """For each workload, a row of the results that is on it."""
        return np.asarray(self.rows.max(axis=0))

    @cached_property
    def passed(self) -> Mask:
        return ~np.isnan(self.ms)

    @cached_property
    def behind_best(self) -> Floats:
        """The logarithm of each time over its workload's best."""
        return np.asarray(np.log(self.ms / np.fmin.reduce(self.ms, axis=0)))

    @cached_property
    def winners(self) -> Positions:
        return np.asarray(np.where(self.passed, self.ms, np.inf).argmin(axis=0))

    @cached_property
    def is_best(self) -> Mask:
        """Whether each is the fastest on its workload, or within the noise of the fastest."""
        uncertainty = np.hypot(self.floors, self.spreads)
        of_winners = uncertainty[self.winners, np.arange(len(self.winners))]
        is_behind = noise.is_clearly_faster(0, self.behind_best, uncertainty, of_winners)
        return np.asarray(self.passed & ~is_behind)

    @cached_property
    def scores(self) -> list[noise.Score]:
        scores = []
        for index, (mask, behind) in enumerate(
            zip(self.passed, self.mean(self.behind_best), strict=True)
        ):
            if not mask.any():
                scores.append(noise.Score(0, 0))
                continue
            shares = self.weights[mask] / self.weights[mask].mean()
            parts = ((part[index, mask] * shares).tolist() for part in (self.floors, self.spreads))
            scores.append(noise.Score(int(mask.sum()), behind, noise.of_mean(*parts)))
        return scores

    @cached_property
    def order(self) -> list[int]:
        """The solutions, best first."""
        return sorted(range(len(self.scores)), key=lambda index: self.scores[index].sort_key)

    def mean(self, values: Floats) -> Floats:
        return mean_of_present(values, self.weights)

    def baseline(self, name: str) -> int | None:
        """The index of the solution with this name, or else of the best one by this author."""
        if name in self.solutions:
            return self.solutions.index(name)
        return next((index for index in self.order if self.authors[index] == name), None)


def mean_of_present(values: Floats, weights: Floats | int = 1) -> Floats:
    """The mean of each row's values that are not NaN, or NaN if it has none."""
    with np.errstate(invalid="ignore"):
        total = np.sum(~np.isnan(values) * weights, axis=1)
        return np.asarray(np.nansum(values * weights, axis=1) / total)


def matrices(results: pd.DataFrame, weights: Floats) -> Iterator[ResultMatrix]:
    """Groups `timed` results. A failure has no clock, so it goes with its solution's passes."""
    # Frames that a user has concatenated no longer have categories.
    keys = (*GROUP_KEYS, "solution", "author", "uuid")
    names = {name: results[name].astype("category").cat for name in keys}
    codes = {name: column.codes.to_numpy() for name, column in names.items()}
    labels = {name: [*column.categories, None] for name, column in names.items()}
    numbers = [results[name].to_numpy() for name in ("ms", "speedup_factor", "floor", "spread")]
    methods = codes["time"].astype(int) * len(labels["clock"]) + codes["clock"]

    def matrix(rows: Positions, timed_row: Any) -> ResultMatrix:
        _, firsts, solution = np.unique(
            codes["solution"][rows], return_index=True, return_inverse=True
        )
        uuids, workload = np.unique(codes["uuid"][rows], return_inverse=True)
        cells = np.full((len(firsts), len(uuids)), -1)
        cells[solution, workload] = rows
        return ResultMatrix(
            {name: labels[name][codes[name][timed_row]] for name in GROUP_KEYS},
            [labels["solution"][code] for code in codes["solution"][rows[firsts]]],
            [labels["author"][code] for code in codes["author"][rows[firsts]]],
            cells,
            weights[cells.max(axis=0)],
            *(np.where(cells >= 0, column[cells], np.nan) for column in numbers),
        )

    groups = results.groupby(["definition", "hardware"], observed=True).indices
    for _, rows in sorted(groups.items()):
        rows = np.asarray(rows)
        is_timed = codes["time"][rows] >= 0
        passes, failures = rows[is_timed], rows[~is_timed]
        if not len(passes):
            yield matrix(rows, rows[0])
        failing = codes["solution"][failures]
        never_passes = ~np.isin(failing, codes["solution"][passes])
        kinds, sizes = np.unique(methods[passes], return_counts=True)
        for place, kind in enumerate(kinds[np.argsort(-sizes, kind="stable")]):
            own = passes[methods[passes] == kind]
            belongs = np.isin(failing, codes["solution"][own]) | (never_passes & (place == 0))
            yield matrix(np.concatenate([own, failures[belongs]]), own[0])
