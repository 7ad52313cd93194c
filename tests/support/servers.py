"""A real `fibench serve` on loopback, and a crowd of clients to try it with."""

import os
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from fibench.sandbox.confinement import is_confined
from fibench.serve.client import Client
from tests.support.toys import DOUBLE, HONEST_DOUBLE, solve, workload, write_dataset

TOKEN = "a-token-for-the-tests"
HANGS = "def run(x):\n    while True: pass\n"
CRASHES = "def run(x):\n    __import__('ctypes').string_at(0)\n"


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return outcome


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    def __init__(self, root, *options, device="cpu", token=TOKEN):
        self.root, self.token, self._given = root, token, token
        self._options, self.port = ["--device", device, *map(str, options)], 0
        self._options += ["--allow-unconfined"] * (not is_confined())
        self.log = root / "server.log"
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Again on the same port, if it has run before."""
        command = ["serve", "--dataset", self.root, "--port", str(self.port), *self._options]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "fibench", *command],
                stdout=log,
                stderr=log,
                env=os.environ | {"FIBENCH_TOKEN": self._given or ""},
            )
        pattern = r" at (\S+:(\d+)) .*\n" + ("" if self._given else r"FIBENCH_TOKEN=(\S+)\n")
        eventually(lambda: self.process.poll() or re.search(pattern, self.log.read_text()))
        if not (found := re.search(pattern, self.log.read_text())):
            self.process.kill()
            raise AssertionError(self.log.read_text())
        self.url, self.port, self.token = found[1], int(found[2]), self._given or found[3]
        self.http = connect(self.url, self.token)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.http.close()

    def submit(self, solution, **fields):
        reply = self.http.post("/evaluate", json={"solution": solution.to_dict(), **fields})
        return reply.raise_for_status().json()["task_id"]

    def task(self, id, timeout=90):
        return self.http.get(f"/tasks/{id}", params={"timeout": timeout}).raise_for_status().json()

    def wait_until_running(self, id):
        assert eventually(lambda: self.task(id, 0)["status"] == "running")


def connect(url, token):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(base_url=url, headers=headers, timeout=600, trust_env=False, verify=False)


def by(author, source=HONEST_DOUBLE, name="toy"):
    return solve(DOUBLE, source, name).model_copy(update={"author": author})


def soak(root, submissions, clients, timeout):
    """A tenth crash or hang, and the server is killed once. Each must get exactly one result."""
    dataset = write_dataset(root, DOUBLE, [], [workload(DOUBLE, 4)])
    kinds = [
        {0: (HANGS, "TIMEOUT"), 10: (CRASHES, "RUNTIME_ERROR")}.get(
            n % 20, (HONEST_DOUBLE, "PASSED")
        )
        for n in range(submissions)
    ]
    random.Random(0).shuffle(kinds)
    answered, third_done = {}, threading.Event()

    def act(number):
        own = [
            by(f"client{number}", f"{kinds[n][0]}# {n}\n", f"s{n}")
            for n in range(number, submissions, clients)
        ]
        with Client(server.url, TOKEN, on_notice=lambda _: None) as client:
            for start in range(0, len(own), 5):
                results = client.evaluate(own[start : start + 5])
                assert not results.skipped
                assert len(results) == len(own[start : start + 5])
                answered.update({trace.solution: trace for trace in results})
                if len(answered) >= submissions // 3:
                    third_done.set()

    with Server(root, "--timeout", timeout) as server, ThreadPoolExecutor(clients) as pool:
        acts = [pool.submit(act, number) for number in range(clients)]
        assert eventually(lambda: third_done.is_set() or any(a.done() for a in acts), 3600)
        server.kill()
        filed_before = len(list(dataset.traces()))
        server.start()
        for future in acts:
            future.result()
        assert server.http.get("/health").json()["queue_size"] == 0
    traces = list(dataset.traces())
    assert 0 < filed_before < submissions
    assert not dataset.problems
    assert len(traces) == len(answered) == submissions
    assert {trace.solution: trace for trace in traces} == answered
    for trace in traces:
        assert trace.evaluation.status == kinds[int(trace.solution[1:].partition("_")[0])][1]
    return filed_before, Counter(str(trace.evaluation.status) for trace in traces)
