"""A solution here often differs from the original function on purpose, to show which one ran."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

import fibench
from fibench import ApplyConfig, ApplyConfigRegistry, FibenchError, Workload
from fibench.catalog.families import resolve
from fibench.catalog.records import make_definition
from fibench.dataset.writing import write_file
from fibench.runtime.apply.results import Point, Region, Result
from fibench.runtime.apply.selection import choose
from tests.support.applied import GATHER, SHIFT, double, ones, times_source
from tests.support.manual import ROOT, blocks
from tests.support.native import FFI_CUDA, FFI_STREAM, cuda
from tests.support.toys import DOUBLE, define, solve, workload, write_dataset
from tests.support.verdicts import record, times, won_by

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SCALE = define(
    "scale",
    {"x": "float32 rows 256", "w": "float32 256"},
    {"y": "float32 rows 256"},
    "def run(x, w):\n    return x * w\n",
)
PACKED = """
def setup(x, w):
    torch.setups = getattr(torch, "setups", 0) + 1
    return {"packed": w * 3}

def run(x, w, *, packed):
    return x * packed
"""


@fibench.apply("scale")
def scale(x, w):
    return x * w


def factor(rows=16, **options):
    """Twice, since a first call takes another path."""
    first, second = (double(ones(rows, **options))[0, 0].item() for _ in range(2))
    assert first == second
    return first


@pytest.fixture(autouse=True)
def setups(monkeypatch):
    monkeypatch.setattr(torch, "setups", 0, raising=False)


def test_the_manuals_example_runs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("init", ".")
    exec(blocks("docs/applying.md", "python"), {})
    for line in blocks("docs/applying.md", "sh").splitlines():
        code, output, _ = cli(*line.split()[1:])
        assert (code, "rmsnorm_h4096" in output) == (0, True)
    page = (ROOT / "docs/applying.md").read_text()
    options = {*ApplyConfig.model_fields, *fibench.TracingConfig.model_fields}
    assert {name for name in options if f"`{name}`" not in page} == {"input_dump_policy_kwargs"}


def test_the_evaluators_winner_runs(bench):
    slow = define(
        "slow_double",
        {"x": "float32 rows 256"},
        {"y": "float32 rows 256"},
        "def run(x):\n    return sum([x / 64] * 128)\n",
    )
    quick, wrong = solve(slow, times_source(2), "quick"), solve(slow, times_source(3), "wrong")
    write_dataset(bench.dataset.root, slow, [quick, wrong], [workload(slow, 16)])
    bench.evaluate(slow, backward=True)
    x = ones(device=bench.device, requires_grad=True)
    with fibench.enable_apply(bench.dataset):
        assert fibench.explain(slow.name, x.detach()).candidates["wrong"] == "failed at this shape"
        fibench.apply(slow.name, args=(x,)).sum().backward()
    assert torch.equal(x.grad, 2 * x)


def test_each_shape_gets_the_winner_at_the_nearest_measured_one(tmp_path):
    dataset = write_dataset(tmp_path, DOUBLE)
    for name, value, figures in (("small", 3, (0.1, 0.3, 0.5)), ("large", 4, (0.2, 0.4, 0.2))):
        for rows, ms in zip((3, 16, 1024), figures, strict=True):
            record(dataset, DOUBLE, solve(DOUBLE, times_source(value), name), rows, ms)
    with fibench.enable_apply(tmp_path):
        assert [factor(n) for n in (2, 3, 100, 200, 1024, 1025)] == [2, 3, 3, 4, 4, 2]
        assert str(fibench.explain(double, ones(200))) == (
            "double rows=200: large, as it is the fastest, and ahead of the reference at the "
            "nearest shape, rows=1024: 200 µs against 1.00 ms\n"
            "  large: kernel_ms 200 µs\n  small: kernel_ms 500 µs"
        )
        assert "rows from 3 to 1024" in fibench.explain("double", ones(2)).candidates["small"]
        assert [choice.solution for choice in fibench.explain()][:2] == [None, "small"]
        with fibench.enable_apply(tmp_path, ApplyConfig(on_miss_policy="fallback_only")):
            assert [factor(16), factor(17)] == [3, 2]
        with fibench.enable_apply(tmp_path, ApplyConfig(on_miss_policy="use_def_best")):
            assert factor(2000) == 4
        with fibench.enable_apply(tmp_path, ApplyConfigRegistry().register("x", ApplyConfig())):
            assert factor() == 2
        assert factor(17) == 3
    assert factor() == 2


@given(st.dictionaries(st.integers(1, 40), st.booleans(), min_size=1), st.integers(1, 48))
def test_a_region_holds_no_failure_and_nothing_beyond_its_passes(outcomes, size):
    results = [Result(Point((n,), ()), None, ok or None, 0) for n, ok in outcomes.items()]
    is_admitted = not Region(results).rejection_reason(Point((size,), ()), ["rows"], "nearest")
    passes = [n for n, ok in outcomes.items() if ok]
    if size in outcomes:
        assert is_admitted == outcomes[size]
    elif is_admitted:
        assert min(passes) < size < max(passes)
        assert size % 2 == 0 or any(n % 2 for n in passes if n > 1)


def test_untested_remainders_and_the_neighbours_of_a_failure_are_left_alone(tmp_path):
    dataset = won_by(tmp_path, DOUBLE, times_source(3), (1, 16, 64))
    with fibench.enable_apply(tmp_path):
        assert [factor(n) for n in (1, 8, 32, 33)] == [3, 2, 3, 2]
    record(dataset, DOUBLE, dataset.solution("toy"), 48, None)
    with fibench.enable_apply(tmp_path):
        assert [factor(n) for n in (16, 32, 48)] == [3, 2, 2]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"environment": {"hardware": "NVIDIA B200"}}, "4 from NVIDIA B200"),
        ({"provenance": None}, "4 without hashes"),
        ({"performance": times(0.98)}, "not clearly ahead"),
    ],
)
def test_results_that_prove_too_little(tmp_path, fields, cause):
    with fibench.enable_apply(won_by(tmp_path, DOUBLE, times_source(3), **fields)):
        assert factor() == 2
        assert cause in fibench.explain(double, ones()).reason


@pytest.mark.parametrize(("quickest", "expected"), [(0.5, 3), (0.05, 2)])
def test_a_lead_counts_unless_the_samples_overlap(tmp_path, quickest, expected):
    spread = {"clock": "host", "samples": 9, "calls_per_sample": 1, "stable": False}
    spread |= {"low": 0, "high": 2, "q05": quickest, "q25": 1, "median": 1, "q75": 1, "q95": 9}
    performance = times(0.1, measurements={"reference_latency_ms": spread})
    with fibench.enable_apply(won_by(tmp_path, DOUBLE, times_source(3), performance=performance)):
        assert factor() == expected


def test_an_edit_or_a_later_failure_withdraws_a_pass(tmp_path):
    dataset = won_by(tmp_path, DOUBLE, times_source(3), correctness={"max_absolute_error": 0.1})
    with fibench.enable_apply(tmp_path, ApplyConfig(max_atol=0.01)):
        assert factor() == 2
    record(dataset, DOUBLE, dataset.solution("toy"), 16, None)
    with fibench.enable_apply(tmp_path, ApplyConfig(aot_ratio=1)):
        assert [factor(7), factor(16)] == [3, 2]
    write_dataset(tmp_path, DOUBLE, [solve(DOUBLE, times_source(4))])
    with fibench.enable_apply(tmp_path):
        assert factor(7) == 2


def test_a_tie_with_the_named_baseline_goes_to_the_original(tmp_path):
    dataset = won_by(tmp_path, DOUBLE, times_source(3))
    for rows, ms in ((7, 0.102), (16, 0.2)):
        record(dataset, DOUBLE, solve(DOUBLE, times_source(4), "same"), rows, ms)
    with fibench.enable_apply(tmp_path, ApplyConfig(baseline="same")):
        assert [factor(7), factor(16), factor(64)] == [2, 3, 2]


def test_a_baselines_setup_does_not_count_against_the_original(tmp_path):
    dataset = won_by(tmp_path, SCALE, "def run(x, w): return x * 4", [16])
    planned = times(0.05, latency_ms=5)
    record(dataset, SCALE, solve(SCALE, PACKED, "library"), 16, 0.05, performance=planned)
    with fibench.enable_apply(tmp_path, ApplyConfig(baseline="library", time="latency_ms")):
        assert scale(ones(), torch.ones(256)).max() == 1


def test_calls_unlike_the_evaluated_ones_go_to_the_original(tmp_path):
    class Subclass(torch.Tensor):
        pass

    with fibench.enable_apply(won_by(tmp_path, DOUBLE, times_source(3))):
        unlike = [
            *(ones(dtype=torch.float64), torch.ones(16, 128), torch.ones(1, 16, 256)),
            *(torch.ones(256, 16).T, ones().as_subclass(Subclass), ones(requires_grad=True)),
        ]
        for x in unlike:
            assert factor() == 3
            assert double(x).max() == 2
        assert double(ones().to_sparse()).to_dense().max() == 2
        assert torch.vmap(double)(torch.ones(2, 16, 256)).max() == 2
        assert [double(4), double([1])] == [8, [1, 1]]
        with torch.autocast("cpu"):
            assert factor() == 2
        with torch.inference_mode():
            assert factor() == 3
        try:
            torch.set_default_dtype(torch.bfloat16)
            assert [factor(rows, dtype=torch.float32) for rows in (7, 16)] == [2, 2]
        finally:
            torch.set_default_dtype(torch.float32)
        assert [factor(7), factor(16)] == [3, 3]
        assert fibench.explain(double, unlike[0]).reason == "x is float64, not float32"


def test_scalars_keywords_defaults_and_resolvers(tmp_path):
    cases = [Workload(axes={"rows": 16}, inputs={"by": {"type": "scalar", "value": 0.5}}, uuid="a")]
    won_by(tmp_path, SHIFT, "def run(x, by):\n    return x + 0.5 + 10\n", cases)

    @fibench.apply(lambda *args, **kwargs: "shift")
    def shift(values, amount=0.5, *, negate=False):
        return -values if negate else values + amount

    with fibench.enable_apply(tmp_path):
        x = ones()
        results = [shift(x, 0.5), shift(x, 0.25), shift(x), shift(amount=0.5, values=x)]
        results += [shift(x, negate=True), fibench.apply("shift", kwargs={"by": 0.5, "x": x})]
        assert [y.max() for y in results] == [11.5, 1.25, 11.5, 11.5, -1, 11.5]
        assert [shift(x, by).max() for by in (0.5, torch.tensor([[0.5]]))] == [11.5, 1.5]
        with pytest.raises(FibenchError, match=r"has not passed with by=0\.25"):
            fibench.apply("shift", args=(x, 0.25))


@pytest.mark.parametrize(
    ("source", "takes_outputs"),
    [
        ("def run(x, y):\n    y.zero_().add_(x, alpha=3)\n", True),
        ("def run(x):\n    return {'y': x * 3}\n", False),
        ("Y = torch.empty(16, 256)\ndef run(x):\n    return torch.mul(x, 3, out=Y)\n", False),
    ],
)
def test_either_calling_style_and_no_result_is_overwritten(tmp_path, source, takes_outputs):
    won_by(tmp_path, DOUBLE, solve(DOUBLE, source, destination_passing_style=takes_outputs))
    with fibench.enable_apply(tmp_path):
        assert [y.max() for y in [double(ones() * n) for n in (1, 2, 3)]] == [3, 6, 9]
        x, y = ones(), ones()
        for output in (y, x):
            assert fibench.apply("double", args=(x, output)) is None
            assert torch.equal(output, ones() * 3)


def test_an_optional_tensor_is_not_taken_for_an_output(tmp_path):
    @fibench.apply("double")
    def double_onto(x, residual=None):
        return x * 2 if residual is None else x * 2 + residual

    x, residual = ones(), ones() * 10
    with fibench.enable_apply(won_by(tmp_path, DOUBLE, times_source(3))):
        results = [double_onto(x), double_onto(x, residual), double_onto(x, residual=residual)]
    assert [y.max() for y in (*results, residual)] == [3, 12, 12, 10]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_setup_runs_again_exactly_when_weights_change(tmp_path, mode, device):
    with fibench.enable_apply(won_by(tmp_path, SCALE, PACKED, device=device)), mode():
        layers = [torch.full((256,), value, device=device) for value in (1.0, 2.0)]

        def forward(value=1):
            return [scale(ones(device=device) * value, w).max().item() for w in layers]

        assert forward() == [3, 6]
        before = torch.setups
        assert (forward(2), torch.setups) == ([6, 12], before)
        layers[0].add_(4)
        assert (forward(), torch.setups) == ([15, 6], before + 1)
        layers[1].data.mul_(2)
        assert (forward(), torch.setups) == ([15, 12], before + 2)
        gone = weakref.ref(layers.pop().untyped_storage())
        gc.collect()
        assert gone() is None


@pytest.mark.parametrize("device", DEVICES)
def test_setup_follows_structure_however_it_is_written(tmp_path, device):
    source = """
    def setup(x, order):
        torch.setups += 1
        return {"rows": order.tolist()}

    def run(x, order, *, rows):
        return x[rows]
    """
    x, order = torch.randn(16, 256, device=device), torch.arange(16, device=device)
    with fibench.enable_apply(won_by(tmp_path, GATHER, source, device=device)):
        for _ in range(3):
            order.data.copy_(torch.randperm(16))
            assert torch.equal(fibench.apply("gather", args=(x, order)), x[order])
            before = torch.setups
            assert torch.equal(fibench.apply("gather", args=(-x, order.clone())), -x[order])
            assert torch.setups == before


def test_a_state_that_points_at_data_is_not_used_for_other_tensors(tmp_path):
    source = """
    def setup(x, w, y):
        return {"source": x[:], "target": y[:]}

    def run(x, w, y, *, source, target):
        torch.mul(source, w * 3, out=target)
    """
    won_by(tmp_path, SCALE, solve(SCALE, source, destination_passing_style=True))
    w, inputs = torch.ones(256), [ones() * n for n in (1, 2, 3)]
    with fibench.enable_apply(tmp_path):
        assert [y.max() for y in [scale(x, w) for x in inputs]] == [3, 6, 9]


def test_checking_a_state_counts_against_its_solution(tmp_path):
    won_by(tmp_path, SCALE, PACKED, performance=times(0.001, 0.004))
    w = torch.ones(256)
    with fibench.enable_apply(tmp_path):
        assert scale(ones(), w).max() == 1
        assert "in checks and waits" in fibench.explain(scale, ones(), w).candidates["toy"]
    with fibench.enable_apply(tmp_path, ApplyConfig(trust_versions=True)):
        assert [scale(ones(), w.add_(step)).max() for step in (0, 0, 1)] == [3, 3, 6]


@pytest.mark.parametrize("setup", ["def setup(x, w): return {'scratch': x * 0}", ""])
def test_threads_do_not_share_a_workspace(tmp_path, setup):
    source = f"""
    {setup}

    def run(x, w, *, scratch=torch.empty(16, 256)):
        import time
        scratch.copy_(x)
        time.sleep(0.001)
        return scratch * w * 3
    """
    w = torch.ones(256)
    with fibench.enable_apply(won_by(tmp_path, SCALE, source)), ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: scale(ones() * n, w).max(), range(40))
        assert list(results) == [3 * n for n in range(40)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("pause", ["torch.pause()", "def run(x): torch.pause(); return x * 3"])
def test_a_fork_does_not_wait_for_its_parents_threads(tmp_path, monkeypatch, pause):
    is_inside, is_forked, parent = threading.Event(), threading.Event(), os.getpid()

    def wait_in_parent():
        is_inside.set()
        is_forked.wait(30 * (os.getpid() == parent))

    monkeypatch.setattr(torch, "pause", wait_in_parent, raising=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(int(factor(1))))
    with fibench.enable_apply(won_by(tmp_path, DOUBLE, times_source(3) + pause)):
        (thread := threading.Thread(target=factor)).start()
        assert is_inside.wait(30)
        child.start()
        is_forked.set()
        thread.join(), child.join(10), child.kill()
    assert child.exitcode == 3


@pytest.mark.parametrize("warm_ups", [1, 3])
def test_a_buffer_that_is_reused_only_after_a_warm_up_is_copied(tmp_path, warm_ups):
    source = f"""
    calls, kept = [], torch.empty(16, 256)

    def run(x):
        calls.append(None)
        return torch.mul(x, 3, out=kept if len(calls) > {warm_ups} else None)
    """
    with fibench.enable_apply(won_by(tmp_path, DOUBLE, source)):
        assert [y.max() for y in [double(ones() * n) for n in range(9)]] == [*range(0, 27, 3)]


def test_builds_that_are_not_applied_for_a_month_are_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path / "cache"))
    locks = [tmp_path / "cache" / name / "lock" for name in ("applied/a", "applied/b", "slots/c")]
    for lock in locks:
        write_file(lock, b"")
    for lock in locks[1:]:
        os.utime(lock, (0, 0))
    with fibench.enable_apply(won_by(tmp_path, DOUBLE, times_source(17))):
        assert factor() == 17
    assert [lock.parent.exists() for lock in locks] == [True, False, True]


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_layers_do_not_share_a_state_that_lies_in_a_global(tmp_path, dtype):
    source = """
    def setup(x, w):
        global packed
        packed = w * 3

    def run(x, w):
        return x * packed
    """
    inputs = {"x": "float32 rows 256", "w": f"{dtype} 256"}
    won_by(tmp_path, define("scale", inputs, {"y": "float32 rows 256"}, SCALE.reference), source)
    layers = [torch.full((256,), n, dtype=getattr(torch, dtype)) for n in (1, 2)]
    with fibench.enable_apply(tmp_path):
        scale(ones() * 0, layers[0])
        assert [scale(ones(), w).max() for w in layers * 2] == [3, 6, 3, 6]


@pytest.fixture(scope="module")
def half_global(tmp_path_factory):
    """A solution that returns its packed weights, and keeps its plan in a global."""
    inputs = {"x": "float32 rows 256", "w": "float32 256"}
    inputs["order"] = {"is": "int64 rows", "role": "structure"}
    mixed = define("mixed", inputs, {"y": "float32 rows 256"}, "def run(x, w, order): return x")
    source = """
    def setup(x, w, order):
        global rows
        rows = order.tolist()
        return {"packed": w * 3}

    def run(x, w, order, *, packed):
        return x[rows] * packed
    """
    return won_by(tmp_path_factory.mktemp("mixed"), mixed, source, (2, 3))


@given(
    st.lists(
        st.tuples(st.integers(0, 1), st.integers(2, 3), st.sampled_from("..wo"), st.booleans()),
        max_size=12,
    )
)
def test_no_order_of_calls_and_writes_meets_a_stale_state(half_global, steps):
    weights = [torch.full((256,), value) for value in (1.0, 2.0)]
    orders = {(layer, rows): torch.arange(rows) for layer in (0, 1) for rows in (2, 3)}
    with fibench.enable_apply(half_global):
        for layer, rows, write, is_inference in steps:
            x, w, order = torch.randn(rows, 256), weights[layer], orders[layer, rows]
            w.data.add_(write == "w")
            order.data.copy_(order.roll(int(write == "o")))
            with torch.inference_mode(is_inference):
                assert torch.equal(fibench.apply("mixed", args=(x, w, order)), x[order] * (w * 3))


def test_a_state_follows_a_parameter_through_views_and_new_memory(tmp_path):
    w = torch.nn.Parameter(torch.ones(1, 256))
    with fibench.enable_apply(won_by(tmp_path, SCALE, PACKED)), torch.no_grad():
        scale(ones(), w[0])
        before, gone = torch.setups, weakref.ref(w.untyped_storage())
        assert (scale(ones(), w[0]).max(), torch.setups) == (3, before)
        w.data = torch.full((1, 256), 2.0)
        assert (scale(ones(), w[0]).max(), gone()) == (6, None)


def test_another_library_gets_aligned_tensors_that_need_no_gradient(tmp_path):
    source = "import numpy\ndef run(x, w):\n    return torch.tensor(x.numpy() * w.numpy() * 3)"
    w, shifted = torch.nn.Parameter(torch.ones(256)), torch.ones(4097)[1:].view(16, 256)
    with fibench.enable_apply(won_by(tmp_path, SCALE, source)), torch.no_grad():
        assert [scale(x, w).max() for x in (ones(), ones(), shifted)] == [3, 3, 1]


def test_one_tensor_may_be_two_arguments(tmp_path):
    pair = dict.fromkeys("xy", "float32 rows 256")
    add = define("add", pair, {"z": "float32 rows 256"}, "def run(x, y): return x + y")
    x, wide = ones(), ones(dtype=torch.float64)
    with fibench.enable_apply(won_by(tmp_path, add, "def run(x, y): return x + y * 2")):
        sums = [fibench.apply("add", (x, y), fallback=torch.add).max() for y in (x, x, wide, x)]
        assert (sums, len(fibench.explain())) == ([3, 3, 2, 3], 2)


@pytest.mark.parametrize("passes", [True, False])
def test_a_forward_result_leaves_the_backward_verdict_alone(tmp_path, passes):
    dataset = won_by(tmp_path, DOUBLE, times_source(3), backward=True)
    if not passes:
        record(dataset, DOUBLE, dataset.solution("toy"), 16, None, backward=True)
    record(dataset, DOUBLE, dataset.solution("toy"), 16, 0.1)
    with fibench.enable_apply(tmp_path):
        assert [factor(), factor(requires_grad=True)] == [3, 3 if passes else 2]


def test_a_backward_pass_gets_dense_cotangents_that_it_may_overwrite(tmp_path):
    source = """
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 3)
        backward = staticmethod(lambda _, cotangent: cotangent.view(-1).mul_(3).view(-1, 256))

    def run(x):
        return Triple.apply(x)
    """
    x = ones(requires_grad=True)
    with fibench.enable_apply(won_by(tmp_path, DOUBLE, source, backward=True)):
        losses = [double(x).sum(), ((x * 1 + double(x)) * ones()).sum(), double(x).add_(1).sum()]
    assert [torch.autograd.grad(loss, x)[0].unique().item() for loss in losses] == [3, 4, 3]


def test_no_derivative_that_was_never_checked_goes_through_a_solution(tmp_path):
    inputs = {"x": "float32 rows 256", "w": {"is": "float32 256", "differentiable": False}}
    frozen = define("scale", inputs, {"y": "float32 rows 256"}, SCALE.reference)
    won_by(tmp_path, frozen, "def run(x, w): return x * w.detach() * 3", backward=True)
    w = torch.ones(256)
    with fibench.enable_apply(tmp_path):
        assert [scale(x, w).max() for x in (ones(requires_grad=True), ones())] == [3, 3]
        with forward_ad.dual_level():
            y = scale(ones(), forward_ad.make_dual(w, w))
            assert forward_ad.unpack_dual(y).tangent.max() == 1
        assert scale(ones(), w.requires_grad_()).max() == 1


def test_every_shape_of_a_real_set_of_results_is_covered(tmp_path, shared):
    definition = make_definition(*resolve("gqa_paged_decode", {}))
    lines = (shared / "seeds/003/traces.jsonl").read_text().splitlines()
    traces = [fibench.Trace.model_validate_json(line) for line in lines]
    cases = [trace.workload for trace in traces if "H100" in trace.evaluation.environment.hardware]
    dataset = won_by(tmp_path, definition, definition.reference, cases)
    with fibench.enable_apply(dataset) as applier:
        evidence = applier.results(applier.index.find(definition.name), torch.device("cpu"))
    for point in evidence.forward.passes:
        assert choose(evidence, {}, point, needs_gradients=False, unusable={}).solution
    assert len(cases) == 48
    assert len(evidence.forward.passes) == len({tuple(case.axes.values()) for case in cases})


def test_gradients_flow_only_through_a_backward_pass_that_passed(tmp_path):
    dataset = won_by(tmp_path, SCALE, PACKED, (7, 16), backward=True)
    quick = solve(SCALE, "def run(x, w):\n    return (x * w * 4).detach()\n", "quick")
    record(dataset, SCALE, quick, 16, None, backward=True, forward=times(0.01))
    w = torch.ones(256, requires_grad=True)
    with fibench.enable_apply(tmp_path):
        for steps in (1, 2):
            scale(ones(), w).sum().backward()
            assert w.grad[0] == steps * 3 * 16
            with torch.no_grad():
                assert scale(ones(), w).max() == 4


@pytest.mark.parametrize("fault", ["raise OSError('no')\n", "def run(x):\n    raise OSError('no')"])
def test_a_solution_that_raises_gives_way_to_the_next(tmp_path, caplog, fault):
    dataset, name = won_by(tmp_path, DOUBLE, times_source(3)), f"faulty{len(fault)}"
    record(dataset, DOUBLE, solve(DOUBLE, fault, name), 16, 0.01)
    with fibench.enable_apply(tmp_path):
        assert double(ones()).max() in (2, 3)
        assert factor() == 3
    assert f"{name} raised OSError here: no" in caplog.text


def test_solutions_and_their_host_keep_their_own_modules(tmp_path, monkeypatch):
    dataset, path = write_dataset(tmp_path, DOUBLE), sys.path[:]
    monkeypatch.setitem(sys.modules, "utils", os)
    for value in (3, 4):
        source = "import utils\n" + times_source("utils.N")
        solution = solve(DOUBLE, source, f"s{value}", files={"utils.py": f"N = {value}"})
        record(dataset, DOUBLE, solution, value, 0.1)
    with fibench.enable_apply(tmp_path):
        assert [factor(3), factor(4)] == [3, 4]
    assert (sys.modules["utils"], sys.path) == (os, path)


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_functions_follow_the_session_and_the_weights(tmp_path, device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def model(x, w):
        return scale(x + 1, w) + torch.nn.functional.linear(x, x)[:, :1] * 0

    w = torch.ones(256, device=device)
    assert model(ones(device=device), w).max() == 2
    with fibench.enable_apply(won_by(tmp_path, SCALE, PACKED, device=device)):
        assert [model(ones(n, device=device), w).max() for n in (7, 9, 100)] == [6, 6, 2]
        assert model(ones(device=device), w.mul_(2)).max() == 12
        assert model(ones(device=device).double(), w).max() == 4
    assert model(ones(device=device), w).max() == 4


def test_a_compiled_function_passes_scalars_and_keywords(tmp_path):
    cases = [Workload(axes={"rows": 16}, inputs={"by": {"type": "random"}}, uuid="a")]
    shift = fibench.apply("shift")(lambda x, by: x + by)
    with fibench.enable_apply(won_by(tmp_path, SHIFT, "def run(x, by): return x - by", cases)):
        for call in (lambda x, n: shift(x, n), lambda x, n: shift(x, by=n)):
            model = torch.compile(call, fullgraph=True, backend="aot_eager")
            assert [model(ones(), by).max() for by in (0.5, 0.25, 3)] == [0.5, 0.75, -2]


def test_a_compiled_function_may_write_to_its_arguments(tmp_path):
    inputs = {"x": {"is": "float32 rows 256", "in_place": True}}
    bump = define("bump", inputs, {"y": "float32 rows 256"}, "def run(x): return -x.add_(1)")
    won_by(tmp_path, bump, "def run(x): return -x.add_(10)")
    won_by(tmp_path, DOUBLE, times_source(3))
    in_place = fibench.apply("bump")(lambda x: -x.add_(1))
    into = fibench.apply("double")(lambda x, y: y.copy_(x * 2))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def model(x, y):
        into(in_place(x), y)

    x, y = ones(), ones()
    with fibench.enable_apply(tmp_path):
        model(x, y)
    assert [x.max(), y.max()] == [11, -33]


def test_solutions_of_one_name_for_two_definitions_are_kept_apart(tmp_path):
    won_by(tmp_path, DOUBLE, "def run(x):\n    raise ValueError")
    won_by(tmp_path, SCALE, PACKED)
    with fibench.enable_apply(tmp_path):
        assert [double(ones()).max(), scale(ones(), torch.ones(256)).max()] == [2, 3]


@pytest.mark.gpu
def test_a_graph_holds_a_solution_only_if_replays_cannot_go_stale(tmp_path):
    won_by(tmp_path, DOUBLE, times_source(3), device="cuda")
    won_by(tmp_path, SCALE, PACKED, device="cuda")
    x, w, graph = ones(device="cuda"), torch.ones(256, device="cuda"), torch.cuda.CUDAGraph()
    with fibench.enable_apply(tmp_path):
        assert [double(x).max(), scale(x, w).max()] == [3, 3]
        with torch.cuda.graph(graph), torch.inference_mode():
            outputs = [double(x), scale(x, w), double(x[:7])]
        assert double(x[:7]).max() == 3
    x.fill_(10)
    w.fill_(5)
    graph.replay()
    assert [y.max() for y in outputs] == [30, 50, 20]


@pytest.mark.gpu
def test_a_solution_on_a_stream_of_its_own_is_waited_for(tmp_path):
    source = """
    side = torch.cuda.Stream()

    def late(x):
        y = torch.zeros_like(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            return torch.mul(x, 3, out=y)

    class Late(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: late(x))

    def run(x):
        return Late.apply(x)
    """
    eager = times(0.1, kernel_ms_status="fallback_eager:WorkOutsideGraph")
    performance = eager | {"backward": eager}
    won_by(tmp_path, DOUBLE, source, device="cuda", backward=True, performance=performance)
    x = ones(device="cuda", requires_grad=True)
    with fibench.enable_apply(tmp_path):
        assert factor(device="cuda") == 3
        double(x * 1).backward(ones(device="cuda"))
    assert x.grad.min() == 3


@pytest.mark.gpu
def test_a_cuda_solution_is_built_and_captured(tmp_path):
    solution = cuda(FFI_CUDA.replace("STREAM", FFI_STREAM), "ffi")
    x, graph = torch.nn.Parameter(ones(device="cuda")), torch.cuda.CUDAGraph()
    with fibench.enable_apply(won_by(tmp_path, DOUBLE, solution, device="cuda")), torch.no_grad():
        twice = fibench.apply("double")(torch.zeros_like)
        assert twice(x).min() == 2
        with torch.cuda.graph(graph):
            y = twice(x)
        x.fill_(5)
    graph.replay()
    assert y.min() == 10


@pytest.mark.gpu
def test_the_compilers_own_graphs(tmp_path):
    won_by(tmp_path, DOUBLE, times_source(3), device="cuda")
    won_by(tmp_path, SCALE, PACKED, device="cuda")
    model = torch.compile(lambda x, w: scale(double(x + 1), w) + 1, mode="reduce-overhead")
    w = torch.ones(256, device="cuda")
    with fibench.enable_apply(tmp_path), torch.no_grad():
        results = [model(ones(device="cuda"), w.fill_(n)).max().item() for n in range(5)]
    assert results == [18 * n + 1 for n in range(5)]


@pytest.mark.gpu
def test_a_bundled_triton_kernel_is_evaluated_applied_and_replayed(tmp_path):
    name = fibench.catalog.define(tmp_path, "rmsnorm").name
    assert fibench.evaluate(name, [f"triton_{name}"], ["batch_size=16"], dataset=tmp_path).passed
    x = torch.randn(16, 4096, dtype=torch.bfloat16, device="cuda")
    w, graph = torch.nn.Parameter(x[0].clone()), torch.cuda.CUDAGraph()
    norm = fibench.apply(name)(lambda x, w: torch.zeros_like(x))
    with fibench.enable_apply(tmp_path), torch.no_grad():
        norm(x, w)
        with torch.cuda.graph(graph):
            y = norm(x, w)
        x.normal_()
        graph.replay()
        compiled = torch.compile(lambda x, w: norm(x, w) * 1, fullgraph=True)(x, w)
        expected = torch.nn.functional.rms_norm(x, [4096], w, 1e-5)
    torch.testing.assert_close([y, compiled], [expected] * 2)


def test_the_environment_enables_both_for_an_unedited_program(tmp_path):
    won_by(tmp_path, DOUBLE, times_source(3))
    (tmp_path / "program.py").write_text(
        "import multiprocessing, sys, torch\n"
        "def work(rows): torch.nn.Linear(8, 4, bias=False)(torch.ones(rows, 8))\n"
        "if __name__ == '__main__':\n"
        "    work(int(sys.argv[1]))\n"
        "    child = multiprocessing.get_context('spawn').Process(target=work, args=(6,))\n"
        "    child.start(), child.join()\n"
        "    import fibench\n"
        "    print(fibench.apply('double')(lambda x: x)(torch.ones(16, 256)).max().item())\n"
    )
    switches = {"FIB_ENABLE_APPLY": "1", "FIB_ENABLE_TRACING": "1", "FIB_DATASET_PATH": tmp_path}
    switches["FIB_CACHE_PATH"] = tmp_path / "builds"
    command = [sys.executable, "-m", "fibench.runtime", tmp_path / "program.py", "5"]
    assert subprocess.check_output(command, env=os.environ | switches, cwd=ROOT) == b"3.0\n"
    workloads = fibench.Dataset(tmp_path).workloads("gemm_n4_k8_float32")
    assert sorted(case.axes["M"] for case in workloads) == [5, 6]
    assert [*tmp_path.glob("builds/applied/*/sources/main.py")]
