"""The Ray actor that holds one device. It runs a judge as any caller would, and relays for it."""

import tempfile
from pathlib import Path

import ray

from fibench.dataset.writing import write_file
from fibench.errors import FibenchError
from fibench.evaluation.fleet.station import Host, LocalStation
from fibench.evaluation.protocol import Job
from fibench.sandbox.channel import Message
from fibench.version import __version__

Blobs = dict[str, tuple[str, "ray.ObjectRef[bytes]"]]
"""For each path in the dataset, a key for its content and a reference into the object store."""


class Node:
    def __init__(self, device: str, judges: int) -> None:
        self._station = LocalStation(device, device, Host(), judges)
        self._root = Path()
        self._written: dict[str, str] = {}

    def start(self, options: Message, version: str) -> list[Message]:
        if version != __version__:
            return [{"fault": f"its node has fibench {__version__}, and the caller has {version}"}]
        # The judge's supervisor removes this folder, even if this actor was killed.
        self._root, self._written = Path(tempfile.mkdtemp(prefix="fibench-blobs-")), {}
        try:
            self._station.start(options | {"scratch": str(self._root)})
        except FibenchError as error:
            self._root.rmdir()
            return [{"fault": str(error)}]
        return []

    def send(self, fields: Message, blobs: Blobs, is_last: bool) -> list[Message]:
        job = Job.model_validate(fields | {"root": self._root})
        try:
            # The node's object store still has them, should a later job need them.
            for path in self._written.keys() - blobs.keys():
                (self._root / path).unlink(missing_ok=True)
                del self._written[path]
            for path, (key, reference) in blobs.items():
                if self._written.get(path) != key:
                    write_file(self._root / path, ray.get(reference))
                    self._written[path] = key
        except FibenchError as error:
            return [{"fault": str(error)}]
        self._station.send(job, is_last=is_last)
        return []

    def receive(self, timeout: float) -> list[Message]:
        """All that has arrived, so that a quick judge is not held to the pace of round trips."""
        messages: list[Message] = []
        while message := self._station.receive(0 if messages else timeout):
            messages.append(message)
            if "fault" in message:
                break
        return messages

    def stop(self) -> list[Message]:
        self._station.stop()
        return []
