"""The owner's handles on processes from the fork server."""

import os
import secrets
import select
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import orjson

from fibench.build.cache import CacheLease, cache_root
from fibench.errors import FibenchError
from fibench.failures import REPORTED_REASONS, Failure
from fibench.sandbox.channel import Channel, Failed, M, Message
from fibench.sandbox.confinement import INPUTS, WRITABLE
from fibench.sandbox.forkserver import Launch

LOG_BYTES = 64 << 10
START_TIMEOUT_S = 120


class Process:
    """It and all that it starts are killed when its control socket closes.

    That also happens if its owner is killed, so no process is ever left behind.
    """

    def __init__(self, server: socket.socket, launch: Launch, files: Sequence[int] = ()) -> None:
        self._control, supervisor_end = socket.socketpair()
        connection, child_end = socket.socketpair()
        self.channel = Channel(connection, is_trusted=not launch.policy)
        self._ending: Failure | None = None
        with supervisor_end, child_end:
            try:
                ends = [supervisor_end.fileno(), child_end.fileno(), *files]
                socket.send_fds(server, [launch.encode()], ends)
            except OSError:
                raise FibenchError("the fork server has stopped; see `fibench doctor`") from None

    def kill(self) -> None:
        """Does not wait."""
        if self._control.fileno() >= 0:
            self._control.shutdown(socket.SHUT_WR)

    def abandon(self) -> None:
        """Kills it, for an owner that will not ask how it ended."""
        self.kill()
        self._control.close()
        self.channel.connection.close()

    def has_ended(self, timeout: float = 0) -> bool:
        return self._control.fileno() < 0 or is_readable(self._control, timeout)

    def wait(self) -> Failure:
        """Kills the process if need be, and says how it ended."""
        if self._ending is None:
            self.kill()
            report = b""
            with suppress(ConnectionResetError):
                report = self._control.recv(1 << 8)
            self._ending = _ending(*orjson.loads(report)) if report else _ending(-signal.SIGKILL)
            self.abandon()
        return self._ending


def _ending(code: int, exceeded: str | None = None, limit: int | None = None) -> Failure:
    if limit:
        reason = "out_of_memory" if exceeded == "memory" else "crashed"
        return Failure(reason, f"was killed for using over {limit / 2**30:.3g} GiB of {exceeded}")
    if code >= 0:
        return Failure("crashed", f"exited with code {code}")
    return Failure("crashed", f"was killed by signal {-code} ({signal.strsignal(-code)})")


class Log:
    """The start and the end of a process's output, however much it prints."""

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


class SandboxedProcess(Process):
    """A confined process with a scratch folder, a log and a deadline. It is never trusted."""

    def __init__(self, server: socket.socket, launch: Launch, files: Sequence[int] = ()) -> None:
        assert launch.policy
        (parent := cache_root() / "slots").mkdir(parents=True, exist_ok=True)
        self._scratch = Path(tempfile.mkdtemp(dir=parent))
        for name in (*WRITABLE, INPUTS):
            (self._scratch / name).mkdir()
        self.log, self.is_usable = Log(), True
        self._lease: CacheLease | None = None
        self.deadline = self._allowed_s = 0.0
        self._output, write_end = os.pipe()
        os.set_blocking(self._output, False)
        policy = replace(launch.policy, hidden=[*launch.policy.hidden, str(cache_root())])
        launch = replace(launch, policy=policy, scratch=str(self._scratch))
        try:
            super().__init__(server, launch, [*files, write_end])
        finally:
            os.close(write_end)

    def lend_cache(self, cache: Path) -> Path:
        """Makes a solution's builds the home folder of the started process, and returns that."""
        self._lease = CacheLease(cache, self._scratch / "home")
        return self._lease.folder

    def lend_files(self, root: Path, paths: Iterable[str]) -> Path:
        """Copies these files where the process can read them, and returns the copy of `root`."""
        folder = self._scratch / INPUTS
        for earlier in folder.iterdir():
            shutil.rmtree(earlier)
        for path in paths:
            (folder / "files" / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / path, folder / "files" / path)
        return folder / "files"

    def allow(self, seconds: float) -> None:
        """Sets how long its requests may take from now on, in all."""
        self._allowed_s, self.deadline = seconds, time.monotonic() + seconds

    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def ask(self, request: Message, reply: type[M]) -> M:
        self.send(request)
        return self.reply(reply)

    def send(self, request: Message) -> None:
        self.channel.token = secrets.token_hex(8)
        # A process that has stopped reading must not hang its owner. `reply` says what happened.
        with suppress(OSError):
            self.channel.connection.settimeout(max(self.deadline - time.monotonic(), 0.01))
            self.channel.send(request)

    def reply(self, *kinds: type[M]) -> M:
        """Waits for one. Raises a Failure if the request failed, or the process did."""
        try:
            while (message := self.channel.take(Failed, *kinds)) is None:
                if not self._wait_for(self.channel.connection):
                    raise EOFError
                self.channel.fill()
            if isinstance(message, Failed) and message.reason not in REPORTED_REASONS:
                raise ValueError
        except EOFError:
            # Its exit code follows in a moment, unless it only closed the channel.
            self.has_ended(timeout=5)
            ending = self.wait()
            raise Failure(ending.reason, f"its process {ending}") from None
        except ValueError:
            self.wait()
            raise Failure("tampering", "the solution wrote to the evaluator's channel") from None
        self.drain()
        if not isinstance(message, Failed):
            return cast(M, message)
        if message.is_fatal:
            self.wait()
        raise Failure(message.reason, message.message)

    def require_time(self) -> None:
        if self.is_late():
            self.wait()
            raise Failure("timeout", f"it did not finish in {self._allowed_s:g} s")

    def let_exit(self, timeout: float) -> None:
        """Closes the channel, and waits for the process to end by itself."""
        self.allow(timeout)
        with suppress(OSError, Failure):
            self.channel.connection.shutdown(socket.SHUT_WR)
            self._wait_for(self._control)
        self.wait()

    def kill(self) -> None:
        self.is_usable = False
        super().kill()
        if self._lease:
            self._lease.unlock()

    def wait(self) -> Failure:
        ending = super().wait()
        self.drain()
        return ending

    def close(self) -> None:
        """Waits for the process to end, and frees all that was kept for it."""
        self.wait()
        os.close(self._output)
        if self._lease:
            self._lease.record_size()

    def drain(self) -> None:
        with suppress(BlockingIOError):
            self.log.add(os.read(self._output, 1 << 20))

    def _wait_for(self, connection: socket.socket) -> bool:
        """Reads the output until `connection` can be read. False if the process ends first."""
        poller = select.poll()
        for file in (connection, self._output, self._control):
            poller.register(file, select.POLLIN)
        while True:
            events = dict(poller.poll(max(self.deadline - time.monotonic(), 0) * 1e3))
            if self._output in events:
                self.drain()
                if not events[self._output] & select.POLLIN:
                    poller.unregister(self._output)
            if connection.fileno() in events or self._control.fileno() in events:
                return connection.fileno() in events
            self.require_time()


def is_readable(connection: socket.socket, timeout: float = 0) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(timeout * 1e3))
