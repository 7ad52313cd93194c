"""The judge's handle on a worker: requests, deadlines, its log and its death."""

import os
import secrets
import select
import signal
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fibench.build.cache import Lease, cache_root
from fibench.build.imports import fingerprints
from fibench.errors import FibenchError
from fibench.evaluation.arena import Arena, shared_file
from fibench.evaluation.channel import Message
from fibench.evaluation.processes import Child, describe_exit, is_readable
from fibench.evaluation.protocol import Reply
from fibench.failures import STATUS_OF, UNAVAILABLE, Failure
from fibench.schema import Definition, Solution

LOG_BYTES = 64 << 10
_START_TIMEOUT_S = 120
_SLOW_IMPORTS = ("triton.language", "flashinfer", "tilelang", "tvm_ffi")
# These are the judge's to decide.
_VERDICTS = ("mismatch", "stale_output")


class Log:
    """The start and the end of a worker's output, however much it prints."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self._dropped = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - LOG_BYTES) > 0:
            del self._kept[LOG_BYTES // 2 : LOG_BYTES // 2 + excess]
            self._dropped += excess

    def take(self) -> str:
        if self._dropped:
            note = f"\n[{self._dropped:,} bytes left out]\n".encode()
            self._kept[LOG_BYTES // 2 : LOG_BYTES // 2] = note
        text = self._kept.decode(errors="replace")
        self._kept, self._dropped = bytearray(), 0
        return text


class RemoteWorker:
    def __init__(self, server: socket.socket, gpu: str, hidden: Sequence[str]) -> None:
        """`gpu` is a value for CUDA_VISIBLE_DEVICES. The worker starts in the background."""
        slots = cache_root() / "slots"
        slots.mkdir(parents=True, exist_ok=True)
        self._slot = Path(tempfile.mkdtemp(dir=slots))
        for name in ("home", "tmp"):
            (self._slot / name).mkdir()
        self.has_gpu = bool(gpu)
        self.log = Log()
        self.imports: dict[str, str] = {}
        """The digest of each package that the solution has imported, taken as it did so."""
        self.is_usable = True
        self.arena: Arena | None = None
        self._lease: Lease | None = None
        self._hello: Message | None = None
        self._token: str | None = None
        self._deadline = self._allowed_s = 0.0
        self._arena_file = shared_file()
        self._output, write_end = os.pipe()
        os.set_blocking(self._output, False)
        options = {"slot": str(self._slot), "gpu": gpu, "hidden": [*hidden, str(cache_root())]}
        try:
            self._child = Child(server, "worker", options, [write_end, self._arena_file])
        finally:
            os.close(write_end)

    @property
    def cupti_status(self) -> str:
        return str(self._greeting()["cupti"])

    def allow(self, seconds: float) -> None:
        """How long its requests may take from now on, in all."""
        self._allowed_s, self._deadline = seconds, time.monotonic() + seconds

    def is_started(self) -> bool:
        return self._hello is not None or is_readable(self._child.channel.connection)

    def wait_until_started(self) -> None:
        self._greeting()

    def is_idle(self) -> bool:
        """Whether `finish` would return at once."""
        return self._token is None or self._is_late() or is_readable(self._child.channel.connection)

    def assign(self, solution: Solution, definition: Definition, cache: Path) -> None:
        """Hands over the solution without waiting. None of its code runs yet."""
        self.wait_until_started()
        self._lease = Lease(cache, self._slot / "home")
        libraries = [name for name in _SLOW_IMPORTS if solution.imports(name)]
        self.allow(_START_TIMEOUT_S)
        self.begin(
            "assign",
            solution=solution.to_dict(),
            definition=definition.to_dict(),
            folder=str(self._lease.folder),
            libraries=libraries if self.has_gpu else [],
        )

    def load(self, architecture: str | None, arena_size: int, timeout: float) -> None:
        self.finish()
        self.arena = Arena(arena_size, self._arena_file, on_gpu=architecture is not None)
        self.allow(timeout)
        size, handle = self.arena.size, self.arena.handle
        self.ask("load", architecture=architecture, arena_size=size, arena_handle=handle)

    def ask(self, action: str, **arguments: Any) -> Reply:
        self.begin(action, **arguments)
        return self.finish()

    def begin(self, action: str, **arguments: Any) -> None:
        self._token = secrets.token_hex(8)
        # A worker that has stopped reading must not hang the judge. `finish` says what happened.
        self._child.channel.connection.settimeout(max(self._deadline - time.monotonic(), 0.01))
        with suppress(OSError):
            self._child.channel.send({"token": self._token, "action": action, **arguments})

    def finish(self) -> Reply:
        token, self._token = self._token, None
        if token is None:
            return Reply(token="")
        try:
            while (message := self._receive()).keys() == {"import"}:
                self.imports = fingerprints([str(message["import"])]) | self.imports
                self._require_time()
            reply = Reply.model_validate(message)
            is_known = reply.failure in (None, UNAVAILABLE, *STATUS_OF)
            if reply.token != token or not is_known or reply.failure in _VERDICTS:
                raise ValueError
        except ValueError:
            self._end()
            raise Failure("tampering", "the solution wrote to the evaluator's channel") from None
        if reply.is_fatal:
            self._end()
        if reply.failure:
            raise Failure(reply.failure, reply.message)
        return reply

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While the reference runs: the solution cannot slow it down, and is not charged for it."""
        start = time.monotonic()
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)
            self._deadline += time.monotonic() - start

    def kill(self) -> None:
        """Does not wait."""
        self.is_usable = False
        self._child.kill()
        if self._lease:
            self._lease.close()

    def has_ended(self) -> bool:
        return self._child.has_ended()

    def close(self) -> None:
        """Waits for the worker to end, and frees all that was kept for it."""
        self._end()
        if self.arena:
            self.arena.free()
        os.close(self._output)
        os.close(self._arena_file)

    def drain(self) -> None:
        with suppress(BlockingIOError):
            self.log.add(os.read(self._output, 1 << 20))

    def _signal(self, number: int) -> None:
        if self.is_usable:
            with suppress(ProcessLookupError):
                os.killpg(self._greeting()["pid"], number)

    def _greeting(self) -> Message:
        if self._hello is None:
            self.allow(_START_TIMEOUT_S)
            try:
                self._hello = self._receive()
            except Failure as failure:
                raise FibenchError(
                    f"a worker could not start: {failure}\n{self.log.take()}See `fibench doctor`."
                ) from None
        return self._hello

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _require_time(self) -> None:
        if self._is_late():
            self._end()
            raise Failure("timeout", f"it did not finish in {self._allowed_s:g} s")

    def _receive(self) -> Message:
        channel, lifeline = self._child.channel, self._child.lifeline.fileno()
        poller = select.poll()
        for file in (channel.connection.fileno(), self._output, lifeline):
            poller.register(file, select.POLLIN)
        while (message := channel.take()) is None:
            events = dict(poller.poll(max(self._deadline - time.monotonic(), 0) * 1e3))
            if self._output in events:
                self.drain()
                if not events[self._output] & select.POLLIN:
                    poller.unregister(self._output)
            try:
                if channel.connection.fileno() in events:
                    channel.fill()
                elif lifeline in events:
                    raise EOFError
                else:
                    self._require_time()
            except EOFError:
                # Its exit code follows in a moment, unless it only closed the channel.
                is_readable(self._child.lifeline, timeout=5)
                raise Failure("crashed", f"its process {describe_exit(self._end())}") from None
        self.drain()
        return message

    def _end(self) -> int:
        self.kill()
        code = self._child.wait()
        self.drain()
        return code
