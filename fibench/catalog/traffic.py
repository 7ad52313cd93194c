"""Sequence lengths and page tables like those of a serving engine, the same on every machine."""

from itertools import accumulate, pairwise
from math import exp
from random import Random
from statistics import NormalDist

# Of the logarithm of a prompt's length: the longest of 64 is about five times the mean.
_LENGTH_SPREAD = 0.8


def skewed_lengths(count: int, total: int) -> list[int]:
    """Log-normal lengths of at least 1, in no order, that add up to `total`."""
    # Of Random's methods, only random() is promised to give the same values in every Python.
    uniform, normal = Random(count * total).random, NormalDist(0, _LENGTH_SPREAD)
    weights = list(accumulate(exp(normal.inv_cdf(uniform())) for _ in range(count)))
    ends = [round((total - count) * weight / weights[-1]) for weight in weights]
    return [1 + end - start for start, end in pairwise([0, *ends])]


def offsets(lengths: list[int]) -> list[int]:
    return [0, *accumulate(lengths)]


def allocate(page_counts: list[int], num_pages: int, decoded: int = 0) -> list[list[int]]:
    """Each sequence's page ids, handed out in rising order from the end of the pool.

    A prompt gets a run of pages at once. The last `decoded` pages come one a step, so the
    sequences take turns.
    """
    batch_size = len(page_counts)
    first = num_pages - sum(page_counts)
    starts = offsets([count - decoded for count in page_counts])
    return [
        [
            *range(first + start, first + end),
            *range(first + starts[-1] + row, num_pages, batch_size),
        ]
        for row, (start, end) in enumerate(pairwise(starts))
    ]
