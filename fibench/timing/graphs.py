"""Capturing a call in a CUDA graph, and cleaning up when that fails."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fibench.timing.cupti import Buffer, Recorder, read_activities
from fibench.timing.driver import checked, cu


class EmptyGraph(Exception):
    """The call captured no work."""


class WorkOutsideGraph(Exception):
    """The call ran work at once, on a stream that was not being captured."""


class Graph:
    """A CUDA graph of one call. `recorder` notices work that escapes the capture."""

    def __init__(
        self, call: Callable[[], object], stream: torch.cuda.Stream, recorder: Recorder | None
    ) -> None:
        self._repeated: dict[int, Any] = {}
        recording: AbstractContextManager[list[Buffer]]
        recording = recorder.recording() if recorder else nullcontext([])
        with recording as buffers:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1)
                torch.cuda.synchronize()
                self._graph = _capture(call)
            torch.cuda.synchronize()
        activities = read_activities(buffers)
        # Beginning a capture runs a little work of torch's own on the capturing stream.
        if any(activity.stream != activities[0].stream for activity in activities):
            raise WorkOutsideGraph
        self._handle = cu.CUgraph(self._graph.raw_cuda_graph())
        if not cu.cuGraphGetNodes(self._handle)[-1]:
            raise EmptyGraph
        self._graph.instantiate()

    def replay(self) -> None:
        self._graph.replay()

    def repeated(self, calls: int) -> Callable[[], object]:
        """A function that replays the call `calls` times, from one graph.

        The graph holds copies of the captured call. That runs as fast as capturing each call,
        and leaves a solution no way to do the work in only some of them.
        """
        if calls == 1:
            return self.replay
        if calls not in self._repeated:
            graph = checked(cu.cuGraphCreate(0))
            try:
                last: list[Any] = []
                for _ in range(calls):
                    last = [
                        checked(cu.cuGraphAddChildGraphNode(graph, last, len(last), self._handle))
                    ]
                self._repeated[calls] = checked(cu.cuGraphInstantiate(graph, 0))
            finally:
                cu.cuGraphDestroy(graph)
            checked(cu.cuGraphUpload(self._repeated[calls], 0))
        executable = self._repeated[calls]
        return lambda: checked(cu.cuGraphLaunch(executable, 0))

    def close(self) -> None:
        while self._repeated:
            cu.cuGraphExecDestroy(self._repeated.popitem()[1])
        self._graph.reset()


def _capture(call: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph, pool = torch.cuda.CUDAGraph(keep_graph=True), torch.cuda.graph_pool_handle()
    stream = torch.cuda.current_stream()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_begin(pool=pool)
        try:
            call()
        finally:
            torch.cuda.set_stream(stream)
            try:
                graph.capture_end()
            except RuntimeError:
                _recover(pool)
                raise
    return graph


def _recover(pool: Any) -> None:
    """After a broken capture, torch's allocator and its default generator think it is still on."""
    try:
        torch._C._cuda_endAllocateToPool(0, pool)
        torch._C._cuda_releasePool(0, pool)
    except RuntimeError:
        pass  # Newer versions of torch have done this by now.
    clean = torch.cuda.CUDAGraph()
    clean.capture_begin()
    clean.capture_end()
