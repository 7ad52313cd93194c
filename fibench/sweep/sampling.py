"""Chooses a few points that are likely to find bugs, by covering pairs of axis values."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, combinations, zip_longest
from math import prod
from random import Random
from typing import Any, Literal, NamedTuple

Point = dict[str, Any]
Pools = Mapping[str, Sequence[Any]]
Choice = tuple[str, Hashable]

_TILES = (*(2**power for power in range(1, 31)), 48, 96, 192, 384)
_PRIMES = (2, 3, 5, 7, 13, 37, 61, 101, 251, 509, 1021, 2053, 4099, 8209, 16411, 32771, 65537)
# The head counts, head sizes, hidden sizes, MLP widths and vocabularies of common models.
_MODEL_SIZES = (
    *(12, 24, 28, 40, 72, 80, 160, 576, 768, 1536, 2560, 2880, 3072, 3584, 5120, 7168),
    *(11008, 12288, 14336, 18432, 28672, 32000, 50257, 128256, 129280, 151936),
)
_MOST_OWN_SIZES = 8
_REPAIRS = 24
_REDRAWS = 8
# Sampling stops after this many pairs in a row for which no valid point was found.
_MAX_MISSES = 500


class Coverage(NamedTuple):
    covered: int
    total: int
    of: Literal["pairs of values", "values"]
    """Pairs, unless only one axis varies."""


def candidate_sizes(low: int, high: int, own: Collection[int], random: Random) -> list[int]:
    """Tile edges, primes and real sizes in a range, interleaved so that a small sample has each."""
    fitting = sorted({size for size in own if low <= size <= high})
    kinds = (
        [tile + 1 for tile in _TILES],
        [tile - 1 for tile in _TILES],
        _TILES,
        _PRIMES,
        [*_MODEL_SIZES, *random.sample(fitting, min(len(fitting), _MOST_OWN_SIZES))],
    )
    within = [[size for size in kind if low <= size <= high] for kind in kinds]
    for kind in within:
        random.shuffle(kind)
    first, *rounds = [*zip_longest(*within)] or [()]
    ordered = (low, *first, high, *chain(*rounds))
    return list(dict.fromkeys(size for size in ordered if size is not None))


def cover_pairs(
    pools: Pools, count: int, is_valid: Callable[[Point], bool], random: Random
) -> list[Point]:
    """Up to `count` points. Each starts from a pair that none has yet, and greedily adds more."""
    varying, groups = _varying(pools), _groups(pools)
    covered: set[frozenset[Choice]] = set()
    uses: Counter[Choice] = Counter()

    def best(name: str, point: Point) -> Any:
        def score(value: Any) -> tuple[int, int, float]:
            pairs = (frozenset({(name, value), other}) for other in point.items())
            return sum(pair not in covered for pair in pairs), -uses[name, value], random.random()

        return max(pools[name], key=score)

    def completions(anchor: Point) -> Iterator[Point]:
        """The best point with these values, then others to try in case it is invalid."""
        greedy = dict(anchor)
        for name in pools:
            if name not in anchor:
                greedy[name] = best(name, greedy)
        yield (greedy := {name: greedy[name] for name in pools})
        if changes := [(n, value) for n in varying if n not in anchor for value in pools[n]]:
            for name, value in random.sample(changes, min(len(changes), _REPAIRS)):
                yield greedy | {name: value}
            for _ in range(_REDRAWS):
                yield {name: random.choice(pool) for name, pool in pools.items()} | anchor
            yield {name: pool[0] for name, pool in pools.items()} | anchor

    points: list[Point] = []
    misses = 0
    # Each pair of axes starts at another place, or a small sample would keep to the same values.
    walks = (_diagonals(pools, group, index / len(groups)) for index, group in enumerate(groups))
    for anchor in chain.from_iterable(zip_longest(*walks)):
        if len(points) == count or misses == _MAX_MISSES:
            break
        if anchor is None or frozenset(anchor.items()) in covered:
            continue
        point = next(filter(is_valid, completions(anchor)), None)
        misses = misses + 1 if point is None else 0
        if point is not None:
            points.append(point)
            uses.update(point.items())
            covered |= _pairs_in(point, groups)
    return points


def coverage(pools: Pools, points: Iterable[Point]) -> Coverage:
    groups = _groups(pools)
    covered = {pair for point in points for pair in _pairs_in(point, groups)}
    total = sum(prod(len(pools[name]) for name in group) for group in groups)
    has_pairs = sum(len(pool) > 1 for pool in pools.values()) > 1
    return Coverage(len(covered), total, "pairs of values" if has_pairs else "values")


def _varying(pools: Pools) -> list[str]:
    return [name for name, pool in pools.items() if len(pool) > 1] or list(pools)


def _groups(pools: Pools) -> list[tuple[str, ...]]:
    varying = _varying(pools)
    return list(combinations(varying, min(2, len(varying))))


def _pairs_in(point: Point, groups: Iterable[Sequence[str]]) -> set[frozenset[Choice]]:
    return {frozenset((name, point[name]) for name in group) for group in groups}


def _diagonals(pools: Pools, names: Sequence[str], phase: float) -> Iterator[Point]:
    """Every combination of up to two pools, with each value seen before any is seen twice."""
    if len(names) < 2:
        yield from ({name: value} for name in names for value in pools[name]) if names else [{}]
        return
    short, long = sorted(names, key=lambda name: len(pools[name]))
    indices = range(len(pools[long]))
    start = int(phase * len(indices))
    for shift in range(len(pools[short])):
        for index in (*indices[start:], *indices[:start]):
            other = pools[short][(index + shift) % len(pools[short])]
            yield {long: pools[long][index], short: other}
