"""The process that runs one solution. It does what the judge asks, and sees no expected value."""

import contextlib
import ctypes
import os
import re
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from fibench.build import rehearsal, toolchain
from fibench.build.cache import point_compilers_at
from fibench.build.imports import ImportWatcher
from fibench.build.kernel import Kernel
from fibench.errors import did_you_mean
from fibench.evaluation import integrity
from fibench.evaluation.arena import Arena
from fibench.evaluation.backward_harness import BackwardHarness
from fibench.evaluation.gradients import Backward, RecordedForward, backward_of
from fibench.evaluation.harness import Harness
from fibench.evaluation.protocol import Mode, Pass
from fibench.failures import UNAVAILABLE, Failure
from fibench.inputs.draw import Inputs
from fibench.inputs.tensors import is_out_of_memory, torch_dtype
from fibench.sandbox.channel import Channel, Message
from fibench.sandbox.policy import SANDBOX_ADVICE
from fibench.schema import Definition, Solution, Workload
from fibench.schema.definition import differentiable, shape_of
from fibench.timing.driver import DriverError, new_stream
from fibench.timing.timers import Samples, clocks_for

_MESSAGE_LENGTH = 2000
_COMPILERS_ERRORS = ("CompilationError", "OutOfResources", "PTXASError", "InductorError")
_WANTS_GPU = re.compile(r"cuda|gpu|nvidia|active drivers", re.IGNORECASE)


def main(channel: Channel, options: Message, arena_file: int) -> None:
    gpu = os.environ["CUDA_VISIBLE_DEVICES"]
    torch.set_grad_enabled(False)
    on_gpu = bool(gpu) and torch.cuda.is_available()
    worker = Worker(arena_file, lambda name: channel.send({"import": name}), on_gpu=on_gpu)
    channel.send({"pid": os.getpid(), "cupti": worker.clocks.cupti_status})

    check_integrity, flush_c_streams = integrity.watch(), ctypes.CDLL(None).fflush
    while True:
        request = channel.receive()
        token, action = request.pop("token"), request.pop("action")
        try:
            try:
                reply = getattr(worker, action)(**request) or {}
            finally:
                if action != "rehearse":
                    check_integrity()
        except BaseException as error:
            reply = worker.describe(error, is_building=action in ("load", "rehearse"))
        flush_c_streams(None)
        channel.send({"token": token, **reply})


class Worker:
    """Each public method is a request from the judge."""

    def __init__(self, arena_file: int, on_import: Callable[[str], None], *, on_gpu: bool) -> None:
        self._arena_file, self._on_import, self._on_gpu = arena_file, on_import, on_gpu
        self.clocks = clocks_for(torch.device("cuda" if on_gpu else "cpu"))
        self._capture_stream = new_stream() if on_gpu else None
        self._harness: Harness | None = None

    def assign(
        self, solution: Message, definition: Message, folder: str, libraries: list[str]
    ) -> None:
        """Gets ready without running any of the solution, so it can overlap another's turn."""
        self._solution = Solution.model_validate(solution)
        self._definition = Definition.model_validate(definition)
        self._folder = Path(folder)
        point_compilers_at(self._folder)
        for library in libraries:
            with contextlib.suppress(Exception):
                import_module(library)

    def load(self, architecture: str | None, arena_size: int, arena_handle: str) -> None:
        self._arena = Arena(arena_size, self._arena_file, on_gpu=self._on_gpu, handle=arena_handle)
        sys.meta_path.insert(0, ImportWatcher(self._solution, self._folder, self._on_import))
        self._kernel = Kernel(self._solution, self._definition, self._folder, architecture)

    def rehearse(
        self,
        architecture: str | None,
        properties: Message,
        workloads: list[Message],
        root: str,
        backward: bool,
    ) -> None:
        """Fills the solution's cache of builds. This worker has no GPU, and is then discarded."""
        os.nice(19)
        if self._solution.spec.is_compiled:
            Kernel(self._solution, self._definition, self._folder, architecture)
            return
        rehearsal.pretend_gpu(properties)
        definition, cpu = self._definition, torch.device("cpu")
        with rehearsal.PretendCuda():
            kernel = Kernel(self._solution, definition, self._folder, architecture)
        for workload in map(Workload.model_validate, workloads):
            axes = definition.axis_values(workload)
            given = Inputs(definition, workload, Path(root), 0, cpu).given
            blank = {
                name: given[name]
                if name in given
                else torch.empty(shape_of(spec, axes), dtype=torch_dtype(spec.dtype))
                for name, spec in (definition.inputs | definition.outputs).items()
            }
            inputs = [blank[name] for name in definition.inputs]
            forward = partial(kernel.once, axes, cpu)
            with contextlib.suppress(Exception), rehearsal.PretendCuda():
                forward(inputs)
                if backward:
                    cotangents = [blank[name] for name in differentiable(definition.outputs)]
                    Backward(definition, forward).step(inputs + cotangents)

    def prepare(self, axes: dict[str, int], scalars: dict[str, Any], pass_: Pass) -> None:
        if self._harness:
            self._harness.close()
            self._harness = None
            # The pools of captured graphs are returned to the driver only on request.
            if self._on_gpu and torch.cuda.memory_reserved() > 2 << 30:
                torch.cuda.empty_cache()
        forward = self._definition
        definition = backward_of(forward) if pass_ == "backward" else forward
        slots = self._arena.slots(definition, axes)
        numbers = {n: float(v) if isinstance(v, str) else v for n, v in scalars.items()}
        given = (definition, slots, numbers, self.clocks)
        once = partial(self._kernel.once, axes, torch.device("cuda" if self._on_gpu else "cpu"))
        if pass_ == "backward":
            self._harness = BackwardHarness(Backward(forward, once), *given)
        elif pass_ == "autograd":
            self._harness = Harness(RecordedForward(forward, once), *given)
        else:
            self._harness = Harness(self._kernel, *given)

    def call(self, draws: int) -> Message:
        assert self._harness
        return _reply(self._harness.call(draws).after(draws - 1))

    def capture(self) -> Message:
        assert self._harness
        assert self._capture_stream
        error = self._harness.capture(self._capture_stream)
        return {"capture_error": error and re.sub(r"\W", "_", error, flags=re.ASCII)[:80]}

    def chain(self, pace_ms: float) -> Message:
        assert self._harness
        return {"calls": self._harness.chain(pace_ms)}

    def sample(self, mode: Mode, count: int, warmup: int) -> Message:
        assert self._harness
        samples = self._harness.sample(mode, count, warmup)
        return _reply(samples) | {"untimed_ms": self._harness.untimed_ms}

    def take_pass(self, is_backward: bool) -> None:
        assert isinstance(self._harness, BackwardHarness)
        self._harness.take_pass(is_backward=is_backward)

    def audit(self, mode: Mode, lead_in: int, repeats: int, is_paired: bool = False) -> Message:
        assert self._harness
        return _reply(self._harness.audit(mode, lead_in, repeats, is_paired))

    def weigh(self) -> Message:
        assert self._harness
        return {"peak_bytes": self._harness.weigh()}

    def describe(self, error: BaseException, *, is_building: bool) -> Message:
        if isinstance(error, Failure):
            reason, message = error.reason, str(error)
        else:
            _print_traceback(error)
            reason, message = self._classify(error, is_building=is_building)
        is_fatal = reason in ("tampering", "background_work", "lazy_output", "out_of_memory")
        try:
            self.clocks.synchronize()
        except DriverError as fault:
            reason, message, is_fatal = "cuda_fault", f"the GPU faulted: {fault}", True
        text = message.encode(errors="replace").decode()[:_MESSAGE_LENGTH]
        return {"failure": reason, "message": text, "is_fatal": is_fatal}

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


def _reply(samples: Samples) -> Message:
    kernels = [name[:1000] for name in samples.kernels[:64]]
    return vars(samples) | {"kernels": kernels}


def _compiler_errors(output: str) -> str:
    """The lines of a build's output that say what is wrong. The log has all of it."""
    pattern = re.compile(r"\berror\b.{0,12}: |undefined (reference|symbol)|fatal")
    lines = [line for line in output.splitlines()[1:] if pattern.search(line)]
    return "\n".join(re.sub(r"^\S*/sources/", "", line) for line in lines[:8]) or output


def _print_traceback(error: BaseException) -> None:
    """From the solution's first frame on."""
    frames, package = error.__traceback__, str(Path(__file__).parents[1])
    while (
        frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith((package, "<"))
    ):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames, file=sys.__stderr__)
