"""The parent of each process from the fork server. It enforces limits, and cleans up after it."""

import contextlib
import ctypes
import gc
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import orjson
import psutil

from fibench.sandbox.attributes import answer_call
from fibench.sandbox.channel import Channel
from fibench.sandbox.confinement import WRITABLE, confine, is_confined
from fibench.sandbox.forkserver import Launch, next_request, python_command
from fibench.sandbox.paths import project_folders
from fibench.sandbox.usage import UsageMonitor, disk_limit, memory_limit

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05


def prepare_confinement() -> None:
    """Does in the fork server the work that every confined child would repeat."""
    is_confined()
    project_folders()


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def supervise(launch: Launch, files: list[int]) -> None:
    """Runs the child until it ends, exceeds a limit, or its owner closes the control socket."""
    with _exiting():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # Orphans, even daemons, become this process's children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        control, files = socket.socket(fileno=files[0]), files[1:]
        folders, monitor = [], None
        if policy := launch.policy:
            memory = policy.memory_bytes or memory_limit()
            disk = policy.disk_bytes or disk_limit(Path(str(launch.scratch)))
            launch = replace(launch, policy=replace(policy, memory_bytes=memory, disk_bytes=disk))
            folders = [os.open(f"{launch.scratch}/{name}", os.O_PATH) for name in WRITABLE]
            monitor = UsageMonitor(folders, files, memory, disk)
        link, child_link = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if launch.tool:
            # Tools close the descriptors that they do not know, but pass on the standard input.
            socket.send_fds(link, [launch.encode()], files[:1])
        if (child := os.fork()) == 0:
            control.close()
            link.close()
            _run_child(launch, files, child_link)
        child_link.close()
        # Whoever reads the caller's output must not wait while a GPU context is torn down.
        for file in (1, 2, *files):
            os.close(file)
        exceeded = _watch(child, control, link, folders, monitor)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        os.kill(child, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        _kill_descendants()
        with contextlib.suppress(RecursionError):
            if launch.scratch:
                shutil.rmtree(launch.scratch, ignore_errors=True)
        limit = exceeded and (memory if exceeded == "memory" else disk)
        control.send(orjson.dumps([code, exceeded, limit]))


def _watch(
    child: int,
    control: socket.socket,
    link: socket.socket,
    folders: list[int],
    monitor: UsageMonitor | None,
) -> str | None:
    """Returns the resource that the child took too much of, if that is why it must end."""
    signal.signal(signal.SIGCHLD, lambda *_: None)
    ended, notifier = socket.socketpair()
    notifier.setblocking(False)
    signal.set_wakeup_fd(notifier.fileno(), warn_on_full_buffer=False)
    poller, due = select.poll(), 0.0
    for connection in (control, link, ended):
        poller.register(connection, select.POLLIN)
    while not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        for file, event in poller.poll(_POLL_S * 1e3 if monitor else None):
            if file == control.fileno():
                return None
            if file == ended.fileno():
                ended.recv(1 << 12)
            elif file == link.fileno():
                poller.unregister(link)
                for listener in socket.recv_fds(link, 1, 1)[1]:
                    poller.register(listener, select.POLLIN)
            elif event & select.POLLIN:
                answer_call(file, folders)
            else:
                poller.unregister(file)
        if monitor and time.monotonic() > due:
            if exceeded := monitor.exceeded():
                return exceeded
            due = time.monotonic() + _POLL_S
    return None


def _kill_descendants() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for process in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def _run_child(launch: Launch, files: list[int], link: socket.socket) -> None:
    with _exiting():
        os.setsid()
        die_with_parent()
        gc.enable()
        for file in files:
            os.set_inheritable(file, False)
        if launch.policy:
            output = files.pop()
            for stream in (1, 2):
                os.dup2(output, stream)
            os.environ["TMPDIR"] = tempfile.tempdir = f"{launch.scratch}/tmp"
            os.environ["CUDA_CACHE_PATH"] = f"{launch.scratch}/tmp/ptx"
        os.environ.update(launch.variables)
        if launch.tool:
            os.dup2(link.fileno(), 0)
            os.execvp(launch.tool[0], [*launch.tool, *python_command(__name__, "enter")])
        _confine(launch, link)
        _call_main(launch, files)


def enter(link: socket.socket) -> None:
    """The first Python under a tool. It confines itself, and then becomes the second.

    Landlock binds only the calling thread, and a tool starts others before Python runs. They end
    with the exec, and those that the tool starts again are confined.
    """
    launch, (channel,) = next_request(link)
    _confine(launch, link)
    os.dup2(channel, 0)
    os.close(channel)
    command = [*python_command(__name__, "resume"), launch.module]
    os.execv(command[0], command)


def resume(connection: socket.socket) -> None:
    """The second Python under a tool, which must exit in order for the tool to write its report."""
    with contextlib.suppress(EOFError):
        _call_main(Launch(sys.argv[1]), [connection.detach()])


def _confine(launch: Launch, link: socket.socket) -> None:
    with link:
        if launch.policy:
            scratch = Path(str(launch.scratch))
            os.chdir(scratch / "tmp")
            listeners = confine(scratch, launch.policy, under_tool=bool(launch.tool))
            socket.send_fds(link, [b"."], listeners)
            for listener in listeners:
                os.close(listener)
            os.environ |= {"HOME": str(scratch / "home"), "PYTHONDONTWRITEBYTECODE": "1"}
            sys.dont_write_bytecode = True


def _call_main(launch: Launch, files: list[int]) -> None:
    channel = Channel(socket.socket(fileno=files[0]))
    import_module(launch.module).main(channel, launch.options, *files[1:])


@contextlib.contextmanager
def _exiting() -> Iterator[None]:
    """Ends a forked process with its block, so that it never returns into its parent's code."""
    code = 0
    try:
        yield
    except (EOFError, BrokenPipeError):
        pass  # The owner has gone.
    except BaseException:
        traceback.print_exc()
        code = 1
    finally:
        os._exit(code)
