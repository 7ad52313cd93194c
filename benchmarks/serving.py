"""Gives `fibench serve` and `flashinfer-bench serve` the same requests, in turn.

    python benchmarks/serving.py --public FLASHINFER_TRACE [--incumbent COMMAND] [TOOL ...]
    python benchmarks/serving.py --cpu [--ray ADDRESS] fibench

With `--cpu` the solutions are plain torch and the workloads small, to measure the coordinator.
"""

import argparse
import os
import secrets
import shlex
import socket
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import jobs
import psutil
from jobs import BUNDLED, RMSNORM, RMSNORM_WORKLOADS

from fibench import Dataset
from tests.support.servers import connect, eventually

VERDICTS = 8


@contextmanager
def serving(command, root):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    token, log = secrets.token_hex(), root / "server.log"
    with log.open("w") as output:
        process = psutil.Popen(
            [*command, "--local", root, "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | {"FIBENCH_TOKEN": token},
            stdout=output,
            stderr=output,
        )

    def has_started():
        with suppress(httpx.TransportError):
            return http.get("/health").is_success
        return process.poll() is not None

    try:
        with connect(f"http://127.0.0.1:{port}", token) as http:
            eventually(has_started)
            yield http, process
    except BaseException:
        print(log.read_text()[-3000:])
        raise
    finally:
        family = []
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            process.terminate()
            process.wait(2)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def seconds_to_verdicts(http, solutions):
    """From the first request to the last reply, with only FlashInfer-Bench's routes."""
    start = time.perf_counter()
    receipts = [http.post("/evaluate", json={"solution": s.to_dict()}) for s in solutions]
    ids = [receipt.raise_for_status().json()["task_id"] for receipt in receipts]
    tasks = http.post("/tasks/batch", json={"task_ids": ids, "timeout": 590}).json()
    seconds = time.perf_counter() - start
    for task in tasks:
        statuses = [trace["evaluation"]["status"] for trace in task["traces"] or ()]
        assert statuses == ["PASSED"] * len(RMSNORM_WORKLOADS), str(task)[:3000]
    return seconds


def measure(tool, http, process, solutions):
    def row(title, figure):
        print(f"{tool:10}{title:48}{figure}", flush=True)

    first, *others = solutions
    evaluations = len(others) * len(RMSNORM_WORKLOADS)
    # The incumbent runs each reference here, and never again.
    seconds_to_verdicts(http, [first])
    rates = []
    for kind in ("new", "compiled"):
        before = sum(process.cpu_times()[:2])
        rates.append(60 * evaluations / seconds_to_verdicts(http, others))
        busy_ms = (sum(process.cpu_times()[:2]) - before) * 1e3 / evaluations
        row(f"evaluations a minute, {len(others)} {kind} solutions", f"{rates[-1]:,.0f}")
    row("CPU time of the server's own process", f"{busy_ms:.2f} ms an evaluation")
    waits = [seconds_to_verdicts(http, [solution]) for solution in others[:VERDICTS]]
    row(
        f"verdict on 8 workloads, {len(waits)} back to back",
        f"median {statistics.median(waits):.2f} s, slowest {max(waits):.2f} s",
    )
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tools", nargs="*", default=["fibench", "incumbent"], metavar="TOOL")
    parser.add_argument("--public", type=Dataset, default=BUNDLED)
    parser.add_argument("--incumbent", type=shlex.split, default="flashinfer-bench")
    parser.add_argument("--solutions", type=int, default=32)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--ray", metavar="ADDRESS")
    arguments = parser.parse_args()
    definition, variants = arguments.public.definition(RMSNORM), range(arguments.solutions + 1)
    solutions, workloads = jobs.rmsnorm_solutions(variants), RMSNORM_WORKLOADS
    options = ["--ray", arguments.ray] if arguments.ray else ["--devices", "cuda:0"]
    if arguments.cpu:
        solutions = [jobs.toys.solve(definition, f"{definition.reference}# {n}") for n in variants]
        workloads = [w.model_copy(update={"axes": {"batch_size": 1}}) for w in workloads]
        options += ["--devices", "cpu"]
    commands = {"fibench": [sys.executable, "-m", "fibench"], "incumbent": arguments.incumbent}
    rates = {}
    with tempfile.TemporaryDirectory() as scratch:
        for variable in ("FIBENCH_CACHE", "FIB_CACHE_PATH", "TRITON_CACHE_DIR"):
            os.environ[variable] = os.path.join(scratch, variable)
        for tool in arguments.tools:
            root = jobs.write_dataset(Path(scratch, tool), definition, [], workloads).root
            with serving([*commands[tool], "serve", *options], root) as (http, process):
                rates[tool] = measure(tool, http, process, solutions)
    if len(rates) == 2:
        new, compiled = (a / b for a, b in zip(rates["fibench"], rates["incumbent"], strict=True))
        print(f"fibench's rate over the incumbent's: {new:.2f}x new, {compiled:.2f}x compiled")


if __name__ == "__main__":
    main()
