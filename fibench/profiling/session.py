"""The caller's handle on a confined process that runs one solution, perhaps under a tool."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fibench.build.cache import cache_folder
from fibench.build.toolchain import cuda_home, why_unavailable
from fibench.dataset.dataset import PRIVATE
from fibench.errors import FibenchError
from fibench.evaluation.messages import Job
from fibench.failures import Failure
from fibench.profiling.messages import Action, Launches, Load, Run, Start, Started
from fibench.sandbox.channel import Done, M, Message
from fibench.sandbox.forkserver import ForkServer, Launch
from fibench.sandbox.policy import Policy
from fibench.sandbox.process import START_TIMEOUT_S, SandboxedProcess
from fibench.schema import Environment, Solution, Workload

REPORT = "{report}"
"""In a tool's command, it stands for the file to write to. The solution cannot open that."""
_LOG_LENGTH = 4000


@dataclass(frozen=True)
class Setback:
    """Something that was asked for, and not done."""

    solution: str
    workloads: list[str]
    cause: str
    log: str = ""
    is_fault: bool = False
    """The dataset, the machine or a tool is to blame, and not the solution."""


def find_tool(name: str) -> str | None:
    home = cuda_home()
    return shutil.which(name) or (shutil.which(name, path=home / "bin") if home else None)


def require_tool(name: str) -> str:
    if not (path := find_tool(name)):
        raise FibenchError(f"{name} is not on the PATH; it comes with the CUDA toolkit")
    return os.path.abspath(path)


class Session:
    """A profiled process. It starts at once, uses the GPU in `running`, and dies with its owner."""

    def __init__(
        self,
        job: Job,
        solution: Solution,
        tool: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        *,
        allow_read: Sequence[str] = (),
        with_counters: bool = False,
    ) -> None:
        self._job, self._solution, self._has_tool = job, solution, bool(tool)
        self.setbacks: list[Setback] = []
        self._log = ""
        with ExitStack() as stack:
            self._report = Path(stack.enter_context(tempfile.TemporaryDirectory()), "report")
            hidden = [str(job.root / name) for name in PRIVATE]
            launch = Launch(
                "fibench.profiling.target",
                policy=Policy(allow_read, hidden, with_gpu=True, with_counters=with_counters),
                variables=dict(variables or {}),
                tool=[part.replace(REPORT, str(self._report)) for part in tool],
            )
            server = stack.enter_context(closing(ForkServer()))
            self._process = SandboxedProcess(server.socket, launch)
            stack.callback(self._process.close)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def report(self) -> str:
        """What the tool wrote. It is whole once `running` has ended."""
        return self._report.read_text(errors="replace") if self._report.exists() else ""

    @property
    def log(self) -> str:
        """The end of what the solution and the tool printed."""
        self._log = (self._log + self._process.log.take())[-_LOG_LENGTH:]
        return self._log

    @contextmanager
    def running(
        self, device: str | None, on_notice: Callable[[str], None]
    ) -> Iterator[Environment]:
        """Holds the GPU and the solution's builds until the process has ended."""
        # This imports torch, while the process is doing the same.
        from fibench.timing.device import exclusive

        try:
            started = self._ask(Start(device=device), Started, START_TIMEOUT_S)
        except Failure as failure:
            self._process.let_exit(5)
            said = f"{self.report}\n{self.log}".strip()
            raise FibenchError(f"{failure}\n{said}".strip()) from None
        environment = started.environment
        if cause := why_unavailable(self._solution, has_gpu=bool(started.gpu_uuid)):
            raise FibenchError(f"{self._solution.name}: {cause}")
        with ExitStack() as held:
            if uuid := started.gpu_uuid:
                waiting = "waiting for another fibench command that is using this GPU"
                held.enter_context(exclusive(uuid, lambda: on_notice(waiting)))
            held.callback(self._process.wait)
            self._folder = self._process.lend_cache(cache_folder(self._solution, environment))
            yield environment
            if self._has_tool:
                # A tool writes its report only after an orderly exit.
                self._process.let_exit(self._job.settings.timeout)

    def each(self, action: Action, workloads: Sequence[Workload]) -> Iterator[tuple[int, Launches]]:
        """Each workload's place in the job, and its reply. Failures go to `setbacks`."""
        job, uuids = self._job, [workload.uuid for workload in workloads]
        places = {workload.uuid: place for place, workload in enumerate(job.workloads)}
        timeout = job.settings.timeout
        load = Load(solution=self._solution, definition=job.definition, folder=self._folder)
        try:
            self._ask(load, Done, timeout)
        except Failure as failure:
            self._note(uuids, f"it cannot be built: {failure}", self.log)
            return
        for done, workload in enumerate(workloads, 1):
            place, root = (
                places[workload.uuid],
                self._process.lend_files(job.root, workload.blob_paths),
            )
            try:
                run = Run(action=action, workload=workload, root=root, place=place)
                reply = self._ask(run, Launches, timeout)
            except Failure as failure:
                self._note([workload.uuid], str(failure), self.log)
                if failure.reason != "exception":
                    self._note(uuids[done:], "not run, as an earlier workload ended its process")
                    return
            else:
                yield place, reply

    def _note(self, uuids: list[str], cause: str, log: str = "") -> None:
        if uuids:
            self.setbacks.append(Setback(self._solution.name, uuids, cause, log))

    def _ask(self, request: Message, reply: type[M], timeout: float) -> M:
        self._process.allow(timeout)
        return self._process.ask(request, reply)
