"""The caller's handle on the judge of one device."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol, get_args

from fibench.errors import FibenchError
from fibench.evaluation import start_fork_server
from fibench.evaluation.messages import Fault, Job, JudgeOptions, JudgeReply
from fibench.sandbox.confinement import confinement_gap, is_confined
from fibench.sandbox.forkserver import ForkServer, Launch
from fibench.sandbox.process import Process, is_readable

DevicesLike = str | Iterable[str] | None


class JudgeHandle(Protocol):
    """A judge on this host or on Ray. One thread uses it at a time."""

    name: str

    def start(self, options: JudgeOptions) -> None:
        """Starts a judge, whose first message is `JudgeStarted`. Does not wait."""

    def send(self, job: Job) -> None: ...

    def receive(self, timeout: float) -> JudgeReply | None:
        """The judge's next message. Its death is a `Fault`."""

    def stop(self) -> None:
        """Ends the judge and all that it started."""

    def close(self) -> None:
        """Stops, and leaves the device to others. It can still be started again."""


class Host:
    """This machine's fork server, which is replaced if it has died."""

    def __init__(self, server: ForkServer | None = None) -> None:
        self._server = server or start_fork_server()

    def start_judge(self, options: JudgeOptions) -> Process:
        if options.must_confine and not is_confined():
            raise FibenchError(f"{confinement_gap()}. In a sandbox, give --allow-unconfined")
        # It never writes, so there is something to read only once it has ended.
        if is_readable(self._server.socket):
            self.close()
            self._server = start_fork_server()
        launch = Launch("fibench.evaluation.judge.main", options.model_dump(), options.scratch)
        return Process(self._server.socket, launch, [self._server.socket.fileno()])

    def close(self) -> None:
        self._server.close()


class LocalJudge:
    def __init__(self, name: str, device: str | None, host: Host, judges: int = 1) -> None:
        """`judges` is how many the host has, this one included."""
        self.name, self._device, self._host, self._judges = name, device, host, judges
        self._process: Process | None = None

    def start(self, options: JudgeOptions) -> None:
        with_triton = options.with_triton and self._device != "cpu"
        own = {"device": self._device, "with_triton": with_triton, "judges": self._judges}
        self._process = self._host.start_judge(options.model_copy(update=own))

    def send(self, job: Job) -> None:
        assert self._process
        with suppress(ConnectionError):  # `receive` says how it ended.
            self._process.channel.send(job)

    def receive(self, timeout: float) -> JudgeReply | None:
        assert self._process
        channel, kinds = self._process.channel, get_args(JudgeReply)
        try:
            while (message := channel.take(*kinds)) is None and is_readable(
                channel.connection, timeout
            ):
                channel.fill()
        except EOFError:
            self._process.has_ended(timeout=5)
            return Fault(cause=f"the judge {self._process.wait()}; see `fibench doctor`")
        return message

    def stop(self) -> None:
        if self._process:
            self._process.abandon()
        self._process = None

    close = stop


def device_names(devices: DevicesLike) -> list[str]:
    """From "cuda:0,cuda:1" or a list. The default device is no name, and "all" stands alone."""
    if devices is None:
        return []
    items = devices if isinstance(devices, Iterable) and not isinstance(devices, str) else [devices]
    names = [name.strip().lower() for item in items for name in str(item).split(",")]
    names = [name for name in names if name]
    for name in names:
        if names != ["all"] and not re.fullmatch(r"cpu|cuda(:\d+)?", name):
            raise FibenchError(
                f"a device is cpu or cuda:N, not {name!r}; give several with commas, or all"
            )
    gpus = [int(name.partition(":")[2] or 0) for name in names if name.startswith("cuda")]
    if len(set(gpus)) < len(gpus):
        raise FibenchError("a GPU is named twice, and its two users would spoil each other's times")
    if gpus and "cpu" in names:
        raise FibenchError("give GPUs or the CPU, since their times cannot be pooled")
    return names


def local_judges(names: list[str], host: Host) -> list[JudgeHandle]:
    if names == ["all"]:
        names = [f"cuda:{index}" for index in range(_gpu_count())] or ["cpu"]
    if not names:
        return [LocalJudge("default", None, host)]
    return [
        LocalJudge(f"{name}:{index}" if names.count(name) > 1 else name, name, host, len(names))
        for index, name in enumerate(names)
    ]


def _gpu_count() -> int:
    import pynvml

    try:
        pynvml.nvmlInit()
        count = int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return 0
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count
    # CUDA ignores all from the first entry that names no device.
    entries = [entry.strip() for entry in listed.split(",")]
    return next((i for i, e in enumerate(entries) if not e or e.startswith("-")), len(entries))
