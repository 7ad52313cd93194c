"""The caller's handle on the judge of one device."""

import os
import re
from collections.abc import Iterable
from typing import Protocol

from fibench.errors import FibenchError
from fibench.evaluation import start_fork_server
from fibench.evaluation.protocol import Job
from fibench.sandbox.channel import Message
from fibench.sandbox.confinement import confinement_gap, is_confined
from fibench.sandbox.forkserver import ForkServer, Launch
from fibench.sandbox.process import Process, is_readable

DevicesLike = str | Iterable[str] | None


class Station(Protocol):
    """One thread uses it at a time."""

    name: str

    def start(self, options: Message) -> None:
        """Starts a judge, whose first message is its greeting. Does not wait."""

    def send(self, job: Job, *, is_last: bool) -> None: ...

    def receive(self, timeout: float) -> Message | None:
        """The judge's next message. Its death is a `fault`, and `is_lost` if its host went too."""

    def stop(self) -> None:
        """Ends the judge and all that it started."""

    def release(self) -> None:
        """Stops, and leaves the device to others. It can still be started again."""


class Host:
    """This machine's fork server, which is replaced if it has died."""

    def __init__(self, server: ForkServer | None = None) -> None:
        self._server = server or start_fork_server()

    def start_judge(self, options: Message) -> Process:
        if options.get("must_confine") and not is_confined():
            raise FibenchError(f"{confinement_gap()}. In a sandbox, give --allow-unconfined")
        # It never writes, so there is something to read only once it has ended.
        if is_readable(self._server.socket):
            self.close()
            self._server = start_fork_server()
        launch = Launch("fibench.evaluation.judge", options, options.get("scratch"))
        return Process(self._server.socket, launch, [self._server.socket.fileno()])

    def close(self) -> None:
        self._server.close()


class LocalStation:
    def __init__(self, name: str, device: str | None, host: Host, judges: int = 1) -> None:
        """`judges` is how many the host has, this one included."""
        self.name, self._device, self._host, self._judges = name, device, host, judges
        self._judge: Process | None = None

    def start(self, options: Message) -> None:
        with_triton = options["with_triton"] and self._device != "cpu"
        own = {"device": self._device, "with_triton": with_triton, "judges": self._judges}
        self._judge = self._host.start_judge(options | own)

    def send(self, job: Job, *, is_last: bool) -> None:
        assert self._judge
        request = {"job": job.model_dump(mode="json", exclude_unset=True), "is_last": is_last}
        try:
            self._judge.channel.send(request)
        except ConnectionError:
            return  # `receive` says how it ended.

    def receive(self, timeout: float) -> Message | None:
        assert self._judge
        channel = self._judge.channel
        try:
            while (message := channel.take()) is None and is_readable(channel.connection, timeout):
                channel.fill()
        except EOFError:
            self._judge.has_ended(timeout=5)
            return {"fault": f"the judge {self._judge.wait()}; see `fibench doctor`"}
        return message

    def stop(self) -> None:
        if self._judge:
            self._judge.abandon()
        self._judge = None

    release = stop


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


def local_stations(names: list[str], host: Host) -> list[Station]:
    if names == ["all"]:
        names = [f"cuda:{index}" for index in range(_gpu_count())] or ["cpu"]
    if not names:
        return [LocalStation("default", None, host)]
    return [
        LocalStation(f"{name}:{index}" if names.count(name) > 1 else name, name, host, len(names))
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
