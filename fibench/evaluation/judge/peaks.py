"""The best rates that a GPU model is seen to reach. Each is measured once, when first needed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import torch

from fibench.build.cache import cache_root
from fibench.dataset.writing import write_file
from fibench.errors import FibenchError
from fibench.schema import DTYPES, Definition, Environment
from fibench.schema.record import digest
from fibench.timing.device import Gpu
from fibench.timing.driver import queued_times

_METHOD = 1
"""Part of the cache's key, so that a new way to measure starts afresh."""
_REPEATS = 6
_STREAMED_BYTES = 1 << 30
# Memory that seems slower than this share of its bus was busy, or had not woken.
_LEAST_OF_BUS = 0.7
_SIDES = {"float64": 4096, "float32": 4096, "float16": 8192, "float8": 8192}


def arithmetic_of(definition: Definition) -> str:
    """The quickest arithmetic that its inputs, or its declared precision, allow."""
    tensors = (spec.dtype for spec in definition.inputs.values() if spec.shape is not None)
    floats = [d for d in (*tensors, definition.tolerance.precision) if d and DTYPES[d].is_float]
    if "float4_e2m1" in floats:
        return "float4"
    return f"float{8 * min((DTYPES[dtype].itemsize for dtype in floats), default=1)}"


class MeasuredPeaks:
    def __init__(self, gpu: Gpu, environment: Environment) -> None:
        self._gpu = gpu
        self._capability = (gpu.properties.major, gpu.properties.minor)
        model = [environment.hardware, gpu.properties.multi_processor_count]
        self._folder = cache_root() / "peaks" / digest([_METHOD, *model, environment.libs["cuda"]])
        self._known: dict[str, float | None] = {}

    def of(self, kind: str, paused: Callable[[], AbstractContextManager[None]]) -> float | None:
        """Bytes a second for "memory", and else FLOP/s. None if it cannot be measured."""
        # A GPU without a narrow type computes in the next wider one.
        if kind == "float4" and self._capability < (10, 0):
            kind = "float8"
        if kind == "float8" and self._capability < (8, 9):
            kind = "float16"
        if kind not in self._known and (kind in _SIDES or kind == "memory"):
            try:
                self._known[kind] = float((self._folder / kind).read_text())
            except (OSError, ValueError):
                # With no room now, there may be some for a later workload.
                with paused(), suppress(torch.OutOfMemoryError):
                    self._known[kind] = self._measure(kind)
        return self._known.get(kind)

    def _measure(self, kind: str) -> float | None:
        try:
            rate = _bandwidth() if kind == "memory" else _product_rate(kind)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return None
        finally:
            torch.cuda.empty_cache()
        # A rate that may be too low serves this process only. The next one measures again.
        causes = self._gpu.conditions(own_processes=0).throttled_by
        is_sound = causes is not None and set(causes) <= {"power_cap"}
        if kind == "memory":
            bus = self._gpu.bytes_per_ms
            is_sound &= bus is not None and rate >= _LEAST_OF_BUS * bus * 1e3
        if is_sound:
            with suppress(FibenchError):
                write_file(self._folder / kind, repr(rate).encode())
        return rate


def _bandwidth() -> float:
    source, target = torch.zeros(2, _STREAMED_BYTES // 4096, 1024, device="cuda")
    copying = 2 * _STREAMED_BYTES / _best_seconds(lambda: target.copy_(source))
    return max(copying, _STREAMED_BYTES / _best_seconds(lambda: source.sum(1)))


def _product_rate(kind: str) -> float:
    """Zeros draw the least power, so the clock stays at its highest."""
    side = _SIDES[kind]
    dtype = torch.float8_e4m3fn if kind == "float8" else getattr(torch, kind)
    a, b = torch.zeros(2, side, side, dtype=dtype, device="cuda")
    one = torch.ones((), device="cuda")
    precision = torch.get_float32_matmul_precision()
    # The rule for float32 allows TF32.
    torch.set_float32_matmul_precision("high")
    try:
        if kind == "float8":
            options = {"out_dtype": torch.float16, "use_fast_accum": True}
            seconds = _best_seconds(lambda: torch._scaled_mm(a, b.T, one, one, **options))  # type: ignore[arg-type]
        else:
            seconds = _best_seconds(lambda: a @ b.T)
    finally:
        torch.set_float32_matmul_precision(precision)
    return 2 * side**3 / seconds


def _best_seconds(call: Callable[[], object]) -> float:
    return min(queued_times(call, _REPEATS)) / 1e3
