"""Times only the first backward pass after a forward pass, as a later one could reuse its work."""

from time import perf_counter
from typing import Any

import torch

from fibench.evaluation.backward import Backward
from fibench.evaluation.messages import Mode
from fibench.evaluation.shared_buffers import SharedBuffers
from fibench.evaluation.worker.harness import Harness
from fibench.schema import Definition
from fibench.timing.timers import Between, HostClocks, Samples


class BackwardHarness(Harness):
    def __init__(
        self,
        kernel: Backward,
        definition: Definition,
        buffers: SharedBuffers,
        scalars: dict[str, Any],
        clocks: HostClocks,
    ) -> None:
        super().__init__(kernel, definition, buffers, scalars, clocks)
        self._backward = kernel
        # An eager backward pass may write its gradients over these.
        self._pristine |= {name: self._copies[name][0].clone() for name in kernel.cotangents}

    def capture(self, stream: torch.cuda.Stream) -> str | None:
        error = super().capture(stream)
        if self._graph:
            # A pass that spoils what was saved must fail its first check, which can fall back.
            self._graph.replay()
            self._clocks.synchronize()
        return error

    def run_pass(self, *, is_backward: bool) -> None:
        """One eager pass to its end, for the judge to time."""
        if is_backward:
            self._run()
        else:
            self._forward()
        self._clocks.synchronize()

    def _run_again(self) -> None:
        self._forward()
        self._run()

    def _warm_up(self) -> None:
        """A backward pass runs on the stream of its forward pass, so that is run here too."""
        self._forward()
        self._run()
        self._forward(is_kept=True)

    def _forward(self, *, is_kept: bool = False) -> None:
        self._outputs, self._state = [], {}
        self._restore(self._backward.cotangents)
        self._state = self._backward.setup(self._inputs, is_kept=is_kept)

    def _measure(
        self, mode: Mode, warmup: int, count: int, between: Between, *, once: bool = False
    ) -> Samples:
        self.untimed_ms = 0
        if self._replays(mode):
            return super()._measure(mode, warmup, count, between)
        if mode in ("kernel_gpu_ms", "kernel_ms"):
            return self._each_after_a_forward(mode, warmup + count, between).after(warmup)

        def between_steps(index: int) -> None:
            between(index)
            self._restore(self._backward.cotangents)

        return super()._measure(mode, warmup, count, between_steps)

    def _each_after_a_forward(self, mode: Mode, count: int, between: Between) -> Samples:
        """One sample at a time. A clock's own `between` is on a stream that it does not time."""
        parts = []
        for index in range(count):
            start = perf_counter()
            between(index)
            self._forward()
            self._clocks.synchronize()
            self.untimed_ms += (perf_counter() - start) * 1e3
            parts.append(super()._measure(mode, 0, 1, lambda _: None))
        between(count)
        times, busy = [part.times[0] for part in parts], [part.busy[0] for part in parts]
        return Samples(parts[-1].clock, times, busy, parts[-1].kernels)
