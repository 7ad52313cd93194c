"""The confined process that calls a solution for a tool to watch. It checks no output."""

import os
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from fibench.build.cache import point_compilers_at
from fibench.build.kernel import Kernel
from fibench.errors import FibenchError
from fibench.evaluation.source import execute
from fibench.inputs.draw import Inputs, Trial
from fibench.inputs.tensors import copyable
from fibench.profiling.activity import Tracer
from fibench.profiling.messages import MARKER, Launches, Load, Run, Start, Started
from fibench.profiling.nsight import RANGE
from fibench.sandbox.channel import Channel, Done, Failed, Message
from fibench.sandbox.policy import SANDBOX_ADVICE
from fibench.schema import Definition, Environment
from fibench.timing.device import Gpu, hardware_name, library_versions, visible_gpu

_MESSAGE_LENGTH = 2000


def main(channel: Channel, options: object) -> None:
    torch.set_grad_enabled(False)
    target = Target()
    while True:
        try:
            match channel.receive(Start, Load, Run):
                case Start(device=device):
                    reply: Message = target.start(device)
                case Load() as load:
                    reply = target.load(load)
                case Run() as run:
                    reply = target.run(run)
        except EOFError:
            return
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
    def __init__(self) -> None:
        self._device = torch.device("cpu")
        self._architecture: str | None = None
        self._tracer: Tracer | None = None

    def start(self, device: str | None) -> Started:
        visible = os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpu(device)
        uuid = None
        if visible and torch.cuda.is_available():
            gpu = Gpu()
            self._device, self._architecture = torch.device("cuda"), gpu.architecture
            uuid = gpu.uuid
        elif device != "cpu":
            raise FibenchError("this needs an NVIDIA GPU that torch can use; see `fibench doctor`")
        environment = Environment(
            hardware=hardware_name(self._device), libs=library_versions(bool(uuid))
        )
        return Started(environment=environment, gpu_uuid=uuid)

    def load(self, request: Load) -> Done:
        self._definition = request.definition
        hooks = execute(self._definition.hooks or "", f"<{self._definition.name} hooks>")
        self._generate = hooks.get("generate")
        point_compilers_at(request.folder)
        self._kernel = Kernel(
            request.solution, self._definition, request.folder, self._architecture
        )
        return Done()

    def run(self, request: Run) -> Launches:
        marker = f"{MARKER}{request.place}"
        if request.action == "check":
            # The sanitizer reports the Python frames that each launch came from.
            _named(marker)(lambda: self._warm(request))
        elif request.action == "count":
            call = self._warm(request)
            call.restore()
            # Nsight Compute reports the NVTX ranges that each launch lies in.
            with torch.cuda.nvtx.range(RANGE), torch.cuda.nvtx.range(marker):
                call.run()
                self._synchronize()
        else:
            self._tracer = self._tracer or Tracer()
            call = self._warm(request)
            calls, launches = self._tracer.trace(call.run, call.restore)
            return Launches(calls=calls, launches=tuple(launches))
        return Launches()

    def describe(self, error: Exception) -> Failed:
        text, is_fatal = str(error), isinstance(error, FibenchError)
        if not is_fatal:
            traceback.print_exception(error)
            text = f"{type(error).__name__}: {error}".encode(errors="replace").decode()
            text += SANDBOX_ADVICE if isinstance(error, PermissionError) else ""
            try:
                self._synchronize()
            except RuntimeError:
                text, is_fatal = text.partition("\n")[0], True
        # It is not killed for a fatal error, since a tool reports only after an orderly exit.
        return Failed(reason="crashed" if is_fatal else "exception", message=text[:_MESSAGE_LENGTH])

    def _warm(self, request: Run) -> Call:
        """Calls the solution once, so that compiling and tuning are over."""
        definition, device, workload = self._definition, self._device, request.workload
        inputs = Inputs(definition, workload, request.root, 0, device, self._generate)
        outputs = self._kernel.new_outputs(definition.axis_values(workload), device)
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
