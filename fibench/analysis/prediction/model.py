"""A roofline fitted to the samples, and a Gaussian process on what it leaves unexplained.

The roofline carries the trend, so it is what remains far from any sample. The process follows
steps, such as a change of tile size. Errors are relative, so times are taken by their logarithms.
"""

import warnings
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from fibench.analysis.gpu_specs import Peaks
from fibench.analysis.load.columns import Floats
from fibench.analysis.prediction.training import Sample, Shape
from fibench.errors import needing_extra
from fibench.schema.noise import REPLAYED_FLOOR

with needing_extra("predict"):
    from scipy.optimize import nnls
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
    from threadpoolctl import ThreadpoolController

MAX_PROCESS_SAMPLES = 250
"""The time to fit a Gaussian process grows with the cube of its samples."""
DRIFT = 0.15
"""The uncertainty that is added for each factor of e between a shape and the measured region."""
_RIDGE_DOUBLINGS = np.arange(-6, 2.5, 0.5)
_CACHE_BYTES = (0, *2 ** np.arange(22, 27.5, 0.5))
_THREADS = ThreadpoolController()


class View(NamedTuple):
    """What a model sees of a shape besides its work. With no axes it applies to any definition."""

    axes: Sequence[str] = ()
    has_item_costs: bool = False
    """A cost for each item of an axis holds only within one definition."""
    is_warm: bool = False


class Model:
    def __init__(self, samples: Sequence[Sample], view: View, peaks: Peaks) -> None:
        self._axes, self._priced = view.axes, view.axes if view.has_item_costs else ()
        self._caches = _CACHE_BYTES if view.is_warm else (0,)
        shapes = [sample.shape for sample in samples]
        ms = np.array([sample.ms for sample in samples])
        self._fit_roofline(shapes, ms, peaks.tflops / peaks.terabytes_per_s)
        self._measured = self._features(shapes)
        self._fit_process(np.log(ms / self._roofline(shapes)))

    def estimate(self, shapes: Sequence[Shape]) -> tuple[Floats, Floats]:
        """Each time, and the standard deviation of its logarithm before calibration."""
        correction, deviation = self._process.predict(self._features(shapes), return_std=True)
        drift = DRIFT * np.array([self.distance_outside(shape) for shape in shapes])
        return self._roofline(shapes) * np.exp(correction), np.hypot(deviation, drift)

    def distance_outside(self, shape: Shape) -> float:
        """The distance from the convex hull of the samples, as the logarithm of a factor."""
        offsets = (self._measured - self._features([shape])).T
        # The heavy last row makes the weights sum to one.
        system = np.vstack([offsets, np.full(offsets.shape[1], 1e3)])
        return float(nnls(system, np.append(np.zeros(len(offsets)), 1e3))[1])

    def _features(self, shapes: Sequence[Shape]) -> Floats:
        rows = [[shape.sizes[axis] for axis in self._axes] or shape.work for shape in shapes]
        sizes: Floats = np.array(rows, float).clip(0.5)
        return np.log(sizes, out=sizes)

    def _terms(self, shapes: Sequence[Shape], ridge: float, cache: float) -> Floats:
        """A launch, the slower of memory and arithmetic, and a cost for each item of an axis."""
        flops, moved = np.array([shape.work for shape in shapes], float).T
        # A warm call whose data fits in L2 moves it about twice as fast.
        moved /= 1 + 1 / (1 + (moved / cache) ** 8) if cache else 1
        # The two overlap imperfectly, which rounds the roofline's corner.
        bound = np.linalg.norm([moved, flops / ridge], 4, axis=0)
        sizes = [[float(shape.sizes[axis]) for shape in shapes] for axis in self._priced]
        return np.column_stack([np.ones(len(shapes)), bound, *sizes])

    def _roofline(self, shapes: Sequence[Shape]) -> Floats:
        ms: Floats = self._terms(shapes, self._ridge, self._cache) @ self._costs
        # With no launch cost, an empty shape would take no time, which has no logarithm.
        return ms.clip(self._shortest / 100)

    def _fit_roofline(self, shapes: Sequence[Shape], ms: Floats, sheet_ridge: float) -> None:
        def fit(doublings: float, cache: float) -> tuple[float, Floats]:
            relative = self._terms(shapes, sheet_ridge * 2**doublings, cache) / ms[:, None]
            scales = np.maximum(np.linalg.norm(relative, axis=0), 1e-300)
            costs, misfit = nnls(relative / scales, np.ones(len(ms)))
            # Samples on one side of the ridge cannot place it, and then the data sheet does.
            # A cache is assumed only if it fits clearly better.
            penalty = (1 + 0.02 * abs(doublings)) * (1.1 if cache else 1)
            return round(misfit * penalty, 9), costs / scales

        guesses = product(sorted(_RIDGE_DOUBLINGS, key=abs), self._caches)
        doublings, self._cache = min(guesses, key=lambda guess: fit(*guess)[0])
        self._ridge, self._costs = sheet_ridge * 2**doublings, fit(doublings, self._cache)[1]
        self._shortest = float(ms.min())

    def _fit_process(self, residuals: Floats) -> None:
        reach = np.full(self._measured.shape[1], 2.0)
        kernel = ConstantKernel(0.01, (1e-4, 4)) * Matern(reach, (0.5, 50), nu=1.5)
        kernel += WhiteKernel(1e-3, (REPLAYED_FLOOR**2, 1))
        rows = np.random.default_rng(0).permutation(len(residuals))[:MAX_PROCESS_SAMPLES]
        # Threads only slow matrices this small. A length at its bound is an axis of no effect.
        with _THREADS.limit(limits=1), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            process = GaussianProcessRegressor(kernel)
            self._process = process.fit(self._measured[rows], residuals[rows])
