"""A sweep over sizes, constants and dtypes: the whole grid, or a sample whose failures shrink."""

from collections.abc import Iterable, Iterator, Mapping
from random import Random
from typing import Any

from fibench.errors import FibenchError
from fibench.evaluation.evaluator import Evaluator
from fibench.evaluation.plan import SolutionLike
from fibench.schema import Definition
from fibench.sweep.outcomes import Counterexample, Outcome, Sweep
from fibench.sweep.runner import Runner
from fibench.sweep.sampling import Point, Pools
from fibench.sweep.shrinking import shrink
from fibench.sweep.space import CasesLike, Space
from fibench.sweep.values import ValuesLike
from fibench.sweep.variants import DtypesLike, Subject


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
    subject = Subject.find(evaluator.dataset, definition, family, solutions)
    space = Space(subject, axes or {}, dtypes, cases or ())
    runner = Runner(evaluator, prune=prune, is_sample=sample is not None, **options)
    if sample is None:
        if not space.given and not space.dtypes:
            known = ", ".join([*space.sizes, *space.subject.constants]) or "none"
            raise FibenchError(f"give an --axis, a --dtype or --sample N. The axes are: {known}")
        shapes, left_out = space.grid()
        if not shapes:
            raise FibenchError(f"no case is valid: {left_out[0].cause}")
        return Sweep(list(runner.run(shapes).values()), left_out)
    # The same cases every time, so that `resume` finds them.
    random = Random(options.get("seed") or 0)
    pools = space.pools(random)
    shapes = space.sample(pools, sample, random)
    outcomes = list(runner.run(sorted(shapes, key=lambda shape: shape.nbytes)).values())
    coverage = space.coverage(pools, _evaluated(outcomes))
    shrunk = [
        Counterexample(found, _shrunk(found, space, pools, runner))
        for found in _first_failures(outcomes)
    ]
    outcomes += [smallest for _, smallest in shrunk if smallest not in outcomes]
    return Sweep(outcomes, counterexamples=shrunk, coverage=coverage)


def _evaluated(outcomes: list[Outcome]) -> list[Point]:
    """The cases with a verdict for each solution that this machine can run."""
    runnable = {outcome.label for outcome in outcomes if outcome.trace}
    missed = [o.point for o in outcomes if o.label in runnable and not o.trace]
    return [o.point for o in outcomes if o.trace and o.point not in missed]


def _first_failures(outcomes: list[Outcome]) -> Iterator[Outcome]:
    """One of each status for each solution. Running into a limit is no bug."""
    seen = set()
    for outcome in outcomes:
        if _is_bug(outcome) and (key := (outcome.label, outcome.evaluation.status)) not in seen:
            seen.add(key)
            yield outcome


def _shrunk(found: Outcome, space: Space, pools: Pools, runner: Runner) -> Outcome:
    original = found.evaluation
    assert original.provenance
    seed = original.provenance.seed

    def failures(points: list[Point], **options: Any) -> Iterator[Outcome]:
        shapes = [shape for point in points if (shape := space.valid_shape(point))]
        for outcome in runner.run(shapes, found.label, seed=seed, **options).values():
            if _is_bug(outcome) and outcome.evaluation.status is original.status:
                yield outcome

    def first_failing(points: list[Point]) -> Point | None:
        return next((outcome.point for outcome in failures(points, save=False)), None)

    smallest = shrink(found.point, pools, space.spans, first_failing)
    # Of all the probes only this one is saved, and only if it fails a second time does it count.
    return found if smallest == found.point else next(failures([smallest]), found)


def _is_bug(outcome: Outcome) -> bool:
    return outcome.state == "failed" and not outcome.is_limit
