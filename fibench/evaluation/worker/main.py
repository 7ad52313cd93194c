"""The worker's request loop, and the reason that it gives for each error."""

import contextlib
import ctypes
import os
import re
import sys
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import get_args

import torch

from fibench.build import precompile, toolchain
from fibench.build.cache import point_compilers_at
from fibench.build.imports import ImportWatcher
from fibench.build.kernel import Kernel
from fibench.errors import did_you_mean
from fibench.evaluation import messages
from fibench.evaluation.backward import Backward, RecordedForward, backward_of
from fibench.evaluation.shared_buffers import SharedMemory
from fibench.evaluation.worker import integrity
from fibench.evaluation.worker.backward import BackwardHarness
from fibench.evaluation.worker.harness import Harness
from fibench.failures import UNAVAILABLE, Failure
from fibench.inputs.draw import Inputs
from fibench.inputs.tensors import is_out_of_memory, torch_dtype
from fibench.sandbox.channel import Channel, Done, Failed, Message
from fibench.sandbox.policy import SANDBOX_ADVICE
from fibench.schema.definition import differentiable, shape_of
from fibench.timing.driver import DriverError, new_stream
from fibench.timing.timers import Samples, clocks_for

_MESSAGE_LENGTH = 2000
_COMPILERS_ERRORS = ("CompilationError", "OutOfResources", "PTXASError", "InductorError")
_WANTS_GPU = re.compile(r"cuda|gpu|nvidia|active drivers", re.IGNORECASE)


def main(channel: Channel, options: object, shared_file: int) -> None:
    torch.set_grad_enabled(False)
    on_gpu = bool(os.environ["CUDA_VISIBLE_DEVICES"]) and torch.cuda.is_available()
    worker = Worker(channel, shared_file, on_gpu=on_gpu)
    channel.send(messages.WorkerStarted(pid=os.getpid(), cupti_status=worker.clocks.cupti_status))

    check_integrity, flush_c_streams = integrity.watch(), ctypes.CDLL(None).fflush
    while True:
        request = channel.receive(*get_args(messages.Request))
        try:
            try:
                reply = worker.handle(request) or Done()
            finally:
                # Precompiling replaces parts of torch itself, and nothing is timed after it.
                if not isinstance(request, messages.Precompile):
                    check_integrity()
        except BaseException as error:
            is_building = isinstance(request, messages.Load | messages.Precompile)
            reply = worker.describe(error, is_building=is_building)
        flush_c_streams(None)
        channel.send(reply)


class Worker:
    def __init__(self, channel: Channel, shared_file: int, *, on_gpu: bool) -> None:
        self._channel, self._shared_file, self._on_gpu = channel, shared_file, on_gpu
        self._device = torch.device("cuda" if on_gpu else "cpu")
        self.clocks = clocks_for(self._device)
        self._capture_stream = new_stream() if on_gpu else None
        self._harness: Harness | None = None

    def handle(self, request: messages.Request) -> Message | None:
        match request, self._harness:
            case messages.Assign(), _:
                self._assign(request)
            case messages.Load(), _:
                self._load(request)
            case messages.Precompile(), _:
                self._precompile(request)
            case messages.Prepare(), _:
                self._prepare(request)
            case messages.Call(draws=draws), Harness() as harness:
                return _times(harness.call(draws).after(draws - 1))
            case messages.CallRepeatedly(budget_s=budget_s), Harness() as harness:
                return messages.Repeats(differ=harness.call_repeatedly(budget_s))
            case messages.CheckBounds(), Harness() as harness:
                harness.check_bounds()
            case messages.Capture(), Harness() as harness if self._capture_stream:
                error = harness.capture(self._capture_stream)
                return messages.Captured(error=error and re.sub(r"(?a)\W", "_", error)[:80])
            case messages.RepeatGraph(estimated_ms=estimated_ms), Harness() as harness:
                return messages.Repeated(calls=harness.repeat_graph(estimated_ms))
            case messages.Sample(), Harness() as harness:
                return _times(harness.sample(**dict(request)), harness.untimed_ms)
            case messages.SampleChecked(), Harness() as harness:
                return _times(harness.sample_checked(**dict(request)))
            case messages.RunPass(is_backward=is_backward), BackwardHarness() as harness:
                harness.run_pass(is_backward=is_backward)
            case messages.MeasureMemory(), Harness() as harness:
                return messages.PeakMemory(bytes=harness.peak_memory())
        return None

    def _assign(self, request: messages.Assign) -> None:
        self._solution, self._definition = request.solution, request.definition
        self._folder = request.folder
        point_compilers_at(self._folder)
        for library in request.libraries:
            with contextlib.suppress(Exception):
                import_module(library)

    def _load(self, request: messages.Load) -> None:
        self._shared = SharedMemory(
            request.shared_bytes,
            self._shared_file,
            on_gpu=self._on_gpu,
            handle=request.shared_handle,
        )
        sys.meta_path.insert(0, ImportWatcher(self._solution, self._folder, self._report_import))
        self._kernel = self._build(request.architecture)

    def _build(self, architecture: str | None) -> Kernel:
        return Kernel(self._solution, self._definition, self._folder, architecture)

    def _report_import(self, name: str) -> None:
        self._channel.send(messages.Imported(name=name))

    def _precompile(self, request: messages.Precompile) -> None:
        os.nice(19)
        if self._solution.spec.is_compiled:
            self._build(request.architecture)
            return
        precompile.fake_gpu(request.properties)
        definition, cpu = self._definition, torch.device("cpu")
        with precompile.FakeCudaMode():
            kernel = self._build(request.architecture)
        for workload in request.workloads:
            axes = definition.axis_values(workload)
            given = Inputs(definition, workload, request.root, 0, cpu).given
            blank = {
                name: given[name]
                if name in given
                else torch.empty(shape_of(spec, axes), dtype=torch_dtype(spec.dtype))
                for name, spec in (definition.inputs | definition.outputs).items()
            }
            inputs = [blank[name] for name in definition.inputs]
            forward = partial(kernel.once, axes, cpu)
            with contextlib.suppress(Exception), precompile.FakeCudaMode():
                forward(inputs)
                if request.backward:
                    cotangents = [blank[name] for name in differentiable(definition.outputs)]
                    Backward(definition, forward).step(inputs + cotangents)

    def _prepare(self, request: messages.Prepare) -> None:
        axes, pass_ = request.axes, request.pass_
        if self._harness:
            self._harness.close()
            self._harness = None
            # The pools of captured graphs are returned to the driver only on request.
            if self._on_gpu and torch.cuda.memory_reserved() > 2 << 30:
                torch.cuda.empty_cache()
        forward = self._definition
        definition = backward_of(forward) if pass_ == "backward" else forward
        buffers = self._shared.buffers(definition, axes)
        numbers = {n: float(v) if isinstance(v, str) else v for n, v in request.scalars.items()}
        given = (definition, buffers, numbers, self.clocks)
        once = partial(self._kernel.once, axes, self._device)
        if pass_ == "backward":
            self._harness = BackwardHarness(Backward(forward, once), *given)
        elif pass_ == "autograd":
            self._harness = Harness(RecordedForward(forward, once), *given)
        else:
            self._harness = Harness(self._kernel, *given)

    def describe(self, error: BaseException, *, is_building: bool) -> Failed:
        if isinstance(error, Failure):
            reason, message = error.reason, str(error)
        else:
            _print_traceback(error)
            reason, message = self._classify(error, is_building=is_building)
        is_fatal = reason in (
            "tampering",
            "background_work",
            "lazy_output",
            "out_of_memory",
            "out_of_bounds",
        )
        try:
            self.clocks.synchronize()
        except DriverError as fault:
            reason, message, is_fatal = "cuda_fault", f"the GPU faulted: {fault}", True
        text = message.encode(errors="replace").decode()[:_MESSAGE_LENGTH]
        return Failed(reason=reason, message=text, is_fatal=is_fatal)

    def _classify(self, error: BaseException, *, is_building: bool) -> tuple[str, str]:
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
        solution = self._solution
        if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
            own = {Path(source.path).stem for source in solution.sources} | {"torch", "triton"}
            if hint := did_you_mean(error.name, own - {error.name}, cutoff=0.8):
                return "compile_error", message + hint
            return UNAVAILABLE, toolchain.needs_package(error.name)
        if isinstance(error, PermissionError):
            message += SANDBOX_ADVICE
        if is_building and solution.spec.is_compiled:
            return "compile_error", _compiler_errors(message)
        runs_on_cpu = "cpu" in map(str.lower, solution.spec.target_hardware)
        if not self._on_gpu and not runs_on_cpu and _WANTS_GPU.search(message):
            return UNAVAILABLE, f"{toolchain.NEEDS_GPU} ({message.splitlines()[0]})"
        if is_out_of_memory(error):
            return "out_of_memory", message
        if is_building or any(kind.__name__ in _COMPILERS_ERRORS for kind in type(error).__mro__):
            cause = error.__cause__
            return "compile_error", f"{message}\n{cause!r}" if cause else message
        return "unsupported" if isinstance(error, NotImplementedError) else "exception", message


def _times(samples: Samples, untimed_ms: float = 0) -> messages.Times:
    changed = {"kernels": [name[:1000] for name in samples.kernels[:64]], "untimed_ms": untimed_ms}
    return messages.Times.model_validate(vars(samples) | changed)


def _compiler_errors(output: str) -> str:
    """The lines of a build's output that say what is wrong. The log has all of it."""
    pattern = re.compile(r"\berror\b.{0,12}: |undefined (reference|symbol)|fatal")
    lines = [line for line in output.splitlines()[1:] if pattern.search(line)]
    return "\n".join(re.sub(r"^\S*/sources/", "", line) for line in lines[:8]) or output


def _print_traceback(error: BaseException) -> None:
    """From the solution's first frame on."""
    frames, package = error.__traceback__, str(Path(__file__).parents[2])
    while (
        frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith((package, "<"))
    ):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames, file=sys.__stderr__)
