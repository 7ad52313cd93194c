"""The predictor, on made-up GPUs whose law is known, and on real traces."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fibench
from fibench import FibenchError, Predictor
from fibench.analysis.load.columns import axis_values
from fibench.analysis.prediction import validation
from fibench.analysis.prediction.work import least_work, likely_work
from tests.support.manual import ROOT, blocks
from tests.support.synthetic import B200, H100

PAGE = "docs/predicting.md"
GEMM, DECODE = "gemm_n4096_k4096", "gqa_paged_decode_h32_kv8_d128_ps1"
SIZES = (1, 8, 64, 256, 1024, 8192)


def law(m, n=4096, k=4096):
    return 0.003 + max(2 * m * n * k / 700e9, 2 * (m * k + n * k + m * n) / 2.8e9)


def record(root, m, ms, n=4096, k=4096, *, hardware=H100, library="torch", uuid=None, **times):
    """Files a GEMM's definition, and appends a trace of it. No `ms` makes a failure."""
    name = f"gemm_n{n}_k{k}"
    definition = json.loads((ROOT / f"definitions/gemm/{GEMM}.json").read_text()) | {"name": name}
    definition["axes"]["N"]["value"], definition["axes"]["K"]["value"] = n, k
    for folder in ("definitions/gemm", "traces/ann/gemm"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / f"definitions/gemm/{name}.json").write_text(json.dumps(definition))
    evaluation = {
        "status": "PASSED" if ms else "RUNTIME_ERROR",
        "environment": {"hardware": hardware, "libs": {}},
        "timestamp": "2026-03-01T12:00:00",
        "log": "",
    }
    if ms:
        evaluation["correctness"] = {"max_relative_error": 0, "max_absolute_error": 0}
        evaluation["performance"] = {"latency_ms": ms, **times}
        evaluation["performance"] |= {"reference_latency_ms": ms, "speedup_factor": 1}
    workload = {"axes": {"M": m}, "inputs": {}, "uuid": uuid or f"{name}-{m}"}
    line = {"definition": name, "solution": f"{library}_{name}", "workload": workload}
    with (root / f"traces/ann/gemm/{name}.jsonl").open("a") as file:
        print(json.dumps(line | {"evaluation": evaluation}), file=file)


def sweep(root, n=4096, k=4096, slowdown=1, sizes=SIZES, **options):
    for m in sizes:
        record(root, m, slowdown * law(m, n, k), n, k, **options)
    return root


@pytest.fixture(scope="module")
def lawful(tmp_path_factory):
    return Predictor(sweep(tmp_path_factory.mktemp("lawful")))


@pytest.fixture(scope="module")
def bundled():
    return Predictor(ROOT, time="kernel_ms")


@given(st.integers(1, 10**6))
def test_a_roofline_is_recovered_and_extrapolation_is_said(lawful, m):
    prediction = lawful.predict(GEMM, axes={"M": m})
    ms, low, high = prediction.times["latency_ms"]
    assert ms == pytest.approx(law(m), rel=0.1)
    assert 0 < low < law(m) < high
    assert prediction.extrapolates == (m > max(SIZES))


@given(st.integers(0, 2**40))
def test_no_bound_is_faster_than_the_hardware(lawful, m):
    ms, low, high = lawful.predict(GEMM, axes={"M": m}).times["latency_ms"]
    assert 2 * m * 4096**2 / (1.26 * 989e9) < low <= ms <= high < np.inf


def test_the_interval_widens_with_distance(lawful):
    estimates = (lawful.predict(GEMM, axes={"M": m}).times for m in (4000, 20_000, 10**6))
    near, far, farther = (times["latency_ms"].high / times["latency_ms"].ms for times in estimates)
    assert near < far < farther


@given(st.lists(st.tuples(st.integers(1, 9000), st.integers(1, 99)), min_size=1, max_size=3))
def test_a_step_is_the_sum_of_its_calls(lawful, calls):
    step = lawful.step([{"definition": GEMM, "axes": {"M": m}, "count": n} for m, n in calls])
    parts = [
        n * np.array(lawful.predict(GEMM, None, {"M": m}).times["latency_ms"]) for m, n in calls
    ]
    assert step.times["latency_ms"] == pytest.approx(tuple(sum(parts)))
    assert step.extrapolates == any(m > max(SIZES) for m, _ in calls)


def test_no_shape_or_definition_is_judged_by_a_model_that_saw_it(tmp_path, monkeypatch):
    judged = []

    class Watched(validation.Model):
        def __init__(self, samples, *arguments):
            super().__init__(samples, *arguments)
            self.seen = [sample.shape for sample in samples]

        def estimate(self, shapes):
            judged.extend(shapes)
            assert not [shape for shape in shapes if shape in self.seen]
            if not self._axes:
                assert not {s.definition for s in shapes} & {s.definition for s in self.seen}
            return super().estimate(shapes)

    monkeypatch.setattr(validation, "Model", Watched)
    sweep(sweep(tmp_path), n=1024, slowdown=2)
    record(tmp_path, 64, law(64), uuid="twin")
    accuracy = Predictor(tmp_path).accuracy(GEMM)
    assert len(judged) == 7 + 13
    assert accuracy.held_out_shapes["latency_ms"].held_out == 6
    assert accuracy.held_out_definitions["latency_ms"].mean > 0.5


def test_a_new_definition_is_learnt_from_its_library(tmp_path):
    record(sweep(tmp_path), 1, None, 8192, 2048)
    sweep(tmp_path, n=2048, slowdown=9, library="naive")
    question = ("gemm_n8192_k2048", "torch", {"M": 2000})
    ms, _, high = fibench.predict(*question, dataset=tmp_path).times["latency_ms"]
    assert high == pytest.approx(3 * ms)

    prediction = fibench.predict(*question, dataset=sweep(tmp_path, 8192, 8192))
    assert prediction.times["latency_ms"].ms == pytest.approx(law(2000, 8192, 2048), rel=0.1)
    assert f"learnt from {GEMM}, gemm_n8192_k8192" in prediction.extrapolation[0]
    assert prediction.accuracy.held_out_definitions["latency_ms"].mean < 0.15


def test_a_constant_that_work_does_not_explain_is_learnt_across_definitions(tmp_path):
    for n in (1024, 2048, 8192):
        for k in (1024, 8192):
            sweep(tmp_path, n, k, slowdown=2 if k == 1024 else 1)
    record(tmp_path, 1, None, 4096, 1024)
    question = ("gemm_n4096_k1024", "torch", {"M": 2000})
    ms = fibench.predict(*question, dataset=tmp_path, time="latency_ms").times["latency_ms"].ms
    assert ms == pytest.approx(2 * law(2000, 4096, 1024), rel=0.1)


def test_gpu_models_are_never_pooled(tmp_path):
    sweep(sweep(tmp_path), slowdown=5, hardware=B200)
    with pytest.raises(FibenchError, match=f"--hardware one of: {B200}, {H100}"):
        Predictor(tmp_path).accuracy(GEMM)
    prediction = fibench.predict(GEMM, axes={"M": 2000}, dataset=tmp_path, hardware="b200")
    assert prediction.times["latency_ms"].ms == pytest.approx(5 * law(2000), rel=0.1)


def test_a_step_runs_on_one_gpu_model(tmp_path):
    sweep(sweep(tmp_path, sizes=SIZES[:3]), n=1024, sizes=SIZES[:3], hardware=B200)
    kernels = [{"definition": name, "axes": {"M": 8}} for name in (GEMM, "gemm_n1024_k4096")]
    with pytest.raises(FibenchError, match="one GPU model"):
        fibench.predict_step(kernels, dataset=tmp_path)


def test_impossible_failed_and_otherwise_clocked_traces_are_left_out(tmp_path, cli, lawful):
    record(sweep(tmp_path), 2000, law(2000) / 10, uuid="by-shape")
    record(tmp_path, 2001, law(2001), uuid="by-count", bytes=10**10)
    record(tmp_path, 2002, None)
    record(tmp_path, 2003, 50.0, kernel_ms=50.0)
    arguments = ("--dataset", tmp_path, "--definition", GEMM, "--axis", "M=2000", "--json")
    code, output, errors = cli("predict", *arguments)
    result = json.loads(output)
    assert code == 0
    assert result["latency_ms"] == lawful.predict(GEMM, axes={"M": 2000}).times["latency_ms"].ms
    assert [one["uuid"] for one in result["refused"]] == ["by-shape", "by-count"]
    assert "TFLOP/s" in errors
    assert "traces by others left out: 1" in errors


def test_gemm_times_that_were_paired_with_the_wrong_shapes_are_all_refused(shared, tmp_path):
    [table] = shared.glob("seeds/001_*.txt")
    rows = [line.split(" | ") for line in table.read_text().splitlines() if "| gemm |" in line]
    for number, row in enumerate(rows):
        m, n, k = (int(cell.replace(",", "")) for cell in row[7:10])
        record(tmp_path, m, float(row[17]), n, k, hardware=row[1], uuid=str(number))
    assert len(rows) == 63
    predictor = Predictor(tmp_path)
    # The first of these has times that would be possible alone.
    for name in ("gemm_n2048_k2048", "gemm_n8192_k28672"):
        with pytest.raises(FibenchError, match="63 traces were refused as impossible"):
            predictor.predict(name, axes={"M": 512})


def test_held_out_rows_of_another_harness_are_within_a_tenth(shared, tmp_path, monkeypatch):
    path = shared / "seeds/003/traces.jsonl"
    accuracy = Predictor(path, hardware="H100", time="kernel_ms").accuracy(DECODE)
    assert accuracy.held_out_shapes["kernel_ms"].held_out == 48
    assert accuracy.held_out_shapes["kernel_ms"].mean <= 0.1

    # The same again, with each quarter of the rows in turn missing from the file.
    monkeypatch.setattr(validation, "FOLDS", 2)  # They set the interval, and not the estimate.
    lines, ratios = [line for line in path.read_text().splitlines() if "H100" in line], []
    for quarter in range(4):
        unseen = lines[quarter::4]
        (tmp_path / "seen.jsonl").write_text("\n".join(one for one in lines if one not in unseen))
        predictor = Predictor(tmp_path / "seen.jsonl", time="kernel_ms")
        for trace in map(json.loads, unseen):
            estimate = predictor.predict(DECODE, axes=trace["workload"]["axes"]).times["kernel_ms"]
            ratios.append(estimate.ms / trace["evaluation"]["performance"]["kernel_ms"])
    assert np.abs(np.array(ratios) - 1).mean() <= 0.1
    axes = predictor.predict(DECODE, axes={"batch_size": 8, "num_kv_indices": 900}).axes
    assert (axes["len_indptr"], axes["num_pages"]) == (9, 900)


def test_work_from_shapes_agrees_with_the_cost_hooks():
    traces, dataset = fibench.load_traces(ROOT), fibench.Dataset(ROOT)
    for name in (GEMM, DECODE, "gqa_paged_prefill_causal_h16_kv1_d128_ps64"):
        definition, rows = dataset.definition(name), traces[traces["definition"] == name]
        for axes, *counts in zip(axis_values(rows), rows["flops"], rows["bytes"], strict=True):
            assert (np.array(least_work(definition, axes)) <= counts).all()
            if name in (GEMM, DECODE):
                assert likely_work(definition, axes) == pytest.approx(tuple(counts), rel=0.02)


def test_an_unmeasured_combination_of_measured_sizes_extrapolates(bundled):
    usual = bundled.predict(DECODE, "triton", {"batch_size": 16, "num_kv_indices": 5000})
    assert (usual.extrapolates, usual.assumed) == (False, ["num_pages", "len_indptr"])
    lone = bundled.predict(DECODE, "triton", {"batch_size": 1, "num_kv_indices": 50_000})
    assert lone.extrapolation == ["no measured shape combines its sizes like this one"]


@pytest.mark.parametrize(
    ("question", "message"),
    [
        (("gemm_n4096_k409",), "did you mean 'gemm_n4096_k4096'"),
        ((GEMM, "cutlass"), "no current, passing trace of 'cutlass'"),
        ((DECODE,), "name one solution"),
        ((GEMM,), "there is none for M"),
        ((GEMM, None, {"m": 1}), "did you mean 'M'"),
        ((GEMM, None, {"M": 1, "N": 2}), "constant, at 4096"),
        ((GEMM, None, {"M": -1}), "whole number"),
        ((GEMM, None, {"M": 1.5}), "whole number"),
        ((DECODE, "triton", {"batch_size": 2, "len_indptr": 9, "num_kv_indices": 9}), "constraint"),
    ],
)
def test_bad_questions_are_explained(bundled, question, message):
    with pytest.raises(FibenchError, match=message):
        bundled.predict(*question)


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        ("[]", (), "a step is a list"),
        ("{a: [", (), "neither YAML nor JSON"),
        (f"[{{definition: {GEMM}, cuont: 2}}]", (), "kernel 1 of the step: cuont"),
        (f"[{{definition: {GEMM}, count: 0}}]", (), "kernel 1 of the step: count"),
        (f"[{{definition: {GEMM}}}]", (), "at least 3 shapes"),
        (f"[{{definition: {GEMM}}}]", ("--hardware", "A100"), "no trace is from 'A100'"),
        ("[]", ("--time", "wall"), "there is no time 'wall'"),
        ("[]", ("--axis", "M=1"), "go with --definition"),
        ("[]", ("--axis", "M=x"), "not a name and a size"),
    ],
)
def test_bad_commands_are_explained(cli, tmp_path, step, options, message):
    (sweep(tmp_path, sizes=SIZES[:2]) / "step.yaml").write_text(step)
    code, _, errors = cli(
        "predict", "--dataset", tmp_path, "--step", tmp_path / "step.yaml", *options
    )
    assert code == 2
    assert message in errors


def test_a_missing_extra_is_named_and_torch_is_not_imported(tmp_path):
    script = f"""
import sys
from fibench.cli.main import main
assert "pandas" not in sys.modules
sys.modules["scipy"] = sys.modules["sklearn"] = None
assert main(["predict", "--definition", "{GEMM}", "--axis", "M=2"]) == 2
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", script]
    ran = subprocess.run(command, cwd=sweep(tmp_path), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "pip install 'fibench[predict]'" in ran.stderr


def test_the_examples_run(cli, tmp_path, monkeypatch):
    for folder in ("definitions", "solutions", "traces"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(validation, "FOLDS", 3)  # for speed
    Path("step.yaml").write_text(blocks(PAGE, "yaml"))
    outputs = []
    for line in blocks(PAGE, "sh").replace("\\\n", "").splitlines():
        code, output, errors = cli(*shlex.split(line)[1:])
        assert (code, errors) == (0, ""), line
        outputs.append(output)
    assert all(time in outputs[0] for time in ("kernel_ms", "kernel_gpu_ms", "e2e_ms"))
    result = json.loads(outputs[1])
    assert result["kernel_ms_low"] < result["kernel_ms"] < result["kernel_ms_high"]
    assert "The step on" in outputs[2]
    exec(blocks(PAGE, "python"), scope := {})
    assert scope["low"] < scope["ms"] < scope["high"]


def test_the_manual_gives_the_errors_of_the_bundled_traces(bundled):
    pattern = r"\| `(\w+)` \| `(\w+)` \| (\d+) (shapes|definitions) \| ([\d.]+)%"
    rows = re.findall(pattern, (ROOT / PAGE).read_text())
    checked = [row for row in rows if row[:2] != (DECODE, "torch")]  # the slowest to fit
    assert len(checked) > 5
    for definition, solution, count, noun, percent in checked:
        error = getattr(bundled.accuracy(definition, solution), f"held_out_{noun}")["kernel_ms"]
        assert error.held_out == int(count)
        assert 100 * error.mean == pytest.approx(float(percent), rel=0.1)
