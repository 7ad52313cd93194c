"""Shrinks a failing point to a small one that still fails."""

from collections.abc import Callable, Collection

from fibench.sweep.sampling import Point, Pools

MAX_PROBES = 200
# Cases are tried several at a time, as each round of them starts a worker.
_ROUND = 8


def shrink(
    point: Point,
    pools: Pools,
    spans: Collection[str],
    first_failing: Callable[[list[Point]], Point | None],
) -> Point:
    """Lowers one axis at a time to the least value of its pool that fails, until none moves.

    A bug at a tile's edge comes and goes as a size grows, so pools are tried from below, not
    bisected. An axis in `spans` may take any value, and is then bisected for a threshold.
    """
    tried: set[frozenset[tuple[str, object]]] = set()

    def lowered(name: str, values: list[int]) -> Point | None:
        untried = [p for v in values if frozenset((p := point | {name: v}).items()) not in tried]
        while untried and (room := min(_ROUND, MAX_PROBES - len(tried))):
            probes, untried = untried[:room], untried[room:]
            tried.update(frozenset(probe.items()) for probe in probes)
            if failing := first_failing(probes):
                return failing
        return None

    def below(name: str) -> list[int]:
        return sorted(value for value in pools[name] if value < point[name])

    start = None
    while point != start:
        start = point
        for name in pools:
            point = lowered(name, below(name)) or point
        for name in spans if point == start else ():
            passing = max(below(name), default=point[name])
            while point[name] - passing > 1:
                middle = (passing + point[name]) // 2
                if failing := lowered(name, [middle]):
                    point = failing
                else:
                    passing = middle
    return point
