"""Notices when a solution replaces a clock, or any part of the code that times it."""

import sys
import time
from collections.abc import Callable
from types import FunctionType

import torch

from fibench.failures import Failure
from fibench.timing.driver import cu

_OWN_MODULES = ("fibench.timing", "fibench.evaluation", "fibench.inputs", "fibench.build.kernel")
_ABSENT = object()


def watch() -> Callable[[], None]:
    """Returns a check that raises if anything watched has changed since now."""
    watched: list[tuple[object, str]] = [
        (time, "perf_counter"),
        (torch, "sum"),
        *((torch.Tensor, name) for name in ("copy_", "fill_")),
        *((torch.cuda, name) for name in ("Event", "CUDAGraph", "synchronize", "set_stream")),
        *((torch.cuda.Event, name) for name in ("record", "elapsed_time", "synchronize")),
        *((torch.cuda.CUDAGraph, name) for name in ("capture_begin", "capture_end", "replay")),
        *((cu, name) for name in ("cuCtxSynchronize", "cuGraphLaunch")),
        (cu, "cuCtxResetPersistingL2Cache"),
    ]
    owners: list[object] = [m for n, m in sys.modules.items() if n.startswith(_OWN_MODULES)]
    for owner in owners:
        for name, value in vars(owner).items():
            if name.startswith("__") or isinstance(value, staticmethod | classmethod):
                continue
            watched.append((owner, name))
            if isinstance(value, FunctionType):
                watched.append((value, "__code__"))
            elif isinstance(value, type) and value.__module__ == getattr(owner, "__name__", None):
                owners.append(value)
    originals = [(owner, name, getattr(owner, name, _ABSENT)) for owner, name in watched]

    def check() -> None:
        for owner, name, original in originals:
            if getattr(owner, name, _ABSENT) is not original:
                what = f"{getattr(owner, '__name__', owner)}.{name}"
                raise Failure("tampering", f"the solution replaced {what}, which timing relies on")

    return check
