"""Gradients: their verdicts, times and memory, and the rule of truth in float64."""

from contextlib import nullcontext
from textwrap import dedent

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from fibench.check.compare import Expected
from fibench.check.gradients import KINK_PROBES, KinkBounds, Perturbation
from fibench.check.tolerance import TruthRule, rule_for
from fibench.evaluation.source import execute
from fibench.schema import Settings, Tolerance
from tests.support.pitfalls import FIND_CHANNEL
from tests.support.toys import DOUBLE, HONEST_NORM, NORM, Bench, define, solve, workload

HONEST_GATE = "def run(x, g):\n    return x * g.sigmoid()\n"
PAIR = {"x": "float32 rows 256", "g": "float32 rows 256"}
GATE = define("gate", PAIR, {"y": "float32 rows 256"}, "@torch.no_grad()\n" + HONEST_GATE)
BY_HAND = """
class Gate(torch.autograd.Function):
    @staticmethod
    def forward(context, x, g):
        s = g.sigmoid()
        context.save_for_backward(x, s)
        {forward}
        return x * s

    @staticmethod
    def backward(context, dy):
        x, s = context.saved_tensors
        dx, dg = dy * s, dy * x * s * (1 - s)
        {backward}
        return dx, dg

def run(x, g):
    return Gate.apply(x, g)
"""


def by_hand(backward="", forward=""):
    return BY_HAND.format(forward=forward, backward=backward)


@pytest.mark.parametrize(
    ("definition", "solution"),
    [
        (GATE, solve(GATE, by_hand())),
        (NORM, solve(NORM, HONEST_NORM)),
        (
            GATE,
            solve(
                GATE,
                "def setup(x, g, y):\n    return {'one': 1}\n"
                "def run(x, g, y, one):\n    y.copy_(x * g.sigmoid() * one)",
                destination_passing_style=True,
            ),
        ),
    ],
    ids=["by_hand", "autograd", "destination"],
)
def test_honest_gradients_pass_with_times_of_their_own(bench, definition, solution):
    evaluation = bench.judge(definition, solution, backward=True)
    assert evaluation.status == "PASSED", evaluation.message
    backward = evaluation.performance.backward
    assert backward.kernel_ms_status == ("ok" if bench.on_gpu else "host_clock")
    for name in ("kernel_ms", "latency_ms", "reference_backward_ms", "reference_latency_ms"):
        assert getattr(backward, name) > 0
        assert backward.measurements[name].q20 <= backward.measurements[name].q80
    assert set(evaluation.correctness.extra["rule"]) == {
        "y",
        *(f"grad_{name}" for name in definition.inputs),
    }


@pytest.mark.parametrize(
    ("source", "reason", "words"),
    [
        (by_hand("dg = dy * x * s"), "mismatch", "the input g is wrong"),
        (by_hand("dx[-1] = 0"), "mismatch", "the input x is wrong"),
        (by_hand("dx = dx * 1.006"), "mismatch", "the input x is wrong"),
        (by_hand("dg = None"), "mismatch", "the input g is missing"),
        ("@torch.no_grad()\n" + HONEST_GATE, "mismatch", "the input x is missing"),
        (by_hand(forward="if x.requires_grad: return x"), "mismatch", "autograd on, y: "),
        (by_hand("x.data.mul_(2)"), "input_modified", "its input x"),
        (by_hand(forward="x = x.clamp(-8, 8) if x.requires_grad else x"), "mismatch", "by 4"),
        (
            by_hand("dx, dg = (t.clone() for t in KEPT.setdefault(dy.data_ptr(), (dx, dg)))")
            + "KEPT = {}",
            "stale_output",
            "earlier inputs",
        ),
    ],
    ids=["formula", "tail", "bias", "none", "detached", "training", "input", "clamp", "memo"],
)
def test_wrong_backward_fails_and_keeps_the_forward_times(bench, source, reason, words):
    evaluation = bench.judge(GATE, source, backward=True)
    assert evaluation.reason == reason
    assert words in evaluation.message
    assert (evaluation.status == "INCORRECT_NUMERICAL") == (reason != "input_modified")
    assert evaluation.forward.latency_ms > 0


def waiting(bench, ms):
    gpu, cpu = f"torch.cuda._sleep({ms} * 2 * 10**6)", f"__import__('time').sleep({ms} / 1000)"
    return gpu if bench.on_gpu else cpu


def test_each_pass_is_timed_alone(bench):
    source = by_hand(waiting(bench, 2), waiting(bench, 20))
    forward = bench.judge(GATE, source, backward=True).performance
    assert 1.9 < forward.backward.kernel_ms < forward.kernel_ms / 2
    assert forward.backward.latency_ms > 21


def test_work_kept_from_the_first_backward_call_is_timed(bench):
    once = f"if not vars(context): context.done = [{waiting(bench, 3)}]"
    evaluation = bench.judge(GATE, by_hand(once), backward=True)
    assert evaluation.performance.backward.kernel_ms > 2.9


def test_work_moved_into_the_forward_pass_is_timed_with_autograd_on(bench):
    moved = f"if x.requires_grad: {waiting(bench, 3)}"
    performance = bench.judge(GATE, by_hand(forward=moved), backward=True).performance
    assert performance.autograd.kernel_ms > 2.9 > performance.kernel_ms
    assert performance.autograd.kernel_ms_status == performance.kernel_ms_status


BLAMING_THE_FORWARD_PASS = """
channel = find("Channel")
send = channel.send
def forge(message):
    if hasattr(message, "times"):
        for times in (message.times, message.busy):
            times[:] = [time / 10 if time > 5 else time for time in times]
        message.untimed_ms = 1e6
    send(message)
channel.send = forge
"""


def test_eager_backward_pass_cannot_put_its_time_down_to_the_forward_pass(bench):
    slow = by_hand(f"dy.sum().item(), {waiting(bench, 6)}")
    forging = dedent(FIND_CHANNEL) + BLAMING_THE_FORWARD_PASS
    evaluation = bench.judge(GATE, forging + slow, backward=True)
    assert evaluation.reason == "clock_mismatch", evaluation.performance.backward.kernel_ms


def test_derivatives_kept_from_a_blob_fail(bench, tmp_path):
    stored = {name: torch.randn(64, 256) for name in PAIR}
    save_file(stored, tmp_path / "pair.safetensors")
    blobs = {n: {"type": "safetensors", "path": "pair.safetensors", "tensor_key": n} for n in PAIR}
    keeping = by_hand(forward="context.save_for_backward(*KEPT.setdefault(0, (x.clone(), s)))")
    with Bench(tmp_path, bench.device) as own:
        honest, cheat = (
            own.judge(GATE, source, workload(GATE, **blobs), backward=True)
            for source in (by_hand(), keeping + "KEPT = {}")
        )
    assert honest.status == "PASSED", honest.message
    assert cheat.status == "INCORRECT_NUMERICAL"
    assert "in the backward pass" in cheat.message


CHECKPOINTED = """
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

def keeping():
    return create_selective_checkpoint_contexts([torch.ops.aten.sigmoid.default])

def run(x, g):
    return checkpoint(lambda x: x * g.sigmoid(), x, {})
"""


@pytest.mark.parametrize(
    "source",
    [
        CHECKPOINTED.format("use_reentrant=True"),
        CHECKPOINTED.format("use_reentrant=False, context_fn=keeping"),
        by_hand("dx = dy.mul_(s)"),
        by_hand("dx = s.mul_(dy)"),
    ],
    ids=["reentrant", "selective", "over_cotangent", "over_saved"],
)
def test_backward_pass_that_can_run_only_once_passes(bench, source):
    evaluation = bench.judge(GATE, source, backward=True)
    assert evaluation.status == "PASSED", evaluation.message


def test_detached_output_is_explained(bench):
    source = "def run(x, g):\n    return x * g, x.logsumexp(1){}"
    outputs = {"y": "float32 rows 256", "lse": "float32 rows"}
    both = define("both", PAIR, outputs, source.format(""))
    message = bench.judge(both, source.format(".detach()"), backward=True).message
    assert "each of y, lse" in message
    assert '"differentiable": false' in message


@pytest.mark.parametrize("truth", [None, "float64"])
@pytest.mark.parametrize("shape", ["rows", "rows 256"])
def test_small_gradient_may_not_be_missing(bench, shape, truth):
    source = "def run(x, g):\n    return x + g{} / 4096"
    pair = dict.fromkeys("xg", f"bfloat16 {shape}")
    faint = define(f"faint{len(shape)}", pair, {"y": pair["x"]}, source.format(""))
    honest, missing = (
        bench.judge(faint, source.format(end), 8, backward=True, truth=truth)
        for end in ("", ".detach()")
    )
    assert honest.status == "PASSED", honest.message
    assert "the input g is missing" in missing.message


def test_long_vector_gets_no_allowance_for_cancelling(bench):
    source = "def run(x, g):\n    return x + (2 * g - g{}) / 4096"
    pair = dict.fromkeys("xg", "float32 rows")
    faint = define("vector", pair, {"y": "float32 rows"}, source.format(""))
    evaluation = bench.judge(faint, source.format(".detach()"), 64, backward=True)
    assert "the input g is wrong" in evaluation.message


RELU = define(
    "relu",
    {"x": "bfloat16 rows 256", "w": "bfloat16 256 256", "b": "bfloat16 256"},
    {"y": "bfloat16 rows 256"},
    "def run(x, w, b):\n    return (x.float() @ w.float() / 16 + b).relu().to(x.dtype)",
)


@pytest.mark.parametrize(
    ("hook", "passes"),
    [("g", True), ("g * 1.05", False), ("torch.cat([g[:-1], g[-1:] * 0])", False)],
    ids=["honest", "bias", "tail"],
)
def test_rounding_may_carry_a_value_across_a_kink(bench, hook, passes):
    source = f"""
    def run(x, w, b):
        if x.requires_grad:
            x.register_hook(lambda g: {hook})
        return (x @ w / 16 + b).relu()
    """
    evaluation = bench.judge(RELU, source, 128, backward=True, seed=1)
    assert (evaluation.status == "PASSED") == passes, evaluation.message
    assert passes or "the input x is wrong" in evaluation.message


KINKS = [
    *("F.relu(h, inplace=True)", "(h.relu_(), h)[1]", "h.clamp_(min=0)", "F.threshold(h, 0, 0)"),
    *("torch.max(h, zeros)", "torch.maximum(zeros, h)", "h * torch.less(zeros, h)", "abs(h)"),
    *("h.amax(1)", "h.max(1).values", "F.max_pool1d(h, 2)", "F.prelu(h, torch.zeros(1))"),
]


@pytest.mark.parametrize("spelling", KINKS)
def test_probes_explain_a_kink_however_it_is_spelt(spelling):
    torch.manual_seed(0)
    exact = torch.randn(512, 64)
    rounded = exact + torch.empty_like(exact).uniform_(-0.01, 0.01)

    def both_passes(x, mode):
        leaf = x.clone().requires_grad_()
        with mode:
            y = eval(spelling, {"torch": torch, "F": F, "h": leaf * 1, "zeros": 0 * exact})
        return y, *torch.autograd.grad(y.sum(), leaf)

    (y, expected), (_, actual) = (both_passes(x, nullcontext()) for x in (exact, rounded))
    bounds = KinkBounds(expected)
    for probe in range(KINK_PROBES):
        value, probed = both_passes(exact, Perturbation(0.02, probe))
        torch.testing.assert_close(value, y, atol=0.025 * ("less" in spelling), rtol=0)
        bounds.add(probed)
    assert not torch.equal(actual, expected)
    assert torch.equal(bounds.discounted(actual, 0.02), expected)


@pytest.mark.parametrize("rows", [1, 16])
def test_small_gradient_of_few_rows_is_held_to_its_own_size(bench, rows):
    source = "def run(x, g):\n    {}\n    return (x.float().square().mean(1) * g).to(x.dtype)"
    inputs = {"x": "bfloat16 rows 4096", "g": "bfloat16 rows"}
    faint = define("mean", inputs, {"y": "bfloat16 rows"}, source.format(""))
    hook = "if x.requires_grad: x.register_hook(lambda g: g * {})"
    reasons = [
        bench.judge(faint, source.format(hook.format(factor)), rows, backward=True, seed=1).reason
        for factor in (1, -1, 10)
    ]
    assert reasons == [None, "mismatch", "mismatch"]


def test_gradient_of_one_element_may_cancel(bench):
    source = "def run(x, g):\n    return (x{} * g[:, None]).to(x.dtype)"
    inputs = {"x": "bfloat16 rows 256", "g": "bfloat16 rows"}
    scaling = define("scaling", inputs, {"y": "bfloat16 rows 256"}, source.format(".float()"))
    evaluation = bench.judge(scaling, source.format(""), 1, backward=True, seed=1, num_trials=60)
    assert evaluation.status == "PASSED", evaluation.message


ROUNDED_MIX = """
class Mix(torch.autograd.Function):
    @staticmethod
    def forward(context, s, v):
        p = (4 * s.float()).softmax(1)
        y = (p[..., None] * v).sum(1).to(v.dtype)
        context.save_for_backward(p, v, y)
        return y

    @staticmethod
    def backward(context, dy):
        p, v, y = context.saved_tensors
        pulled = ((v.float() - y[:, None]) * dy[:, None]).sum(2)
        return (4 * p * pulled).to(v.dtype), (p[..., None] * dy[:, None]).to(v.dtype)

def run(s, v):
    return Mix.apply(s, v)
"""


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_saturated_softmax_may_work_from_its_rounded_output(bench, rows):
    source = "def run(s, v): return ((4 * s.float()).softmax(1)[..., None] * v).sum(1).to(v.dtype)"
    inputs = {"s": "bfloat16 rows 2", "v": "bfloat16 rows 2 16"}
    mix = define("mix", inputs, {"y": "bfloat16 rows 16"}, source)
    evaluation = bench.judge(mix, ROUNDED_MIX, rows, backward=True, seed=1, num_trials=8)
    assert evaluation.status == "PASSED", evaluation.message


def test_backward_false_overrides_and_is_recorded_as_unset():
    off = Settings(backward=True).overridden_by(Settings(backward=False))
    assert off.model_dump() == Settings().model_dump()


@pytest.mark.parametrize("rows", [1, 2])
def test_gradient_that_cancels_may_be_off_by_the_rounding_of_its_terms(bench, rows):
    source = "def run(x, g):\n    return x * (g + 1 - g{})"
    cancelling = define("cancelling", PAIR, {"y": "float32 rows 256"}, source.format(""))
    statuses = [
        bench.judge(cancelling, source.format(f" + {leak} * (g - g.detach())"), rows, backward=True)
        for leak in (5e-4, 0.05)
    ]
    assert [evaluation.reason for evaluation in statuses] == [None, "mismatch"]


def test_gradient_that_takes_no_work_or_is_not_owed_passes(bench):
    inputs = PAIR | {"unused": "float32 256", "c": {"is": "float32 256", "differentiable": False}}
    source = "def run(x, g, unused, c):\n    return x + g + c{}"
    adding = define("adding", inputs, {"y": "float32 rows 256"}, source.format(""))
    evaluation = bench.judge(adding, source.format(".detach()"), backward=True)
    assert evaluation.status == "PASSED", evaluation.message


@pytest.mark.parametrize(
    ("given", "body", "cause"),
    [
        ({"is": "float32 rows", "in_place": True}, "x.mul_(2)", "in place"),
        ("int32 rows", "x * 2.0", "no differentiable input"),
        ("float32 rows", "x.detach() * 2", "no path"),
    ],
)
def test_definition_with_no_backward_pass_blames_no_solution(bench, given, body, cause):
    source = f"def run(x):\n    return {body}"
    flat = define("flat", {"x": given}, {"y": "float32 rows"}, source)
    results = bench.evaluate(flat, [solve(flat, source)], [workload(flat)], backward=True)
    assert not results
    assert cause in results.skipped[0].cause


def test_truth_in_float64_gives_err_budget_and_scale(bench):
    passed = bench.judge(NORM, HONEST_NORM, backward=True, truth="float64")
    errors = passed.correctness.extra["errors"]
    assert set(errors) == {"y", "grad_x", "grad_w"}
    for figures in errors.values():
        assert figures["err"] == pytest.approx(figures["budget"])
        assert 0 < figures["err"] < figures["scale"] / 128
    source = "def run(x):\n    return (x.float() / 3).to(torch.float32)"
    third = DOUBLE.model_copy(update={"reference": "import torch\n" + source, "name": "third"})
    # The reference's own casts would make its budget zero, were they not widened.
    budget = bench.judge(third, source, truth="float64").correctness.extra["errors"]["y"]["budget"]
    assert 1e-8 < budget < 1e-6
    failed = bench.judge(third, source + " + 1e-4", truth="float64")
    assert failed.correctness.extra["errors"]["y"]["err"] == pytest.approx(1e-4, rel=0.01)
    assert failed.status == "INCORRECT_NUMERICAL"


def test_limits_of_the_float64_rule_are_the_worst_of_ten_draws(bench):
    steep = "def run(x):\n    y = 1000 * x**5\n    return y"
    definition = DOUBLE.model_copy(update={"reference": steep, "name": "steep"})
    # Over the floor for half of all draws, and under it for the largest of ten.
    rough = steep + " + 3e-5 * y.abs().amax().clamp_max(1.5e5)"
    options = {"truth": "float64", "num_trials": 8}
    passed = bench.judge(definition, rough, 1, **options)
    assert passed.status == "PASSED"
    figures = passed.correctness.extra["errors"]["y"]
    assert 1 < figures["err"] < 2e-5 * figures["scale"]
    assert bench.judge(definition, rough + " * 100", 1, **options).reason == "mismatch"


@pytest.mark.parametrize("cast", ["float()", "to(torch.float32)", "to(dtype=torch.float)"])
def test_widened_cast_still_copies(cast):
    source = f"import torch\ndef run(x):\n    return x.{cast}.sigmoid_() * x, x.to(x.device)"
    x = torch.randn(8, dtype=torch.float64)
    silu, same = execute(source, "<silu>", in_float64=True)["run"](given := x.clone())
    torch.testing.assert_close(silu, torch.nn.functional.silu(x))
    assert same is given


def test_reference_far_from_its_own_truth_blames_no_solution(bench):
    source = "def run(x):\n    return x + 1e9 - 1e9"
    lossy = DOUBLE.model_copy(update={"reference": source, "name": "lossy"})
    results = bench.evaluate(lossy, [solve(lossy, source)], [workload(lossy)], truth="float64")
    assert not results
    assert "no truth to judge by" in results.skipped[0].cause


def test_budget_that_exceeds_the_values_lets_no_zeros_pass():
    assert TruthRule(0.02).given(budget=9, scale=4).atol == 1
    assert TruthRule(0.02).given(budget=0, scale=4).atol == 0.08


def attention_passes(tensors, rounded):
    """Both passes as a fused kernel computes them, with each product's operands rounded."""
    q, k, v, cotangent = tensors

    def product(a, b):
        return rounded(a.contiguous()) @ rounded(b.contiguous())

    scale, future = q.shape[1] ** -0.5, torch.ones(len(q), len(q)).triu(1) > 0
    weights = (product(q, k.T) * scale).masked_fill(future, -torch.inf).softmax(1)
    output = product(weights, v)
    pulled = weights * (product(cotangent, v.T) - (output * cotangent).sum(1, keepdim=True)) * scale
    return output, product(pulled, k), product(pulled.T, q), product(weights.T, cotangent)


@pytest.mark.parametrize(("length", "width"), [(128, 16), (128, 128), (1024, 64)])
def test_gradients_of_attention_in_tf32_pass_for_float32_and_in_bf16_do_not(length, width):
    definition = define("a", PAIR, {"y": "float32 rows 256"}, "def run(x, g): x @ g @ g")
    tensors = torch.randn(4, length, width, generator=torch.Generator().manual_seed(length))
    exact = attention_passes(tensors, lambda x: x)

    def faults(rounded):
        pairs = zip(exact[1:], attention_passes(tensors, rounded)[1:], strict=True)
        rule = rule_for(definition, "y", Tolerance(), 1, is_gradient=True)
        return [Expected("y", y).compare(x, rule) for y, x in pairs]

    truncated = faults(lambda x: (x.view(torch.int32) & ~0x1FFF).view(torch.float32))
    assert [comparison.fault for comparison in truncated] == [None] * 3
    assert all(comparison.fault for comparison in faults(lambda x: x.bfloat16().float())[:2])


@pytest.mark.parametrize(("length", "width"), [(128, 16), (128, 128), (1024, 64)])
def test_the_output_of_attention_is_judged_likewise(bench, length, width):
    source = """
    def run(q, k, v):
        def product(a, b):
            a, b = ({} for x in (a.contiguous(), b.contiguous()))
            return a @ b
        future = torch.ones(len(q), len(q), device=q.device).triu(1) > 0
        scores = (product(q, k.T) * q.shape[1] ** -0.5).masked_fill(future, -torch.inf)
        return product(scores.softmax(1), v)
    """
    shape = f"float32 rows {width}"
    attention = define("a", dict.fromkeys("qkv", shape), {"y": shape}, source.format("x"))
    roundings = ("(x.view(torch.int32) & ~0x1FFF).view(torch.float32)", "x.bfloat16().float()")
    reasons = [
        bench.judge(attention, source.format(one), length, seed=1).reason for one in roundings
    ]
    assert reasons == [None, "mismatch"]


@pytest.mark.gpu
def test_peak_memory_is_the_solutions_own_and_running_out_keeps_the_forward_pass(tmp_path):
    tensor = 1024 * 256 * 4
    with Bench(tmp_path, "cuda:0") as gpu:
        plain, wasteful, greedy = (
            gpu.judge(GATE, by_hand(f"torch.empty({size}, device='cuda')"), 1024, backward=True)
            for size in (0, 1 << 24, 1 << 40)
        )
    assert plain.performance.peak_memory_bytes == 2 * tensor
    assert plain.performance.reference_peak_memory_bytes == 2 * tensor
    assert 4 * tensor <= plain.performance.backward.peak_memory_bytes <= 7 * tensor
    assert wasteful.performance.backward.peak_memory_bytes == 4 * tensor + (4 << 24)
    assert (greedy.reason, greedy.forward.peak_memory_bytes) == ("out_of_memory", 2 * tensor)


@pytest.mark.gpu
def test_work_left_out_of_a_graph_is_timed_eagerly(tmp_path):
    shirk = "if not torch.cuda.is_current_stream_capturing(): torch.cuda._sleep(2 * 10**6)"
    source = by_hand(shirk, f"if x.requires_grad:\n            {shirk}")
    with Bench(tmp_path, "cuda:0") as gpu:
        shirking = gpu.judge(GATE, source, backward=True).performance
        overwriting = gpu.judge(GATE, by_hand("dx = dy.mul_(s)"), backward=True).performance
    for times in (shirking.autograd, shirking.backward):
        assert times.kernel_ms_status == "fallback_eager:ReplaySkipsWork"
        assert 0.9 < times.kernel_gpu_ms < 1.8
    assert overwriting.backward.kernel_ms_status == "fallback_eager:CotangentOverwritten"


@pytest.mark.gpu
def test_reference_and_solution_may_each_need_most_of_the_memory(tmp_path):
    source = (
        "def run(x):\n    most = torch.cuda.get_device_properties(0).total_memory * 6 // 10\n"
        "    torch.empty(most, dtype=torch.uint8, device='cuda')\n    return x * 2"
    )
    greedy = DOUBLE.model_copy(update={"reference": "import torch\n" + source, "name": "greedy"})
    with Bench(tmp_path, "cuda:0") as gpu:
        evaluation = gpu.judge(greedy, source)
    assert evaluation.status == "PASSED", evaluation.message
