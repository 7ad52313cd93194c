import pytest
from hypothesis import given
from hypothesis import strategies as st

from fibench.analysis.load.traces import frame_of, load_traces
from fibench.cli.summary import print_summary
from fibench.evaluation.evaluator import Results
from fibench.evaluation.judge.peaks import arithmetic_of
from fibench.evaluation.judge.roofline import placed
from fibench.schema import Trace
from tests.support.toys import HONEST_MATMUL, HONEST_NORM, MATMUL, NORM, define, solve, workload

SQUARE = "float32 rows 64"
SQUARE_BYTES = 64 * 64 * 4


def of_three(body, **fields):
    source = f"def run(x, w, v):\n    return {body}\n"
    inputs = {"x": SQUARE, "w": "float32 64 64", "v": "float32 64 64"}
    return define("three", inputs, {"y": SQUARE}, source, **fields), source


def work_of(evaluation):
    """The counts that the rates imply."""
    performance = evaluation.performance
    ms, roofline = performance.kernel_gpu_ms or performance.kernel_ms, performance.roofline
    flops = (roofline.achieved_tflops or 0) * ms * 1e9
    return pytest.approx((flops, roofline.achieved_gigabytes_per_s * ms * 1e6), rel=1e-3)


@given(st.integers(0, 10**15), st.integers(1, 10**12), st.floats(1, 1000))
def test_the_share_is_the_least_time_over_the_measured_one(flops, moved, slowdown):
    compute_ms, memory_ms = flops / 800e9, moved / 3e9
    ms = max(compute_ms, memory_ms) * slowdown
    roofline = placed(flops, moved, ms, 800e12, 3e12, counted_by="hook")
    assert roofline.speed_of_light == pytest.approx(1 / slowdown, rel=1e-3)
    assert roofline.bound == ("compute" if compute_ms > memory_ms else "memory")


def test_no_share_is_given_while_a_peak_that_matters_is_unknown():
    assert placed(10, 10, 1, None, 3e12, counted_by="hook").speed_of_light is None
    assert placed(0, 10, 1, None, 3e12, counted_by="hook").bound == "memory"


def test_the_peak_is_that_of_the_narrowest_arithmetic_allowed():
    narrow, _ = of_three("x", tolerance={"precision": "float8_e4m3fn"})
    assert list(map(arithmetic_of, (MATMUL, NORM, narrow))) == ["float32", "float16", "float8"]


def test_a_hook_s_counts_give_the_rates(bench):
    hooks = "def cost(axes, inputs):\n    return {'flops': 7000, 'bytes': 900}"
    evaluation = bench.judge(*of_three("x + w", hooks=hooks))
    assert work_of(evaluation) == (7000, 900)
    roofline = evaluation.performance.roofline
    assert roofline.counted_by == "hook"
    assert (roofline.speed_of_light is not None) == bench.on_gpu


def test_each_shape_of_a_dense_reference_is_counted(bench):
    for rows in (3, 64):
        evaluation = bench.judge(MATMUL, HONEST_MATMUL, rows)
        assert work_of(evaluation) == (2 * rows * 1024**2, 4 * 1024 * (2 * rows + 1024))
        assert work_of(bench.judge(NORM, HONEST_NORM, rows)) == (0, 2 * 256 * (2 * rows + 1))
    # An estimate is no ground for refusing a time.
    assert evaluation.performance.flops is None
    assert evaluation.performance.roofline.counted_by == "reference"


@pytest.mark.parametrize(
    ("body", "products", "tensors"),
    [
        ("torch.softmax(x @ w.T / 8, -1) @ v", 2, 4),
        ("[x @ v, torch.nn.functional.linear(x, w).type_as(v)][1]", 1, 3),
    ],
)
def test_only_what_reaches_an_output_counts(bench, body, products, tensors):
    assert work_of(bench.judge(*of_three(body))) == (products * 2 * 64**3, tensors * SQUARE_BYTES)


@pytest.mark.parametrize(
    "body",
    [
        "x + w[0]",
        "(x @ w).tril()",
        "x @ w @ v",
        "x + w if x.sum() != 0 else x",
        "x + w * float(v.sum())",
    ],
)
def test_a_reference_whose_work_could_be_skipped_gets_no_estimate(bench, body):
    assert bench.judge(*of_three(body)).performance.roofline is None


@pytest.mark.filterwarnings("error::pandas.errors.PerformanceWarning")
def test_the_summary_and_the_frame_show_the_share_and_the_backward_pass(bench, capsys):
    [trace] = bench.evaluate(NORM, [solve(NORM, HONEST_NORM)], [workload(NORM)], backward=True)
    line = trace.to_dict()
    performance = line["evaluation"]["performance"]
    assert "roofline" not in performance["backward"]
    performance["roofline"]["speed_of_light"] = 0.625
    performance["backward"] |= {"kernel_ms": 77.0, "peak_memory_bytes": 3 << 20}
    results = Results(0, 1, [])
    results.append(Trace.model_validate(line))
    print_summary("norm", results)
    header, row = (text.split()[-3:] for text in capsys.readouterr().out.splitlines()[2:4])
    assert header == ["speed_of_light", "backward_kernel_ms", "peak_MiB"]
    assert row == ["62.5%", "77.0", "3.00"]
    [cells] = frame_of(results).to_dict("records")
    assert (cells["speed_of_light"], cells["backward_peak_memory_bytes"]) == (0.625, 3 << 20)
    assert cells["reference_backward_ms"] > 0
    assert len(load_traces(bench.dataset, definition="norm")) >= 1


@pytest.mark.gpu
def test_a_large_product_is_bound_by_compute_and_a_large_copy_by_memory(tmp_path):
    from tests.support.toys import DOUBLE, HONEST_DOUBLE, Bench

    tensors = {"x": "bfloat16 rows 4096", "w": "bfloat16 4096 4096"}
    product = define("product", tensors, {"y": "bfloat16 rows 4096"}, HONEST_MATMUL)
    with Bench(tmp_path, "cuda:0") as bench:
        cases = [(product, HONEST_MATMUL, 4096), (DOUBLE, HONEST_DOUBLE, 1 << 18)]
        found = [bench.judge(*case).performance.roofline for case in cases]
    assert [roofline.bound for roofline in found] == ["compute", "memory"]
    assert all(0.5 < roofline.speed_of_light < 1.1 for roofline in found)
