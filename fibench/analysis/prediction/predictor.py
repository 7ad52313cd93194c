"""Predictions from the traces of a dataset."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, TypedDict, Unpack

from fibench.analysis.current import latest
from fibench.analysis.gpu_specs import peaks_of
from fibench.analysis.load.filters import Filters
from fibench.analysis.load.sources import Location, TraceSource, warn_of
from fibench.analysis.load.traces import read
from fibench.analysis.prediction.query import Kernels, calls_of, complete_axes
from fibench.analysis.prediction.results import Accuracy, Prediction, Step
from fibench.analysis.prediction.training import TIMES, WARM_TIMES, Shape, Training, gather
from fibench.analysis.prediction.work import least_ms, least_work
from fibench.analysis.times import RANKING_COLUMNS
from fibench.errors import FibenchError
from fibench.schema import Status

if TYPE_CHECKING:
    from fibench.analysis.prediction.validation import FittedTime


_Kernel = tuple[Training, dict[str, "FittedTime"]]


class _Options(TypedDict, total=False):
    dataset: Location
    hardware: str | None
    time: str | None
    allow_loose: bool


class Predictor:
    """Reads the traces once, and fits each kernel when it is first asked about.

    For `hardware` a part of the name will do. With a `time`, only that one is fitted. With
    `allow_loose`, a pass under a looser tolerance than the definition's is learnt from too.
    """

    def __init__(
        self,
        dataset: Location | TraceSource = ".",
        *,
        hardware: str | None = None,
        time: str | None = None,
        allow_loose: bool = False,
    ) -> None:
        if time not in (None, *TIMES):
            raise FibenchError(f"there is no time {time!r}; use one of {', '.join(TIMES)}")
        source = dataset if isinstance(dataset, TraceSource) else TraceSource(dataset)
        wanted = Filters.of().of_columns([*RANKING_COLUMNS, "flops", "bytes"])
        traces = latest(read(source, wanted), "forward", allow_loose=allow_loose)
        # Whoever opened the source reports its problems.
        if source is not dataset:
            warn_of(source.problems)
        self._traces = traces[traces["status"] == Status.PASSED]
        self._definitions = source.definitions
        self._hardware, self._time = hardware, time
        self._kernel = cache(self._fit)

    def predict(
        self, definition: str, solution: str | None = None, axes: Mapping[str, int] | None = None
    ) -> Prediction:
        training, fits = self._kernel(definition, solution)
        filed, given = self._definitions.get(definition), axes or {}
        measured = [sample.shape.axes for some in training.samples.values() for sample in some]
        sizes = complete_axes(given, filed, measured)
        shape = Shape.of(definition, filed, sizes)
        floor = least_ms(least_work(filed, sizes), peaks_of(training.hardware), filed)
        reasons = (reason for fit in fits.values() for reason in fit.extrapolation(shape))
        return Prediction(
            axes=sizes,
            times={time: fit.estimate(shape, floor) for time, fit in fits.items()},
            extrapolation=list(dict.fromkeys(reasons)),
            assumed=[name for name in sizes if name not in given],
            accuracy=self.accuracy(definition, solution),
        )

    def accuracy(self, definition: str, solution: str | None = None) -> Accuracy:
        training, fits = self._kernel(definition, solution)
        return Accuracy(
            definition,
            training.solution,
            training.hardware,
            {t: fit.on_shapes.error if fit.on_shapes else None for t, fit in fits.items()},
            {
                t: fit.on_definitions.error if fit.on_definitions else None
                for t, fit in fits.items()
            },
            training.refused,
            training.notes,
        )

    def step(self, kernels: Kernels) -> Step:
        predicted = []
        for number, call in enumerate(calls_of(kernels), 1):
            try:
                kernel = self.predict(call.definition, call.solution, call.axes)
            except FibenchError as error:
                raise FibenchError(f"kernel {number} of the step: {error}") from None
            predicted.append((call.count, kernel))
        if len(models := {kernel.accuracy.hardware for _, kernel in predicted}) > 1:
            raise FibenchError(f"a step runs on one GPU model, not {' and '.join(sorted(models))}")
        if not (step := Step(predicted)).times:
            raise FibenchError("there is no time that every kernel of the step was measured by")
        return step

    def _fit(self, definition: str, solution: str | None) -> _Kernel:
        # Only fitting needs the extra, which also takes a second to import.
        from fibench.analysis.prediction.validation import MIN_SHAPES, FittedTime

        training = gather(self._traces, self._definitions, definition, solution, self._hardware)
        filed = self._definitions.get(definition)
        names, peaks = set(filed.axes if filed else ()), peaks_of(training.hardware)
        fits = {
            time: FittedTime(samples, definition, names, peaks, is_warm=time in WARM_TIMES)
            for time, samples in training.samples.items()
            if self._time in (None, time)
        }
        if usable := {time: fit for time, fit in fits.items() if fit.has_enough}:
            return training, usable
        message = (
            f"{training.solution} needs {self._time or 'times'} of at least {MIN_SHAPES} shapes "
            f"on {training.hardware}, which `fibench sweep` can measure"
        )
        if refused := training.refused:
            message += (
                f". {len(refused)} traces were refused as impossible, such as "
                f"{refused[0].uuid}: {refused[0].reason}"
            )
        raise FibenchError(message)


def predict(
    definition: str,
    solution: str | None = None,
    axes: Mapping[str, int] | None = None,
    **options: Unpack[_Options],
) -> Prediction:
    """Estimate a kernel's times at one shape. For many shapes, keep a `Predictor`."""
    return Predictor(**options).predict(definition, solution, axes)


def predict_step(kernels: Kernels, **options: Unpack[_Options]) -> Step:
    """Sum a list of kernels, each with a `definition`, a `solution`, `axes` and a `count`."""
    return Predictor(**options).step(kernels)
