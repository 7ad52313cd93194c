"""The few operations on CUDA streams and the driver that torch does not offer."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from cuda.bindings import driver as cu

__all__ = ["checked", "cu", "new_stream", "queued_times", "spin"]


class DriverError(RuntimeError):
    pass


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns its status first."""
    status, *values = result
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("CUDA out of memory")
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DriverError(status.name)
    return values[0] if values else None


def new_stream() -> torch.cuda.Stream:
    """A stream outside torch's pool, which a solution cannot be handed by chance.

    It is a blocking one: code that launches on the legacy default stream stays in order with it.
    """
    return torch.cuda.ExternalStream(int(checked(cu.cuStreamCreate(0))))


def queued_times(call: Callable[[], object], count: int) -> list[float]:
    """The milliseconds of `count` calls. They queue behind one more, so no launch is timed."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for event in events:
        call()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(events)]


def spin(milliseconds: float) -> None:
    """Keeps the current stream busy for about this long."""
    torch.cuda._sleep(int(milliseconds * _cycles_per_ms()))


@cache
def _cycles_per_ms() -> int:
    clock_rate = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE
    return int(checked(cu.cuDeviceGetAttribute(clock_rate, 0)))
