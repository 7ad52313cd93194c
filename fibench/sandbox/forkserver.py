"""A process that imports slow libraries once, and then forks a new process for each request."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import orjson

from fibench.errors import FibenchError
from fibench.sandbox.policy import Policy, public_environment


@dataclass(frozen=True)
class Launch:
    """A request for a process."""

    module: str
    """Its `main` is called with a `Channel`, `options`, and any descriptors that were sent."""
    options: dict[str, Any] = field(default_factory=dict)
    scratch: str | None = None
    """A folder that is removed when the process has ended."""
    policy: Policy | None = None
    """With one, the process is confined, and the last descriptor that was sent is its output."""
    variables: dict[str, str] = field(default_factory=dict)
    tool: Sequence[str] = ()
    """A command, such as a profiler, that runs unconfined and starts the confined process."""

    def encode(self) -> bytes:
        return orjson.dumps(asdict(self))

    @classmethod
    def decode(cls, data: bytes) -> "Launch":
        fields = orjson.loads(data)
        return cls(**fields | {"policy": fields["policy"] and Policy(**fields["policy"])})


class ForkServer:
    """The owner's handle on a fork server, which ends when no one holds its socket."""

    def __init__(self, module: str = __name__) -> None:
        """The server runs `serve` of this module, which may import ahead what its children need."""
        if sys.platform != "linux":
            raise FibenchError("evaluating needs Linux; reading and reporting work anywhere")
        self.socket, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with server_end:
            self._process = subprocess.Popen(
                python_command(module, "serve"),
                stdin=server_end.fileno(),
                # A reference that prints must not spoil `--json`.
                stdout=2,
                cwd="/",
                env=public_environment(),
                # Ctrl-C is for the caller, whose end then ends all these processes.
                start_new_session=True,
            )

    def close(self) -> None:
        self.socket.close()
        self._process.kill()
        self._process.wait()


def python_command(module: str, function: str) -> list[str]:
    """Calls a function in a new Python, with the socket that is its standard input."""
    program = (
        f"import os, socket, sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
        "given = socket.socket(fileno=os.dup(0)); os.dup2(os.open(os.devnull, os.O_RDONLY), 0); "
        f"from {module} import {function}; {function}(given)"
    )
    return [sys.executable, "-P", "-u", "-c", program]


def serve(server: socket.socket) -> None:
    # Supervisors are never waited for.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        fork(server, *next_request(server))


def next_request(server: socket.socket) -> tuple[Launch, list[int]]:
    data, files, _, _ = socket.recv_fds(server, 1 << 17, 8)
    if not data:
        os._exit(0)
    return Launch.decode(data), files


def fork(server: socket.socket, launch: Launch, files: list[int]) -> None:
    # The owner imports this module too, and is not to wait for what only the server needs.
    from fibench.sandbox.supervisor import supervise

    if os.fork() == 0:
        server.close()
        supervise(launch, files)
    for file in files:
        os.close(file)
