"""The confined process that calls a solution for a tool to watch. It checks no output."""

import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from fibench.build.cache import point_compilers_at
from fibench.build.kernel import Kernel
from fibench.errors import FibenchError
from fibench.evaluation.source import execute
from fibench.inputs.draw import Inputs, Trial
from fibench.inputs.tensors import copyable, torch_dtype
from fibench.profiling.activity import Tracer
from fibench.profiling.nsight import RANGE
from fibench.profiling.session import MARKER
from fibench.sandbox.channel import Channel, Message
from fibench.sandbox.policy import SANDBOX_ADVICE
from fibench.schema import Definition, Environment, Solution, Workload
from fibench.schema.definition import shape_of
from fibench.timing.device import Gpu, library_versions, processor, visible_gpu

_MESSAGE_LENGTH = 2000


def main(channel: Channel, options: Message) -> None:
    torch.set_grad_enabled(False)
    target = Target()
    with suppress(EOFError):
        while True:
            request = channel.receive()
            try:
                reply = getattr(target, request.pop("action"))(**request) or {}
            except Exception as error:
                reply = target.describe(error)
            channel.send(reply)


class Call:
    """A solution that is set up for one workload."""

    def __init__(
        self, kernel: Kernel, definition: Definition, drawn: dict[str, Any], outputs: list[Any]
    ) -> None:
        self._kernel, self._outputs = kernel, outputs
        # Each input has an allocation of its own size, so a step past its end shows.
        own = {name: _copy(value) for name, value in drawn.items()}
        self._inputs = list(own.values())
        self._updated = [(own[n], drawn[n]) for n, s in definition.inputs.items() if s.in_place]
        self._state = kernel.setup(self._inputs, outputs)

    def restore(self) -> None:
        for live, pristine in self._updated:
            copyable(live).copy_(copyable(pristine))

    def run(self) -> None:
        self._kernel.run(self._inputs, self._outputs, self._state)


class Target:
    """Each public method is a request from the session."""

    def __init__(self) -> None:
        self._device = torch.device("cpu")
        self._architecture: str | None = None
        self._tracer: Tracer | None = None

    def start(self, device: str | None) -> Message:
        visible = os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpu(device)
        uuid, hardware = None, processor()
        if visible and torch.cuda.is_available():
            gpu = Gpu()
            self._device, self._architecture = torch.device("cuda"), gpu.architecture
            uuid, hardware = gpu.uuid, gpu.properties.name
        elif device != "cpu":
            raise FibenchError("this needs an NVIDIA GPU that torch can use; see `fibench doctor`")
        environment = Environment(hardware=hardware, libs=library_versions(bool(uuid)))
        return {"environment": environment.to_dict(), "uuid": uuid}

    def load(self, solution: Message, definition: Message, folder: str) -> None:
        self._definition = Definition.model_validate(definition)
        hooks = execute(self._definition.hooks or "", f"<{self._definition.name} hooks>")
        self._generate = hooks.get("generate")
        point_compilers_at(Path(folder))
        self._kernel = Kernel(
            Solution.model_validate(solution), self._definition, Path(folder), self._architecture
        )

    def trace(self, workload: Message, root: str, place: int) -> Message:
        """Under CUPTI."""
        self._tracer = self._tracer or Tracer()
        call = self._warm(workload, root)
        calls, launches = self._tracer.trace(call.run, call.restore)
        return {"calls": calls, "launches": launches}

    def count(self, workload: Message, root: str, place: int) -> None:
        """Under Nsight Compute, which reports the NVTX ranges that each launch lies in."""
        call = self._warm(workload, root)
        call.restore()
        with torch.cuda.nvtx.range(RANGE), torch.cuda.nvtx.range(f"{MARKER}{place}"):
            call.run()
            self._synchronize()

    def check(self, workload: Message, root: str, place: int) -> None:
        """Under the sanitizer, which reports the Python frames that each launch came from."""
        _named(f"{MARKER}{place}")(lambda: self._warm(workload, root))

    def describe(self, error: Exception) -> Message:
        if isinstance(error, FibenchError):
            return {"failure": str(error), "is_fatal": True}
        traceback.print_exception(error)
        text = f"{type(error).__name__}: {error}".encode(errors="replace").decode()
        text += SANDBOX_ADVICE if isinstance(error, PermissionError) else ""
        try:
            self._synchronize()
        except RuntimeError:
            return {"failure": text.partition("\n")[0][:_MESSAGE_LENGTH], "is_fatal": True}
        return {"failure": text[:_MESSAGE_LENGTH]}

    def _warm(self, given: Message, root: str) -> Call:
        """Called once, so that compiling and tuning are over."""
        definition, device = self._definition, self._device
        workload = Workload.model_validate(given)
        axes = definition.axis_values(workload)
        inputs = Inputs(definition, workload, Path(root), 0, device, self._generate)
        outputs = [
            torch.empty(shape_of(spec, axes), dtype=torch_dtype(spec.dtype), device=device)
            for spec in (definition.outputs.values() if self._kernel.takes_outputs else ())
        ]
        drawn = inputs.draw(Trial("profile", as_stored=True))
        call = Call(self._kernel, definition, drawn, outputs)
        call.run()
        self._synchronize()
        return call

    def _synchronize(self) -> None:
        if self._architecture:
            torch.cuda.synchronize()


def _copy(value: Any) -> Any:
    return copyable(value).clone().view(value.dtype) if isinstance(value, torch.Tensor) else value


def _named(name: str) -> Callable[[Callable[[], object]], object]:
    """A function that calls its argument from a frame of this name."""
    code = (lambda call: call()).__code__
    return FunctionType(code.replace(co_name=name, co_qualname=name), {})
