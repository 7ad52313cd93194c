"""Each call is traced, and then its definition's own reference is applied in its place."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fibench
from fibench import Dataset
from fibench.catalog import define
from fibench.dataset.validation import validate
from fibench.runtime.adapters import patching
from tests.support import scripted_flashinfer
from tests.support.toys import solve, write_dataset
from tests.support.verdicts import record

COUNTED = """
plain = run

def run(*inputs):
    torch.applied += 1
    return plain(*inputs)
"""


@pytest.fixture
def round_trip(tmp_path, monkeypatch):
    """Checks that the solution runs and agrees with the library. Returns the definition's name."""
    monkeypatch.setattr(torch, "applied", 0, raising=False)

    def check(call, device="cpu", tolerance=1e-4):
        expected = call()
        with fibench.enable_tracing(tmp_path):
            torch.testing.assert_close(call(), expected)
        dataset = Dataset(tmp_path)
        assert not validate(dataset)
        (definition,) = dataset.definitions()
        counted = solve(definition, definition.reference + COUNTED, "counted")
        rival = solve(definition, definition.reference, "rival")
        for case in dataset.workloads(definition.name):
            record(dataset, definition, counted, case, 0.1, device)
            rival = rival.model_copy(update={"author": "baseline"})
            record(dataset, definition, rival, case, 0.2, device)
        with fibench.enable_apply(tmp_path):
            for _ in range(2):
                torch.testing.assert_close(call(), expected, atol=tolerance, rtol=tolerance)
            assert torch.applied == 2 * sum(dataset.calls().values()), fibench.explain()
        return definition.name

    return check


def test_linear(round_trip):
    layer, x = torch.nn.Linear(32, 24, bias=False), torch.randn(2, 5, 32)
    with torch.no_grad():
        name = round_trip(lambda: [layer(x), layer(x[0]), layer(x[:, -1:]), layer(x[0, 0])])
    assert name == "gemm_n24_k32_float32"


def test_rms_norm(round_trip):
    layer, x = torch.nn.RMSNorm(32, eps=1e-6), torch.randn(2, 5, 32) * 1e-3
    with torch.inference_mode():
        assert round_trip(lambda: layer(x)) == "rmsnorm_h32_eps1e-06_float32"


@pytest.mark.parametrize(
    ("queries", "kv_heads", "is_token_major", "scale", "name"),
    [
        (9, 6, True, None, "causal_attention_d16"),
        (9, 6, True, 0.1, "gqa_ragged_prefill_causal_h6_kv6_d16"),
        (9, 2, True, None, "gqa_ragged_prefill_causal_h6_kv2_d16"),
        (9, 2, False, None, "gqa_ragged_prefill_causal_h3_kv1_d16"),
        (1, 2, False, None, "gqa_ragged_prefill_causal_h3_kv1_d16"),
    ],
)
def test_attention(round_trip, queries, kv_heads, is_token_major, scale, name):
    q = torch.randn(2, queries, 6, 16).transpose(1, 2)
    k, v = torch.randn(2, 2, 9, kv_heads, 16).transpose(2, 3)
    k, v = (k, v) if is_token_major else (k.contiguous(), v.contiguous())
    options = {"is_causal": queries > 1, "scale": scale, "enable_gqa": True}

    def attend():
        return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).view(-1, 96)

    assert round_trip(attend) == f"{name}_float32"


def test_calls_that_no_family_computes_are_left_alone(tmp_path, caplog):
    originals = (F.linear, F.rms_norm, F.scaled_dot_product_attention)
    x, q = torch.randn(4, 4), torch.randn(1, 2, 4, 8)
    with fibench.enable_tracing(tmp_path), fibench.enable_apply(tmp_path):
        F.linear(x, x, x[0])
        F.linear(x.double(), x.double())
        F.linear(x.to("meta"), x.to("meta"))
        F.rms_norm(x, [4, 4], x, 1e-6)
        F.scaled_dot_product_attention(q, q, q)
        F.scaled_dot_product_attention(q[:, :, :1], q, q, is_causal=True)
        F.scaled_dot_product_attention(q, q, q, dropout_p=0.5, is_causal=True)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            F.linear(x, x[:, :3])
        assert "bias" in fibench.explain(F.linear, x, x, x[0]).reason
        assert "tracing creates it" in fibench.explain(F.linear, x, x).reason
    with fibench.enable_tracing(tmp_path, adapters=False):
        F.linear(x, x)
    with fibench.enable_tracing(tmp_path, fibench.TracingConfig(create_definitions=False)):
        F.linear(x, x)
    assert (Dataset(tmp_path).definitions(), caplog.text) == ([], "")
    assert originals == (F.linear, F.rms_norm, F.scaled_dot_product_attention)


def test_a_matrix_that_grows_files_only_so_many_definitions(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("fibench.runtime.definitions.MAX_ADAPTED", 3)
    with fibench.enable_tracing(tmp_path):
        for rows in (*range(1, 9), 1):
            F.linear(torch.ones(rows, 8), torch.ones(rows, 8))
    assert sorted(Dataset(tmp_path).calls().values()) == [1, 1, 2]
    assert "no more than 3 definitions" in caplog.text


def test_a_filed_definition_is_used_only_if_it_computes_the_same(tmp_path):
    public = define(tmp_path, "rmsnorm", {"hidden_size": 8})
    source = "def run(x, w):\n    return x * (x.square().mean(-1, True) + 1e-5).rsqrt() * w\n"
    write_dataset(tmp_path, public.model_validate(public.to_dict() | {"reference": source}))
    define(tmp_path, "rmsnorm", {"hidden_size": 8, "eps": 1e-3}, name="mine")
    x = torch.ones(3, 8, dtype=torch.bfloat16)
    with fibench.enable_tracing(tmp_path):
        for eps in (1e-5, 1e-3, 1e-6):
            F.rms_norm(x, [8], x[0], eps)
    names = {name for name, _ in Dataset(tmp_path).calls()}
    assert names == {"rmsnorm_h8", "mine", "rmsnorm_h8_eps1e-06"}


def test_the_library_keeps_a_call_that_its_own_solution_wins(tmp_path):
    definition, x = define(tmp_path, "gemm", {"N": 8, "K": 8}), torch.ones(7, 8).half()
    dataset = Dataset(tmp_path)
    (baseline,), case = dataset.solutions(), dataset.workloads(definition.name)[1]
    record(dataset, definition, baseline, case, 0.1)
    calls_it_back = solve(definition, "def run(A, B): return -torch.nn.functional.linear(A, B)")
    for ms, expected in ((0.099, 8), (0.05, -8)):
        record(dataset, definition, calls_it_back, case, ms)
        with fibench.enable_apply(tmp_path):
            assert [F.linear(x, torch.ones(8, 8).half()).max() for _ in range(2)] == [expected] * 2
            assert fibench.apply(definition.name, (x, x[:1].repeat(8, 1))).max() == -8


def test_a_solution_must_beat_the_library_and_not_just_the_reference(tmp_path):
    definition, x = define(tmp_path, "gemm", {"N": 8, "K": 8}), torch.ones(7, 8).half()
    dataset, w = Dataset(tmp_path), torch.ones(8, 8).half()
    next(tmp_path.glob("solutions/baseline/*/*/*.json")).unlink()
    case = dataset.workloads(definition.name)[1]
    record(dataset, definition, solve(definition, definition.reference), case, 0.1)
    with fibench.enable_apply(tmp_path), fibench.enable_tracing(tmp_path):
        assert "'baseline', which stands for it, has no" in fibench.explain(F.linear, x, w).reason
        F.linear(x, w)
    assert dataset.solution(f"torch_{definition.name}").author == "baseline"


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_the_rest_of_torch_still_knows_its_functions(tmp_path):
    original, seen = F.linear, []
    x, w = torch.randn(2, 8), torch.randn(8, 8)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.RMSNorm(8, 1e-5))

    def note(self, function, types, args=(), kwargs=None):
        seen.append(function is F.linear is original and function in table)

    Packed = type("Packed", (torch.Tensor,), {"__torch_function__": classmethod(note)})
    Mode = type("Mode", (torch.overrides.TorchFunctionMode,), {"__torch_function__": note})
    with fibench.enable_tracing(tmp_path):
        table = {F.linear}
        F.linear(x, weight=w.as_subclass(Packed))
        with Mode():
            F.linear(x, w)
        with torch.device("cpu"):
            F.linear(x, w)
    assert (seen, Dataset(tmp_path).calls().total()) == ([True, True], 1)
    with fibench.enable_apply(tmp_path):
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        for other in (compiled, torch.jit.script(model), torch.fx.symbolic_trace(model)):
            torch.testing.assert_close(other(x), model(x))
    assert F.linear is original


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(8, 8), (8, 2)])
def test_attention_on_a_gpu(round_trip, heads):
    q, k, v = (normal(2, 9, count, 64).transpose(1, 2) for count in (*heads, heads[1]))
    options = {"is_causal": True, "enable_gqa": True}
    assert round_trip(lambda: F.scaled_dot_product_attention(q, k, v, **options), "cuda", 0.03)


def test_explain_gives_a_reason_for_any_call_that_is_declined(tmp_path):
    x = torch.ones(4, 4)
    define(tmp_path, "gemm", {"N": 4, "K": 4})
    with fibench.enable_apply(tmp_path):
        for function, arguments, keywords in (
            (F.linear, (x,), {}),
            (F.linear, (x, x), {"out": x}),
            (F.linear, (x, None), {}),
            (F.rms_norm, (x, 4, x[0], 1e-6), {}),
            (F.scaled_dot_product_attention, (x[0], x[0], x[0]), {}),
            ("gemm_n4_k4", ([], {}), {}),
        ):
            explanation = fibench.explain(function, *arguments, **keywords)
            assert explanation.reason
            assert not explanation.solution


@pytest.fixture
def scripted(monkeypatch):
    """Imports a stand-in for FlashInfer, and forgets the modules that were bound to it."""

    def install(*, is_grouped):
        for name, module in scripted_flashinfer.modules(is_grouped=is_grouped).items():
            monkeypatch.setitem(sys.modules, name, module)
        return sys.modules["flashinfer"]

    yield install
    sys.modules.pop("fibench.runtime.adapters.flashinfer", None)
    patching._wrapper.cache_clear()


def latent_inputs():
    sizes = {
        "q_nope": (2, 4, 32),
        "q_pe": (2, 4, 8),
        "ckv_cache": (9, 1, 32),
        "kpe_cache": (9, 1, 8),
    }
    inputs = {name: torch.randn(size).bfloat16() for name, size in sizes.items()}
    tables = {"kv_indptr": [0, 2, 5], "kv_indices": [4, 1, 7, 2, 0]}
    return inputs | {name: torch.tensor(t).int() for name, t in tables.items()} | {"sm_scale": 0.2}


def latent_baseline(root):
    constants = {"num_qo_heads": 4, "head_dim_ckv": 32, "head_dim_kpe": 8, "page_size": 1}
    definition, scope = define(root, "mla_paged_decode", constants), {}
    exec(Dataset(root).solution(f"flashinfer_{definition.name}").entry_source.content, scope)
    scope["WORKSPACE_BYTES"] = 1
    return definition, scope


@pytest.mark.parametrize("is_grouped", [False, True])
def test_the_mla_baseline_and_adapter_take_each_flashinfer(
    round_trip, scripted, tmp_path_factory, is_grouped
):
    scripted(is_grouped=is_grouped)
    (definition, baseline), inputs = (
        latent_baseline(tmp_path_factory.mktemp("own")),
        latent_inputs(),
    )

    def step():
        return baseline["run"](**inputs, **baseline["setup"](**inputs))

    assert round_trip(step, tolerance=0.02) == definition.name


def test_mla_takes_packed_and_redundant_tensors(round_trip, scripted, tmp_path_factory):
    scripted(is_grouped=True)
    (_, baseline), inputs = latent_baseline(tmp_path_factory.mktemp("own")), latent_inputs()
    q, cache = (inputs["q_nope"], inputs["q_pe"]), (inputs["ckv_cache"], inputs["kpe_cache"])
    packed = torch.cat(q, -1)

    def step():
        wrapper = baseline["setup"](**inputs)["plan"]
        forms = (packed, (packed, q), (q, packed))
        return [wrapper.run(query=form, kv_cache=cache, return_lse=True) for form in forms]

    assert round_trip(step, tolerance=0.02)


def test_explain_says_why_a_newer_flashinfers_call_is_declined(scripted, tmp_path):
    library = scripted(is_grouped=True)
    (_, baseline), inputs = latent_baseline(tmp_path), latent_inputs()
    q, cache = (inputs["q_nope"], inputs["q_pe"]), (inputs["ckv_cache"], inputs["kpe_cache"])

    def reason(function, *arguments, **keywords):
        return fibench.explain(function, *arguments, **keywords).reason

    with fibench.enable_apply(tmp_path):
        wrapper = baseline["setup"](**inputs)["plan"]
        assert "not contiguous" in reason(wrapper.run, query=q, kv_cache=torch.cat(cache, -1))
        assert "its sinks" in reason(wrapper.run, query=q, kv_cache=cache, sinks=q[0])
        assert "in that way" in reason(wrapper.run, *q, query=q, kv_cache=cache)
        assert "does not take these" in reason(wrapper.run, *q, *cache, q[0])
        wrapper._input_contract.output_dtype = torch.float16
        assert "another dtype" in reason(wrapper.run, query=q, kv_cache=cache)
        decode = library.BatchDecodeWithPagedKVCacheWrapper()
        decode._q_len_per_req = 2
        assert "its q_len_per_req" in reason(decode.run_return_lse, q[0], cache)
        rows = q[0][0]
        assert "its backend" in reason(library.rmsnorm, rows, rows[0], backend="cute")
        assert reason(library.rmsnorm, rows, rows[0], backend="auto").endswith("tracing creates it")


@pytest.fixture
def flashinfer():
    return pytest.importorskip("flashinfer")


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def table(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def workspace():
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [1, 16])
def test_flashinfer_decode_follows_each_plan(round_trip, flashinfer, page_size):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace())
    q, cache = normal(2, 32, 128), tuple(normal(2, 9, page_size, 8, 128))

    def steps():
        results = []
        for indices in (table(4, 1, 7, 2, 0), table(8, 3, 5, 6, 1)):
            tables = (table(0, 2, 5), indices, table(page_size, 1))
            wrapper.plan(*tables, 32, 8, 128, page_size, q_data_type=q.dtype)
            results += [wrapper.run(q, cache, return_lse=True), wrapper.run(q, cache, out=q * 0)]
            # As a kernel would write it, moving no counter.
            indices.data.copy_(indices.flip(0))
            results.append(wrapper.run_return_lse(q, cache))
        return results

    assert round_trip(steps, "cuda", 0.03) == f"gqa_paged_decode_h32_kv8_d128_ps{page_size}"


@pytest.mark.gpu
def test_flashinfers_calls_are_evaluated_and_the_bundled_kernel_takes_them(flashinfer, tmp_path):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace())
    q, cache = normal(2, 32, 128), tuple(normal(2, 40_050, 1, 8, 128))
    indices, graph = table(*range(40_000)), torch.cuda.CUDAGraph()
    wrapper.plan(table(0, 7, 40_000), indices, table(1, 1), 32, 8, 128, 1, q_data_type=q.dtype)
    with fibench.enable_tracing(tmp_path):
        wrapper.run(q, cache)
    name = "gqa_paged_decode_h32_kv8_d128_ps1"
    assert fibench.evaluate(name, dataset=tmp_path).passed
    with fibench.enable_apply(tmp_path, fibench.ApplyConfig(baseline=f"torch_{name}")):
        results = [wrapper.run(q, cache)]
        indices.data.add_(50)
        results.append(wrapper.run(q, cache))
        with torch.cuda.graph(graph):
            results.append(wrapper.run(q, cache))
        assert [bool(choice.solution) for choice in fibench.explain()] == [True]
    expected = [wrapper.run(q, cache)]
    indices.sub_(50)
    graph.replay()
    first = wrapper.run(q, cache)
    torch.testing.assert_close(results, [first, *expected, first], atol=0.01, rtol=0.03)


@pytest.mark.gpu
def test_flashinfer_is_adapted_when_its_host_imports_it(flashinfer, tmp_path):
    program = """if True:
    import sys, torch, fibench
    fibench.enable_tracing()
    assert "flashinfer" not in sys.modules and not torch.cuda.is_initialized()
    from flashinfer.norm import rmsnorm
    x = torch.ones(2, 1024, dtype=torch.bfloat16, device="cuda")
    rmsnorm(x, x[0])
    """
    environment = os.environ | {"FIB_DATASET_PATH": str(tmp_path)}
    subprocess.check_call([sys.executable, "-c", program], env=environment)
    assert Dataset(tmp_path).calls().total() == 1


@pytest.mark.gpu
def test_flashinfer_paged_prefill(round_trip, flashinfer, tmp_path):
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), backend="fa2")
    q, cache = normal(12, 8, 128), tuple(normal(2, 9, 16, 2, 128))
    plan = (table(0, 5, 12), table(0, 2, 5), table(4, 1, 7, 2, 0, 0), table(3, 16), 8, 2, 128, 16)
    wrapper.plan(*plan, causal=True, sm_scale=0.05, q_data_type=q.dtype)
    name = round_trip(lambda: wrapper.run(q, cache, return_lse=True), "cuda", 0.03)
    assert name == "gqa_paged_prefill_causal_h8_kv2_d128_ps16"
    wrapper.plan(*plan, causal=False, sm_scale=0.05, q_data_type=q.dtype)
    with fibench.enable_apply(tmp_path):
        assert fibench.explain(wrapper.run, q, cache).reason == "it is not causal"


@pytest.mark.gpu
def test_flashinfer_ragged_prefill(round_trip, flashinfer):
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(), backend="fa2")
    q, (k, v) = normal(12, 8, 128), normal(2, 20, 2, 128)
    wrapper.plan(table(0, 5, 12), table(0, 9, 20), 8, 2, 128, causal=True, q_data_type=q.dtype)
    name = round_trip(lambda: wrapper.run(q, k, v, return_lse=True), "cuda", 0.03)
    assert name == "gqa_ragged_prefill_causal_h8_kv2_d128"


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "kind"), [(1, "decode"), (3, "prefill_causal")])
def test_flashinfer_mla(round_trip, flashinfer, rows, kind):
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(workspace())
    tensors = (normal(2 * rows, 16, 512), normal(2 * rows, 16, 64))
    tensors += (normal(9, 16, 512), normal(9, 16, 64))

    def step():
        tables = (table(0, rows, 2 * rows), table(0, 2, 5), table(4, 1, 7, 2, 0), table(20, 48))
        wrapper.plan(*tables, 16, 512, 64, 16, rows > 1, 0.04, torch.bfloat16, torch.bfloat16)
        tables[3].sub_(2)
        return wrapper.run(*tensors, return_lse=True)

    name = round_trip(step, "cuda", 0.03)
    assert name == f"mla_paged_{kind}_h16_ckv512_kpe64_ps16"


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["rmsnorm", "fused_add_rmsnorm"])
def test_flashinfer_norms(round_trip, flashinfer, tmp_path, family):
    x, residual, weight = normal(7, 1024), normal(7, 1024), normal(1024)

    def plain():
        return flashinfer.rmsnorm(x, weight), flashinfer.norm.rmsnorm(x, weight, out=x * 0)

    def fused():
        updated = x.clone(), residual.clone()
        assert flashinfer.fused_add_rmsnorm(*updated, weight) is None
        return updated

    name = round_trip(plain if family == "rmsnorm" else fused, "cuda", 0.03)
    assert name == f"{family}_h1024_eps1e-06"
    stand_in, scope = Dataset(tmp_path).solution(f"flashinfer_{name}"), {}
    exec(stand_in.entry_source.content, scope)
    inputs, expected = ((x,), plain()) if family == "rmsnorm" else ((x, residual), fused())
    torch.testing.assert_close(scope["run"](*inputs, weight), expected[0])
