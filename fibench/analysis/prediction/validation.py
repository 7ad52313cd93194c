"""Models whose intervals follow from their errors on samples that they were not fitted to."""

import math
from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fibench.analysis.gpu_specs import Peaks
from fibench.analysis.load.columns import Floats
from fibench.analysis.prediction.model import Model, View
from fibench.analysis.prediction.results import COVERAGE, Estimate, HeldOutError
from fibench.analysis.prediction.training import Sample, Shape

FOLDS = 10
_NORMAL_WIDTH = 1.645
MIN_SHAPES = 3
UNTESTED_FACTOR = 3
"""The least margin for a new definition, when there are no two to test on each other."""
HULL_TOLERANCE = 1.5
_MAX_LOG_MARGIN = math.log(1000)


@dataclass(frozen=True)
class HeldOut:
    """An entry for each sample, from the model that was fitted without the sample's fold."""

    ratios: Floats
    """Estimated over measured time."""
    deviations: Floats
    folds: NDArray[np.int64]
    groups: int

    @property
    def width(self) -> float:
        """How many of a model's deviations an interval spans on each side."""
        return _width(self._scores)

    @property
    def error(self) -> HeldOutError:
        errors, scores = np.abs(self.ratios - 1), self._scores
        # No sample has a say in the width of its own interval.
        widths = np.array([_width(scores[self.folds != fold]) for fold in np.unique(self.folds)])
        return HeldOutError(
            mean=float(errors.mean()),
            median=float(np.median(errors)),
            worst=float(errors.max()),
            within_interval=float((scores <= widths[self.folds]).mean()),
            held_out=self.groups,
        )

    @property
    def _scores(self) -> Floats:
        return np.abs(np.log(self.ratios)) / self.deviations


class FittedTime:
    """One time of one kernel. It learns from similar definitions if its own has too few samples."""

    def __init__(
        self,
        samples: Sequence[Sample],
        definition: str,
        names: Set[str],
        peaks: Peaks,
        is_warm: bool,
    ) -> None:
        """`names` are those of all the definition's axes."""
        self._all, self._peaks = samples, peaks
        own = [sample for sample in samples if sample.shape.definition == definition]
        self._is_borrowed = _count_shapes(own) < MIN_SHAPES
        self._samples = samples if self._is_borrowed else own
        # Definitions with the same axes differ only in their constants, whose effect can be learnt.
        is_family = all(sample.shape.sizes.keys() == names for sample in samples)
        is_varied = len({sample.shape.definition for sample in samples}) >= MIN_SHAPES
        shared = _differing(samples) if is_family and is_varied else ()
        self._view = self._across = View(shared, is_warm=is_warm)
        if not self._is_borrowed:
            self._view = View(list(own[0].shape.axes), has_item_costs=True, is_warm=is_warm)

    @property
    def has_enough(self) -> bool:
        return _count_shapes(self._samples) >= MIN_SHAPES

    @cached_property
    def on_shapes(self) -> HeldOut | None:
        groups = [sample.shape.key for sample in self._samples]
        return hold_out(self._samples, groups, self._view, self._peaks)

    @cached_property
    def on_definitions(self) -> HeldOut | None:
        groups = [sample.shape.definition for sample in self._all]
        return hold_out(self._all, groups, self._across, self._peaks)

    @cached_property
    def _model(self) -> Model:
        return Model(self._samples, self._view, self._peaks)

    def estimate(self, shape: Shape, least_ms: float) -> Estimate:
        [ms], [deviation] = (values.tolist() for values in self._model.estimate([shape]))
        tests = [self.on_shapes, self.on_definitions if self._is_borrowed else None]
        margin = deviation * max(test.width for test in tests if test)
        if self._is_borrowed and not self.on_definitions:
            margin = max(margin, math.log(UNTESTED_FACTOR))
        ms, factor = max(ms, least_ms), math.exp(min(margin, _MAX_LOG_MARGIN))
        return Estimate(ms, max(ms / factor, least_ms), ms * factor)

    def extrapolation(self, shape: Shape) -> Iterator[str]:
        if self._is_borrowed:
            names = sorted({sample.shape.definition for sample in self._samples})
            yield f"the definition has too few traces, so this is learnt from {', '.join(names)}"
        outside = list(self._outside_ranges(shape))
        yield from outside
        if not outside and self._model.distance_outside(shape) > math.log(HULL_TOLERANCE):
            yield "no measured shape combines its sizes like this one"

    def _outside_ranges(self, shape: Shape) -> Iterator[str]:
        measured = [self._sizes(sample.shape) for sample in self._samples]
        for name, size in self._sizes(shape).items():
            low, high = (end(sizes[name] for sizes in measured) for end in (min, max))
            if not low <= size <= high:
                yield f"{name}={size:,.0f} is outside the measured {low:,.0f} to {high:,.0f}"

    def _sizes(self, shape: Shape) -> dict[str, float]:
        return {axis: shape.sizes[axis] for axis in self._view.axes} or shape.work._asdict()


def _differing(samples: Sequence[Sample]) -> list[str]:
    first = samples[0].shape.sizes
    return [axis for axis in first if any(s.shape.sizes[axis] != first[axis] for s in samples)]


def _count_shapes(samples: Sequence[Sample]) -> int:
    return len({sample.shape.key for sample in samples})


def hold_out(
    samples: Sequence[Sample], groups: Sequence[Hashable], view: View, peaks: Peaks
) -> HeldOut | None:
    """A group's samples leave together, so that none is judged by a model that saw its twin."""
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    if len(numbers) < 2:
        return None
    dealt = np.random.default_rng(0).permutation(len(numbers)) % FOLDS
    folds = dealt[[numbers[group] for group in groups]]
    ratios, deviations = np.empty((2, len(samples)))
    for fold in np.unique(folds):
        is_out = folds == fold
        model = Model(list(compress(samples, ~is_out)), view, peaks)
        unseen = list(compress(samples, is_out))
        ms, deviations[is_out] = model.estimate([sample.shape for sample in unseen])
        ratios[is_out] = ms / [sample.ms for sample in unseen]
    return HeldOut(ratios, deviations, folds, len(numbers))


def _width(scores: Floats) -> float:
    """The conformal quantile, though never narrower than the process itself believes."""
    rank = math.ceil(COVERAGE * (len(scores) + 1))
    # Too few scores do not reach the quantile, so their worst is stretched.
    stretch = math.sqrt(max(1, COVERAGE / (1 - COVERAGE) / len(scores)))
    return stretch * max(float(np.sort(scores)[min(rank, len(scores)) - 1]), _NORMAL_WIDTH)
