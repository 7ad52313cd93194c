"""A solution's faults cost only that solution, and it cannot reach beyond its own folders."""

import os
import signal
import socket
import subprocess
import sys
import time
import uuid

import psutil
import pytest

from fibench.sandbox.confinement import confinement_gap
from fibench.sandbox.process import LOG_BYTES
from tests.support.toys import DOUBLE, HONEST_DOUBLE, Bench, solve, workload, write_dataset

confined = pytest.mark.skipif(bool(confinement_gap()), reason="needs Landlock")


def processes_with(word):
    everyone = psutil.process_iter(["cmdline"])
    return [process for process in everyone if word in " ".join(process.info["cmdline"] or ())]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.mark.parametrize(
    ("fault", "reason", "message"),
    [
        ("__import__('ctypes').string_at(0)", "crashed", "signal 11"),
        ("__import__('os')._exit(0)", "crashed", "exited with code 0"),
        ("raise SystemExit(3)", "exception", "SystemExit"),
        ("torch.empty(1 << 46, device=x.device)", "out_of_memory", ""),
        ("while True: print('flood' * 1000)", "timeout", "1 s"),
        ("__import__('os').kill(0, 19)", "timeout", "1 s"),
    ],
)
def test_fault_fails_one_evaluation_with_its_log(bench, fault, reason, message):
    source = f"""
    def run(x):
        if len(x) == 1:
            print("last words")
            {fault}
        return x * 2
    """
    cases = [workload(DOUBLE, rows) for rows in (1, 2)]
    timeout = 1 if reason == "timeout" else 60
    failed, after = (
        t.evaluation
        for t in bench.evaluate(DOUBLE, [solve(DOUBLE, source)], cases, timeout=timeout)
    )
    assert failed.reason == reason
    assert message in failed.message
    assert failed.log.startswith("last words")
    assert len(failed.log) < LOG_BYTES + 100
    assert (after.status, after.log) == ("PASSED", "")


def test_solution_that_always_hangs_is_not_waited_for_on_every_workload(bench):
    hangs = solve(DOUBLE, "def run(x):\n    while True: pass")
    results = bench.evaluate(
        DOUBLE, [hangs], [workload(DOUBLE, n) for n in range(1, 6)], timeout=0.3
    )
    assert [trace.evaluation.status for trace in results] == ["TIMEOUT"] * 2
    assert len(results.skipped[0].workloads) == 3


def test_daemon_that_a_solution_leaves_is_killed(bench):
    mark = uuid.uuid4().hex
    source = f"""
    import subprocess
    subprocess.run(["sh", "-c", "setsid sh -c 'sleep 100; : {mark}' &"], check=True)
    def run(x): return x * 2
    """
    assert bench.judge(DOUBLE, source).status == "PASSED"
    assert eventually(lambda: not processes_with(mark))


@confined
def test_solution_reaches_only_its_own_folders(bench, tmp_path):
    victim = tmp_path / "victim.txt"
    victim.write_text("whole")
    other = bench.judge(DOUBLE, "print(__file__)\n" + HONEST_DOUBLE).log.strip()
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            f"open('{victim}', 'w')",
            f"os.truncate('{victim}', 0)",
            f"os.remove('{victim}')",
            f"open('{bench.dataset.root}/definitions/planted.json', 'w')",
            f"open('{other}', 'a')",
            f"open('{other}')",
            "open(torch.__file__, 'a')",
            f"open('/proc/{os.getpid()}/environ').read()",
            f"socket.create_connection({server.getsockname()})",
            "os.kill(os.getppid(), 0)",
        ]
        source = f"""
        import os, socket, tempfile
        for attempt in {attempts}:
            try:
                eval(attempt)
                print(attempt)
            except PermissionError:
                pass
        for folder in (".", tempfile.gettempdir(), os.path.expanduser("~")):
            open(os.path.join(folder, "mine"), "w").close()
        def run(x): return x * 2
        """
        evaluation = bench.judge(DOUBLE, source)
    assert (evaluation.status, evaluation.log) == ("PASSED", "")
    assert evaluation.provenance.confined
    assert victim.read_text() == "whole"


@confined
def test_solution_sees_no_secrets(tmp_path, monkeypatch):
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/key").write_text("hunter2")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("OPENAI_API_KEY", "DATABASE", "TORCH_HUB_TOKEN"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("TRITON_DEBUG", "0")
    source = f"""
    import os
    print(os.environ, open("/proc/self/environ").read())
    def run(x): print(open("{tmp_path}/.ssh/key").read())
    """
    with Bench(tmp_path, "cpu") as bench:
        evaluation = bench.judge(DOUBLE, source)
    assert "hunter2" not in evaluation.log
    assert "TRITON_DEBUG" in evaluation.log
    assert "PermissionError" in evaluation.message


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_interruption_keeps_finished_traces_and_leaves_no_process(tmp_path, ending, device):
    source = "def run(x):\n    while len(x) == 3: pass\n    return x * 2"
    cases = [workload(DOUBLE, rows) for rows in (1, 2, 3)]
    dataset = write_dataset(tmp_path, DOUBLE, [solve(DOUBLE, source)], cases)
    command = [sys.executable, "-m", "fibench", "eval", "--all", "--device", device]
    caller = psutil.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert eventually(lambda: len(list(dataset.traces())) == 2, seconds=90)
    family = caller.children(recursive=True)
    caller.send_signal(ending)
    assert b"Traceback" not in caller.communicate(timeout=20)[1]
    assert caller.returncode == (130 if ending == signal.SIGINT else -9)
    assert len(family) >= 5
    assert eventually(lambda: not any(map(_is_alive, family)))
    assert len(list(dataset.traces())) == 2


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
