"""Places each result under its GPU's roofline."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from fibench.evaluation.judge.expected import ExpectedCache
from fibench.evaluation.judge.flop_count import WorkEstimator
from fibench.evaluation.judge.peaks import MeasuredPeaks, arithmetic_of
from fibench.schema import Environment
from fibench.schema.roofline import Roofline
from fibench.timing.device import Gpu

Paused = Callable[[], AbstractContextManager[None]]


class RooflineModel:
    def __init__(self, gpu: Gpu | None, environment: Environment) -> None:
        self._peaks = gpu and MeasuredPeaks(gpu, environment)
        self._estimator = WorkEstimator()

    def roofline_for(
        self, expected: ExpectedCache, performance: dict[str, Any], paused: Paused
    ) -> dict[str, Any]:
        """More fields for `Performance`. `paused` stops the solution while the GPU is needed."""
        # A warm call may find its data in L2, which is faster than the memory's roof.
        ms = performance.get("kernel_gpu_ms" if self._peaks else "kernel_ms")
        if not ms or expected.gradients:
            return {}
        flops, moved = performance.get("flops", 0), performance.get("bytes", 0)
        is_counted = "flops" in performance or "bytes" in performance
        if not is_counted:
            flops, moved = self._estimator.work(expected, paused)
        if not flops and not moved:
            return {}
        peaks: tuple[float | None, float | None] = (None, None)
        if self._peaks:
            peaks = (
                self._peaks.of(arithmetic_of(expected.definition), paused) if flops else None,
                self._peaks.of("memory", paused),
            )
        source = "hook" if is_counted else "reference"
        return {"roofline": placed(flops, moved, ms, *peaks, counted_by=source)}


def placed(
    flops: int,
    moved_bytes: int,
    ms: float,
    peak_flops_per_s: float | None,
    peak_bytes_per_s: float | None,
    *,
    counted_by: str,
) -> Roofline:
    flops_per_s, bytes_per_s = flops / ms * 1e3, moved_bytes / ms * 1e3
    figures = {
        "achieved_tflops": flops_per_s / 1e12,
        "achieved_gigabytes_per_s": bytes_per_s / 1e9,
        "peak_tflops": (peak_flops_per_s or 0) / 1e12,
        "peak_gigabytes_per_s": (peak_bytes_per_s or 0) / 1e9,
    }
    fields: dict[str, Any] = {"counted_by": counted_by}
    if peak_bytes_per_s and (peak_flops_per_s or not flops):
        shares = {
            "memory": bytes_per_s / peak_bytes_per_s,
            "compute": flops_per_s / (peak_flops_per_s or 1),
        }
        fields["bound"] = max(shares, key=shares.__getitem__)
        figures["speed_of_light"] = shares[fields["bound"]]
    fields |= {name: float(f"{value:.4g}") for name, value in figures.items() if value}
    return Roofline(**fields)
