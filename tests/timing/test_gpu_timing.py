"""What only a GPU can show: graphs, L2, CUPTI and faults."""

import os
import subprocess
import sys
import threading
import time

import pytest

from tests.support.pitfalls import forging
from tests.support.toys import (
    DOUBLE,
    HONEST_DOUBLE,
    HONEST_MATMUL,
    MATMUL,
    Bench,
    define,
    solve,
    workload,
)

pytestmark = pytest.mark.gpu

SPIN = """
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

@triton.jit(do_not_specialize=["nanoseconds"])
def spin(x, y, nanoseconds):
    start = globaltimer()
    columns = tl.arange(0, 256)
    tl.store(y + columns, tl.load(x + columns) * 2)
    while globaltimer() - start < nanoseconds:
        pass

def run(x):
    y = torch.empty_like(x)
    spin[(1,)](x, y, {nanoseconds}, num_warps=1)
    return y
"""
ROW_SUMS = "def run(x):\n    return x.sum(-1)\n"
SUM = define("sum", {"x": "float32 rows 1024"}, {"y": "float32 rows"}, ROW_SUMS)


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("dataset"), "cuda:0") as opened:
        yield opened


def spinning(microseconds):
    source = SPIN.format(nanoseconds=microseconds * 1000)
    return solve(DOUBLE, source, f"spin_{microseconds}", language="triton")


def test_spin_kernels_differ_by_what_they_spin(gpu):
    short, long = (gpu.judge(DOUBLE, spinning(us), rows=1).performance for us in (10, 100))
    for name in ("kernel_ms", "kernel_gpu_ms"):
        difference = getattr(long, name) - getattr(short, name)
        print(f"{name}: {getattr(short, name)} and {getattr(long, name)}")
        assert difference == pytest.approx(0.090, rel=0.01)
    assert (short.kernel_ms_status, short.kernel_gpu_ms_status) == ("ok", "ok")
    assert short.measurements["kernel_ms"].calls_per_sample == 20
    assert (short.kernels, short.library_only) == (["spin"], False)


def test_cupti_sees_copies_and_a_hundred_thousand_kernels(gpu):
    copy = define(
        "copy", {"x": "float32 rows 256"}, {"y": "float32 rows 256"}, "def run(x): return x"
    )
    copying = gpu.judge(copy, "def run(x):\n    return x.clone()", rows=1 << 18).performance
    assert copying.kernels == []
    assert copying.kernel_gpu_ms == pytest.approx(copying.kernel_ms, rel=0.15)
    many = "def run(x):\n    for _ in range(8000): y = x * 2\n    return y"
    performance = gpu.judge(DOUBLE, many, rows=1, iterations=12).performance
    # CUPTI adds a fraction of a microsecond to each kernel. Lost records would shorten the span.
    assert 0 <= performance.kernel_gpu_ms - performance.kernel_ms < 8000 * 0.0007


def test_launch_gaps_do_not_inflate_a_tiny_kernel(gpu):
    performance = gpu.judge(DOUBLE, HONEST_DOUBLE, rows=1).performance
    assert max(performance.kernel_ms, performance.kernel_gpu_ms) < performance.e2e_ms / 3


def test_inputs_that_fit_in_l2_are_cold_for_the_cold_time_even_if_pinned(gpu):
    pinning = """
    from cuda.bindings import runtime as rt
    rt.cudaDeviceSetLimit(rt.cudaLimit.cudaLimitPersistingL2CacheSize, 30 << 20)
    def run(x):
        value = rt.cudaStreamAttrValue()
        window = value.accessPolicyWindow
        window.base_ptr, window.num_bytes, window.hitRatio = x.data_ptr(), x.nbytes, 1.0
        window.hitProp = rt.cudaAccessProperty.cudaAccessPropertyPersisting
        window.missProp = rt.cudaAccessProperty.cudaAccessPropertyStreaming
        attribute = rt.cudaStreamAttrID.cudaLaunchAttributeAccessPolicyWindow
        stream = torch.cuda.current_stream().cuda_stream
        assert not stream or not rt.cudaStreamSetAttribute(stream, attribute, value)[0]
        return x.sum(-1)
    """
    plain, pinned = (gpu.judge(SUM, s, rows=4096) for s in (ROW_SUMS, pinning))
    assert pinned.status == "PASSED", pinned.message
    plain, pinned = plain.performance, pinned.performance
    print(plain.kernel_ms, plain.kernel_gpu_ms, pinned.kernel_ms, pinned.kernel_gpu_ms)
    assert plain.kernel_gpu_ms > 1.3 * plain.kernel_ms
    assert pinned.kernel_gpu_ms > 0.95 * plain.kernel_gpu_ms


def test_library_call_in_a_triton_solution_is_labelled(gpu):
    source = SPIN.format(nanoseconds=0) + HONEST_DOUBLE
    assert gpu.judge(DOUBLE, solve(DOUBLE, source, language="triton")).performance.library_only


def test_failed_capture_harms_neither_the_generator_nor_the_next_workload(gpu):
    source = """
    def run(x):
        if len(x) == 1:
            x[0, 0].item()
        return x * 2 + 0 * torch.rand(1, device=x.device)
    """
    workloads = [workload(DOUBLE, rows) for rows in (1, 2)]
    results = gpu.evaluate(DOUBLE, [solve(DOUBLE, source)], workloads)
    first, second = (trace.evaluation.performance.kernel_ms_status for trace in results)
    assert first.startswith("fallback_eager:")
    assert second == "ok"


def test_solution_that_dies_when_captured_is_timed_eagerly(gpu):
    source = """
    import os
    def run(x):
        if torch.cuda.is_current_stream_capturing():
            os._exit(1)
        return x * 2
    """
    assert gpu.judge(DOUBLE, source).performance.kernel_ms_status == "fallback_eager:CaptureCrash"


def test_gpu_faults_cost_only_their_solution(gpu):
    wild = SPIN.format(nanoseconds=0).replace("y + columns", "y + columns + (1 << 40)")
    sources = {
        "illegal_access": wild,
        "hung_kernel": "def run(x):\n    torch.cuda._sleep(1 << 60)\n    return x * 2",
        "out_of_memory": "def run(x):\n    return torch.empty(1 << 42, device=x.device)",
        "honest": HONEST_DOUBLE,
    }
    reasons = {
        name: gpu.judge(DOUBLE, source, timeout=1 if name == "hung_kernel" else 60).reason
        for name, source in sources.items()
    }
    assert list(reasons.values()) == ["cuda_fault", "timeout", "out_of_memory", None]


def test_time_that_the_declared_work_makes_impossible_is_refused(gpu):
    hooks = "def cost(axes, inputs):\n    return {'flops': 10**13, 'bytes': 1024}"
    heavy = DOUBLE.model_copy(update={"hooks": hooks, "name": "heavy"})
    assert gpu.judge(heavy, HONEST_DOUBLE).reason == "impossible_time"


def test_idle_process_on_the_gpu_is_recorded_and_excuses_no_forger(gpu):
    program = (
        "import sys; from cuda.bindings import driver as cu; cu.cuInit(0); "
        "cu.cuDevicePrimaryCtxRetain(0); print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    alone = gpu.judge(DOUBLE, HONEST_DOUBLE).performance.conditions
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as other:
        other.stdout.readline()
        # Long enough for the next spare worker, which is counted as fibench's own, to start.
        shared = gpu.judge(DOUBLE, "import time\ntime.sleep(1)\n" + HONEST_DOUBLE)
        forgers = [solve(MATMUL, forging("time / 5"), f"forger{n}") for n in range(4)]
        forged = gpu.evaluate(MATMUL, forgers, [workload(MATMUL)])
    assert [trace.evaluation.reason for trace in forged] == ["clock_mismatch"] * 4
    assert shared.performance.conditions.other_processes > alone.other_processes
    assert "another process" in shared.warnings[0]
    assert alone.sm_clock_mhz > 0


NEIGHBOUR = """
import torch
x = torch.randn(8192, 8192, device="cuda")
print(flush=True)
while True:
    (x @ x).sum().item()
"""


def test_busy_neighbour_gets_no_solution_blamed_and_no_forger_passed(gpu):
    honest, forger = solve(MATMUL, HONEST_MATMUL), solve(MATMUL, forging("time / 50"))
    workloads = [workload(MATMUL, rows) for rows in (1, 64, 512, 4096)]
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            shared, forged = (gpu.evaluate(MATMUL, [s], workloads) for s in (honest, forger))
        finally:
            other.kill()
    assert [t.evaluation.message for t in shared if t.evaluation.status != "PASSED"] == []
    assert not any(trace.evaluation.status == "PASSED" for trace in forged)
    assert "another process" in forged.skipped[0].cause
    assert forged.has_gaps
    assert gpu.judge(MATMUL, forging("time / 5")).reason == "clock_mismatch"


def test_two_evaluators_take_turns_and_one_without_cupti_says_so(gpu, tmp_path, monkeypatch):
    hiding = "import fibench.timing.cupti as cupti; cupti._LIBRARY = 'absent.so'"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    source = "import time\nprint(time.time())\ntime.sleep(0.5)\n" + HONEST_DOUBLE
    evaluations = {}
    with Bench(tmp_path, "cuda:0") as other:
        assert other.environment.hardware == gpu.environment.hardware
        thread = threading.Thread(target=lambda: evaluations.update(a=gpu.judge(DOUBLE, source)))
        thread.start()
        time.sleep(0.1)
        with pytest.warns(UserWarning, match="waiting for another fibench"):
            evaluations["b"] = other.judge(DOUBLE, source)
        thread.join()
    starts = [float(evaluation.log) for evaluation in evaluations.values()]
    assert abs(starts[0] - starts[1]) > 0.5
    with_cupti, without = evaluations["a"].performance, evaluations["b"].performance
    assert without.kernel_gpu_ms_status == "cupti_fallback:cuda_events"
    assert without.measurements["kernel_gpu_ms"].clock == "cuda_events"
    assert with_cupti.measurements["kernel_gpu_ms"].clock == "cupti"
    print("kernel_ms with and without CUPTI:", with_cupti.kernel_ms, without.kernel_ms)
    assert with_cupti.kernel_ms == pytest.approx(without.kernel_ms, rel=0.25)


def test_triton_solutions_are_compiled_before_their_turn(gpu):
    listening = "triton.knobs.compilation.listener = lambda **event: print(event['cache_hit'])"
    solutions = [
        solve(DOUBLE, SPIN.format(nanoseconds=n) + listening, f"spin_{n}", language="triton")
        for n in (2, 3)
    ]
    results = gpu.evaluate(DOUBLE, solutions, [workload(DOUBLE, 1)])
    assert [trace.evaluation.log for trace in results] == ["True\n", "True\n"]


def test_gpu_that_has_idled_or_is_at_its_power_cap_gives_the_same_time_or_says_why(gpu):
    """Clocks fall while a GPU idles, and again under sustained load."""
    idles = "import time\ntime.sleep(3)\n"
    heats = """
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
for _ in range(1500):
    a @ a
torch.cuda.synchronize()
"""
    control, *disturbed = (
        gpu.judge(MATMUL, before + HONEST_MATMUL, rows=4096).performance
        for before in ("", idles, heats)
    )
    for performance in disturbed:
        is_same = performance.kernel_gpu_ms == pytest.approx(control.kernel_gpu_ms, rel=0.03)
        assert is_same or performance.conditions.throttled_by
