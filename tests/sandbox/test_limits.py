"""The limits on memory and disk hold for all of a sandbox's processes and files together."""

import os
import time
from contextlib import closing

import psutil
import pytest

from fibench.build.cache import CacheLease, cache_root, folder_bytes
from fibench.failures import Failure
from fibench.sandbox.channel import Done
from fibench.sandbox.forkserver import ForkServer, Launch
from fibench.sandbox.policy import Policy
from fibench.sandbox.process import SandboxedProcess
from tests.support.toys import DOUBLE, HONEST_DOUBLE

PROGRAM = """
import mmap, os, subprocess, sys, time
from fibench.sandbox.channel import Done
MIB = 1 << 20

def main(channel, options):
    exec(options["code"], globals())
    time.sleep(options["seconds"])
    channel.send(Done())
"""
HOLD = "import time; held = b'x' * (150 << 20); time.sleep(60)"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("path")
    (folder / "program.py").write_text(PROGRAM)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        with closing(ForkServer()) as opened:
            yield opened


def run(server, code, seconds=30):
    policy = Policy(memory_bytes=512 << 20, disk_bytes=64 << 20)
    launch = Launch("program", {"code": code, "seconds": seconds}, policy=policy)
    with closing(SandboxedProcess(server.socket, launch)) as process:
        process.allow(60)
        return process.reply(Done)


@pytest.mark.parametrize(
    ("code", "resource"),
    [
        (f"[subprocess.Popen([sys.executable, '-c', {HOLD!r}]) for _ in range(5)]", "memory"),
        ("m = mmap.mmap(-1, 800 * MIB)\nfor _ in range(800): m.write(bytes(MIB))", "memory"),
        ("for _ in range(20): os.write(os.memfd_create('m'), bytes(40 * MIB))", "memory"),
        ("for n in range(8): open(f'{n}', 'wb').write(bytes(30 * MIB))", "disk"),
        ("for n in range(8): open(f'../home/{n}', 'wb').write(bytes(30 * MIB))", "disk"),
        ("for _ in range(8): os.write(os.open('.', os.O_TMPFILE | 2), bytes(30 * MIB))", "disk"),
    ],
)
def test_going_over_a_limit_in_parts_ends_the_sandbox(server, code, resource):
    with pytest.raises(Failure, match=f"killed for using over .* GiB of {resource}"):
        run(server, code)
    assert not list(cache_root().glob("slots/*/*/[0-9]"))


def test_staying_under_the_limits_is_not_disturbed(server):
    code = "held = b'x' * (300 * MIB); open('f', 'wb').write(bytes(40 * MIB))"
    assert run(server, code, seconds=0.3) == Done()


def test_a_solution_gets_less_than_the_machine_has(bench):
    limits = "import resource as r; print(r.getrlimit(r.RLIMIT_DATA)[1])\n"
    assert 0 < int(bench.judge(DOUBLE, limits + HONEST_DOUBLE).log) < psutil.virtual_memory().total


def test_the_cache_drops_its_oldest_builds_but_none_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("FIBENCH_CACHE", str(tmp_path))
    monkeypatch.setenv("FIBENCH_CACHE_GIB", "0.02")
    leases = []
    for index in range(8):
        (granted := tmp_path / "granted").mkdir()
        leases.append(lease := CacheLease(tmp_path / f"solutions/{index}", granted))
        os.utime(lease.folder.parent / "lock", (0, time.time() + index))
        (lease.folder / "built").write_bytes(b"x" * (6 << 20))
        if index:
            lease.unlock()
        lease.record_size()
    assert sorted(path.parent.name for path in tmp_path.glob("solutions/*/home")) == [*"0567"]
    assert folder_bytes(tmp_path) < 25 << 20
