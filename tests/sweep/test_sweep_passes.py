"""Listed cases, and how backward passes are shown and exported."""

import csv
import io
import json
import shutil

import pandas as pd
import pytest

from fibench import Dataset, Trace
from fibench.catalog import FAMILIES, define
from fibench.catalog.records import make_definition, make_solutions
from fibench.dataset.writing import append_lines

MODEL = (FAMILIES["causal_attention"], {"head_dim": 16})
DEFINITION = make_definition(*MODEL)
HASHES = {solution.name: solution.hash for solution in make_solutions(*MODEL, DEFINITION)}
NAME = DEFINITION.name
QUICK = ("--device", "cpu", "--iterations", 1)
ERRORS = {
    "output": {"err": 1, "budget": 2, "scale": 3},
    "grad_k": {"err": 4, "budget": 5, "scale": 6},
}
FULL_IN_BACKWARD = """
import torch

def refuse(gradient):
    raise torch.OutOfMemoryError("no room")

def run(q, k, v):
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    output = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    if output.requires_grad and q.shape[2] > 4:
        output.register_hook(refuse)
    return output.transpose(1, 2)
"""


@pytest.fixture
def folder(tmp_path):
    define(tmp_path, "causal_attention", {"head_dim": 16})
    return tmp_path


@pytest.fixture
def export(cli, folder):
    # The cases are only in the traces, which would not count beside other, filed workloads.
    shutil.rmtree(folder / "workloads")

    def run(traces, *arguments):
        dataset = Dataset(folder)
        path = dataset.traces_path(dataset.definition(NAME), "me")
        append_lines(path, b"".join(trace.to_json() for trace in traces))
        code, out, error = cli("export", "--dataset", folder, "--layout", *arguments)
        return error if code else list(csv.DictReader(io.StringIO(out)))

    return run


def times(ms, reference):
    """Each median is 0.9 of its mean."""
    means = {"kernel_gpu_ms": ms, "latency_ms": 3 * ms, reference: 10 * ms}
    counts = {"clock": "cupti", "samples": 12, "calls_per_sample": 1, "stable": True}
    shares = dict.fromkeys(("low", "high", "q05", "q25", "q75", "q95"), 1)
    shares |= {"q20": 0.5, "median": 0.9, "q80": 2}
    measured = {n: counts | {k: v * mean for k, v in shares.items()} for n, mean in means.items()}
    return means | {"measurements": measured, "peak_memory_bytes": ms << 20}


def result(seq_len, failure=None, *, backward=True, impl="triton", day=1, truth=False):
    forward = times(1, "reference_latency_ms")
    provenance = {"fibench": "1", "solution_hash": HASHES[f"{impl}_{NAME}"], "workload_hash": "a"}
    provenance |= {"seed": 0, "confined": True, "reference_matmul_precision": "highest"}
    settings = {"tolerance": {"truth": "float64"}} if truth else {}
    provenance |= {"settings": settings | ({"backward": True} if backward else {})}
    evaluation = {
        "environment": {"hardware": "H100", "libs": {"torch": "2.11", "triton": "3.6"}},
        "timestamp": f"2026-01-{day:02}T00:00:00+00:00",
        "provenance": provenance | {"definition_hash": DEFINITION.hash},
    }
    if failure:
        evaluation |= {"status": "RUNTIME_ERROR", "reason": failure, "message": "=no"}
        evaluation |= {"forward": forward} if failure == "out_of_memory" else {}
    else:
        forward |= {"backward": times(2, "reference_backward_ms")} if backward else {}
        extra = {"errors": ERRORS, "input_scales": [1, 1, 1]} if backward or truth else {}
        evaluation |= {"status": "PASSED", "correctness": {"extra": extra}, "performance": forward}
    axes = {"batch_size": 1, "seq_len": seq_len, "num_heads": 2}
    case = {"axes": axes, "inputs": {}, "uuid": str(seq_len)}
    return Trace(definition=NAME, solution=f"{impl}_{NAME}", workload=case, evaluation=evaluation)


def test_attention_passes_has_what_was_measured_and_no_more(export):
    traces = [result(1024, "unsupported"), result(512, "out_of_memory"), result(64)]
    traces += [result(64, backward=False, day=2), result(128, backward=False)]
    rows = export(traces, "attention-passes")
    assert ",".join(rows[0]).startswith("dtype,d,seq_len,impl,fwd_ms,bwd_ms,e2e_ms,")
    assert [list(row.values())[:11] for row in rows] == [
        ["bfloat16", "16", "64", "triton", "1.0", "2.0", "6.0", "1.0", "2.0", "PASSED", ""],
        ["bfloat16", "16", "128", "triton", "1.0", "", "", "1.0", "", "PASSED", ""],
        [
            *("bfloat16", "16", "512", "triton", "1.0", "", "", "1.0", ""),
            "RUNTIME_ERROR",
            "out_of_memory",
        ],
        ["bfloat16", "16", "1024", "triton", *[""] * 5, "RUNTIME_ERROR", "unsupported"],
    ]


def test_error_budgets_has_medians_and_tells_the_failures_apart(export):
    reasons = (None, "out_of_memory", "unsupported", "exception")
    traces = [result(size, reason) for size, reason in enumerate(reasons, 1)]
    plain, passed, *failed = export([*traces, result(1, backward=False, day=2)], "error-budgets")
    assert [row["status"] for row in failed] == ["oom", "skip", "crash"]
    assert (passed["status"], passed["reps"], passed["backend_version"]) == ("pass", "3", "3.6")
    assert (json.loads(passed["fwd"]), json.loads(passed["bwd"])) == (
        {"out0": ERRORS["output"]},
        {"k": ERRORS["grad_k"]},
    )
    bench = json.loads(passed["bench"])
    assert [bench[f"bwd_{part}"] for part in ("q20_ms", "ms", "q80_ms", "mem_mb")] == [1, 1.8, 4, 2]
    assert (bench["fwd_ms"], bench["ref_fwd_ms"], bench["ref_bwd_ms"]) == (0.9, 9, 18)
    assert "ref_fwd_mem_mb" not in bench
    assert (plain["grad"], plain["fwd"], plain["reps"]) == ("False", "", "")
    assert plain["case_id"] == passed["case_id"] != failed[0]["case_id"]
    assert "bwd_ms" not in json.loads(failed[0]["bench"])
    assert (failed[1]["bench"], failed[1]["reps"], failed[1]["reason"]) == ("", "0", "'=no")


def test_a_later_failure_replaces_a_fuller_result_but_a_later_pass_does_not(export):
    fuller = [result(size, backward=back, truth=True) for size in (1, 2) for back in (False, True)]
    later = [result(1, backward=False, day=2), result(2, "exception", backward=False, day=2)]
    rows = export([*later, *fuller], "error-budgets")
    assert [(row["grad"], row["status"], bool(row["fwd"])) for row in rows] == [
        ("False", "pass", True),
        ("False", "crash", False),
        *[("True", "pass", True)] * 2,
    ]
    rows = export([], "attention-passes")
    assert [(row["bwd_ms"], row["reason"]) for row in rows] == [("2.0", ""), ("", "exception")]


def test_error_budgets_has_the_published_columns(export, shared):
    (path,) = shared.glob("seeds/000_*.txt")
    published = [cell.split()[0] for cell in path.read_text().split("|---")[0].split("|")[:-1]]
    assert list(export([result(1)], "error-budgets")[0])[: len(published)] == published


@pytest.mark.parametrize("layout", ["attention-passes", "error-budgets"])
def test_filters_and_refusals(export, folder, layout):
    assert "no such results" in export([], layout)
    rows = export([result(1), result(1, impl="sdpa")], layout, "--solution", "sdpa")
    assert [row["impl"] for row in rows] == ["sdpa"]
    assert "no such results" in export([], layout, "--solution", "sd")
    assert "the solution 'nope'" in export([], layout, "--solution", "sdpa", "nope")
    assert "backward pass alone" in export([], layout, "--time", "e2e_ms")
    export([result(2, "exception")], layout, "--output", folder / "out.parquet")
    assert len(pd.read_parquet(folder / "out.parquet")) == 3


def test_a_backward_pass_out_of_memory_keeps_its_forward_time(cli, folder):
    (folder / "full.py").write_text(FULL_IN_BACKWARD)
    command = ("sweep", "--dataset", folder, "--definition", NAME, "--solution", folder / "full.py")
    code, out, _ = cli(*command, "--axis", "seq_len=4,8,16", "--backward", *QUICK)
    forward, backward = (
        [line.split()[1] for line in grid.splitlines()[2:5]] for grid in out.split("Each case")[1:]
    )
    assert code == 1
    assert all(float(cell) > 0 for cell in (*forward[:2], backward[0]))
    assert (forward[2], backward[1:]) == ("pruned", ["out_of_memory", "pruned"])


def test_cases_go_together_and_cross_the_grid(cli, folder):
    cases = ["seq_len=3,head_dim=8,dtype=float32", "dtype=BFloat16,head_dim=16,seq_len=5"]
    command = ("sweep", "--dataset", folder, "--definition", NAME, "--solution", "sdpa", "--json")
    code, out, _ = cli(*command, "--case", *cases, cases[0], "--axis", "num_heads=1,2", *QUICK)
    traces = [outcome["trace"] for outcome in json.loads(out)["outcomes"]]
    assert code == 0
    assert [(t["definition"], *t["workload"]["axes"].values()) for t in traces] == [
        *(("causal_attention_d8_float32", 1, 3, heads) for heads in (1, 2)),
        *((NAME, 1, 5, heads) for heads in (1, 2)),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("seq_len=1,2", "must look like"),
        ("seq_len=1,seq_len=2", "each name once"),
        ("seq_len=1..4", "one value of seq_len"),
        ("seq_len=1 num_heads=2", "the same axes"),
        ("seq_len=1 --axis seq_len=2", "is in the cases"),
        ("dtype=float32 --dtype float16", "is in the cases"),
        ("dtype=int8", "cannot be swept"),
        ("seq_le=1", "did you mean 'seq_len'"),
        ("seq_len=0", "no case is valid"),
        ("seq_len=1 --sample 3", "does not go with"),
    ],
)
def test_bad_cases_are_refused(cli, folder, arguments, message):
    code, _, error = cli(
        "sweep", "--dataset", folder, "--definition", NAME, "--case", *arguments.split()
    )
    assert code == 2
    assert message in error
