"""Times loading and ranking a large dataset, side by side with FlashInfer-Bench.

    python benchmarks/reading.py --incumbent OTHER_VENV/bin/python

Each figure is a whole process, from start to exit, and the median of `--repeats` runs.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import psutil

from fibench.cli.output import print_table
from fibench.dataset import Dataset
from fibench.dataset.writing import append_lines, write_file
from fibench.schema import TIMES, Definition, Settings, Solution
from fibench.schema.record import digest

DEFINITIONS, SOLUTIONS, WORKLOADS = 40, 25, 50
AUTHORS = ("baseline", *(f"author_{number}" for number in range(8)))
HARDWARE = ("NVIDIA H100 80GB HBM3", "NVIDIA B200")


def make_definition(number: int) -> Definition:
    """Every other one is shaped like paged attention, whose lines are the longest."""
    is_paged = number % 2
    axes = ["batch_size", "num_pages", "len_indptr", "num_kv_indices"] if is_paged else ["M"]
    inputs = ["q", "k_cache", "v_cache", "kv_indptr", "kv_indices"] if is_paged else ["A", "B"]
    tensor = {"shape": axes[:1], "dtype": "float16"}
    return Definition.model_validate(
        {
            "name": f"gqa_paged_decode_h{number}_kv8_d128" if is_paged else f"gemm_n{number}_k4096",
            "op_type": "gqa_paged" if is_paged else "gemm",
            "axes": {axis: {"type": "var"} for axis in axes},
            "inputs": dict.fromkeys(inputs, tensor),
            "outputs": {"output": tensor},
            "reference": f"def run({', '.join(inputs)}):\n    return {inputs[0]}\n",
        }
    )


def make_solution(definition: Definition, number: int) -> Solution:
    author = AUTHORS[number and 1 + number % (len(AUTHORS) - 1)]
    return Solution.model_validate(
        {
            "name": f"{author}_{definition.name}_{number}",
            "definition": definition.name,
            "author": author,
            "spec": {"language": "triton", "target_hardware": ["H100"], "entry_point": "a.py::run"},
            "sources": [{"path": "a.py", "content": definition.reference + "# tuned\n" * 600}],
        }
    )


def make_workload(definition: Definition, draw: random.Random) -> dict[str, Any]:
    name = str(uuid.UUID(int=draw.getrandbits(128)))
    blob = f"./blob/workloads/gqa_paged/{definition.name}/{definition.name}_{name}.safetensors"
    return {
        "axes": {axis: draw.randint(1, 60_000) for axis in definition.var_axes},
        "inputs": {
            key: {"type": "safetensors", "path": blob, "tensor_key": key}
            if key.startswith("kv_")
            else {"type": "random"}
            for key in definition.inputs
        },
        "uuid": name,
    }


def make_evaluation(run: int, fails: bool, draw: random.Random) -> dict[str, Any]:
    latency, reference = draw.uniform(0.01, 0.1), draw.uniform(1, 2)
    moment = datetime(2026, 1, 1) + timedelta(days=run, seconds=draw.uniform(0, 80_000))
    evaluation: dict[str, Any] = {
        "status": "RUNTIME_ERROR" if fails else "PASSED",
        "environment": {
            "hardware": HARDWARE[run % len(HARDWARE)],
            "libs": {"torch": "2.9.1+cu130", "triton": "3.5.1", "cuda": "13.0"},
        },
        "timestamp": moment.isoformat(),
        "log": "Traceback (most recent call last):\n  ...\nRuntimeError: invalid argument" * fails,
        "correctness": None,
        "performance": None,
    }
    if not fails:
        errors = {"max_relative_error": draw.random(), "max_absolute_error": draw.random() / 500}
        evaluation["correctness"] = errors | {"extra": None}
        evaluation["performance"] = {
            "latency_ms": latency,
            "reference_latency_ms": reference,
            "speedup_factor": reference / latency,
        }
    return evaluation


def with_fibench_keys(trace: dict[str, Any], hashes: list[str], run: int) -> dict[str, Any]:
    """Adds what `fibench eval` records beyond the format, all of which the incumbent drops."""
    evaluation = trace["evaluation"]
    names = ("definition_hash", "solution_hash", "workload_hash")
    evaluation["provenance"] = {
        **dict(zip(names, [*hashes, digest(trace["workload"])], strict=True)),
        "fibench": "0.1.0",
        "seed": 2**50 + run,
        "settings": Settings().model_dump(),
        "confined": True,
        "reference_matmul_precision": "highest",
    }
    if performance := evaluation["performance"]:
        ms = performance["latency_ms"]
        spread = dict.fromkeys(["low", "high", "q05", "q25", "median", "q75", "q95"], round(ms, 6))
        measurement = {"clock": "cupti", "samples": 12, "calls_per_sample": 1, "stable": True}
        performance |= {
            **dict.fromkeys(["kernel_ms", "kernel_gpu_ms", "e2e_ms"], ms),
            **dict.fromkeys(["kernel_ms_status", "kernel_gpu_ms_status"], "ok"),
            "measurements": dict.fromkeys(TIMES, measurement | spread),
            "kernels": ["main_kernel", "merge_kernel"],
            "conditions": {"sm_clock_mhz": 1980, "throttled_by": [], "other_processes": 0},
        }
    return trace


def write_dataset(root: Path, traces: int, has_fibench_keys: bool) -> None:
    (root / "traces").mkdir(parents=True)
    dataset, draw = Dataset(root), random.Random(0)
    runs = max(1, traces // (DEFINITIONS * SOLUTIONS * WORKLOADS))
    per_run = max(1, traces // (DEFINITIONS * SOLUTIONS * runs))
    for definition in map(make_definition, range(DEFINITIONS)):
        write_file(dataset.definition_path(definition), definition.to_json(indent=True))
        workloads = [make_workload(definition, draw) for _ in range(per_run)]
        for number in range(SOLUTIONS):
            solution = make_solution(definition, number)
            write_file(dataset.solution_path(definition, solution), solution.to_json(indent=True))
            failure_rate = 0.5 if number % 5 == 4 else 0
            lines = []
            for run, workload in product(range(runs), workloads):
                trace = {
                    "definition": definition.name,
                    "workload": workload,
                    "solution": solution.name,
                    "evaluation": make_evaluation(run, draw.random() < failure_rate, draw),
                }
                if has_fibench_keys:
                    trace = with_fibench_keys(trace, [definition.hash, solution.hash], run)
                lines.append(orjson.dumps(trace, option=orjson.OPT_APPEND_NEWLINE))
            append_lines(dataset.traces_path(definition, solution.author), b"".join(lines))


def measure(command: Sequence[str | Path]) -> tuple[float, float]:
    """Seconds and peak resident MB."""
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            output.seek(0)
            sys.exit(f"{command} failed:\n{output.read().decode()}")
    return seconds, usage.ru_maxrss / 1024


def peak_with_children(command: Sequence[str | Path]) -> float:
    """MB, with what forked processes hold of their own. Watching takes time, so it is not timed."""
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            private = sum(child.memory_full_info().uss for child in process.children())
            peak = max(peak, process.memory_info().rss + private)
        time.sleep(0.005)
    return peak / 2**20


def rows(root: Path, incumbent: Path | None, repeats: int) -> Iterator[list[str]]:
    load = "from flashinfer_bench.data import TraceSet; TraceSet.from_path"
    main = "from flashinfer_bench.cli.main import cli; cli()"
    jobs = {
        "load": (
            ["-c", f"import fibench; fibench.load_traces({str(root)!r})"],
            ["-c", f"{load}({str(root)!r})"],
        ),
        "report": (
            ["-m", "fibench", "report", "--dataset", str(root)],
            ["-c", main, "report", "summary", "--local", str(root)],
        ),
    }
    for job, (ours, theirs) in jobs.items():
        commands = [[sys.executable, *ours], *([[incumbent, *theirs]] if incumbent else [])]
        # In turns, so that whatever else the machine does falls on both.
        runs = [[measure(command) for command in commands] for _ in range(repeats)]
        (seconds, megabytes), *others = np.median(runs, axis=0)
        megabytes = max(megabytes, peak_with_children(commands[0]))
        row = [job, f"{seconds:.2f} s", f"{megabytes:,.0f} MB"]
        for their_seconds, their_megabytes in others:
            row += [f"{their_seconds:.1f} s", f"{their_megabytes:,.0f} MB"]
            row += [f"{their_seconds / seconds:.1f}x", f"1/{their_megabytes / megabytes:.1f}"]
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--incumbent", type=Path, help="a Python that has flashinfer-bench")
    parser.add_argument("--traces", type=int, default=500_000)
    parser.add_argument("--fibench-keys", action="store_true", help="as `fibench eval` writes")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write or reuse the dataset here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch)
        if not (root / "traces").is_dir():
            write_dataset(root, arguments.traces, arguments.fibench_keys)
        sizes = [path.stat().st_size for path in Dataset(root).files("traces")]
        print(f"{sum(sizes) / 1e6:,.0f} MB in {len(sizes)} files, on {os.cpu_count()} cores")
        header = ["job", "fibench", "memory"]
        if arguments.incumbent:
            header += ["incumbent", "memory", "faster", "memory share"]
        print_table(header, rows(root, arguments.incumbent, arguments.repeats))


if __name__ == "__main__":
    main()
