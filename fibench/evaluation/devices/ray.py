"""The devices of a Ray cluster: one actor for each, which needs no file of the caller's."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fibench.errors import FibenchError
from fibench.evaluation.devices.local import JudgeHandle
from fibench.evaluation.devices.ray_actor import Blobs, JudgeActor
from fibench.evaluation.job import blob_stamps
from fibench.evaluation.messages import Fault, Job, JudgeOptions, JudgeReply
from fibench.version import __version__

_KEPT_BLOB_BYTES = 2 << 30
_ACTOR: Any = ray.remote(JudgeActor)


class Cluster:
    def __init__(self, address: str, devices: list[str]) -> None:
        """`devices` is ["cpu"] for one on each node. Otherwise it is every GPU, if any."""
        if devices not in ([], ["all"], ["cpu"]):
            raise FibenchError("on Ray the device is all or cpu, since Ray assigns the GPUs")
        if address.strip().lower() in ("", "local"):
            raise FibenchError("give the address of a running Ray cluster, or auto")
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError, RayError) as error:
                raise FibenchError(f"cannot join the Ray cluster at {address}: {error}") from None
        has_gpus = bool(ray.cluster_resources().get("GPU"))
        self._resource = "GPU" if has_gpus and devices != ["cpu"] else "CPU"
        self._judges: dict[tuple[str, int], RayJudge] = {}
        self._blobs: dict[str, tuple[int, Any]] = {}
        self._blobs_lock = threading.Lock()

    def judges(self) -> list[JudgeHandle]:
        """Those with the commonest kind of GPU come first, and so decide the hardware."""
        known = ray.nodes()  # type: ignore[no-untyped-call]
        nodes = [n for n in known if n["Alive"] and n["Resources"].get(self._resource, 0) >= 1]
        if not nodes and not self._judges:
            raise FibenchError(f"no node of the Ray cluster offers a {self._resource}")
        counts: Counter[str] = Counter()
        for node in nodes:
            counts[_accelerator(node)] += node["Resources"][self._resource]
        for node in sorted(nodes, key=lambda node: -counts[_accelerator(node)]):
            on_gpu, identity = self._resource == "GPU", node["NodeID"]
            judges = int(node["Resources"]["GPU"]) if on_gpu else 1
            for index in range(judges):
                if (identity, index) not in self._judges:
                    name = f"{identity[:8]}/{f'gpu{index}' if on_gpu else 'cpu'}"
                    judge = RayJudge(name, identity, on_gpu, judges, self._publish)
                    self._judges[identity, index] = judge
        return list(self._judges.values())

    def close(self) -> None:
        for judge in self._judges.values():
            judge.close()
        self._blobs.clear()
        if self._owns_connection:
            ray.shutdown()

    def _publish(self, job: Job) -> Blobs:
        """Each blob enters the object store once, and stays for later jobs as room allows."""
        published: Blobs = {}
        with self._blobs_lock:
            for workload in job.workloads:
                for path, stamp in blob_stamps(workload, job.root):
                    key = f"{path} {stamp}"
                    blob = self._blobs.pop(key) if key in self._blobs else _put(job.root / path)
                    self._blobs[key], published[path] = blob, (key, blob[1])
            excess = sum(size for size, _ in self._blobs.values()) - _KEPT_BLOB_BYTES
            while excess > 0 and len(self._blobs) > len(published):
                excess -= self._blobs.pop(next(iter(self._blobs)))[0]
        return published


class RayJudge:
    """An actor takes its calls in order, and each returns the messages that it gave rise to."""

    def __init__(
        self, name: str, node: str, on_gpu: bool, judges: int, publish: Callable[[Job], Blobs]
    ) -> None:
        self.name, self._node, self._on_gpu, self._publish = name, node, on_gpu, publish
        self._count = judges
        self._actor: Any = None
        self._calls: deque[Any] = deque()
        self._messages: deque[JudgeReply] = deque()

    def start(self, options: JudgeOptions) -> None:
        if self._actor is None:
            self._actor = _ACTOR.options(
                num_gpus=int(self._on_gpu),
                num_cpus=int(not self._on_gpu),
                scheduling_strategy=NodeAffinitySchedulingStrategy(self._node, soft=False),
            ).remote("cuda:0" if self._on_gpu else "cpu", self._count)
        self._calls.append(self._actor.start.remote(options, __version__))

    def send(self, job: Job) -> None:
        self._calls.append(self._actor.send.remote(job, self._publish(job)))

    def receive(self, timeout: float) -> JudgeReply | None:
        if not self._messages:
            if not self._calls:
                self._calls.append(self._actor.receive.remote(timeout))
            try:
                self._messages += ray.get(self._calls[0], timeout=timeout)
            except GetTimeoutError:
                return None
            except RayError as error:
                self.close()
                lines = str(error).strip().splitlines() or [type(error).__name__]
                if isinstance(error, RayTaskError):
                    return Fault(cause=f"its actor failed: {lines[-1]}")
                return Fault(cause=f"its actor or its node is gone: {lines[-1]}", is_lost=True)
            self._calls.popleft()
        return self._messages.popleft() if self._messages else None

    def stop(self) -> None:
        """The actor stays, with torch imported. What the old judge still says is never read."""
        if self._actor is not None:
            self._actor.stop.remote()
        self._calls.clear()
        self._messages.clear()

    def close(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
        self._actor = None
        self.stop()


def _accelerator(node: dict[str, Any]) -> str:
    return next((name for name in node["Resources"] if name.startswith("accelerator_type:")), "")


def _put(path: Path) -> tuple[int, Any]:
    content = path.read_bytes()
    return len(content), ray.put(content)
