"""All the cases that a sweep may take: the whole grid, or a sample of it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import product
from math import prod
from random import Random
from typing import Any

from fibench.errors import FibenchError, did_you_mean
from fibench.sweep.layouts import Shape, Size, layouts_of
from fibench.sweep.outcomes import LeftOut
from fibench.sweep.sampling import Coverage, Point, cover_pairs, coverage, telling_sizes
from fibench.sweep.values import Values, ValuesLike, parse_values
from fibench.sweep.variants import DtypesLike, Subject, require_few_definitions

MAX_CASES = 10_000
MAX_SAMPLE = 2000
# How much the sizes that a user did not name may add to a sampled case's tensors.
SAMPLED_BYTES = 256 << 20
DTYPE = "dtype"
CasesLike = Mapping[str, ValuesLike] | Iterable[Mapping[str, ValuesLike]]


class Space:
    def __init__(
        self,
        subject: Subject,
        axes: Mapping[str, ValuesLike],
        dtypes: DtypesLike,
        cases: CasesLike = (),
    ) -> None:
        self.subject = subject
        self.given = {name: parse_values(name, values) for name, values in axes.items()}
        self.dtypes = subject.dtypes(dtypes)
        listed = [cases] if isinstance(cases, Mapping) else list(cases)
        self._cases = self._take_cases(listed) or [{}]
        self._layout = cache(layouts_of(subject, self.given))
        self.sizes = self._layout(subject.variant({})).sizes
        if self.dtypes and DTYPE in self.sizes:
            raise FibenchError(f"dtypes cannot be swept beside an axis named {DTYPE!r}")
        for name, values in self.given.items():
            self._check(name, values)

    def shape(self, point: Point) -> Shape:
        """Raises a FibenchError that says why, if the definition does not allow it."""
        changes = {name: point[name] for name in self.given if name not in self.sizes}
        variant = self.subject.variant(changes, point[DTYPE] if self.dtypes else None)
        layout = self._layout(variant)
        chosen: Point = {name: point.get(name, size.default) for name, size in layout.sizes.items()}
        return layout.shape(point, chosen)

    def grid(self) -> tuple[list[Shape], list[LeftOut]]:
        for name, size in self.sizes.items():
            if size.default is None and name not in self.given:
                raise FibenchError(f"no workload has a value for {name}; give it with --axis")
        shapes, left_out = [], []
        for point in self.points():
            try:
                shapes.append(self.shape(point))
            except FibenchError as error:
                left_out.append(LeftOut(point, str(error)))
        return shapes, left_out

    def points(self) -> list[Point]:
        pools = self._with_dtypes({name: values.listed for name, values in self.given.items()})
        pools = {name: pool for name, pool in pools.items() if name not in self._cases[0]}
        if (count := len(self._cases) * prod(map(len, pools.values()))) > MAX_CASES:
            raise FibenchError(
                f"the grid has {count:,} cases; the limit is {MAX_CASES:,}. Try --sample"
            )
        grid = [dict(zip(pools, values, strict=True)) for values in product(*pools.values())]
        points = [case | point for case in self._cases for point in grid]
        fixed = [name for name in points[0] if name not in self.sizes]
        require_few_definitions(len({tuple(map(point.get, fixed)) for point in points}))
        return points

    def pools(self, random: Random) -> dict[str, list[Any]]:
        """What a sample draws from: every size, and the constants that were named."""
        pools: dict[str, list[Any]] = {}
        for name in {**self.sizes, **self.given}:
            size, given = self.sizes.get(name, Size(None)), self.given.get(name)
            if given and not given.is_span:
                pools[name] = list(given.listed)
            else:
                ends = given.listed if given else (size.sampled_from, size.sampled_to)
                pools[name] = telling_sizes(int(ends[0]), int(ends[-1]), size.in_use, random)
        return pools

    @property
    def spans(self) -> list[str]:
        """The axes that may take any value between the ends of their pools."""
        names = {**self.sizes, **self.given}
        return [name for name in names if name not in self.given or self.given[name].is_span]

    def sample(self, pools: dict[str, list[Any]], count: int, random: Random) -> list[Shape]:
        if type(count) is not int or not 0 < count <= MAX_SAMPLE:
            raise FibenchError(f"a sample has 1 to {MAX_SAMPLE:,} cases, not {count!r}")
        drawn = self._with_dtypes(pools)
        definitions = prod(len(drawn[name]) for name in drawn.keys() - self.sizes.keys())
        require_few_definitions(min(definitions, count))
        least = {name: pool[0] for name, pool in pools.items() if name not in self.given}
        causes = []

        def is_valid(point: Point) -> bool:
            try:
                nbytes = self.shape(point).nbytes
            except FibenchError as error:
                causes.append(str(error))
                return False
            smallest = self.valid_shape(point | least)
            return nbytes <= SAMPLED_BYTES + (smallest.nbytes if smallest else 0)

        points = cover_pairs(drawn, count, is_valid, random)
        if not points:
            cause = causes[0] if causes else "all are too large; name each size with --axis"
            raise FibenchError(f"no valid case was found: {cause}")
        return [self.shape(point) for point in points]

    def coverage(self, pools: dict[str, list[Any]], points: Iterable[Point]) -> Coverage:
        return coverage(self._with_dtypes(pools), points)

    def valid_shape(self, point: Point) -> Shape | None:
        try:
            return self.shape(point)
        except FibenchError:
            return None

    def _take_cases(self, cases: Sequence[Mapping[str, ValuesLike]]) -> list[Point]:
        """The distinct ones. Their values join those that were given."""
        if not all(isinstance(case, Mapping) for case in cases):
            raise FibenchError("a case maps axes to values, as in {'rows': 8, 'dtype': 'float32'}")
        if any(case.keys() != cases[0].keys() for case in cases):
            raise FibenchError("every case must name the same axes")
        names = list(cases[0]) if cases else []
        for name in names:
            if name in self.given or (name == DTYPE and self.dtypes):
                raise FibenchError(f"{name} is in the cases, so it takes no values beside them")
        rows = dict.fromkeys(tuple(self._one(n, case[n]) for n in names) for case in cases)
        for name, values in zip(names, zip(*rows, strict=True), strict=True):
            if name == DTYPE:
                self.dtypes = list(dict.fromkeys(values))
            else:
                self.given[name] = Values(tuple(sorted(set(values))))
        return [dict(zip(names, row, strict=True)) for row in rows]

    def _one(self, name: str, given: ValuesLike) -> str | float:
        is_dtype = name == DTYPE
        values = self.subject.dtypes(str(given)) if is_dtype else parse_values(name, given).listed
        if len(values) != 1:
            raise FibenchError(f"a case has one value of {name}, not {given!r}")
        return values[0]

    def _with_dtypes(self, pools: dict[str, Any]) -> dict[str, Any]:
        return ({DTYPE: self.dtypes} if self.dtypes else {}) | pools

    def _check(self, name: str, values: Values) -> None:
        base, constants = self.subject.base, self.subject.constants
        if size := self.sizes.get(name):
            if not all(type(v) is int and size.least <= v <= size.most for v in values.listed):
                raise FibenchError(f"{name} takes whole numbers from {size.least} to {size.most:,}")
        elif name in base.const_axes and not self.subject.family:
            raise FibenchError(
                f"{name} is constant in {base.name}, whose reference may rely on its value. "
                "Only a catalog family's constants can be swept; name one with --family"
            )
        elif name not in constants:
            known = [*self.sizes, *constants]
            hint = "; did you mean --dtype?" if name == DTYPE else did_you_mean(name, known)
            raise FibenchError(
                f"{base.name} has no axis {name!r} to sweep{hint or '.'} "
                f"It has {', '.join(known) or 'none'}"
            )
