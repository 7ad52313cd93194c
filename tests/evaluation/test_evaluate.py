"""Calling styles, kinds of input and output, settings, and what gets recorded."""

import json

import pytest
import torch
from safetensors.torch import save_file

from fibench import FibenchError, Tolerance
from fibench.schema import TIMES
from tests.support.toys import (
    DOUBLE,
    HONEST_DOUBLE,
    HONEST_NORM,
    NORM,
    define,
    solve,
    workload,
    write_dataset,
)

PAIR = define(
    "pair",
    {"x": "float32 rows 256", "scale": "float32 scalar"},
    {"y": "float32 rows 256", "total": "float32 rows"},
    "def run(scale, x): return {'total': x.sum(-1), 'y': x * scale}",
)
PAIR_CASE = workload(PAIR, scale={"type": "scalar", "value": 3})


@pytest.mark.parametrize(
    ("style", "source"),
    [
        (False, "def run(x, s): return [x * s, x.sum(-1)]"),
        (False, "def run(x, s): return {'total': x.sum(-1), 'y': (x.T * s).contiguous().T}"),
        (None, "@torch.inference_mode()\ndef run(x, s, eps=0, block=1): return x * s, x.sum(-1)"),
        (None, "def run(*args): return args[0] * args[1], args[0].sum(-1)"),
        (None, "def run(x, s, y, t):\n    y.copy_(x * s), t.copy_(x.sum(-1))"),
        (
            True,
            "def setup(x, s, y, t): return {'by': s * 1.0}\n"
            "def run(x, s, y, t, *, by):\n    torch.mul(x, by, out=y), torch.sum(x, -1, out=t)",
        ),
    ],
)
def test_calling_styles(bench, style, source):
    evaluation = bench.judge(PAIR, solve(PAIR, source, destination_passing_style=style), PAIR_CASE)
    assert evaluation.status == "PASSED", evaluation.message


def test_several_files_import_each_other_either_way(bench):
    source = "from . import near\nfrom lib.far import ONE\ndef run(x): return x * (near.ONE + ONE)"
    files = {"src/near.py": "ONE = 1", "lib/far.py": "ONE = 1"}
    assert bench.judge(DOUBLE, solve(DOUBLE, source, entry="src/main.py", files=files)).performance


@pytest.mark.parametrize(
    ("source", "status", "reason", "message"),
    [
        ("def run(x:", "COMPILE_ERROR", "compile_error", "SyntaxError"),
        ("import troch", "COMPILE_ERROR", "compile_error", "did you mean 'torch'"),
        ("def runn(x): pass", "COMPILE_ERROR", "compile_error", "did you mean 'runn'"),
        ("def run(x, y): pass", "COMPILE_ERROR", "bad_signature", "destination_passing_style"),
        ("def run(x): return x[1:]", "INCORRECT_SHAPE", "wrong_shape", "[63, 256], not [64, 256]"),
        ("def run(x): return x, x", "INCORRECT_SHAPE", "wrong_shape", "2 outputs"),
        ("def run(x): return x.half()", "INCORRECT_DTYPE", "wrong_dtype", "torch.float16"),
        ("def run(x): raise NotImplementedError", "RUNTIME_ERROR", "unsupported", "NotImpl"),
        ("def setup(x): return 1\ndef run(x): pass", "RUNTIME_ERROR", "exception", "a dict"),
    ],
)
def test_failures_say_why(bench, source, status, reason, message):
    evaluation = bench.judge(DOUBLE, source)
    assert (evaluation.status, evaluation.reason) == (status, reason)
    assert message in evaluation.message


def test_a_pass_records_its_times_and_how_they_were_measured(bench):
    solution = solve(NORM, "print('built')\n" + HONEST_NORM, "recorded")
    evaluation = bench.judge(NORM, solution)
    performance, origin = evaluation.performance, evaluation.provenance
    measured = set(TIMES) - (set() if bench.on_gpu else {"kernel_gpu_ms"})
    assert {name for name in TIMES if name in performance.to_dict()} == measured
    assert set(performance.measurements) == measured
    assert performance.speedup_factor == performance.reference_latency_ms / performance.latency_ms
    assert performance.kernel_ms_status == ("ok" if bench.on_gpu else "host_clock")
    assert (origin.definition_hash, origin.solution_hash) == (NORM.hash, solution.hash)
    assert evaluation.correctness.extra["rule"]["y"]["precision"] == "bfloat16"
    assert {1 / 64, 1, 4} == set(evaluation.correctness.extra["input_scales"])
    assert evaluation.log == "built\n"
    (stored,) = (trace for trace in bench.dataset.traces() if trace.solution == "recorded")
    assert stored.evaluation.to_dict() == evaluation.to_dict()


def test_every_dtype_and_odd_shape_reaches_the_solution(bench):
    inputs = {
        "fp4": "float4_e2m1 rows 16",
        "bytes": "uint8 rows 3",
        "flags": "bool rows",
        "point": "float64",
        "small": {"is": "float8_e5m2 rows 3", "optional": True},
        "limit": "float32 scalar",
    }
    outputs = {"same": "float4_e2m1 rows 16", "mixed": "float32 rows", "count": "int64 scalar"}
    source = """
    def run(fp4, bytes, flags, point, small, limit):
        mixed = (bytes * small.float()).sum(-1) * flags * point.float()
        return fp4.view(torch.uint8).clone().view(fp4.dtype), mixed.clamp(max=limit), len(flags)
    """
    odd = define("odd", inputs, outputs, source)
    cases = [workload(odd, rows, limit={"type": "scalar", "value": torch.inf}) for rows in (0, 5)]
    results = bench.evaluate(odd, [solve(odd, source)], cases)
    assert results.passed, (results.skipped, [trace.evaluation.message for trace in results])


def test_in_place_input_is_checked_like_an_output(bench):
    state = {"state": {"is": "float32 rows 256", "in_place": True}, "x": "float32 rows 256"}
    source = "def run(state, x):\n    state.mul_(0.5).add_(x)"
    update = define("update", state, {}, source)
    passed = bench.judge(update, source)
    assert passed.status == "PASSED", passed.message
    assert passed.performance.measurements["kernel_ms"].samples >= 12
    assert "state:" in bench.judge(update, "def run(state, x):\n    state.add_(x)").message


def test_float_data_from_a_blob_is_used_as_stored_and_then_varied(bench):
    save_file({"x": torch.arange(512.0).view(2, 256)}, bench.dataset.root / "x.safetensors")
    case = workload(
        DOUBLE, 2, x={"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}
    )
    memorised = "def run(x): return torch.arange(512.0, device=x.device).view(2, 256) * 2"
    assert bench.judge(DOUBLE, HONEST_DOUBLE, case).status == "PASSED"
    assert bench.judge(DOUBLE, memorised, case).status == "INCORRECT_NUMERICAL"


def test_reference_that_overwrites_its_input_does_not_spoil_the_check(bench):
    sloppy = DOUBLE.model_copy(update={"reference": "def run(x): return x.data.mul_(2)"})
    assert bench.judge(sloppy, HONEST_DOUBLE).status == "PASSED"


def test_solution_is_not_blamed_for_inputs_that_the_reference_refuses_too(bench):
    source = "def run(x, i):\n    assert i.sum() == 1000003\n    return x"
    inputs = {"x": "float32 rows 256", "i": "int64 rows"}
    lookup = define("lookup", inputs, {"y": "float32 rows 256"}, source)
    results = bench.evaluate(lookup, [solve(lookup, source)], [workload(lookup)])
    assert not results
    assert "integers for i for want of a `domain` or a `generate` hook" in results.skipped[0].cause


def test_reference_s_fault_is_reported_and_never_written_as_the_solution_s(bench):
    reference = "def run(x):\n    assert len(x) > 1\n    return x * 2"
    fussy = define("fussy", {"x": "float32 rows 256"}, {"y": "float32 rows 256"}, reference)
    solutions = [solve(fussy, HONEST_DOUBLE, name) for name in "ab"]
    results = bench.evaluate(fussy, solutions, [workload(fussy, 1), workload(fussy, 2)])
    assert [trace.evaluation.status for trace in bench.dataset.traces("fussy")] == ["PASSED"] * 2
    (skip,) = results.skipped
    assert "the reference failed: AssertionError" in skip.cause
    assert "assert len(x) > 1" in skip.cause
    assert not results.passed


def test_missing_package_is_a_skip_that_says_how_to_get_it(bench):
    source = "import helion_that_is_absent\n" + HONEST_DOUBLE
    results = bench.evaluate(DOUBLE, [solve(DOUBLE, source)], [workload(DOUBLE)])
    assert not results
    assert "needs the module helion_that_is_absent" in results.skipped[0].cause


def test_flags_beat_the_config_which_beats_the_definition(bench, tmp_path):
    rough = "def run(x): return x * 2.04"
    lenient = DOUBLE.model_copy(update={"tolerance": Tolerance(precision="float8_e4m3fn")})
    config = tmp_path / "config.yaml"
    config.write_text(
        "op_type_config:\n  toy: {rtol: 0.5, atol: 0, iterations: 4, extra: {a: 1}}\n"
        "definition_config:\n  double: {rtol: 1e-3}\n"
    )
    assert bench.judge(DOUBLE, rough).status == "INCORRECT_NUMERICAL"
    assert bench.judge(lenient, rough).status == "PASSED"
    assert bench.judge(lenient, rough, config=config).status == "INCORRECT_NUMERICAL"
    flagged = bench.judge(lenient, rough, config=config, rtol=0.03)
    assert flagged.correctness.extra["rule"]["y"] == {
        "rtol": 0.03,
        "atol": 0,
        "required_matched_ratio": 1,
    }
    assert {m.samples for m in flagged.performance.measurements.values()} == {4}
    config.write_text("num_trails: 3")
    with pytest.raises(FibenchError, match="did you mean 'num_trials'"):
        bench.judge(DOUBLE, rough, config=config)


def test_resume_skips_only_what_is_the_same_in_every_way(bench):
    solution, cases = solve(DOUBLE, HONEST_DOUBLE, "resumed"), [workload(DOUBLE, n) for n in (1, 2)]
    bench.evaluate(DOUBLE, [solution], cases[:1])

    def resumed(definition=DOUBLE, solution=solution, **settings):
        results = bench.evaluate(definition, [solution], cases, resume=True, save=False, **settings)
        assert len(results) == 2
        return results.resumed

    assert resumed() == 1
    assert resumed(rtol=0.1) == 0
    assert resumed(solution=solve(DOUBLE, HONEST_DOUBLE + "#", "resumed")) == 0
    assert (
        resumed(
            define(
                "double", {"x": "float32 rows 256"}, {"y": "float32 rows 256"}, HONEST_DOUBLE + "#"
            )
        )
        == 0
    )
    path = bench.dataset.traces_path(DOUBLE, "tests")
    path.write_text(path.read_text().replace(bench.environment.hardware, "Another GPU"))
    assert resumed() == 0


def test_command_s_table_and_exit_codes(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    solutions = [solve(DOUBLE, HONEST_DOUBLE, "good"), solve(DOUBLE, "", "gpu", language="cuda")]
    write_dataset(tmp_path, DOUBLE, solutions, [workload(DOUBLE, rows) for rows in (1, 2)])
    code, output, _ = cli("eval", "--definition", "double", "--device", "cpu")
    assert code == 0
    assert "2/2" in output
    assert "SKIPPED gpu (2 workloads): it needs an NVIDIA GPU" in output

    assert cli("new", "mine", "--definition", "double")[0] == 0
    code, output, _ = cli("eval", "--solution", "mine", "--workload", "rows=2", "--json")
    (trace,) = json.loads(output)["traces"]
    assert (code, trace["evaluation"]["reason"]) == (1, "unsupported")

    for arguments, message in [
        (["--definition", "duble"], "did you mean 'double'"),
        (["--solution", "god"], "did you mean 'good'"),
        (["--all", "--workload", "row=1"], "did you mean 'rows'"),
        (["--all", "--workload", "rows=9"], "no workload matches"),
        (["--all", "--device", "gpu"], "cpu or cuda:N"),
        (["--all", "--timeout", "0"], "timeout"),
        (["--all", "--device", "cuda:99"], "cannot use cuda:99"),
    ]:
        code, _, error = cli("eval", *arguments)
        assert (code, message in error) == (2, True), error


def test_doctor_runs_a_trial_and_names_a_broken_cache(cli, monkeypatch):
    code, output, _ = cli("doctor")
    assert (code, "a trial passed" in output) == (0, True)
    monkeypatch.setenv("FIBENCH_CACHE", "/proc/nowhere")
    code, output, _ = cli("doctor")
    assert (code, "set FIBENCH_CACHE" in output) == (2, True)


def test_buffer_that_setup_pads_may_be_returned(bench):
    padded = define(
        "padded",
        {"x": "float32 rows 128"},
        {"y": "float32 rows 256"},
        "def run(x): return torch.nn.functional.pad(x * 2, (0, 128))",
    )
    source = """
    def setup(x): return {"y": x.new_zeros(len(x), 256)}
    def run(x, *, y):
        y[:, :128] = x * 2
        return y
    """
    assert bench.judge(padded, source).status == "PASSED"


def test_index_that_is_advanced_in_place_is_put_back_before_every_call(bench):
    inputs = {
        "cache": {"is": "float32 rows 2", "in_place": True},
        "position": {"is": "int64 rows 1", "in_place": True},
        "x": "float32 rows 1",
    }
    source = "def run(cache, position, x):\n    cache.scatter_(1, position, x)\n    position += 1"
    hooks = "def generate(axes, inputs, *_): return {'position': inputs['position'] % 2}"
    append = define("append", inputs, {}, source, hooks=hooks)
    assert bench.judge(append, source).status == "PASSED"


def test_integer_data_from_a_blob_is_shuffled(bench):
    save_file({"x": torch.arange(64, dtype=torch.int32)}, bench.dataset.root / "i.safetensors")
    source = "def run(x): return x.cumsum(0)"
    scan = define("scan", {"x": "int32 rows"}, {"y": "int64 rows"}, source)
    case = workload(scan, x={"type": "safetensors", "path": "i.safetensors", "tensor_key": "x"})
    stored = "def setup(x): return {'y': x.cumsum(0)}\ndef run(x, *, y): return y.clone()"
    assert bench.judge(scan, source, case).status == "PASSED"
    assert bench.judge(scan, stored, case).reason == "stale_output"
    fixed = scan.model_copy(update={"constraints": ["x[0] == 0"]})
    assert "a stored result would pass" in bench.judge(fixed, stored, case).warnings[-1]


def test_quantised_inputs_alone_buy_no_slack(bench):
    inputs = {"x": "float8_e4m3fn rows 1024", "w": "float8_e4m3fn 1024 64"}
    source = "def run(x, w): return (x.float()[:, :K] @ w.float()[:K]).bfloat16()"
    gemm = define("fp8_gemm", inputs, {"y": "bfloat16 rows 64"}, "K = 1024\n" + source)
    assert bench.judge(gemm, "K = 1024\n" + source).status == "PASSED"
    assert bench.judge(gemm, "K = 1022\n" + source).status == "INCORRECT_NUMERICAL"


def test_reference_s_global_settings_end_with_its_job(bench):
    untidy = "import torch\ntorch.set_default_dtype(torch.bfloat16)\n" + HONEST_DOUBLE
    bench.judge(DOUBLE.model_copy(update={"reference": untidy}), HONEST_DOUBLE)
    source = "def run(x): return x * torch.full((1,), 1.004, device=x.device)"
    after = define("after", {"x": "float32 rows 256"}, {"y": "float32 rows 256"}, source)
    assert bench.judge(after, source).status == "PASSED"


def test_reference_that_cannot_be_interrupted_ends_the_job_but_not_the_evaluator(bench):
    stuck = """
    import signal, time
    def run(x):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        time.sleep(60)
    """
    hangs = define("hangs", {"x": "float32 rows 256"}, {"y": "float32 rows 256"}, stuck)
    with pytest.raises(FibenchError, match="the reference failed: it did not finish in 1 s"):
        bench.judge(hangs, HONEST_DOUBLE, timeout=1)
    assert bench.judge(DOUBLE, HONEST_DOUBLE).status == "PASSED"


def test_one_unusable_definition_or_dataset_hides_no_other(tmp_path, cli):
    for name in "ab":
        write_dataset(tmp_path / name, DOUBLE, [solve(DOUBLE, HONEST_DOUBLE)], [workload(DOUBLE)])
    first = define("a_first", {"x": "float32 rows"}, {"y": "float32 rows"}, HONEST_DOUBLE)
    write_dataset(tmp_path / "a", first, [solve(first, HONEST_DOUBLE, "idle")])
    code, output, error = cli("eval", "--local", tmp_path / "a", "--local", tmp_path / "b")
    assert (code, output.count("1/1"), "a_first has no workloads" in error) == (2, 2, True)
