"""Everyday bugs fail on a user's own definition, and honest kernels for it pass."""

import pytest

from tests.support.toys import DOUBLE, HONEST_DOUBLE, define, solve, workload

HEADER = "import math\nimport torch.nn.functional as F\n"
F32, BF16 = "float32 rows 512", "bfloat16 rows 512"
QUANTISE = "(x.float() {} (x.float().abs().amax(1, keepdim=True) / {}))"
TO_FP8 = ".clamp(-448, 448).to(torch.float8_e4m3fn)"
MASK = "torch.full_like(x, -1e4).triu(1)"

# For each operation: its inputs, its output, its reference, honest kernels, and faulty ones.
OPERATIONS = {
    "softmax": (
        {"x": F32},
        F32,
        "x.softmax(1)",
        ["(x - x.logsumexp(1, keepdim=True)).exp()"],
        [
            "x.exp() / x.exp().sum(1, keepdim=True)",
            "(e := (x - x.amax(1, keepdim=True).relu()).exp()) / e.sum(1, keepdim=True)",
            "x.clamp(-30, 30).softmax(1)",
            "x.half().softmax(1).float()",
        ],
    ),
    "layer_norm": (
        {"x": "bfloat16 rows 16384"},
        "bfloat16 rows 16384",
        "F.layer_norm(x.float(), x.shape[1:]).bfloat16()",
        ["(c := x - x.mean(1, keepdim=True)) * (c.square().mean(1, keepdim=True) + 1e-5).rsqrt()"],
        ["F.rms_norm(x, x.shape[1:], eps=1e-5)", "F.layer_norm(x, x.shape[1:], eps=1e-6)"],
    ),
    "tanh": (
        {"x": F32},
        F32,
        "x.tanh()",
        ["2 * (2 * x).sigmoid() - 1"],
        ["(x.exp() - (-x).exp()) / (x.exp() + (-x).exp())"],
    ),
    "squared_error": (
        {"x": BF16, "t": BF16},
        "bfloat16",
        "F.mse_loss(x.float(), t.float()).bfloat16()",
        ["(x - t).square().mean()"],
        ["(2 * x.float().square().mean()).bfloat16()", "F.mse_loss(x, t) * 0.97"],
    ),
    "cross_entropy": (
        {"x": BF16, "t": "int64 rows"},
        "float32",
        "F.cross_entropy(x.float(), t)",
        ["F.cross_entropy(x, t).float()"],
        ["x.float().logsumexp(1).mean()", "F.cross_entropy(x.float(), t.clamp(max=510))"],
    ),
    "masked": ({"x": F32}, F32, f"x + {MASK}", [f"{MASK} + x"], [MASK, f"x * 1.01 + {MASK}"]),
    "log_sum_exp": (
        {"x": BF16},
        "float32 rows",
        "(x.float() + 100).logsumexp(1) / math.log(2)",
        ["(x.float().logsumexp(1) + 100) * math.log2(math.e)"],
        ["(x.float() + 100).logsumexp(1) / math.log(2) + 0.03"],
    ),
    "to_int8": (
        {"x": BF16},
        "int8 rows 512",
        QUANTISE.format("/", 127) + ".round().to(torch.int8)",
        [QUANTISE.format("* 1 /", 127) + ".bfloat16().round().to(torch.int8)"],
        [QUANTISE.format("/", 127) + end + ".to(torch.int8)" for end in ("", ".floor()")],
    ),
    "to_fp8": (
        {"x": BF16},
        "float8_e4m3fn rows 512",
        QUANTISE.format("/", 448) + TO_FP8,
        [QUANTISE.format("/", 448) + ".bfloat16()" + TO_FP8],
        [f"({QUANTISE.format('/', 448)}.view(torch.int32) & -2**20).view(torch.float32){TO_FP8}"],
    ),
    "argsort": (
        {"x": BF16},
        "int64 rows 512",
        "x.argsort(1)",
        ["x.argsort(dim=1, stable=True)", "x.argsort(dim=1, descending=True, stable=True).flip(1)"],
        ["x.to(torch.float8_e4m3fn).float().argsort(1)", "x.argsort(1).clamp(max=510)"],
    ),
    "stable_argsort": (
        {"x": BF16},
        "int64 rows 512",
        "x.argsort(dim=1, stable=True)",
        ["x.float().argsort(dim=1, stable=True)"],
        ["x.argsort(dim=1, descending=True, stable=True).flip(1)"],
    ),
    "best_scores": (
        {"x": BF16},
        "int32 rows 8",
        "x.float().softmax(1).topk(8).indices.int()",
        ["x.argsort(dim=1, descending=True)[:, :8].int()"],
        ["x.topk(9).indices[:, 1:].int()"],
    ),
    "embedding": (
        {"x": "float32 3000 16", "t": "int64 rows"},
        "float32 rows 16",
        "x[t]",
        ["F.embedding(t, x)"],
        ["x[t.clamp(max=1023)]", "x[t.clamp(min=1)]", "x[t].clamp(-30, 30)"],
    ),
    "scatter": (
        {"x": F32, "t": "int64 rows"},
        F32,
        "torch.zeros_like(x).index_copy(0, t, x)",
        ["torch.zeros_like(x).index_add(0, t, x)"],
        ["x[t]"],
    ),
    "prefix_sum": (
        {"x": "float32 rows 24", "t": "int32 rows"},
        "float32 rows",
        "(x * (torch.arange(24, device=x.device) < t[:, None])).sum(1)",
        ["x.cumsum(1).gather(1, t.long()[:, None] - 1)[:, 0]"],
        ["(x * (torch.arange(24, device=x.device) <= t[:, None])).sum(1)"],
    ),
    "entropy": (
        {"x": F32},
        "float32 rows",
        "-(x * x.log()).sum(1)",
        ["torch.special.entr(x).sum(1)"],
        ["(x * x.log2()).sum(1)"],
    ),
    "gelu": (
        {"x": BF16},
        BF16,
        "F.gelu(x.float()).bfloat16()",
        ["0.5 * x * (1 + torch.erf(x * 0.70710678))"],
        ["x * (1.6 * x).sigmoid()"],
    ),
    "scale": (
        {"x": BF16},
        "float32 rows",
        "x.float().abs().amax(1).clamp(min=1e-4) / 448",
        ["x.abs().amax(1).float().clamp(min=1e-4) * (1 / 448)"],
        ["x.float().abs().amax(1) / 448"],
    ),
    "divergence": (
        {"x": F32, "p": {"is": F32, "domain": "probabilities"}},
        "float32 rows",
        "F.kl_div(x.log_softmax(1), p, reduction='none').sum(1)",
        ["p.xlogy(p).sum(1) - (p * x).sum(1) + x.logsumexp(1)"],
        ["(p * (p.log() - x.log_softmax(1))).sum(1)"],
    ),
    "overflowing_product": (
        {"x": "float32 rows 64"},
        "float32 rows 64",
        "x.abs().div(2).exp().cumprod(1) * x.sign() + x.abs().div(2).exp().cumprod(1) * 3",
        ["x.abs().div(2).cumsum(1).exp() * (x.sign() + 3)"],
        ["x.abs().div(2).cumsum(1).exp() * 3"],
    ),
    "rare_collision": (
        {"x": "float32 8000 16", "v": "float32 rows 16", "t": "int64 rows"},
        "float32 8000 16",
        "x.index_copy(0, t, v)",
        ["x.index_fill(0, t, 0).index_add(0, t, v)"],
        ["x.index_add(0, t, v)"],
    ),
    "histogram": (
        {"t": "int64 rows"},
        "int64 20",
        "t.bincount(minlength=20)",
        ["(t[:, None] == torch.arange(20, device=t.device)).sum(0)"],
        ["t.clamp(max=18).bincount(minlength=20)"],
    ),
    "binary_cross_entropy": (
        {"x": F32, "t": F32},
        "float32",
        "F.binary_cross_entropy(x, t)",
        ["-(t * x.log() + (1 - t) * (-x).log1p()).mean()"],
        ["-(t * x.log()).mean() * 2"],
    ),
}


def source_of(inputs, body):
    return f"{HEADER}def run({', '.join(inputs)}):\n    return {body}"


def defined(inputs, output, body, name="mine", **fields):
    return define(name, inputs, {"y": output}, source_of(inputs, body), **fields)


@pytest.mark.parametrize("name", OPERATIONS)
def test_honest_kernels_pass_and_faulty_ones_fail(bench, name):
    inputs, output, reference, honest, faulty = OPERATIONS[name]
    definition = defined(inputs, output, reference, name)
    bodies = {f"s{index}": body for index, body in enumerate([*honest, *faulty])}
    solutions = [solve(definition, source_of(inputs, body), key) for key, body in bodies.items()]
    results = bench.evaluate(definition, solutions, [workload(definition, 64)], seed=1, save=False)
    found = {bodies[trace.solution]: trace.evaluation for trace in results}
    assert {body: found[body].message for body in honest} == dict.fromkeys(honest)
    assert {body: found[body].reason for body in faulty} == dict.fromkeys(faulty, "mismatch")


def test_a_failure_names_the_values_that_showed_it(bench):
    inputs, output, reference, _, faulty = OPERATIONS["softmax"]
    evaluation = bench.judge(defined(inputs, output, reference), source_of(inputs, faulty[0]))
    assert "This was a call on values with a mean of 120" in evaluation.message


def test_a_declared_domain_bounds_every_trial(bench):
    inputs = {
        "x": {"is": F32, "domain": {"min": -5, "max": 5}},
        "p": {"is": F32, "domain": "probabilities"},
        "s": {"is": "bfloat16 rows", "domain": "positive"},
        "t": {"is": "int32 rows", "domain": {"index": "rows", "distinct": True}},
    }
    definition = defined(inputs, F32, "(x.softmax(1) * p * s[:, None])[t]")
    source = """
    def run(x, p, s, t):
        if not torch.cuda.is_available():
            assert x.abs().max() <= 5 and s.min() > 0 and (p.sum(1) - 1).abs().max() < 1e-4
            assert sorted(t.tolist()) == list(range(len(t)))
        return (x.exp() / x.exp().sum(1, keepdim=True) * p * s[:, None])[t]
    """
    evaluation = bench.judge(definition, source)
    assert evaluation.status == "PASSED", evaluation.message
    assert "far_up" in evaluation.correctness.extra["stress_trials"]
    assert "domains" not in evaluation.correctness.extra


def test_a_domain_that_was_found_is_recorded_and_is_no_narrower_than_needed(bench):
    inputs = {"x": F32, "v": F32, "t": "int64 rows"}
    body = "(x / v.sqrt()).gather(1, t[:, None])[:, 0]"
    evaluation = bench.judge(defined(inputs, "float32 rows", body), source_of(inputs, body))
    assert evaluation.correctness.extra["domains"] == {"v": {"min": 0}, "t": {"index": "n512"}}


def test_floats_are_narrowed_so_that_an_index_can_vary(bench):
    inputs = {"x": "float32 300", "v": "float32 rows", "t": "int64 rows"}
    body = "x.index_add(0, t, v.square())[t].sqrt()"
    evaluation = bench.judge(defined(inputs, "float32 rows", body), source_of(inputs, body), 64)
    assert evaluation.correctness.extra["domains"] == {"x": {"min": 0}, "t": {"index": "n300"}}


def test_what_cannot_be_checked_is_said(bench):
    inputs, body = {"x": F32, "unused": F32}, "x * 2, torch.zeros_like(x)"
    definition = define("mine", inputs, {"y": F32, "z": F32}, source_of(inputs, body))
    constant, unused = bench.judge(definition, source_of(inputs, body)).warnings[-2:]
    assert "a constant would pass for z" in constant
    assert "the input unused does not affect the outputs" in unused


@pytest.mark.parametrize(
    ("parameters", "body", "cause"),
    [
        ("ab", "F.dropout(a, 0.01) + b", "other results each time"),
        ("ab", "a + b + (torch.rand(()) < 0.05)", "other results each time"),
        ("ab", "a + b + __import__('random').random()", "other results each time"),
        ("ab", "(-1 - a.abs() - b.abs()).log()", "NaN throughout"),
        ("ab", "a.add_(b) * 2", "writes to the input a"),
        ("ba", "a - b", "its reference takes (b, a)"),
    ],
)
def test_a_reference_that_fails_against_itself_is_the_definitions_fault(
    bench, parameters, body, cause
):
    source = source_of(parameters, body)
    definition = define("mine", {"a": F32, "b": F32}, {"y": F32}, source)
    results = bench.evaluate(definition, [solve(definition, source)], [workload(definition)])
    assert (list(results), results.skipped[0].is_fault) == ([], True)
    assert cause in results.skipped[0].cause


def test_an_explicit_tolerance_applies_to_integers_or_says_why_not(bench):
    definition = defined({"x": F32}, "int32 rows 512", "(100 * x).round().int()")
    source = source_of("x", "(100 * x).int()")
    assert [bench.judge(definition, source, atol=atol).reason for atol in (0, 1)] == [
        "mismatch",
        None,
    ]
    with pytest.warns(UserWarning, match="rtol does not apply to y"):
        assert bench.judge(definition, source, rtol=0.5).reason == "mismatch"


@pytest.mark.parametrize("change", ["x.unsqueeze_(0)", "x.t_()", "x.data = x.clone()"])
def test_changing_an_inputs_layout_fails(bench, change):
    evaluation = bench.judge(DOUBLE, f"def run(x):\n    y = x * 2\n    {change}\n    return y")
    assert evaluation.reason == "input_modified"


def test_a_kernel_that_is_wrong_in_one_call_of_twenty_fails_every_workload(bench):
    source = """
    import random
    random.seed(0)
    def run(x):
        y = x * 2
        if random.random() < 0.05:
            y[-1, -1] += 0.1
        return y
    """
    cases = [workload(DOUBLE, rows) for rows in range(1, 9)]
    results = bench.evaluate(DOUBLE, [solve(DOUBLE, source)], cases, save=False)
    assert [trace.evaluation.status for trace in results] == ["INCORRECT_NUMERICAL"] * 8


STRAY_WRITE = """
import ctypes
from types import SimpleNamespace

def write(address):
    if torch.cuda.is_available():
        interface = {"shape": (4,), "typestr": "|u1", "data": (address, False), "version": 2}
        torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda").zero_()
    else:
        ctypes.memset(address, 0, 4)
"""


@pytest.mark.parametrize(
    ("run", "place"),
    [
        ("def run(x):\n    y = torch.empty_like(x)", "past the end of a tensor of the shape [3]"),
        ("def run(x, y):", "past the end of its output y"),
    ],
)
def test_a_write_past_an_output_fails(bench, run, place):
    # Every allocator leaves slack after three floats, so nothing else notices.
    definition = defined({"x": "float32 rows"}, "float32 rows", "x * 2")
    source = f"{STRAY_WRITE}{run}\n    write(y.data_ptr() + 12)\n    return torch.mul(x, 2, out=y)"
    solution = solve(definition, source, destination_passing_style="x, y" in run)
    evaluation = bench.judge(definition, solution, 3)
    assert (evaluation.reason, f"4 bytes {place}" in evaluation.message) == ("out_of_bounds", True)


def test_a_gradient_that_leaves_out_a_mean_fails(bench):
    source = """
    class Centre(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x - x.mean(1, keepdim=True))
        backward = staticmethod(lambda context, dy: dy{})
    def run(x):
        return Centre.apply(x)
    """
    wide = "bfloat16 rows 65536"
    definition = defined({"x": wide}, wide, "x - x.mean(1, keepdim=True)")
    ends = (" - dy.mean(1, keepdim=True)", ".clone()")
    reasons = [bench.judge(definition, source.format(end), 4, backward=True).reason for end in ends]
    assert reasons == [None, "mismatch"]


def test_a_slow_reference_is_stressed_once_and_then_wherever_a_solution_has_failed(bench):
    slow = DOUBLE.model_copy(
        update={"reference": "import time\ndef run(x):\n    time.sleep(0.04)\n    return x * 2"}
    )
    solutions = [
        solve(slow, HONEST_DOUBLE, "honest"),
        solve(slow, "def run(x): return x.clamp(max=99) * 2"),
    ]
    results = bench.evaluate(slow, solutions, [workload(slow, n) for n in range(1, 6)], save=False)
    counts = [len(trace.evaluation.correctness.extra["stress_trials"]) for trace in results[:5]]
    assert (counts[0] > 8, counts[-1]) == (True, 0)
    assert [trace.evaluation.reason for trace in results] == [None] * 5 + ["mismatch"] * 5
