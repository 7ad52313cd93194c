"""The judge's handle on a worker, and the spare workers that start while another is timed."""

import os
import signal
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import psutil

from fibench.build.imports import fingerprints
from fibench.errors import FibenchError
from fibench.evaluation import messages
from fibench.evaluation.shared_buffers import SharedMemory, shared_file
from fibench.failures import Failure
from fibench.sandbox.channel import Done, M
from fibench.sandbox.forkserver import Launch
from fibench.sandbox.paths import identity_of_paths
from fibench.sandbox.policy import Policy
from fibench.sandbox.process import START_TIMEOUT_S, SandboxedProcess, is_readable
from fibench.schema import Definition, Solution

_SLOW_IMPORTS = ("triton.language", "flashinfer", "tilelang", "tvm_ffi")
# A CUDA context takes longer to make than a quick solution takes to evaluate.
_MOST_SPARES = 3
_BYTES_PER_COMPILER = 3 << 30


class WorkerHandle(SandboxedProcess):
    def __init__(self, server: socket.socket, gpu: str, policy: Policy) -> None:
        """`gpu` is a value for CUDA_VISIBLE_DEVICES. The worker starts in the background."""
        self.has_gpu = bool(gpu)
        self.imports: dict[str, str] = {}
        """The digest of each package that the solution has imported, taken as it did so."""
        self.shared: SharedMemory | None = None
        self._started: messages.WorkerStarted | None = None
        self._shared_file = shared_file()
        launch = Launch(
            "fibench.evaluation.worker.main",
            policy=replace(policy, with_gpu=self.has_gpu),
            variables={"CUDA_VISIBLE_DEVICES": gpu},
        )
        super().__init__(server, launch, [self._shared_file])

    @property
    def cupti_status(self) -> str:
        return self.wait_until_started().cupti_status

    def is_started(self) -> bool:
        return self._started is not None or is_readable(self.channel.connection)

    def wait_until_started(self) -> messages.WorkerStarted:
        if self._started is None:
            self.allow(START_TIMEOUT_S)
            try:
                self._started = self.reply(messages.WorkerStarted)
            except Failure as failure:
                raise FibenchError(
                    f"a worker could not start: {failure}\n{self.log.take()}See `fibench doctor`."
                ) from None
        return self._started

    def is_idle(self) -> bool:
        """Whether the reply to the last request can be had without waiting."""
        return self.is_late() or is_readable(self.channel.connection)

    def assign(self, solution: Solution, definition: Definition, cache: Path) -> None:
        """Does not wait for the reply."""
        self.wait_until_started()
        folder = self.lend_cache(cache)
        libraries = [name for name in _SLOW_IMPORTS if self.has_gpu and solution.imports(name)]
        self.allow(START_TIMEOUT_S)
        self.send(
            messages.Assign(
                solution=solution, definition=definition, folder=folder, libraries=libraries
            )
        )

    def load(self, architecture: str | None, shared_bytes: int, timeout: float) -> None:
        """Follows `assign`."""
        self.reply(Done)
        shared = self.shared = SharedMemory(shared_bytes, self._shared_file, on_gpu=self.has_gpu)
        self.allow(timeout)
        request = messages.Load(
            architecture=architecture, shared_bytes=shared.size, shared_handle=shared.handle
        )
        self.ask(request, Done)

    def reply(self, *kinds: type[M]) -> M:
        while isinstance(message := super().reply(messages.Imported, *kinds), messages.Imported):
            if message.name not in self.imports:
                self.imports |= fingerprints([message.name])
            self.require_time()
        return cast(M, message)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While the reference runs: the solution cannot slow it down, and is not charged for it."""
        start = time.monotonic()
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)
            self.deadline += time.monotonic() - start

    def close(self) -> None:
        super().close()
        if self.shared:
            self.shared.free()
        os.close(self._shared_file)

    def _signal(self, number: int) -> None:
        if self.is_usable:
            with suppress(ProcessLookupError):
                os.killpg(self.wait_until_started().pid, number)


class WorkerPool:
    """A spare worker has run no solution's code, so it can wait beside the one being timed."""

    def __init__(self, server: socket.socket, gpu: str, policy: Policy, judges: int) -> None:
        """`judges` share this host's cores and memory, this one included."""
        self._server, self._gpu, self._policy, self._judges = server, gpu, policy, judges
        self._readable = identity_of_paths(policy)
        self._spares: deque[WorkerHandle] = deque()
        self._ending: list[WorkerHandle] = []

    @property
    def size(self) -> int:
        """Workers that may hold a CUDA context, apart from the one in use."""
        return len(self._spares) + sum(worker.has_gpu for worker in self._ending)

    def room_for_compilers(self) -> int:
        cores = len(os.sched_getaffinity(0)) // self._judges
        by_memory = psutil.virtual_memory().available // self._judges // _BYTES_PER_COMPILER
        return max(1, min(cores - 3 if self._gpu else cores, by_memory))

    def drop_outdated_spares(self) -> None:
        """A worker cannot read a module that the user has added or replaced since it started."""
        before, self._readable = self._readable, identity_of_paths(self._policy)
        while self._spares and before != self._readable:
            self.retire(self._spares.pop())

    def keep_spares(self, wanted: int) -> None:
        while len(self._spares) < min(wanted, _MOST_SPARES if self._gpu else 1):
            self._spares.append(self.start())

    def start(self, *, with_gpu: bool = True) -> WorkerHandle:
        return WorkerHandle(self._server, self._gpu if with_gpu else "", self._policy)

    def peek(self) -> WorkerHandle:
        self.keep_spares(1)
        return self._spares[0]

    def take(self) -> WorkerHandle:
        self.keep_spares(1)
        return self._spares.popleft()

    def retire(self, worker: WorkerHandle) -> None:
        worker.kill()
        self._ending.append(worker)
        self.reap()

    def settle(self) -> None:
        """Waits until no worker is making or ending a CUDA context, which stalls the GPU."""
        self.reap(wait=True)
        for worker in self._spares:
            worker.wait_until_started()

    def reap(self, *, wait: bool = False) -> None:
        for worker in [worker for worker in self._ending if wait or worker.has_ended()]:
            self._ending.remove(worker)
            worker.close()
