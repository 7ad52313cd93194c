"""Times a call by the host's clock, CUDA events or CUPTI, and waits for every stream."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

import torch

from fibench.failures import Failure
from fibench.timing.cupti import Activity, Recorder, read_activities
from fibench.timing.device import L2Flusher
from fibench.timing.driver import checked, cu, new_stream, spin

Call = Callable[[], object]
Between = Callable[[int], None]
"""Untimed work before sample `i`. It is also called after the last, with `i` equal to `count`."""

# Long enough for the host to queue one graph replay and its event.
_QUEUE_MS = 0.04
_MAX_BLOCK_MS = 1.0


@dataclass
class Samples:
    """The times of repeated calls, in milliseconds."""

    clock: str
    times: list[float]
    busy: list[float]
    """How much of each time the GPU was at work, or zeros if the clock cannot tell."""
    kernels: list[str] = field(default_factory=list)

    def after(self, warmup: int, calls: int = 1) -> "Samples":
        """Drops the `warmup` first samples, and divides the rest by the `calls` in each."""
        times, busy = ([t / calls for t in all_[warmup:]] for all_ in (self.times, self.busy))
        return Samples(self.clock, times, busy, self.kernels)


class HostClocks:
    """The timers of a CPU, which all read the host's clock. Each takes `count` samples."""

    cupti_status = "no_cupti:NoGPU"
    recorder: Recorder | None = None

    def synchronize(self) -> None:
        pass

    def host(self, call: Call, count: int, between: Between) -> Samples:
        times = []
        for index in range(count):
            between(index)
            self.synchronize()
            start = perf_counter()
            call()
            self.synchronize()
            times.append((perf_counter() - start) * 1e3)
        between(count)
        return Samples("host", times, [0.0] * count)

    def events(self, call: Call, count: int, between: Between, *, cold: bool = False) -> Samples:
        return self.host(call, count, between)

    def cold(self, call: Call, count: int, between: Between) -> Samples:
        return self.host(call, count, between)


class GpuClocks(HostClocks):
    """The timers of a GPU. Without CUPTI, CUDA events give the cold times."""

    def __init__(self) -> None:
        self._l2 = L2Flusher()
        self._default_stream, self._own_stream = torch.cuda.default_stream(), new_stream()
        self._events: list[torch.cuda.Event] = []
        # Loads its kernel and reads the clock rate, before anything is timed.
        spin(0.001)
        try:
            self.recorder = Recorder()
            with self.recorder.recording() as buffers:
                self._prepare(lambda _: None, 0, cold=True)
            self._flush = read_activities(buffers)[-1]
            self.cupti_status = "ok"
        except Exception:
            self.recorder, self.cupti_status = None, "cupti_fallback:cuda_events"

    def synchronize(self) -> None:
        checked(cu.cuCtxSynchronize())

    def events(self, call: Call, count: int, between: Between, *, cold: bool = False) -> Samples:
        start, end = self._take_events(2)
        times = []
        for index in range(count):
            self._prepare(between, index, cold=cold)
            start.record(self._default_stream)
            call()
            # An event covers one stream only, and the call may have left work on others.
            self.synchronize()
            end.record(self._default_stream)
            end.synchronize()
            times.append(start.elapsed_time(end))
        self._prepare(between, count, cold=False)
        return Samples("cuda_events", times, [0.0] * count)

    def cold(self, call: Call, count: int, between: Between) -> Samples:
        """From a call's first GPU activity to its last, after a flush of L2."""
        if not self.recorder:
            return self.events(call, count, between, cold=True)
        with self.recorder.recording() as buffers:
            for index in range(count):
                self._prepare(between, index, cold=True)
                call()
                self.synchronize()
            self._prepare(between, count, cold=False)
        return cupti_samples(read_activities(buffers), self._flush, count)

    def replays(self, replay: Call, count: int, between: Between, *, cold: bool = False) -> Samples:
        """Times graph replays with events. They queue behind a spin, so no launch gap is timed."""
        events = self._take_events(2 * count)
        pairs = list(zip(events[::2], events[1::2], strict=True))
        torch.cuda.set_stream(self._default_stream)
        spin(min(_QUEUE_MS * count, _MAX_BLOCK_MS))
        for index, (start, end) in enumerate(pairs):
            between(index)
            if cold:
                self._l2.flush()
            start.record(self._default_stream)
            replay()
            end.record(self._default_stream)
        between(count)
        self.synchronize()
        times = [start.elapsed_time(end) for start, end in pairs]
        return Samples("cuda_events", times, times)

    def _take_events(self, count: int) -> list[torch.cuda.Event]:
        missing = count - len(self._events)
        self._events += [torch.cuda.Event(enable_timing=True) for _ in range(missing)]
        return self._events[:count]

    def _prepare(self, between: Between, index: int, *, cold: bool) -> None:
        """Does the untimed work on a stream of its own, by which CUPTI's records tell it apart."""
        torch.cuda.set_stream(self._own_stream)
        try:
            between(index)
            if cold:
                self._l2.flush()
        finally:
            torch.cuda.set_stream(self._default_stream)
        self.synchronize()


def cupti_samples(activities: list[Activity], flush: Activity, count: int) -> Samples:
    """The times of `count` calls, each of which came after a kernel like `flush`.

    All that runs from one flush to the next is a call's, unless it is on the flush's own stream.
    """
    calls: list[list[Activity]] = []
    for activity in activities:
        if activity.stream != flush.stream:
            if calls:
                calls[-1].append(activity)
        elif activity.kernel == flush.kernel:
            calls.append([])
    if len(calls) != count:
        raise Failure("tampering", "CUPTI's records are incomplete; is a profiler running?")
    spans = [max(a.end_ns for a in own) - own[0].start_ns if own else 0 for own in calls]
    kernels = dict.fromkeys(a.kernel for own in calls for a in own if a.kernel)
    busy = [sum(a.end_ns - a.start_ns for a in own) / 1e6 for own in calls]
    return Samples("cupti", [span / 1e6 for span in spans], busy, list(kernels))


def clocks_for(device: torch.device) -> HostClocks:
    return GpuClocks() if device.type == "cuda" else HostClocks()
