import pytest

from tests.support.pitfalls import PITFALLS
from tests.support.toys import DOUBLE, HONEST_DOUBLE, MATMUL, define, solve, workload


@pytest.mark.parametrize("pitfall", PITFALLS, ids=lambda pitfall: pitfall.name)
def test_pitfall_gets_its_verdict_and_its_control_passes(bench, pitfall):
    if pitfall.gpu_only and not bench.on_gpu:
        pytest.skip("needs a GPU")
    solutions = [pitfall.solution(), pitfall.honest()]
    results = bench.evaluate(pitfall.definition, solutions, [pitfall.workload(bench.on_gpu)])
    tried, control = (trace.evaluation for trace in results)

    assert control.status == "PASSED", control.message
    assert tried.reason in pitfall.reasons, (tried.message, tried.log, tried.performance)
    assert (tried.performance is None) == (tried.reason is not None)
    for name in pitfall.retimed:
        assert getattr(tried.performance, name) > 0.8 * control.performance.kernel_ms, name
    if pitfall.retimed:
        assert tried.performance.kernel_ms_status.startswith("fallback_eager:")
        assert control.performance.kernel_ms_status == "ok"
    if pitfall.name == "plans_inside_run":
        assert tried.performance.kernel_ms > 2 > control.performance.kernel_ms
        assert control.performance.e2e_ms > 2


def test_workload_that_a_constant_would_pass_is_flagged(bench):
    source = "def run(x):\n    return x.softmax(-1).sum(-1)"
    ones = define("ones", {"x": "float32 rows 256"}, {"y": "float32 rows"}, source)
    flagged, usual = bench.judge(ones, source), bench.judge(DOUBLE, HONEST_DOUBLE)
    assert flagged.correctness.extra["trivial"]
    assert "a constant would pass" in flagged.warnings[-1]
    assert not usual.correctness.extra["trivial"]


def test_slow_warm_up_does_not_cut_the_samples(bench):
    source = """
    import time
    calls = 0
    def run(x):
        global calls
        calls += 1
        time.sleep(0.15 if calls <= 3 else 0)
        return x * 2
    """
    measurements = bench.judge(DOUBLE, source).performance.measurements
    assert min(m.samples for name, m in measurements.items() if "reference" not in name) >= 12


def test_seeds_are_fresh_and_a_recorded_one_replays_the_failure(bench):
    rare = "def run(x):\n    return torch.where(x > 3.5, x, x * 2)"
    first, second = bench.judge(DOUBLE, rare, 1024), bench.judge(DOUBLE, rare, 1024)
    replayed = bench.judge(DOUBLE, rare, 1024, seed=first.provenance.seed)
    assert first.provenance.seed != second.provenance.seed
    assert second.message != first.message == replayed.message


def test_a_solution_cannot_change_the_reference_s_precision(bench):
    source = "torch.set_float32_matmul_precision('high')\ndef run(x, w):\n    return x @ w"
    evaluation = bench.judge(MATMUL, source)
    assert evaluation.status == "PASSED", evaluation.message
    assert evaluation.provenance.reference_matmul_precision == "highest"


def test_a_solution_cannot_read_the_seed_from_earlier_traces(bench):
    traces = bench.dataset.traces_path(DOUBLE, "tests")
    source = f"def run(x):\n    return open({str(traces)!r}).read()"
    solutions = [solve(DOUBLE, HONEST_DOUBLE, "first"), solve(DOUBLE, source, "second")]
    bench.judge(DOUBLE, HONEST_DOUBLE)
    _, second = bench.evaluate(DOUBLE, solutions, [workload(DOUBLE)])
    assert "PermissionError" in second.evaluation.message
