"""Lists each GPU launch of a call with CUPTI, in the profiled process."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from fibench.errors import FibenchError
from fibench.profiling.launches import Marks, Recorded, Row, family_of, typical
from fibench.timing.cupti import Recorder, read_launches, read_markers
from fibench.timing.device import L2Flusher

_CALLS = 7
_BUDGET_S = 1.0


class Tracer:
    """Records the launches of a call. A process can have only one."""

    def __init__(self) -> None:
        try:
            self._recorder = Recorder()
            with self._recorder.recording(with_markers=True):
                pass
        except (OSError, RuntimeError) as error:
            remedy = "run under no other profiler, with a build of torch for CUDA"
            raise FibenchError(f"profiling needs torch's CUPTI: {remedy} ({error})") from None
        self._l2 = L2Flusher()

    def trace(self, run: Callable[[], None], restore: Callable[[], None]) -> tuple[int, list[Row]]:
        """How many calls were traced, each after a flush of L2, and the launches of one."""
        marks = Marks()
        markers: list[int] = []
        deadline = time.monotonic() + _BUDGET_S
        with self._recorder.recording(with_markers=True) as buffers:
            while (len(markers) < _CALLS and time.monotonic() < deadline) or not markers:
                with self._marked(marks):
                    restore()
                    self._l2.flush()
                with self._marked(marks) as marker:
                    run()
                markers.append(marker)
        marks.launches += map(Recorded._make, read_launches(buffers))
        marks.by_correlation |= read_markers(buffers)
        if not marks.launches:
            raise FibenchError("CUPTI recorded nothing; is another profiler running?")
        by_marker = marks.bound()
        rows = typical([by_marker.get(marker, []) for marker in markers])
        return len(markers), [row | _names(row["symbol"]) for row in rows]

    @contextmanager
    def _marked(self, marks: Marks) -> Iterator[int]:
        marker, start = len(marks.spans) + 1, self._recorder.now_ns()
        with self._recorder.marked(marker):
            yield marker
            torch.cuda.synchronize()
        marks.spans[marker] = (start, self._recorder.now_ns())


def _names(symbol: str) -> Row:
    # Any other name would be taken for a type: "f" for float.
    name = torch._C._demangle(symbol) if symbol.startswith("_Z") else symbol
    return {"name": name, "family": family_of(name)}
