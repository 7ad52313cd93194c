"""All the cases that a sweep's axes allow, to take in full or to sample from."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from math import prod
from random import Random

from fibench.catalog.variants import VARIANT_DTYPES
from fibench.errors import FibenchError, did_you_mean
from fibench.schema.definition import dtype_of
from fibench.sweep.results import InvalidCase
from fibench.sweep.sampling import Point, Pools, candidate_sizes, cover_pairs
from fibench.sweep.target import SweepTarget
from fibench.sweep.values import DtypesLike, Values, ValuesLike, parse_dtypes, parse_values
from fibench.sweep.workloads import Size, SweepCase, workload_generators

MAX_CASES = 10_000
MAX_SAMPLE = 2000
MAX_DEFINITIONS = 256
# How much the sizes that a user did not name may add to a sampled case's tensors.
SAMPLED_BYTES = 256 << 20
DTYPE = "dtype"
CasesLike = Mapping[str, ValuesLike] | Iterable[Mapping[str, ValuesLike]]


class Grid:
    """A size varies within a definition. A constant or a dtype selects another definition."""

    def __init__(
        self,
        target: SweepTarget,
        axes: Mapping[str, ValuesLike],
        dtypes: DtypesLike = None,
        cases: CasesLike = (),
    ) -> None:
        self.target = target
        self.given = {name: parse_values(name, values) for name, values in axes.items()}
        self.dtypes = parse_dtypes(dtypes)
        self._listed = self._parse_cases([cases] if isinstance(cases, Mapping) else list(cases))
        if self.dtypes and dtype_of(target.base) not in VARIANT_DTYPES:
            raise FibenchError(
                f"{target.base.name} has no dtype to sweep: "
                "its narrowest float input must have 16 or 32 bits"
            )
        self._generator = cache(workload_generators(target, self.given))
        self.sizes = self._generator(target.variant({})).sizes
        self.axes = list({**self.sizes, **self.given})
        """Every size, and the constants that were given."""
        if self.dtypes and DTYPE in self.sizes:
            raise FibenchError(f"dtypes cannot be swept beside an axis named {DTYPE!r}")
        for name, values in self.given.items():
            self._check_axis(name, values)

    def case(self, point: Point) -> SweepCase:
        """Raises a FibenchError that says why, if the definition does not allow the point."""
        constants = {name: point[name] for name in self.given if name not in self.sizes}
        variant = self.target.variant(constants, point[DTYPE] if self.dtypes else None)
        generator = self._generator(variant)
        sizes: Point = {name: point.get(name, s.default) for name, s in generator.sizes.items()}
        return generator.case(point, sizes)

    def valid_case(self, point: Point) -> SweepCase | None:
        with suppress(FibenchError):
            return self.case(point)
        return None

    def cases(self) -> tuple[list[SweepCase], list[InvalidCase]]:
        """The whole grid. At least one case is valid."""
        for name, size in self.sizes.items():
            if size.default is None and name not in self.given:
                raise FibenchError(f"no workload has a value for {name}; give it with --axis")
        valid, invalid = [], []
        for point in self.points():
            try:
                valid.append(self.case(point))
            except FibenchError as error:
                invalid.append(InvalidCase(point, str(error)))
        if not valid:
            raise FibenchError(f"no case is valid: {invalid[0].cause}")
        return valid, invalid

    def points(self) -> list[Point]:
        """Each listed case, with each combination of the other values that were given."""
        pools: Point = {DTYPE: self.dtypes} if self.dtypes else {}
        pools |= {name: values.listed for name, values in self.given.items()}
        pools = {name: pool for name, pool in pools.items() if name not in self._listed[0]}
        if (count := len(self._listed) * prod(map(len, pools.values()))) > MAX_CASES:
            raise FibenchError(
                f"the grid has {count:,} cases; the limit is {MAX_CASES:,}. Try --sample"
            )
        grid = [dict(zip(pools, values, strict=True)) for values in product(*pools.values())]
        points = [case | point for case in self._listed for point in grid]
        fixed = [name for name in points[0] if name not in self.sizes]
        check_definition_count(len({tuple(map(point.get, fixed)) for point in points}))
        return points

    def is_span(self, axis: str) -> bool:
        """Whether a sample may take any value between the axis's ends."""
        return axis not in self.given or self.given[axis].is_span

    def sample(self, count: int, random: Random) -> tuple[list[SweepCase], Pools]:
        """Up to `count` valid cases, and the values of each axis that they were drawn from."""
        if type(count) is not int or not 0 < count <= MAX_SAMPLE:
            raise FibenchError(f"a sample has 1 to {MAX_SAMPLE:,} cases, not {count!r}")
        pools: Point = {DTYPE: self.dtypes} if self.dtypes else {}
        for name in self.axes:
            size, given = self.sizes.get(name, Size(None)), self.given.get(name)
            pools[name] = pool = given.listed if given else (size.sampled_from, size.sampled_to)
            if self.is_span(name):
                pools[name] = candidate_sizes(int(pool[0]), int(pool[-1]), size.in_use, random)
        definitions = prod(len(pools[name]) for name in pools.keys() - self.sizes.keys())
        check_definition_count(min(definitions, count))
        least = {name: pools[name][0] for name in self.sizes if name not in self.given}
        causes = []

        def is_valid(point: Point) -> bool:
            try:
                nbytes = self.case(point).nbytes
            except FibenchError as error:
                causes.append(str(error))
                return False
            smallest = self.valid_case(point | least)
            return nbytes <= SAMPLED_BYTES + (smallest.nbytes if smallest else 0)

        if not (points := cover_pairs(pools, count, is_valid, random)):
            cause = causes[0] if causes else "all are too large; name each size with --axis"
            raise FibenchError(f"no valid case was found: {cause}")
        return [self.case(point) for point in points], pools

    def _parse_cases(self, cases: Sequence[Mapping[str, ValuesLike]]) -> list[Point]:
        """Returns the distinct cases, or one empty one, and adds their values to those given."""
        if not all(isinstance(case, Mapping) for case in cases):
            raise FibenchError("a case maps axes to values, as in {'rows': 8, 'dtype': 'float32'}")
        if any(case.keys() != cases[0].keys() for case in cases):
            raise FibenchError("every case must name the same axes")
        columns: Point = {}
        for name in cases[0] if cases else ():
            if name in self.given or (name == DTYPE and self.dtypes):
                raise FibenchError(f"{name} is in the cases, so it takes no values beside them")
            columns[name] = [_one_value(name, case[name]) for case in cases]
            if name == DTYPE:
                self.dtypes = list(dict.fromkeys(columns[name]))
            else:
                self.given[name] = Values(tuple(sorted(set(columns[name]))))
        rows = dict.fromkeys(zip(*columns.values(), strict=True))
        return [dict(zip(columns, row, strict=True)) for row in rows] or [{}]

    def _check_axis(self, name: str, values: Values) -> None:
        base, constants = self.target.base, self.target.constants
        if size := self.sizes.get(name):
            if not all(type(v) is int and size.least <= v <= size.most for v in values.listed):
                raise FibenchError(f"{name} takes whole numbers from {size.least} to {size.most:,}")
        elif name in base.const_axes and not self.target.family:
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


def check_definition_count(count: int) -> None:
    if count > MAX_DEFINITIONS:
        raise FibenchError(
            f"these constants and dtypes make {count:,} definitions; the limit is {MAX_DEFINITIONS}"
        )


def _one_value(name: str, given: ValuesLike) -> str | float:
    values = parse_dtypes(str(given)) if name == DTYPE else parse_values(name, given).listed
    if len(values) != 1:
        raise FibenchError(f"a case has one value of {name}, not {given!r}")
    return values[0]
