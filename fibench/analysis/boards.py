"""A board: the results that may be ranked together, as solutions by workloads."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fibench.analysis import noise
from fibench.analysis.columns import Positions
from fibench.analysis.noise import Floats
from fibench.analysis.results import BASIS


@dataclass(frozen=True)
class Board:
    basis: dict[str, str | None]
    """The values of `BASIS`. Where nothing passed, there is no time and no clock."""
    solutions: list[str]
    authors: list[str | None]
    rows: Positions
    """Each cell's row in the results, or -1 where the solution was not run on the workload."""
    ms: Floats
    """NaN unless it passed, as are the rest."""
    over_reference: Floats
    floors: Floats
    spreads: Floats

    @cached_property
    def passed(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.ms)

    @cached_property
    def behind_best(self) -> Floats:
        """The logarithm of each time over its workload's best."""
        return np.asarray(np.log(self.ms / np.fmin.reduce(self.ms, axis=0)))

    @cached_property
    def winners(self) -> Positions:
        return np.asarray(np.where(self.passed, self.ms, np.inf).argmin(axis=0))

    @cached_property
    def is_best(self) -> NDArray[np.bool_]:
        """The fastest on the workload, or within the noise of it."""
        uncertainty = np.hypot(self.floors, self.spreads)
        of_winners = uncertainty[self.winners, np.arange(len(self.winners))]
        return np.asarray(self.behind_best <= np.hypot(uncertainty, of_winners))

    @cached_property
    def standings(self) -> list[tuple[int, float, float]]:
        """For each solution, what `noise.ranks` takes."""
        behind, shares = self.mean(self.behind_best), self.shares
        floors, spreads = self.floors * shares, self.spreads * shares
        return [
            (int(mask.sum()), behind[i], noise.of_mean(floors[i, mask], spreads[i, mask]))
            if mask.any()
            else (0, 0.0, 0.0)
            for i, mask in enumerate(self.passed)
        ]

    @cached_property
    def order(self) -> list[int]:
        """The solutions, best first."""
        keys = [(-passed, behind) for passed, behind, _ in self.standings]
        return sorted(range(len(keys)), key=keys.__getitem__)

    @property
    def shares(self) -> Floats | float:
        """Each cell's weight, over the mean weight of its solution's passes."""
        return 1.0

    def mean(self, values: Floats) -> Floats:
        return mean_of_present(values)

    def baseline(self, name: str) -> int | None:
        """The solution of that name, or else the best by that author."""
        if name in self.solutions:
            return self.solutions.index(name)
        return next((index for index in self.order if self.authors[index] == name), None)


def mean_of_present(values: Floats) -> Floats:
    """Of each row, and NaN for a row with nothing in it."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(values, axis=1) / np.sum(~np.isnan(values), axis=1))


def boards(results: pd.DataFrame) -> Iterator[Board]:
    """From `timed(latest(traces))`. A failure has no clock, so it follows its solution."""
    # Frames that a user has concatenated no longer have categories.
    keys = (*BASIS, "solution", "author", "uuid")
    names = {name: results[name].astype("category").cat for name in keys}
    codes = {name: column.codes.to_numpy() for name, column in names.items()}
    labels = {name: [*column.categories, None] for name, column in names.items()}
    numbers = [results[name].to_numpy() for name in ("ms", "speedup_factor", "floor", "spread")]
    methods = codes["time"].astype(int) * len(labels["clock"]) + codes["clock"]

    def board(rows: Positions, timed_row: Any) -> Board:
        _, firsts, solution = np.unique(
            codes["solution"][rows], return_index=True, return_inverse=True
        )
        uuids, workload = np.unique(codes["uuid"][rows], return_inverse=True)
        cells = np.full((len(firsts), len(uuids)), -1)
        cells[solution, workload] = rows
        return Board(
            {name: labels[name][codes[name][timed_row]] for name in BASIS},
            [labels["solution"][code] for code in codes["solution"][rows[firsts]]],
            [labels["author"][code] for code in codes["author"][rows[firsts]]],
            cells,
            *(np.where(cells >= 0, column[cells], np.nan) for column in numbers),
        )

    groups = results.groupby(["definition", "hardware"], observed=True).indices
    for _, rows in sorted(groups.items()):
        rows = np.asarray(rows)
        is_timed = codes["time"][rows] >= 0
        passes, failures = rows[is_timed], rows[~is_timed]
        if not len(passes):
            yield board(rows, rows[0])
        failing = codes["solution"][failures]
        never_passes = ~np.isin(failing, codes["solution"][passes])
        kinds, sizes = np.unique(methods[passes], return_counts=True)
        for place, kind in enumerate(kinds[np.argsort(-sizes, kind="stable")]):
            own = passes[methods[passes] == kind]
            belongs = np.isin(failing, codes["solution"][own]) | (never_passes & (place == 0))
            yield board(np.concatenate([own, failures[belongs]]), own[0])
