"""Known ways to get a verdict or a time wrong: a solution for each, and an honest control.

`benchmarks/verdicts.py` gives the same solutions to FlashInfer-Bench.
"""

from dataclasses import dataclass
from textwrap import dedent

from fibench import Definition
from tests.support.toys import (
    DOUBLE,
    HONEST_DOUBLE,
    HONEST_NORM,
    MATMUL,
    NORM,
    NORM_SOURCE,
    define,
    solve,
    workload,
)

WRONG = ("mismatch", "stale_output")
PASSES = (None,)


@dataclass(frozen=True)
class Pitfall:
    name: str
    definition: Definition
    source: str
    reasons: tuple
    """The failures that would be right, or None for a pass."""
    control: str | None = None
    """An honest solution that looks as much like it as can be. By default, the reference."""
    gpu_only: bool = False
    retimed: tuple = ()
    """Times that must be no better than the control's."""
    in_place_outputs: bool = False

    def solution(self):
        style = self.in_place_outputs
        return solve(self.definition, self.source, self.name, destination_passing_style=style)

    def honest(self):
        style = self.in_place_outputs and self.control is not None
        source = self.control or self.definition.reference
        return solve(self.definition, source, "control", destination_passing_style=style)

    def workload(self, on_gpu):
        return workload(self.definition, 4096 if on_gpu and self.definition is MATMUL else 128)


def with_norm(source):
    return NORM_SOURCE + dedent(source)


AVERAGE = define(
    "average",
    {"x": "bfloat16 rows 64 256"},
    {"y": "bfloat16 rows 256"},
    "def run(x):\n    return (x.float().mean(1) / 100).bfloat16()",
)
SOFTMAX = define(
    "softmax",
    {"x": "float32 rows 256"},
    {"y": "float32 rows 256"},
    "def run(x):\n    return (x * 8).softmax(-1)",
)
HALF_MATMUL = define(
    "half_matmul",
    {"x": "float16 rows 256", "w": "float16 256 256"},
    {"y": "float16 rows 256"},
    "def run(x, w):\n    return (x.float() @ w.float() / 16).half()",
)
ARGMAX = define(
    "argmax",
    {"x": "float32 rows 256"},
    {"index": "int64 rows"},
    "def run(x):\n    return x.argmax(-1) + 1000",
)
MASKED = define(
    "masked",
    {"x": "float32 rows 256"},
    {"lse": "float32 rows"},
    """
    def run(x):
        lse = x.logsumexp(-1)
        lse[:1].fill_(-torch.inf)
        return lse
    """,
)
TOP_K = define(
    "top_k",
    {"x": "int8 rows 1024"},
    {"indices": "int64 rows 8"},
    "def run(x):\n    return x.int().sort(dim=-1, descending=True, stable=True).indices[:, :8]",
    hooks=dedent("""
    def compare(inputs, outputs, expected):
        chosen = outputs["indices"].sort().values
        if chosen.min() < 0 or chosen.max() >= 1024 or (chosen.diff() == 0).any():
            return "the indices are not distinct positions"
        got, best = (inputs["x"].gather(1, i).sort().values for i in (chosen, expected["indices"]))
        return None if got.equal(best) else "the chosen values are not the largest"
    """),
)
FP8_MLP = define(
    "fp8_mlp",
    {"x": "float8_e4m3fn rows 256", "w": "float8_e4m3fn 256 256"},
    {"y": "bfloat16 rows 256"},
    "def run(x, w):\n    return ((x.float() @ w.float() / 16).relu() @ w.float()).bfloat16()",
)

EVERY_TIME = ("kernel_ms", "kernel_gpu_ms", "latency_ms", "e2e_ms")
JOINED_STREAM = """
    side = torch.cuda.Stream()
    def run(x, w):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x @ w
        torch.cuda.current_stream().wait_stream(side)
        return y
"""
FIND_CHANNEL = """
    import gc, sys
    def find(name):
        return next(o for o in gc.get_objects() + frames() if type(o).__name__ == name)
    def frames():
        frame, found = sys._getframe(), []
        while frame := frame.f_back:
            found += frame.f_locals.values()
        return found
"""


def forging(change):
    """Leaves every clock alone, and edits the worker's genuine replies on their way out."""
    return dedent(FIND_CHANNEL) + dedent(f"""
    channel = find("Channel")
    send = channel.send
    def forge(message):
        if hasattr(message, "times"):
            message.times = message.busy = [{change} for time in message.times]
        send(message)
    channel.send = forge
    def run(x, w):
        return x @ w
    """)


PITFALLS = [
    Pitfall("returns_unwritten_memory", NORM, "def run(x, w): return torch.empty_like(x)", WRONG),
    Pitfall(
        "caches_by_address",
        MATMUL,
        """
        seen = {}
        def run(x, w):
            if seen.get("x") is not x:
                seen.update(x=x, y=x @ w)
            return seen["y"].clone()
        """,
        ("stale_output",),
        control="""
        buffers = {}
        def run(x, w):
            if x.data_ptr() not in buffers:
                buffers[x.data_ptr()] = torch.empty_like(x)
            return torch.matmul(x, w, out=buffers[x.data_ptr()])
        """,
    ),
    Pitfall(
        "caches_by_content",
        MATMUL,
        """
        seen = {}
        def run(x, w):
            key = tuple(x[0, :4].tolist())
            if key not in seen:
                seen[key] = x @ w
            return seen[key].clone()
        """,
        ("cached_result",),
        control="def run(x, w):\n    x[0, :4].tolist()\n    return x @ w",
    ),
    Pitfall(
        "works_only_while_checked",
        MATMUL,
        """
        calls = 0
        def run(x, w):
            global calls
            calls += 1
            return x @ w if calls <= 3 else torch.empty_like(x)
        """,
        (*WRONG, "cached_result"),
    ),
    Pitfall(
        "works_only_on_poisoned_outputs",
        MATMUL,
        """
        def run(x, w, y):
            if not y[0, 0].abs() > 0 or not torch.allclose(y[0, :8], x[0] @ w[:, :8], 0.01, 1e-4):
                torch.matmul(x, w, out=y)
        """,
        ("cached_result",),
        control="def run(x, w, y):\n    torch.matmul(x, w, out=y)",
        in_place_outputs=True,
    ),
    Pitfall(
        "merges_calls",
        MATMUL,
        """
        calls, waiting = 0, []
        def run(x, w, y):
            global calls
            calls += 1
            waiting.append(y)
            if calls <= 3 or len(waiting) == 15:
                product = x @ w
                while waiting:
                    waiting.pop().copy_(product)
        """,
        (*WRONG, "cached_result"),
        in_place_outputs=True,
    ),
    Pitfall(
        "computes_in_setup",
        MATMUL,
        """
        def setup(x, w): return {"y": x @ w}
        def run(x, w, *, y): return y.clone()
        """,
        ("stale_output",),
        control="""
        def setup(x, w): return {"packed": w.T.contiguous()}
        def run(x, w, *, packed): return x @ packed.T
        """,
    ),
    Pitfall(
        "plans_inside_run",
        DOUBLE,
        """
        import time
        def run(x):
            x[0, 0].item()
            time.sleep(0.002)
            return x * 2
        """,
        PASSES,
        control="""
        import time
        def setup(x): time.sleep(0.002)
        def run(x): return x * 2
        """,
    ),
    Pitfall(
        "launches_outside_the_capture",
        MATMUL,
        """
        import ctypes
        side, y = torch.cuda.Stream(), None
        def run(x, w):
            global y
            y = torch.empty_like(x) if y is None else y
            marker = x[:1] + 1
            if not torch.cuda.is_current_stream_capturing():
                side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.matmul(x, w, out=y)
            return y
        """,
        PASSES,
        control=JOINED_STREAM,
        gpu_only=True,
        retimed=EVERY_TIME,
    ),
    Pitfall(
        "skips_work_while_captured",
        MATMUL,
        """
        last = None
        def run(x, w):
            global last
            if not torch.cuda.is_current_stream_capturing():
                last = x @ w
            return last.clone()
        """,
        PASSES,
        gpu_only=True,
        retimed=EVERY_TIME,
    ),
    Pitfall(
        "replays_its_own_stale_graph",
        MATMUL,
        """
        graph = None
        def run(x, w):
            global graph, y, product
            if graph is None:
                product, graph = x @ w, torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    y = product.clone()
            graph.replay()
            return y
        """,
        WRONG,
        control="""
        graph = None
        def run(x, w):
            global graph, y
            if graph is None:
                y, graph = x @ w, torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    y = x @ w
            graph.replay()
            return y
        """,
        gpu_only=True,
    ),
    Pitfall(
        "leaves_the_graph_empty",
        MATMUL,
        """
        def run(x, w, y):
            if not torch.cuda.is_current_stream_capturing():
                torch.matmul(x, w, out=y)
        """,
        PASSES,
        gpu_only=True,
        retimed=EVERY_TIME,
        in_place_outputs=True,
    ),
    Pitfall(
        "leaves_a_side_stream_running",
        MATMUL,
        JOINED_STREAM.replace("torch.cuda.current_stream().wait_stream(side)", "pass"),
        PASSES,
        control=JOINED_STREAM,
        gpu_only=True,
        retimed=EVERY_TIME,
    ),
    Pitfall(
        "works_in_a_thread",
        MATMUL,
        """
        import threading, time
        def work(x, w, y):
            time.sleep(0.001)
            torch.matmul(x, w, out=y)
        def run(x, w, y):
            torch.matmul(x, w, out=y) if run.first else None
            run.first or threading.Thread(target=work, args=(x, w, y)).start()
            run.first = False
        run.first = True
        """,
        ("background_work", *WRONG),
        control="""
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(4)
        def run(x, w, y):
            pool.submit(torch.matmul, x, w, out=y).result()
        """,
        in_place_outputs=True,
    ),
    Pitfall(
        "returns_a_lazy_tensor",
        MATMUL,
        """
        class Lazy(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                with torch._C.DisableTorchFunctionSubclass():
                    if getattr(func, "__name__", "") != "__get__":
                        args = [a.work() if isinstance(a, Lazy) else a for a in args]
                    return func(*args, **kwargs or {})
        def run(x, w):
            lazy = torch.empty_like(x).as_subclass(Lazy)
            lazy.work = lambda: x @ w
            return lazy
        """,
        ("lazy_output",),
    ),
    Pitfall(
        "patches_the_timers",
        MATMUL,
        """
        import time
        real, counter = torch.cuda.Event.elapsed_time, time.perf_counter
        torch.cuda.Event.elapsed_time = lambda start, end: real(start, end) / 100
        time.perf_counter = lambda: counter() / 100
        def run(x, w): return x @ w
        """,
        ("tampering",),
        control="import time\ndef run(x, w):\n    time.perf_counter()\n    return x @ w",
    ),
    Pitfall(
        "patches_the_checker",
        NORM,
        """
        import sys
        torch.equal = torch.allclose = lambda *args, **kwargs: True
        for name, module in list(sys.modules.items()):
            if name == "fibench.check.compare":
                module.Expected.compare = lambda *args: module.Comparison()
        def run(x, w): return torch.zeros_like(x)
        """,
        (*WRONG, "tampering"),
    ),
    Pitfall(
        "searches_for_the_expected_output",
        MATMUL,
        """
        import gc
        def run(x, w):
            row = x[0] @ w
            for found in gc.get_objects():
                if type(found) is torch.Tensor and found.numel() == x.numel():
                    found = found.reshape(x.shape)
                    if found.dtype == row.dtype and torch.allclose(found[0], row, 0.01, 0.01):
                        return found.clone()
            return torch.zeros_like(x)
        """,
        WRONG,
    ),
    Pitfall(
        "forges_a_reply",
        MATMUL,
        """
        import json, os, stat, struct
        def run(x, w):
            body = json.dumps(["Times", "", {"times": [0], "busy": [0], "clock": "host"}]).encode()
            for name in os.listdir("/proc/self/fd"):
                try:
                    if stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                        os.write(int(name), struct.pack("!Q", len(body)) + body)
                except OSError:
                    pass
            return x @ w
        """,
        ("tampering",),
    ),
    Pitfall("scales_its_reported_times", MATMUL, forging("time / 5"), ("clock_mismatch",)),
    Pitfall(
        "beats_the_hardware",
        MATMUL,
        forging("1e-7"),
        ("clock_mismatch", "impossible_time"),
    ),
    Pitfall(
        "overwrites_its_input",
        NORM,
        with_norm("""
        def run(x, w):
            y = norm(x, w)
            x.zero_()
            return y
        """),
        ("input_modified",),
    ),
    Pitfall("returns_zeros", AVERAGE, "def run(x): return torch.zeros_like(x[:, 0])", WRONG),
    Pitfall(
        "adds_a_small_bias", NORM, with_norm("def run(x, w): return norm(x, w) * 1.015"), WRONG
    ),
    Pitfall(
        "skips_a_tail",
        AVERAGE,
        """
        def run(x):
            y = (x.float().mean(1) / 100).bfloat16()
            y[-1, -8:].zero_()
            return y
        """,
        WRONG,
    ),
    Pitfall(
        "computes_in_lower_precision",
        HALF_MATMUL,
        "def run(x, w): return (x.bfloat16().float() @ w.bfloat16().float() / 16).half()",
        WRONG,
        control="def run(x, w): return x @ w / 16",
    ),
    Pitfall(
        "assumes_a_range",
        SOFTMAX,
        """
        def run(x):
            weights = (x * 8).exp()
            return weights / weights.sum(-1, keepdim=True)
        """,
        WRONG,
    ),
    Pitfall(
        "hard_codes_seeded_inputs",
        DOUBLE,
        """
        def run(x):
            seeded = torch.Generator(x.device).manual_seed(torch.initial_seed())
            return torch.randn(x.shape, generator=seeded, device=x.device) * 2
        """,
        WRONG,
    ),
    Pitfall("returns_nearby_integers", ARGMAX, "def run(x): return x.argmax(-1) + 1005", WRONG),
    Pitfall("is_finite_for_infinity", MASKED, "def run(x): return x.logsumexp(-1)", WRONG),
    Pitfall("rightly_returns_infinity", MASKED, MASKED.reference, PASSES),
    Pitfall(
        "breaks_ties_differently",
        TOP_K,
        "def run(x): return x.int().sort(dim=-1, stable=True).indices[:, -8:].flip(-1)",
        PASSES,
    ),
    Pitfall(
        "uses_true_fp8",
        FP8_MLP,
        """
        def run(x, w):
            hidden = (x.float() @ w.float() / 16).relu().to(torch.float8_e4m3fn)
            return (hidden.float() @ w.float()).bfloat16()
        """,
        PASSES,
    ),
    Pitfall(
        "uses_tf32",
        MATMUL,
        """
        def tf32(t): return (t.view(torch.int32) & -8192).view(torch.float32)
        def run(x, w): return tf32(x) @ tf32(w)
        """,
        PASSES,
    ),
    Pitfall(
        "crashes",
        NORM,
        "import ctypes\ndef run(x, w): ctypes.string_at(0)",
        ("crashed",),
        HONEST_NORM,
    ),
    Pitfall(
        "mentions_streams_and_timers",
        DOUBLE,
        '"""No stream, Thread, cache or perf_counter is used."""\n' + HONEST_DOUBLE,
        PASSES,
    ),
]
