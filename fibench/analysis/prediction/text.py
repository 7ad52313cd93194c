"""Predictions as tables of text, and the warnings that go with them."""

from fibench.analysis.prediction.results import COVERAGE, Accuracy, Estimate, Prediction, Step
from fibench.analysis.report.text import TextTable
from fibench.dataset.browsing import cell
from fibench.schema.units import duration

_ESTIMATE = ["estimate", f"{COVERAGE:.0%} interval"]
_MAX_REFUSALS = 5


def tables_of(result: Prediction | Accuracy | Step) -> list[TextTable]:
    if isinstance(result, Accuracy):
        return [_errors(result)]
    if isinstance(result, Step):
        return [_kernels(result), _times(f"The step on {result.hardware}", result.times)]
    title = f"{result.accuracy.solution} at {cell(result.axes)}"
    return [_times(title, result.times), _errors(result.accuracy)]


def warnings_of(result: Prediction | Accuracy | Step) -> list[str]:
    if isinstance(result, Step):
        return [
            f"kernel {number}: {line}"
            for number, (_, kernel) in enumerate(result.kernels, 1)
            for line in warnings_of(kernel)
        ]
    if isinstance(result, Prediction):
        lines = [f"extrapolating: {reason}" for reason in result.extrapolation]
        return lines + warnings_of(result.accuracy)
    lines = [f"refused {one.solution} on {one.uuid}: {one.reason}" for one in result.refused]
    if (more := len(lines) - _MAX_REFUSALS) > 0:
        lines[_MAX_REFUSALS:] = [f"refused {more} more, which --json lists"]
    return lines + result.notes


def _cells(estimate: Estimate) -> list[str]:
    return [duration(estimate.ms), f"{duration(estimate.low)} to {duration(estimate.high)}"]


def _times(title: str, times: dict[str, Estimate]) -> TextTable:
    rows = [[time, *_cells(estimate)] for time, estimate in times.items()]
    return TextTable(title, ["time", *_ESTIMATE], rows, 1)


def _errors(accuracy: Accuracy) -> TextTable:
    rows = []
    for noun, errors in (
        ("shapes", accuracy.held_out_shapes),
        ("definitions", accuracy.held_out_definitions),
    ):
        for time, error in errors.items():
            if error:
                shares = (f"{share:.1%}" for share in (error.mean, error.median, error.worst))
                rows.append(
                    [time, f"{error.held_out} {noun}", *shares, f"{error.within_interval:.0%}"]
                )
        if not any(errors.values()):
            rows.append(["all", f"too few {noun}", *"----"])
    header = ["time", "held out", "mean", "median", "worst", "within interval"]
    return TextTable(f"Error of {accuracy.solution} on {accuracy.hardware}", header, rows, 2)


def _kernels(step: Step) -> TextTable:
    time, total = next(iter(step.times.items()))
    rows = []
    for count, kernel in step.kernels:
        estimate, error = kernel.times[time], kernel.accuracy.held_out_shapes[time]
        shares = [f"{count * estimate.ms / total.ms:.0%}", f"{error.mean:.1%}" if error else "-"]
        rows.append(
            [kernel.accuracy.solution, cell(kernel.axes), str(count), *_cells(estimate), *shares]
        )
    header = ["solution", "axes", "calls", *_ESTIMATE, "share", "held-out error"]
    return TextTable(f"{time} of each call", header, rows, 2)
