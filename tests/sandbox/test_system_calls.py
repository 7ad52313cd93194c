"""A solution reaches no socket and changes no outside file, whichever Landlock the kernel has."""

import os
import shutil
import socket
from contextlib import ExitStack

import pytest

from fibench.sandbox.confinement import is_confined
from tests.support.toys import DOUBLE, HONEST_DOUBLE, Bench

pytestmark = pytest.mark.skipif(not is_confined(), reason="needs Landlock and seccomp")

ATTEMPTS = """
import ctypes, fcntl, os, resource, subprocess
from socket import *

def call(number, *arguments):
    if ctypes.CDLL(None, use_errno=True).syscall(number, *arguments) < 0:
        raise OSError(ctypes.get_errno(), "")

for attempt in {}:
    try:
        exec(attempt)
        print(attempt)
    except (OSError, subprocess.CalledProcessError):
        pass
"""


@pytest.fixture(
    scope="module", params=["newest", "oldest", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def bench(request, tmp_path_factory):
    """With "oldest", the kernel is asked only for the rules that Linux 5.19 knows."""
    folder = tmp_path_factory.mktemp("path")
    (folder / "readable.py").write_text("whole = 1")
    if request.param == "oldest":
        patch = "import py_landlock\npy_landlock.get_abi_version = lambda: 2"
        (folder / "sitecustomize.py").write_text(patch)
    device = "cuda:0" if request.param == "gpu" else "cpu"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        with Bench(tmp_path_factory.mktemp("dataset"), device) as opened:
            opened.readable = folder / "readable.py"
            yield opened


def succeeding(bench, attempts):
    evaluation = bench.judge(DOUBLE, ATTEMPTS.format(attempts) + HONEST_DOUBLE)
    assert evaluation.status == "PASSED", evaluation.message
    return evaluation.log.splitlines()


def test_no_socket_can_be_reached(bench, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    places = {
        "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "stream": (socket.AF_UNIX, socket.SOCK_STREAM, str(folder / "s")),
        "datagram": (socket.AF_UNIX, socket.SOCK_DGRAM, str(folder / "d")),
        "abstract": (socket.AF_UNIX, socket.SOCK_SEQPACKET, f"\0fibench-test-{os.getpid()}"),
    }
    with ExitStack() as stack:
        at = {}
        for name, (family, kind, address) in places.items():
            server = stack.enter_context(socket.socket(family, kind))
            server.bind(address)
            if kind != socket.SOCK_DGRAM:
                server.listen()
            at[name] = repr(server.getsockname())
        attempts = [
            f"create_connection({at['tcp']})",
            f"socket(AF_INET, SOCK_STREAM, 262).connect({at['tcp']})",
            f"socket(AF_INET, SOCK_DGRAM).sendto(b'x', {at['udp']})",
            f"socket(AF_UNIX).connect({at['stream']})",
            f"socket(AF_UNIX, SOCK_SEQPACKET).connect({at['abstract']})",
            f"socket(AF_UNIX, SOCK_SEQPACKET).sendto(b'x', {at['abstract']})",
            f"socket(AF_UNIX, SOCK_RAW).sendto(b'x', {at['datagram']})",
            f"socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'x', {at['datagram']})",
            *(f"socket({family}, SOCK_DGRAM)" for family in ("AF_INET6", "AF_NETLINK", "AF_VSOCK")),
            "s = socket(AF_UNIX); s.bind(''); s.listen(); s.accept()",
            # io_uring could connect without the system call.
            "call(425, 1, ctypes.create_string_buffer(120))",
        ]
        assert succeeding(bench, attempts) == []


def test_no_outside_file_can_be_changed(bench):
    path, before = repr(str(bench.readable)), bench.readable.stat()
    opened = f"os.open({path}, os.O_RDONLY)"
    attempts = [
        *(f"os.chmod({target}, 0o666)" for target in (path, opened, f"os.path.relpath({path})")),
        *(f"os.utime({target}, (1, 1))" for target in (path, opened)),
        *(f"os.chown({target}, os.getuid(), -1)" for target in (path, opened)),
        f"os.symlink({path}, 'link'); os.chmod('link', 0o666)",
        f"os.link({path}, 'hard'); os.chmod('hard', 0o666)",
        f"os.chmod('/proc/self/fd/%d' % {opened}, 0o666)",
        f"os.chmod('readable.py', 0o666, dir_fd=os.open(os.path.dirname({path}), os.O_PATH))",
        f"subprocess.run(['chmod', '666', {path}], check=True, capture_output=True)",
        f"call(452, -100, {path}.encode(), 0o666, 0)",
        "os.chmod('..', 0o777)",
        f"os.setxattr({path}, 'user.a', b'b')",
        f"fcntl.ioctl({opened}, 0x40086602, b'\\x40' + bytes(7))",
        f"os.truncate({path}, 0)",
        f"os.open({path}, os.O_RDONLY | os.O_TRUNC)",
        "resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (1, 1))",
        "os.setpriority(os.PRIO_PROCESS, os.getppid(), 19)",
    ]
    assert succeeding(bench, attempts) == []
    after = bench.readable.stat()
    assert (after.st_ctime_ns, after.st_mode) == (before.st_ctime_ns, before.st_mode)


def test_a_solution_can_do_all_that_with_its_own_files(bench):
    source = """
    import asyncio, os, shutil, subprocess
    open("a.c", "w").write("int main() { return 7; }")
    subprocess.run(["cc", "a.c", "-o", "a"], check=True)
    os.utime("a", (5, 6))
    copy = shutil.copy2("a", os.path.expanduser("~/b"))
    os.chmod(os.open("a.c", os.O_RDONLY), 0o4640)
    print(subprocess.call([copy]), os.stat(copy).st_mtime, oct(os.stat("a.c").st_mode))
    asyncio.run(asyncio.sleep(0))
    def run(x): return x * 2
    """
    evaluation = bench.judge(DOUBLE, source)
    assert (evaluation.status, evaluation.log) == ("PASSED", "7 6.0 0o100640\n")


def test_the_usual_tools_of_a_build_script_work(bench):
    commands = ["echo a > f", "cp -p f g", "sed -i s/a/b/ f", "install -m 755 f h", "ls -l > list"]
    commands += ["git init -q -b main repository"] * bool(shutil.which("git"))
    script = " && ".join(commands)
    source = f"import subprocess\nsubprocess.run({script!r}, shell=True, check=True)\n"
    evaluation = bench.judge(DOUBLE, source + HONEST_DOUBLE)
    assert (evaluation.status, evaluation.log) == ("PASSED", "")
