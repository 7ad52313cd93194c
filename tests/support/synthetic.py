"""Made-up records and datasets for the tests of reading results."""

import json

from fibench.schema import Definition, Solution

H100, B200 = "NVIDIA H100 80GB HBM3", "NVIDIA B200"


def definition(name="scale", factor=2, **fields):
    tensor = {"shape": ["n"], "dtype": "float32"}
    return Definition(
        name=name,
        op_type="elementwise",
        axes={"n": {"type": "var"}},
        inputs={"x": tensor},
        outputs={"y": tensor},
        reference=f"def run(x):\n    return x * {factor}\n",
        **fields,
    )


def solution(name, author="ann", definition="scale", source="def run(x):\n    return x * 2\n"):
    return Solution(
        name=name,
        definition=definition,
        author=author,
        spec={"language": "python", "target_hardware": ["any"], "entry_point": "main.py::run"},
        sources=[{"path": "main.py", "content": source}],
    )


def workload(n):
    return {"axes": {"n": n}, "inputs": {"x": {"type": "random"}}, "uuid": f"w{n}"}


def trace(name, n, ms, *, day=1, seed=7, hardware=H100, clock="cupti", spread=0.001, **changes):
    """A line as fibench writes it. `name` may be a solution, and no `ms` makes a failure."""
    record = name if isinstance(name, Solution) else solution(name)
    evaluation = {
        "status": "PASSED" if ms else "RUNTIME_ERROR",
        "environment": {"hardware": hardware, "libs": {"torch": "2.11.0"}},
        "timestamp": f"2026-03-{day:02}T12:00:00+00:00",
        "log": "",
        "provenance": {
            "fibench": "0.1.0",
            "definition_hash": definition(record.definition).hash,
            "solution_hash": record.hash,
            "workload_hash": f"hash of {n}",
            "seed": seed,
            "settings": {"num_trials": 1},
            "confined": True,
            "reference_matmul_precision": "highest",
        },
    }
    if ms:
        quantiles = dict.fromkeys(["q05", "q25", "median", "q75", "q95"], ms)
        measurement = {"clock": clock, "samples": 9, "calls_per_sample": 1, "stable": True}
        measurement |= {"low": ms * (1 - spread), "high": ms * (1 + spread), **quantiles}
        evaluation["correctness"] = {"max_relative_error": 0.01, "max_absolute_error": 0.002}
        evaluation["performance"] = {
            **dict.fromkeys(["latency_ms", "kernel_ms", "kernel_gpu_ms"], ms),
            **dict.fromkeys(["kernel_ms_status", "kernel_gpu_ms_status"], "ok"),
            "reference_latency_ms": 100.0,
            "speedup_factor": 100 / ms,
            "measurements": {"kernel_gpu_ms": measurement, "latency_ms": dict(measurement)},
            "kernels": ["scale_kernel"],
            "flops": n * 10**9,
            "bytes": 10**9,
        }
    return {
        "definition": record.definition,
        "workload": workload(n),
        "solution": record.name,
        "evaluation": evaluation | changes,
    }


def write_lines(path, lines):
    """Each line is a trace, or bytes to write as they are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    encoded = (line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines)
    path.write_bytes(b"".join(line + b"\n" for line in encoded))
    return path


def write_dataset(root, traces=(), records=(), workloads=()):
    """The definition `scale` is filed unless `records` has a definition."""
    if not any(isinstance(record, Definition) for record in records):
        records = [definition(), *records]
    for number, record in enumerate(records):
        folder = root / f"{type(record).__name__.lower()}s"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.json").write_bytes(record.to_json())
    write_lines(root / "traces/all.jsonl", traces)
    if workloads:
        lines = [{"definition": "scale", "workload": one} for one in workloads]
        write_lines(root / "workloads/scale.jsonl", lines)
    return root
