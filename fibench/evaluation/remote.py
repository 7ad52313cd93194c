"""The judge's handle on a worker."""

import os
import secrets
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fibench.build.imports import fingerprints
from fibench.errors import FibenchError
from fibench.evaluation.arena import Arena, shared_file
from fibench.evaluation.protocol import Reply
from fibench.failures import STATUS_OF, UNAVAILABLE, Failure
from fibench.sandbox.channel import Message
from fibench.sandbox.forkserver import Launch
from fibench.sandbox.policy import Policy
from fibench.sandbox.process import START_TIMEOUT_S, SandboxedProcess, is_readable
from fibench.schema import Definition, Solution

_SLOW_IMPORTS = ("triton.language", "flashinfer", "tilelang", "tvm_ffi")
# These are the judge's to decide.
_VERDICTS = ("mismatch", "stale_output")


class RemoteWorker(SandboxedProcess):
    def __init__(self, server: socket.socket, gpu: str, policy: Policy) -> None:
        """`gpu` is a value for CUDA_VISIBLE_DEVICES. The worker starts in the background."""
        self.has_gpu = bool(gpu)
        self.imports: dict[str, str] = {}
        """The digest of each package that the solution has imported, taken as it did so."""
        self.arena: Arena | None = None
        self._hello: Message | None = None
        self._token: str | None = None
        self._arena_file = shared_file()
        launch = Launch(
            "fibench.evaluation.worker",
            policy=replace(policy, with_gpu=self.has_gpu),
            variables={"CUDA_VISIBLE_DEVICES": gpu},
        )
        super().__init__(server, launch, [self._arena_file])

    @property
    def cupti_status(self) -> str:
        return str(self._greeting()["cupti"])

    def is_started(self) -> bool:
        return self._hello is not None or is_readable(self.channel.connection)

    def wait_until_started(self) -> None:
        self._greeting()

    def is_idle(self) -> bool:
        """Whether `finish` would return at once."""
        return self._token is None or self.is_late() or is_readable(self.channel.connection)

    def assign(self, solution: Solution, definition: Definition, cache: Path) -> None:
        """Hands over the solution without waiting. None of its code runs yet."""
        self.wait_until_started()
        folder = self.lend_cache(cache)
        libraries = [name for name in _SLOW_IMPORTS if solution.imports(name)]
        self.allow(START_TIMEOUT_S)
        self.begin(
            "assign",
            solution=solution.to_dict(),
            definition=definition.to_dict(),
            folder=str(folder),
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
        self.send({"token": self._token, "action": action, **arguments})

    def finish(self) -> Reply:
        token, self._token = self._token, None
        if token is None:
            return Reply(token="")
        try:
            while (message := self.receive()).keys() == {"import"}:
                self.imports = fingerprints([str(message["import"])]) | self.imports
                self.require_time()
            reply = Reply.model_validate(message)
            is_known = reply.failure in (None, UNAVAILABLE, *STATUS_OF)
            if reply.token != token or not is_known or reply.failure in _VERDICTS:
                raise ValueError
        except ValueError:
            self.wait()
            raise Failure("tampering", "the solution wrote to the evaluator's channel") from None
        if reply.is_fatal:
            self.wait()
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
            self.deadline += time.monotonic() - start

    def close(self) -> None:
        super().close()
        if self.arena:
            self.arena.free()
        os.close(self._arena_file)

    def _signal(self, number: int) -> None:
        if self.is_usable:
            with suppress(ProcessLookupError):
                os.killpg(self._greeting()["pid"], number)

    def _greeting(self) -> Message:
        if self._hello is None:
            self.allow(START_TIMEOUT_S)
            try:
                self._hello = self.receive()
            except Failure as failure:
                raise FibenchError(
                    f"a worker could not start: {failure}\n{self.log.take()}See `fibench doctor`."
                ) from None
        return self._hello
