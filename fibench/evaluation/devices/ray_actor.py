"""The Ray actor that holds one device. It runs a judge as any caller would, and relays for it."""

import tempfile
from pathlib import Path

import ray

from fibench.dataset.writing import write_file
from fibench.errors import FibenchError
from fibench.evaluation.devices.local import Host, LocalJudge
from fibench.evaluation.messages import Fault, Job, JudgeOptions, JudgeReply
from fibench.version import __version__

Blobs = dict[str, tuple[str, "ray.ObjectRef[bytes]"]]
"""For each path in the dataset, a key for its content and a reference into the object store."""


class JudgeActor:
    def __init__(self, device: str, judges: int) -> None:
        self._judge = LocalJudge(device, device, Host(), judges)
        self._root = Path()
        self._written: dict[str, str] = {}

    def start(self, options: JudgeOptions, version: str) -> list[JudgeReply]:
        if version != __version__:
            return [
                Fault(cause=f"its node has fibench {__version__}, and the caller has {version}")
            ]
        # The judge's supervisor removes this folder, even if this actor was killed.
        self._root, self._written = Path(tempfile.mkdtemp(prefix="fibench-blobs-")), {}
        try:
            self._judge.start(options.model_copy(update={"scratch": str(self._root)}))
        except FibenchError as error:
            self._root.rmdir()
            return [Fault(cause=str(error))]
        return []

    def send(self, job: Job, blobs: Blobs) -> list[JudgeReply]:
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
            return [Fault(cause=str(error))]
        self._judge.send(job.model_copy(update={"root": self._root}))
        return []

    def receive(self, timeout: float) -> list[JudgeReply]:
        """All that has arrived, so that a quick judge is not held to the pace of round trips."""
        messages: list[JudgeReply] = []
        while message := self._judge.receive(0 if messages else timeout):
            messages.append(message)
            if isinstance(message, Fault):
                break
        return messages

    def stop(self) -> list[JudgeReply]:
        self._judge.stop()
        return []
