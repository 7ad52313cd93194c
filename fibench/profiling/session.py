"""The caller's handle on a confined process that runs one solution, perhaps under a tool."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import orjson

from fibench.build.cache import Lease, cache_folder, cache_root
from fibench.build.toolchain import cuda_home, why_unavailable
from fibench.dataset.dataset import PRIVATE
from fibench.errors import FibenchError
from fibench.evaluation.channel import Channel, Message
from fibench.evaluation.processes import describe_exit, public_environment
from fibench.evaluation.protocol import Job
from fibench.profiling.keeper import python_command
from fibench.schema import Environment, Solution, Workload

MARKER = "fibench_marker_"
"""With a workload's place in its job, it labels that workload's launches for every tool."""
REPORT = "report.txt"
"""Where a tool is to write, in its working folder. The solution cannot open it."""
_KEEPER = "fibench.profiling.keeper"
_START_TIMEOUT_S = 120
_LOG_BYTES = 4000
_MAX_REPLY_BYTES = 256 << 20


@dataclass(frozen=True)
class Setback:
    """Something that was asked for, and not done."""

    solution: str
    workloads: list[str]
    cause: str
    log: str = ""
    is_fault: bool = False
    """The dataset, the machine or a tool is to blame, and not the solution."""


class Stopped(Exception):
    def __init__(self, cause: str, *, is_fatal: bool = True) -> None:
        super().__init__(cause)
        self.is_fatal = is_fatal


def find_tool(name: str) -> str | None:
    home = cuda_home()
    return shutil.which(name) or (shutil.which(name, path=home / "bin") if home else None)


def require_tool(name: str) -> str:
    if not (path := find_tool(name)):
        raise FibenchError(f"{name} is not on the PATH; it comes with the CUDA toolkit")
    return os.path.abspath(path)


class Session:
    """It starts at once, and touches the GPU only in `running`. It dies with its owner."""

    def __init__(
        self,
        job: Job,
        solution: Solution,
        tool: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        *,
        with_counters: bool = False,
    ) -> None:
        self._job, self._solution, self._has_tool = job, solution, bool(tool)
        self.setbacks: list[Setback] = []
        (slots := cache_root() / "slots").mkdir(parents=True, exist_ok=True)
        self._slot = Path(tempfile.mkdtemp(dir=slots))
        own = [self._slot / "tmp", self._slot / "home"]
        for folder in own:
            folder.mkdir()
        hidden = [cache_root(), *(job.root / name for name in PRIVATE)]
        rights = {"own": own, "hidden": hidden, "with_counters": with_counters}
        target = python_command(
            _KEEPER,
            "enter",
            orjson.dumps(rights, default=str).decode(),
            *python_command("fibench.profiling.target", "serve"),
        )
        scratch = {"TMPDIR": str(own[0]), "CUDA_CACHE_PATH": str(own[0] / "ptx")}
        # Tools close the files that they do not know, but pass on the standard input.
        connection, target_end = socket.socketpair()
        self._lifeline, keeper_end = socket.socketpair()
        self._channel = Channel(connection, _MAX_REPLY_BYTES)
        with target_end, keeper_end, (self._slot / "output").open("ab") as output:
            self._keeper = subprocess.Popen(
                python_command(_KEEPER, "keep", str(keeper_end.fileno()), *tool, *target),
                stdin=target_end.fileno(),
                stdout=output,
                stderr=output,
                pass_fds=[keeper_end.fileno()],
                cwd=self._slot,
                env=public_environment() | scratch | dict(variables or {}),
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        self._channel.connection.close()
        self._lifeline.close()
        shutil.rmtree(self._slot, ignore_errors=True)

    @property
    def report(self) -> str:
        """What the tool wrote. It is whole once `running` has ended."""
        path = self._slot / REPORT
        return path.read_text(errors="replace") if path.exists() else ""

    @contextmanager
    def running(
        self, device: str | None, on_notice: Callable[[str], None]
    ) -> Iterator[Environment]:
        """Holds the GPU and the solution's builds until the process has ended."""
        # This imports torch, while the process is doing the same.
        from fibench.timing.device import exclusive

        try:
            greeting = self._ask("start", _START_TIMEOUT_S, device=device)
        except Stopped as stop:
            self._end(5)
            said = f"{self.report}\n{self.log}".strip()
            raise FibenchError(f"{stop}\n{said}".strip()) from None
        environment = Environment.model_validate(greeting["environment"])
        if cause := why_unavailable(self._solution, has_gpu=bool(greeting["uuid"])):
            raise FibenchError(f"{self._solution.name}: {cause}")
        with ExitStack() as held:
            if uuid := greeting["uuid"]:
                waiting = "waiting for another fibench command that is using this GPU"
                held.enter_context(exclusive(uuid, lambda: on_notice(waiting)))
            lease = Lease(cache_folder(self._solution, environment), self._slot / "home")
            held.callback(lease.close)
            held.callback(self._kill)
            self._folder = lease.folder
            yield environment
            if self._has_tool:
                self._end(self._job.settings.timeout)

    def each(self, action: str, workloads: Sequence[Workload]) -> Iterator[tuple[int, Message]]:
        """Each workload's place in the job, and its reply. Failures go to `setbacks`."""
        job, uuids = self._job, [workload.uuid for workload in workloads]
        places = {workload.uuid: place for place, workload in enumerate(job.workloads)}
        timeout = job.settings.timeout
        records = {"solution": self._solution.to_dict(), "definition": job.definition.to_dict()}
        try:
            self._ask("load", timeout, folder=str(self._folder), root=str(job.root), **records)
        except Stopped as stop:
            self._note(uuids, f"it cannot be built: {stop}", self.log)
            return
        for done, workload in enumerate(workloads, 1):
            place = places[workload.uuid]
            try:
                reply = self._ask(action, timeout, workload=workload.to_dict(), place=place)
            except Stopped as stop:
                self._note([workload.uuid], str(stop), self.log)
                if stop.is_fatal:
                    self._note(uuids[done:], "not run, as an earlier workload ended its process")
                    return
            else:
                yield place, reply

    def _note(self, uuids: list[str], cause: str, log: str = "") -> None:
        if uuids:
            self.setbacks.append(Setback(self._solution.name, uuids, cause, log))

    def _ask(self, action: str, timeout: float, **arguments: Any) -> Message:
        connection, deadline = self._channel.connection, time.monotonic() + timeout
        try:
            connection.settimeout(timeout)
            self._channel.send({"action": action, **arguments})
            while (reply := self._channel.take()) is None:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                connection.settimeout(left)
                self._channel.fill()
        except TimeoutError:
            self._kill()
            raise Stopped(f"it did not finish in {timeout:g} s") from None
        except (EOFError, OSError):
            self._end(5)
            code = int(self._lifeline.recv(16) or -signal.SIGKILL)
            raise Stopped(f"its process {describe_exit(code)}") from None
        except ValueError:
            self._kill()
            raise Stopped("its process sent something that is not a reply") from None
        if "failure" in reply:
            raise Stopped(str(reply["failure"]), is_fatal=bool(reply.get("is_fatal")))
        return reply

    def _end(self, timeout: float) -> None:
        """A tool writes its report only after an orderly exit."""
        with suppress(OSError, subprocess.TimeoutExpired):
            self._channel.connection.shutdown(socket.SHUT_WR)
            self._keeper.wait(timeout)
        self._kill()

    def _kill(self) -> None:
        if self._keeper.returncode is None:
            self._lifeline.shutdown(socket.SHUT_WR)
            self._keeper.wait()

    @property
    def log(self) -> str:
        """The end of what the solution and the tool printed."""
        with (self._slot / "output").open("rb") as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _LOG_BYTES))
            return output.read(_LOG_BYTES).decode(errors="replace")
