"""A sweep over sizes, constants and dtypes: the whole grid, or a sample whose failures shrink."""

from collections.abc import Iterable, Iterator, Mapping
from random import Random
from typing import Any

from fibench.dataset.query import SolutionLike
from fibench.errors import FibenchError
from fibench.evaluation.evaluator import Evaluator
from fibench.schema import Definition
from fibench.sweep.grid import CasesLike, Grid
from fibench.sweep.results import Counterexample, Outcome, Sweep, group_by
from fibench.sweep.runner import Runner
from fibench.sweep.sampling import Point, Pools, coverage
from fibench.sweep.shrinking import shrink
from fibench.sweep.target import SweepTarget
from fibench.sweep.values import DtypesLike, ValuesLike


def sweep(
    evaluator: Evaluator,
    definition: str | Definition | None = None,
    axes: Mapping[str, ValuesLike] | None = None,
    *,
    family: str | None = None,
    solutions: Iterable[SolutionLike] | None = None,
    dtypes: DtypesLike = None,
    cases: CasesLike | None = None,
    sample: int | None = None,
    prune: bool = True,
    **options: Any,
) -> Sweep:
    """Evaluates solutions on every combination of the axes' values, or on a sample of cases.

    An axis is a size or one of a family's constants, and its values are numbers or text such as
    "1..4k". Each of `cases` fixes several axes together, "dtype" among them if it likes.
    `options` are those of `Evaluator.evaluate`.
    """
    if cases is not None and sample is not None:
        raise FibenchError("--sample does not go with --case")
    target = SweepTarget(evaluator.dataset, definition, family, solutions)
    grid = Grid(target, axes or {}, dtypes, cases or ())
    runner = Runner(evaluator, prune=prune, is_sample=sample is not None, **options)
    if sample is None:
        if not grid.given and not grid.dtypes:
            known = ", ".join([*grid.sizes, *target.constants]) or "none"
            raise FibenchError(f"give an --axis, a --dtype or --sample N. The axes are: {known}")
        valid, invalid = grid.cases()
        return Sweep(runner.run(valid), invalid)
    # The same cases every time, so that `resume` finds them.
    sampled, pools = grid.sample(sample, Random(options.get("seed") or 0))
    outcomes = runner.run(sorted(sampled, key=lambda case: case.nbytes))
    covered = coverage(pools, _evaluated(outcomes))
    bugs = group_by(filter(_is_bug, outcomes), lambda bug: (bug.label, bug.evaluation.status))
    shrunk = [Counterexample(bug, _shrunk(bug, grid, pools, runner)) for bug, *_ in bugs.values()]
    outcomes += [smallest for _, smallest in shrunk if smallest not in outcomes]
    return Sweep(outcomes, counterexamples=shrunk, coverage=covered)


def _evaluated(outcomes: list[Outcome]) -> list[Point]:
    """The cases with a verdict for each solution that this machine can run."""
    runnable = {outcome.label for outcome in outcomes if outcome.trace}
    missed = [o.point for o in outcomes if o.label in runnable and not o.trace]
    return [o.point for o in outcomes if o.trace and o.point not in missed]


def _shrunk(found: Outcome, grid: Grid, pools: Pools, runner: Runner) -> Outcome:
    """The smallest case on which the solution fails with the same status and seed."""
    original = found.evaluation
    assert original.provenance
    seed = original.provenance.seed

    def failures(points: list[Point], **options: Any) -> Iterator[Outcome]:
        cases = [case for point in points if (case := grid.valid_case(point))]
        for outcome in runner.run(cases, found.label, seed=seed, **options):
            if _is_bug(outcome) and outcome.evaluation.status is original.status:
                yield outcome

    def first_failing(points: list[Point]) -> Point | None:
        return next((outcome.point for outcome in failures(points, save=False)), None)

    spans = list(filter(grid.is_span, grid.axes))
    smallest = shrink(found.point, {axis: pools[axis] for axis in grid.axes}, spans, first_failing)
    # No other probe is saved. This one counts only if it fails a second time.
    return found if smallest == found.point else next(failures([smallest]), found)


def _is_bug(outcome: Outcome) -> bool:
    return outcome.state == "failed" and not outcome.is_limit
