"""Starting the fork server, and asking it for processes."""

import os
import re
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import orjson

from fibench.errors import FibenchError
from fibench.evaluation.channel import Channel, Message

# Only these reach a solution. All else is withheld, since any variable may hold a secret.
_PASSED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TZ|TMPDIR|XDG_CACHE_HOME|VIRTUAL_ENV|CONDA_PREFIX"
    r"|LD_LIBRARY_PATH|LD_PRELOAD|LIBRARY_PATH|CPATH|C(PLUS)?_INCLUDE_PATH|CC|CXX|CUDAHOSTCXX"
    r"|(C|CXX|CPP|LD)FLAGS|MAX_JOBS|PYTHON(PATH|HOME|USERBASE|NOUSERSITE|WARNINGS)|FIBENCH_CACHE"
    r"|(CUDA|CUDNN|CUBLAS|CUTE|CUTLASS|NVCC|NVIDIA|TORCH|TORCHINDUCTOR|PYTORCH|TRITON|FLASHINFER"
    r"|TVM|TILELANG|HELION|FLA|OMP|MKL|OPENBLAS)_\w+"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|_KEY|_URL|_REPOSITORY|REMOTE")


def public_environment() -> dict[str, str]:
    passed = {
        name: value
        for name, value in os.environ.items()
        if _PASSED.fullmatch(name) and not _SECRET.search(name)
    }
    # The server runs elsewhere than the caller's folder.
    for name in passed.keys() & {"PYTHONPATH", "FIBENCH_CACHE"}:
        passed[name] = os.pathsep.join(map(os.path.abspath, passed[name].split(os.pathsep)))
    passed["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), passed.get("PATH", "")])
    return passed | {
        # Inductor's pool of compilers needs /dev/shm, which solutions may not write to.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # The judge's idle threads would spin on the cores that a CPU solution is timed on.
        "OMP_WAIT_POLICY": passed.get("OMP_WAIT_POLICY", "passive"),
        # Otherwise numpy starts a spinning thread for each core as it is imported.
        "OPENBLAS_NUM_THREADS": passed.get("OPENBLAS_NUM_THREADS", "1"),
    }


class Child:
    """A process from the fork server. It and all that it starts die when its lifeline closes.

    That also happens if its owner is killed, so no process is ever left behind.
    """

    def __init__(
        self, server: socket.socket, role: str, options: Message, files: Sequence[int] = ()
    ) -> None:
        self.lifeline, keeper_end = socket.socketpair()
        connection, child_end = socket.socketpair()
        self.channel = Channel(connection, max_bytes=1 << 32 if role == "judge" else 1 << 24)
        self._exit_code: int | None = None
        with keeper_end, child_end:
            request = orjson.dumps({"role": role, **options})
            try:
                socket.send_fds(
                    server, [request], [keeper_end.fileno(), child_end.fileno(), *files]
                )
            except OSError:
                raise FibenchError("the fork server has stopped; see `fibench doctor`") from None

    def kill(self) -> None:
        """Does not wait."""
        if self.lifeline.fileno() >= 0:
            self.lifeline.shutdown(socket.SHUT_WR)

    def abandon(self) -> None:
        """Kills it, for an owner that has no use for its exit code."""
        self.kill()
        self.lifeline.close()
        self.channel.connection.close()

    def has_ended(self) -> bool:
        return self.lifeline.fileno() < 0 or is_readable(self.lifeline)

    def wait(self) -> int:
        """Kills the process if need be. Returns its exit code, or minus the signal."""
        if self._exit_code is None:
            self.kill()
            try:
                self._exit_code = int(self.lifeline.recv(16) or -signal.SIGKILL)
            except ConnectionResetError:
                self._exit_code = -signal.SIGKILL
            self.lifeline.close()
            self.channel.connection.close()
        return self._exit_code


def is_readable(connection: socket.socket, timeout: float = 0) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(timeout * 1e3))


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


class ForkServer:
    """It imports torch at the first request, and ends when no one holds its socket."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise FibenchError("evaluating needs Linux; reading and reporting work anywhere")
        self.socket, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        program = (
            "import sys; sys.path.append(sys.argv[1]); "
            "from fibench.evaluation.forkserver import serve; serve(int(sys.argv[2]))"
        )
        home = str(Path(__file__).parents[2])
        with server_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", program, home, str(server_end.fileno())],
                stdin=subprocess.DEVNULL,
                # A reference that prints must not spoil `--json`.
                stdout=2,
                pass_fds=[server_end.fileno()],
                cwd="/",
                env=public_environment(),
                # Ctrl-C is for the caller, which then closes the lifelines.
                start_new_session=True,
            )

    def close(self) -> None:
        self.socket.close()
        self._process.kill()
        self._process.wait()
