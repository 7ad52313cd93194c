"""Sweeps through the real evaluator."""

import subprocess
import sys

import pytest

from fibench import Dataset, FibenchError
from fibench.analysis.export.batches import mixed_batches
from fibench.analysis.load.traces import frame_of
from fibench.dataset.validation import validate
from fibench.sweep import sweep, sweep_batches
from tests.support.servers import eventually
from tests.support.toys import HONEST_DOUBLE, define, solve, workload, write_dataset

QUICK = {"iterations": 3, "warmup_runs": 0}
# Its last tile is lost if that holds one row.
TILED = """
def run(x):
    y = torch.zeros_like(x)
    for start in range(0, max(len(x) - 1, 1), 16):
        y[start : start + 16] = x[start : start + 16] * 2
    return y
"""


def doubling(name, reference=HONEST_DOUBLE):
    return define(name, {"x": "float32 rows cols"}, {"y": "float32 rows cols"}, reference)


def raising(condition, error):
    return f"def run(x):\n    if {condition}:\n        {error}\n    return x * 2\n"


def states(found, label):
    return {
        tuple(outcome.point.values()): outcome.cause if outcome.state == "failed" else outcome.state
        for outcome in found.outcomes
        if outcome.label == label
    }


def problems(bench, op_type):
    return [found for found in validate(Dataset(bench.dataset.root)) if op_type in found.path.parts]


def files(dataset):
    return {path: path.is_file() and path.read_bytes() for path in dataset.root.rglob("*")}


def test_a_grid_files_what_it_made_and_resumes(bench):
    options = {"family": "gemm", "dtypes": ["float16", "float32"], **QUICK}
    first = sweep(bench, axes={"M": "1,3", "N": 32, "K": 64}, **options)
    assert first.passed
    assert [(t.definition, t.workload.axes["M"]) for t in first.traces] == [
        (name, rows) for name in ("gemm_n32_k64", "gemm_n32_k64_float32") for rows in (1, 3)
    ]
    assert problems(bench, "gemm") == []
    assert len(bench.dataset.workloads("gemm_n32_k64")) == 2

    second = sweep(bench, axes={"M": "1..3", "N": 32, "K": 64}, resume=True, **options)
    assert [outcome.is_resumed for outcome in second.outcomes] == [True, False, True] * 2
    assert len(list(bench.dataset.traces("gemm_n32_k64"))) == 3
    assert len(bench.dataset.workloads("gemm_n32_k64")) == 3


def test_a_solution_that_leaves_out_a_case_does_not_pass(bench):
    definition = doubling("dodged")
    source = "def run(x):\n    if len(x) == 2: import no_such_library\n    return x * 2"
    solutions = [solve(definition, source, "dodging")]
    found = sweep(bench, definition, {"rows": "1,2", "cols": 4}, solutions=solutions, **QUICK)
    assert [outcome.state for outcome in found.outcomes] == ["passed", "unavailable"]
    assert not found.passed


def test_sampling_finds_and_shrinks_a_tile_bug(bench):
    definition = doubling("tiled")
    tiled = solve(definition, TILED, "tiled")
    axes = {"rows": "1..300", "cols": "1..40"}
    found = sweep(bench, definition, axes, solutions=[tiled], sample=8, **QUICK)

    ((original, smallest),) = found.counterexamples
    assert original.point["rows"] > 17
    assert (smallest.point, smallest.cause) == ({"rows": 17, "cols": 1}, "mismatch")
    assert not found.passed
    saved = list(bench.dataset.traces("tiled"))
    assert len(saved) == 9
    assert saved[-1].workload in bench.dataset.workloads("tiled")


def test_a_range_of_a_constant_is_bisected(bench, tmp_path):
    path = tmp_path / "narrow.py"
    path.write_text("def run(A, B):\n    return A @ B.T * (len(B) < 21)\n")
    axes = {"M": 1, "N": "19..23", "K": 8}
    found = sweep(bench, None, axes, family="gemm", solutions=path, sample=2, save=False, **QUICK)
    assert [(a.point["N"], b.point["N"]) for a, b in found.counterexamples] == [(23, 21)]


def test_a_least_size_does_not_cost_a_kernel_its_sample(bench):
    definition = doubling("least")
    source = TILED.replace("    y = ", "    if len(x) < 4: raise NotImplementedError\n    y = ")
    options = {"solutions": [solve(definition, source)], "sample": 6, **QUICK}
    found = sweep(bench, definition, {"rows": "1..100", "cols": 1}, **options)
    assert found.outcomes[0].cause == "unsupported"
    assert [smallest.point["rows"] for _, smallest in found.counterexamples] == [17]
    assert found.coverage.covered == 6


def test_a_sample_does_not_cover_what_was_pruned(bench):
    definition = doubling("full")
    full = solve(definition, raising("len(x) > 1", "x.new_empty(1 << 46)"), "full")
    options = {"solutions": [full, solve(definition, HONEST_DOUBLE)], "sample": 4, **QUICK}
    found = sweep(bench, definition, {"rows": "1,2,3,4", "cols": 1}, **options)
    assert list(states(found, "full").values()) == ["passed", "out_of_memory", "pruned", "pruned"]
    assert found.coverage == (2, 4, "values")


@pytest.mark.parametrize(
    ("reason", "error"),
    [
        ("out_of_memory", "x.new_empty(1 << 46)"),
        ("unsupported", "raise NotImplementedError"),
    ],
)
def test_a_limit_prunes_only_that_solutions_larger_cases(bench, reason, error):
    definition = doubling(reason)
    solutions = [
        solve(definition, raising("x.numel() > 16", error), "limited"),
        solve(definition, HONEST_DOUBLE, "honest"),
    ]
    found = sweep(
        bench, definition, {"rows": "2,8,32", "cols": "1,4"}, solutions=solutions, **QUICK
    )
    assert states(found, "limited") == {
        **dict.fromkeys([(2, 1), (2, 4), (8, 1)], "passed"),
        **dict.fromkeys([(8, 4), (32, 1)], reason),
        (32, 4): "pruned",
    }
    assert set(states(found, "honest").values()) == {"passed"}
    assert len(list(bench.dataset.traces(reason))) == len(found.traces) == 11


def test_a_timeout_prunes_and_a_resumed_sweep_does_not_wait_for_it_again(bench):
    if bench.on_gpu:
        pytest.skip("starting a worker on a GPU may take longer than this timeout")
    definition = doubling("slow")
    slow = solve(definition, raising("len(x) > 2", "while True: pass"), "slow")
    for resume in (False, True):
        options = {"solutions": [slow], "timeout": 1.5, "resume": resume, **QUICK}
        found = sweep(bench, definition, {"rows": "2..16", "cols": 4}, **options)
        assert list(states(found, "slow").values()) == ["passed", "timeout", "pruned", "pruned"]
    assert len(list(bench.dataset.traces("slow"))) == 2


def test_a_resumed_limit_does_not_hide_a_larger_cases_result(bench):
    definition = doubling("odd")
    odd = solve(definition, raising("len(x) == 1", "raise NotImplementedError"), "odd")
    options = {"solutions": [odd], **QUICK}
    sweep(bench, definition, {"rows": "1,2", "cols": 4}, prune=False, **options)
    found = sweep(bench, definition, {"rows": "1,2,3", "cols": 4}, resume=True, **options)
    assert list(states(found, "odd").values()) == ["unsupported", "passed", "pruned"]


def test_pruning_can_be_turned_off(bench):
    definition = doubling("even")
    even = solve(definition, raising("len(x) % 2", "raise NotImplementedError"), "even")
    options = {"solutions": [even], "prune": False, **QUICK}
    found = sweep(bench, definition, {"rows": "1,2", "cols": 4}, **options)
    assert list(states(found, "even").values()) == ["unsupported", "passed"]


def test_what_the_reference_has_no_memory_for_is_unchecked(bench):
    definition = doubling("hungry", raising("len(x) > 2", "x.new_empty(1 << 46)"))
    honest = solve(definition, HONEST_DOUBLE, "honest")
    found = sweep(bench, definition, {"rows": "2..8", "cols": 4}, solutions=[honest], **QUICK)
    assert list(states(found, "honest").values()) == ["passed", "unchecked", "pruned"]
    assert not found.passed
    assert not found.has_failures
    assert len(list(bench.dataset.traces("hungry"))) == 1


def test_generated_tables_pass_and_an_unsaved_sweep_leaves_nothing(bench):
    constants = {} if bench.on_gpu else {"num_qo_heads": 2, "num_kv_heads": 1, "head_dim": 8}
    axes = {"batch_size": 3, "kv_len": "1,33", "ragged": "0,1", "page_size": 4, **constants}
    before = files(bench.dataset)
    library = "flashinfer" if bench.on_gpu else "torch"
    found = sweep(bench, axes=axes, family="gqa_paged_decode", solutions=library, save=False)
    assert [outcome.state for outcome in found.outcomes] == ["passed"] * 4
    assert files(bench.dataset) == before


def test_a_terminated_sweep_leaves_nothing(tmp_path):
    dataset = write_dataset(tmp_path, doubling("other"))
    (tmp_path / "endless.py").write_text("import time\ntime.sleep(60)\ndef run(*inputs): pass\n")
    before = files(dataset)
    words = "sweep --family gqa_paged_decode --axis kv_len=2,3 --device cpu --no-save-results"
    paths = ["--dataset", tmp_path, "--solution", tmp_path / "endless.py"]
    with subprocess.Popen([sys.executable, "-m", "fibench", *words.split(), *paths]) as process:
        try:
            assert eventually(lambda: len(list(tmp_path.glob("blob/**/*.safetensors"))) == 2)
        finally:
            process.terminate()
    assert files(dataset) == before
    assert process.returncode == 143


def test_a_mixed_batch_is_timed_whole_and_in_parts(bench):
    model = {"num_qo_heads": 8, "num_kv_heads": 2, "page_size": 16}
    model["head_dim"] = 128 if bench.on_gpu else 8
    libraries = ["flashinfer", "fa3"] if bench.on_gpu else ["torch"]
    specs, tp = "q24_q3s20_4q1s40", "2" if bench.on_gpu else "1,2"
    found = sweep_batches(bench, specs, axes=model, tp=tp, solutions=libraries, **QUICK)

    assert found.passed, [outcome for outcome in found.outcomes if outcome.state != "passed"]
    assert problems(bench, "gqa_paged") == []
    times = {
        (o.point["tp"], o.point["batch_spec"], o.solution): o.evaluation.performance
        for o in found.outcomes
        if o.trace
    }
    rows = mixed_batches(frame_of(found.traces), "kernel_ms").to_dict("records")
    assert len(rows) == 2
    for row in rows:
        rank, solution = row["num_tensor_parallel_workers"], row["solution"]
        fused, prefill, decode = (
            times[rank, spec, solution].kernel_ms for spec in (specs, "q24_q3s20", "4q1s40")
        )
        append = times[rank, specs, row["kv_cache_update_solution"]]
        assert f"_h{8 // rank}_kv{2 // rank}_" in solution
        assert row["fused_to_parts_ratio"] == pytest.approx(fused / (prefill + decode))
        assert row["projected_decode_mean_ms"] == pytest.approx(fused * decode / (prefill + decode))
        assert row["kv_cache_update_median_ms"] == append.measurements["kernel_ms"].median


def test_a_batch_of_which_only_the_append_ran_does_not_pass(bench):
    if bench.on_gpu:
        pytest.skip("FlashAttention-3 may run here")
    axes = {"num_qo_heads": 2, "num_kv_heads": 1, "page_size": 16}
    found = sweep_batches(bench, "q4", axes=axes, solutions="fa3", save=False, **QUICK)
    assert [o.point["operation"] for o in found.outcomes if o.state == "passed"] == ["append"]
    assert not found.passed


def test_an_append_that_misses_a_token_fails(bench):
    name = "gqa_paged_append_kv1_d128_ps4"
    axes = {"num_qo_heads": 1, "num_kv_heads": 1, "page_size": 4}
    sweep_batches(bench, "q5", axes=axes, solutions="torch", **QUICK)
    source = """
    def run(k, v, k_cache, v_cache, slots):
        k_cache.flatten(0, 1)[slots] = k
        v_cache.flatten(0, 1)[slots[:8]] = v[:8]
    """
    short = solve(bench.dataset.definition(name), source, "short")
    found = sweep(bench, name, {"num_tokens": "8,9"}, solutions=[short], **QUICK)
    assert states(found, "short") == {(8,): "passed", (9,): "mismatch"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 3}, "cannot be dealt out"),
        ({"tp": 0}, "from 1"),
        ({"family": "gqa_paged_decode"}, "need a gqa_paged_prefill definition"),
        ({"axes": {"q_len": 4}}, "follows from the batch spec"),
        ({"specs": "64q1s8192k"}, "longer than the limit"),
        ({"specs": [f"q{n}" for n in range(1, 2600)]}, "1 to 2,500 batches"),
    ],
)
def test_bad_batches_are_refused_before_anything_runs(bench, options, message):
    before = files(bench.dataset)
    with pytest.raises(FibenchError, match=message):
        sweep_batches(bench, **{"specs": "q4_q1s8"} | options)
    assert files(bench.dataset) == before


def test_the_command_reports_a_failure_that_eval_replays(cli, tmp_path):
    definition = define("tiled", {"x": "float32 rows 8"}, {"y": "float32 rows 8"}, HONEST_DOUBLE)
    tiled = solve(definition, TILED, "tiled\x1b[31m")
    write_dataset(tmp_path, definition, [tiled], [workload(definition)])
    where = ("--dataset", tmp_path, "--device", "cpu", "--iterations", 3)
    code, out, _ = cli(
        "sweep", "--definition", "tiled", "--axis", "rows=16,17,33", "--sample", 3, *where
    )
    assert code == 1
    assert "SMALLEST FAILURE tiled\\x1b[31m (mismatch) on rows=17" in out
    assert "\x1b" not in out
    replay = out.partition("give `fibench eval` the solution and: ")[2].split()
    code, out, _ = cli("eval", *replay, *where)
    assert code == 1
    assert "(mismatch) on rows=17" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--axis", "rows"], "must look like rows=1,2,4"),
        (["--axis", "rows=1", "rows=2"], "give each axis once"),
        (["--tp", "2"], "--tp goes with --batch-spec"),
        (["--batch-spec", "q4", "--sample", "2"], "does not go with"),
    ],
)
def test_the_command_refuses_options_that_do_not_fit(cli, arguments, message):
    code, _, error = cli("sweep", *arguments)
    assert code == 2
    assert message in error
