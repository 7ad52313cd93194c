"""Plotly figures as plain dictionaries, which the notebook helpers and the page both draw."""

import html
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from fibench.analysis.gpu_specs import PEAKS, Peaks
from fibench.analysis.load.columns import Floats, axes_of, axis_values, optional
from fibench.analysis.matrix import ResultMatrix
from fibench.dataset.browsing import cell

Figure = dict[str, Any]

COLOURS = (
    *("#4f6bed", "#f08c1b", "#12a37f", "#e0457b", "#9061e8"),
    *("#1aa3d1", "#b08a00", "#d1493b", "#6f9e1c", "#7a8599"),
)
_SYMBOLS = ("circle", "diamond", "square", "triangle-up")
_GUIDE = {"color": "#8a93a6", "width": 1.5, "dash": "dash"}


class Plotter:
    """Draws one group of results. A solution has the same colour in each figure."""

    def __init__(self, matrix: ResultMatrix, results: pd.DataFrame) -> None:
        self._matrix, self._results = matrix, results
        self._workloads = results.take(matrix.workload_rows)
        self._labels = np.array([_text(cell(axes)) for axes in axis_values(self._workloads)])

    @property
    def axes(self) -> list[str]:
        """The workloads' axes, starting with the one that has the most values."""
        return sorted(axes_of(self._workloads), key=lambda axis: -self._workloads[axis].nunique())

    @property
    def has_costs(self) -> bool:
        return bool((self._cost("flops") * self._cost("bytes") * self._matrix.ms > 0).any())

    def time(self, axis: str) -> Figure:
        sizes = self._workloads[axis].to_numpy(float, na_value=np.nan)
        # A line between workloads that differ in other axes too would suggest a trend.
        varying = [name for name in self.axes if self._workloads[name].nunique() > 1]
        mode = "lines+markers" if varying == [axis] else "markers"
        micros = self._matrix.ms * 1e3
        data = self._scatters(np.broadcast_to(sizes, micros.shape), micros, "%{y:,.3~r} µs", mode)
        is_wide = np.nanmin(sizes) > 0 and np.nanmax(sizes) / np.nanmin(sizes) > 20
        time = str(self._matrix.group["time"]).removesuffix("_ms")
        return _figure(data, _axis(axis, log=bool(is_wide)), _axis(f"{time} (µs)", log=True))

    def roofline(self, peaks: Peaks | None = None) -> Figure:
        flops, size = self._cost("flops"), self._cost("bytes")
        intensity, tflops = flops / size, flops / self._matrix.ms / 1e9
        data = self._scatters(intensity, tflops, "%{y:,.3~r} TFLOP/s", "markers")
        if peaks := peaks or PEAKS.get(str(self._matrix.group["hardware"])):
            ridge = peaks.tflops / peaks.terabytes_per_s
            ends = [np.nanmin(intensity) / 2, np.nanmax(intensity) * 2]
            corners = np.unique([*ends, np.clip(ridge, ends[0], ends[1])])
            roof = np.minimum(corners * peaks.terabytes_per_s, peaks.tflops)
            name = f"peak: {peaks.terabytes_per_s:g} TB/s, {peaks.tflops:g} TFLOP/s"
            data.append(_line(name, corners, roof) | {"line": _GUIDE, "hoverinfo": "name"})
        return _figure(data, _axis("FLOP per byte", log=True), _axis("TFLOP/s", log=True))

    def share(self, baseline: int | None) -> Figure:
        """The share of workloads at or above each speedup. Only passes count towards it."""
        matrix = self._matrix
        if baseline is None:
            speedups, over = matrix.over_reference, "the reference"
        else:
            speedups = (matrix.ms[baseline] / matrix.ms)[:, matrix.passed[baseline]]
            over = "the baseline"
        data = []
        for index, style in self._styles():
            steps = np.sort(speedups[index][np.isfinite(speedups[index])])
            if len(steps) and index != baseline:
                # Each point gives the share up to its speedup, and the line falls after it.
                x = np.array([np.nanmin(speedups) / 1.2, *steps, steps[-1]])
                counts = np.array([len(steps), *(len(steps) - np.searchsorted(steps, steps)), 0])
                data.append(
                    _line(matrix.solutions[index], x, counts / speedups.shape[1])
                    | {"line": {"color": style["color"], "shape": "vh", "width": 2}, "meta": index}
                    | {"hovertemplate": "%{y:.0%} at %{x:,.3~r}x or more"}
                )
        shares = _axis("share of workloads at or above it") | {"tickformat": ".0%"}
        speedup = _axis(f"speedup over {over}", log=True) | {"ticksuffix": "x"}
        return _figure(data, speedup, shares | {"range": [0, 1.04]})

    def _cost(self, name: str) -> Floats:
        values = optional(self._results, name).to_numpy()[self._matrix.rows]
        return np.where(self._matrix.passed & (values > 0), values, np.nan)

    def _styles(self) -> Iterator[tuple[int, dict[str, Any]]]:
        styles = cycle((colour, symbol) for symbol in _SYMBOLS for colour in COLOURS)
        for index, (colour, symbol) in zip(self._matrix.order, styles, strict=False):
            yield index, {"color": colour, "symbol": symbol, "size": 7, "opacity": 0.85}

    def _scatters(self, x: Floats, y: Floats, value: str, mode: str) -> list[Figure]:
        data = []
        for index, style in self._styles():
            order = np.argsort(x[index], kind="stable")
            if len(shown := order[np.isfinite(x[index] * y[index])[order]]):
                data.append(
                    _line(self._matrix.solutions[index], x[index, shown], y[index, shown])
                    | {"mode": mode, "marker": style, "line": {"width": 1.5}, "meta": index}
                    | {"text": self._labels[shown].tolist()}
                    | {"hovertemplate": f"<b>{value}</b><br>%{{text}}"}
                )
        return data


def titled(figure: Figure, title: str) -> Figure:
    return figure | {"layout": figure["layout"] | {"title": {"text": _text(title)}}}


def _line(name: str, x: Floats, y: Floats) -> Figure:
    points = {"x": _short(x), "y": _short(y)}
    return {"type": "scatter", "mode": "lines", "name": _text(name), **points}


def _short(values: Floats) -> list[float]:
    return [float(f"{value:.7g}") for value in values.tolist()]


def _axis(title: str, *, log: bool = False) -> Figure:
    scale = (
        {"type": "log", "minorloglabels": "complete", "minexponent": 4}
        if log
        else {"type": "linear"}
    )
    return {"title": {"text": _text(title)}, "automargin": True, "zeroline": False, **scale}


def _figure(data: Sequence[Figure], x: Figure, y: Figure) -> Figure:
    layout = {"xaxis": x, "yaxis": y, "showlegend": True, "hoverlabel": {"namelength": -1}}
    return {"data": list(data), "layout": layout}


def _text(text: str) -> str:
    """Escapes a label, in which Plotly would read tags, and TeX between dollars."""
    return html.escape(text, quote=False).replace("$", "&#36;")
