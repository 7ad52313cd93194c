"""Groups the rows of a frame with NumPy, which is several times quicker than `groupby`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fibench.analysis.load.columns import Column, Mask, Positions


def groups_of(traces: pd.DataFrame, names: Sequence[str], *more: Mask | Positions) -> Positions:
    """A number for each row, from 0 up, which rows share if they agree in all these columns."""
    numbers, size = np.zeros(len(traces), np.int64), 1
    for codes in (*(_codes(traces[name]) for name in names if name in traces), *more):
        if (count := int(codes.max(initial=0)) + 1) > 1:
            if size * count >= 2**63:
                numbers, size = pd.factorize(numbers)[0], len(traces)
            numbers, size = numbers * count + codes, size * count
    return pd.factorize(numbers)[0]


def one_of_each(groups: Positions) -> Positions:
    """For each group, a row that is in it."""
    rows = np.zeros(groups.max(initial=-1) + 1, np.int64)
    rows[groups] = np.arange(len(groups))
    return rows


def newest(traces: pd.DataFrame, groups: Positions, among: Mask | bool = True) -> Positions:
    """For each group, its newest row that is `among` these, or -1. Later lines break ties."""
    rows = np.flatnonzero(np.broadcast_to(among, len(groups)))
    moments, size = _moments(traces)[rows], groups.max(initial=-1) + 1
    last, found = np.full(size, np.iinfo(np.int64).min), np.full(size, -1)
    np.maximum.at(last, groups[rows], moments)
    rows = rows[moments == last[groups[rows]]]
    np.maximum.at(found, groups[rows], rows)
    return found


def oldest_first(traces: pd.DataFrame, rows: Positions | None = None) -> Positions:
    """Sorts these row numbers, or all of them. Lines keep their order at equal times."""
    rows = np.arange(len(traces)) if rows is None else rows
    return rows[np.lexsort((rows, _moments(traces)[rows]))]


def cells(traces: pd.DataFrame, names: Sequence[str], rows: Positions) -> Iterator[Any]:
    """A tuple of these columns' values for each row, with None for what is missing."""
    taken = traces[[name for name in names if name in traces]].take(rows)
    plain = taken.reindex(columns=list(names)).astype(object)
    return map(tuple, plain.where(plain.notna(), None).to_numpy().tolist())


def _codes(column: Column) -> Positions:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.codes.to_numpy(np.int64) + 1
    if column.dtype != object:
        return pd.factorize(column)[0] + 1
    # Rows mostly share one object for equal values, so few objects need comparing.
    values = column.to_numpy()
    objects = pd.factorize(np.fromiter(map(id, values), np.int64, len(values)))[0]
    texts = np.array(list(map(repr, values[one_of_each(objects)])), object)
    return pd.factorize(texts)[0][objects]


def _moments(traces: pd.DataFrame) -> Positions:
    """The timestamps as integers, of which an unreadable one is the lowest."""
    return np.asarray(traces["timestamp"].dt.tz_localize(None)).view(np.int64)
