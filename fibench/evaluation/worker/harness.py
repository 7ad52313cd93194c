"""Calls, captures and times one solution on one workload."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fibench.build.kernel import Kernel
from fibench.evaluation.backward import Backward, RecordedForward, peak_memory
from fibench.evaluation.messages import Mode
from fibench.evaluation.shared_buffers import SharedBuffers, Tensors, updated_indices
from fibench.evaluation.worker.bounds import GuardBands, without_compiling
from fibench.evaluation.worker.repeats import Repeats
from fibench.failures import Failure
from fibench.inputs.tensors import as_words, copyable, is_plain, poison, torch_dtype
from fibench.schema import Definition
from fibench.timing.driver import DriverError
from fibench.timing.graphs import Graph
from fibench.timing.timers import Between, GpuClocks, HostClocks, Samples

GRAPH_CALLS = 20
# A replay holds fewer calls if it would last longer than this.
_REPLAY_MS = 1.0
_THREAD_GRACE_S = 0.25
# A kernel that is wrong in 1 call of 20 gets through 128 of them once in 700 times.
_LEAST_REPEATS, _MOST_REPEATS = 1, 128
_LARGEST_GUARDED_INPUT = 64 << 20


class Harness:
    untimed_ms = 0.0

    def __init__(
        self,
        kernel: Kernel | RecordedForward | Backward,
        definition: Definition,
        buffers: SharedBuffers,
        scalars: dict[str, Any],
        clocks: HostClocks,
    ) -> None:
        self._kernel, self._definition = kernel, definition
        self._buffers, self._clocks = buffers, clocks
        self._copies = {
            n: (as_words(t), as_words(buffers.staged[n])) for n, t in buffers.live.items()
        }
        self._in_place = [name for name, spec in definition.inputs.items() if spec.in_place]
        self._pristine = {name: self._copies[name][0].clone() for name in self._in_place}
        self._indices = updated_indices(definition)
        self._inputs = [
            buffers.live[name].detach() if name in buffers.live else scalars[name]
            for name in definition.inputs
        ]
        self._layouts = {name: _layout(live) for name, live in buffers.live.items()}
        self._destinations = (
            [torch.empty_like(buffers.results[name][0]) for name in definition.outputs]
            if kernel.takes_outputs
            else []
        )
        self._state: dict[str, Any] = {}
        self._outputs: list[Any] = list(self._destinations)
        self._graph: Graph | None = None
        self._graph_outputs: list[Any] = []
        self._replay: Callable[[], object] = lambda: None
        self._calls = 1
        self._leaked_threads: set[threading.Thread] = set()

    def call(self, draws: int) -> Samples:
        """`setup()`, then eager calls whose outputs go to the judge."""
        self._load_inputs()
        self._free_last_call("latency_ms")
        for name in self._definition.outputs:
            # The allocator is likely to hand this memory to the solution next.
            poison(torch.empty_like(self._buffers.results[name][0]))
        self._state = self._kernel.setup(self._inputs, self._destinations)

        def between(index: int) -> None:
            if index:
                self._export(self._outputs, index - 1)
            if index < draws:
                self._poison(self._outputs)
                self._outputs = []
                self._restore(self._in_place)

        samples = self._clocks.host(self._run, draws, between)
        # Libraries start threads as they are first used.
        self._leaked_threads.clear()
        return samples

    def call_repeatedly(self, budget_s: float) -> bool:
        """Follows `call`, and says if any outputs differ. Those that do most go to the judge."""
        exported = {name: copyable(buffer[0]) for name, buffer in self._buffers.results.items()}
        repeats, deadline = Repeats(exported), perf_counter() + budget_s
        for calls in range(1, _MOST_REPEATS + 1):
            self._run_again()
            self._export(self._outputs, *repeats.next_place())
            # The deadline must not count calls that the GPU has yet to begin.
            if calls & (calls - 1) == 0:
                self._clocks.synchronize()
            if calls >= _LEAST_REPEATS and perf_counter() > deadline:
                break
        for name, result in repeats.least_alike().items():
            exported[name].copy_(result)
        self._clocks.synchronize()
        return repeats.distance > 0

    def check_bounds(self) -> None:
        """Its outputs are not checked, and a solution that cannot run this way is not blamed."""
        self._free_last_call("latency_ms")
        self._restore(self._in_place)
        bands, names = GuardBands(), self._definition.inputs
        with suppress(Exception), without_compiling():
            inputs = [
                bands.guarded(value, f"its input {name}")
                if name in self._in_place or getattr(value, "nbytes", 0) < _LARGEST_GUARDED_INPUT
                else value
                for name, value in zip(names, self._inputs, strict=True)
            ]
            named = zip(self._definition.outputs, self._destinations, strict=False)
            outputs = [bands.guarded(output, f"its output {name}") for name, output in named]
            with bands:
                self._kernel.run(inputs, outputs, self._kernel.setup(inputs, outputs))
        self._clocks.synchronize()
        bands.check()

    def capture(self, stream: torch.cuda.Stream) -> str | None:
        """Returns the name of the exception that kept `run()` from being captured, if any."""
        self._outputs = []
        try:
            self._restore(self._in_place)
            with torch.cuda.stream(stream):
                self._warm_up()
            self._clocks.synchronize()
            self._outputs = []
            self._graph = Graph(self._run, stream, self._clocks.recorder)
        except Exception as error:
            self._clocks.synchronize()
            self._outputs, self._state = [], {}
            self._load_inputs()
            self._state = self._kernel.setup(self._inputs, self._destinations)
            return type(error).__name__
        self._graph_outputs, self._outputs = self._outputs, []
        self._replay = self._graph.replay
        return None

    def repeat_graph(self, estimated_ms: float) -> int:
        """Sets how many calls a replay for `kernel_ms` holds, and returns that."""
        assert self._graph
        calls = max(1, min(GRAPH_CALLS, int(_REPLAY_MS / max(estimated_ms, 1e-6))))
        # An index that is advanced twenty times could leave its buffer.
        calls = 1 if self._indices else calls
        # Graphs that allocate memory or branch cannot be copied.
        with suppress(DriverError):
            self._replay, self._calls = self._graph.repeated(calls), calls
        return self._calls

    def sample(self, mode: Mode, count: int, warmup: int) -> Samples:
        # Warm samples run back to back, so only what could do harm is put back.
        restores = self._indices if mode == "kernel_ms" else self._in_place

        def between(index: int) -> None:
            self._free_last_call(mode)
            self._restore(restores)

        return self._measure(mode, warmup, count, between)

    def sample_checked(
        self, mode: Mode, calls_before: int, calls_after: int, is_paired: bool
    ) -> Samples:
        """See `messages.SampleChecked`. The checked call's time comes first."""

        def between(index: int) -> None:
            outputs = self._graph_outputs if self._replays(mode) else self._outputs
            if index == calls_before + 1:
                self._export(outputs, 0)
            if index == calls_before:
                self._poison(outputs)
            self._free_last_call(mode)
            if index == calls_before or (is_paired and index > calls_before):
                self._load_inputs()
            elif index <= calls_before + calls_after:
                self._restore(self._in_place)

        return self._measure(
            mode, calls_before, 1 + calls_after, between, once=bool(self._in_place)
        )

    def peak_memory(self) -> int:
        """The peak memory of `setup()` and `run()`, with their outputs in either calling style."""
        self.close()
        self._free_last_call("latency_ms")
        return peak_memory(self._setup_and_run) + sum(t.nbytes for t in self._destinations)

    def close(self) -> None:
        if self._graph:
            self._graph_outputs = []
            self._graph.close()
            self._graph = None

    def _warm_up(self) -> None:
        """Libraries set up a workspace for each stream, which must not be captured."""
        self._run()

    def _measure(
        self, mode: Mode, warmup: int, count: int, between: Between, *, once: bool = False
    ) -> Samples:
        clocks, calls = self._clocks, 1
        if mode in ("latency_ms", "e2e_ms"):
            self.close()
            clock = clocks.cold if mode == "latency_ms" else clocks.host
            samples = clock(self._setup_and_run, warmup + count, between)
        elif not (self._graph and isinstance(clocks, GpuClocks)):
            clock = clocks.cold if mode == "kernel_gpu_ms" else clocks.events
            samples = clock(self._run, warmup + count, between)
        elif mode == "kernel_gpu_ms":
            clock = clocks.cold if clocks.recorder else partial(clocks.replays, cold=True)
            samples = clock(self._graph.replay, warmup + count, between)
        else:
            # Twenty updates in place could not be compared with the reference's one.
            replay, calls = (self._graph.replay, 1) if once else (self._replay, self._calls)
            samples = clocks.replays(replay, warmup + count, between)
        self._refuse_leaked_threads()
        return samples.after(warmup, calls)

    def _replays(self, mode: Mode) -> bool:
        return self._graph is not None and mode in ("kernel_gpu_ms", "kernel_ms")

    def _run(self) -> None:
        before = threading.enumerate()
        self._outputs = self._kernel.run(self._inputs, self._destinations, self._state)
        if threading.active_count() > len(before):
            started = {*threading.enumerate()} - {*before}
            # A dropped executor's idle threads also end after the call.
            self._leaked_threads |= {
                t for t in started if not t.name.startswith("ThreadPoolExecutor")
            }

    def _run_again(self) -> None:
        self._restore(self._in_place)
        self._outputs = []
        self._run()

    def _setup_and_run(self) -> None:
        self._state = self._kernel.setup(self._inputs, self._destinations)
        self._run()

    def _free_last_call(self, mode: Mode) -> None:
        """Frees the last call's memory now, and not while the next is being timed."""
        self._outputs = list(self._destinations)
        if mode in ("latency_ms", "e2e_ms"):
            self._state = {}

    def _refuse_leaked_threads(self) -> None:
        """A pool's idle thread lives on. One that ends after the call was still working."""
        while self._leaked_threads:
            thread = self._leaked_threads.pop()
            thread.join(_THREAD_GRACE_S)
            if not thread.is_alive():
                raise Failure("background_work", "run() returned while its thread was at work")

    def _load_inputs(self) -> None:
        for name, (live, staged) in self._copies.items():
            live.copy_(staged)
            if name in self._pristine:
                self._pristine[name].copy_(staged)

    def _restore(self, names: list[str]) -> None:
        for name in names:
            self._copies[name][0].copy_(self._pristine[name])

    def _poison(self, outputs: list[Any]) -> None:
        """Spares a returned input, and a returned buffer that `setup()` may have filled in part."""
        owned = [] if self._destinations else [*self._buffers.live.values(), *self._state.values()]
        spared = {t.untyped_storage().data_ptr() for t in tree_leaves(owned) if is_plain(t)}
        with torch.inference_mode():
            for output in outputs:
                if is_plain(output) and output.untyped_storage().data_ptr() not in spared:
                    poison(output)

    def _export(self, outputs: list[Any], draw: int, into: Tensors | None = None) -> None:
        """Copies the outputs as they are now, so that work which is not done yet shows."""
        for name, given in zip(self._definition.inputs, self._inputs, strict=True):
            if name in self._layouts and _layout(given) != self._layouts[name]:
                message = f"it changed the shape, the strides or the storage of its input {name}"
                raise Failure("input_modified", message)
        names = list(self._definition.outputs)
        if len(outputs) != len(names) and names:
            message = f"it gave {len(outputs)} outputs, where these are due: {', '.join(names)}"
            raise Failure("wrong_shape", message)
        if torch._C._len_torch_dispatch_stack():
            raise Failure("lazy_output", "a dispatch mode was left on, which could defer work")
        results = dict(zip(names, outputs, strict=False))
        results |= {name: self._buffers.live[name] for name in self._in_place}
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            for name, value in results.items():
                buffer = self._buffers.results[name]
                value = self._plain_tensor(name, value, buffer[0])
                copyable((into[name] if into else buffer)[draw]).copy_(copyable(value))

    def _plain_tensor(self, name: str, value: Any, buffer: torch.Tensor) -> torch.Tensor:
        spec = self._definition.results[name]
        if spec.shape is None and type(value) in (int, float, bool):
            return torch.tensor(value, dtype=torch_dtype(spec.dtype))
        if not isinstance(value, torch.Tensor):
            raise Failure("wrong_shape", f"{name} is a {type(value).__name__}, not a tensor")
        if not is_plain(value):
            message = f"{name} is not a plain, dense torch.Tensor, so its work may not be done"
            raise Failure("lazy_output", message)
        if value.shape != buffer.shape:
            message = f"{name} has the shape {list(value.shape)}, not {list(buffer.shape)}"
            raise Failure("wrong_shape", message)
        if value.dtype != buffer.dtype:
            raise Failure("wrong_dtype", f"{name} is {value.dtype}, not {buffer.dtype}")
        if value.device != buffer.device:
            raise Failure("wrong_device", f"{name} is on {value.device}, not {buffer.device}")
        return value


def _layout(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr()
