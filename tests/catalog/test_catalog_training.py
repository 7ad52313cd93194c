"""Causal and ABC attention: references against their formulas, and solutions' gradients."""

import pytest
import torch

from fibench import Evaluator
from fibench.catalog.abc_attention.reference import attend_slots
from fibench.catalog.causal import reference
from fibench.catalog.causal.flash_limits import require_flash_support
from fibench.catalog.causal.torch_kernels import fused
from fibench.sweep import sweep
from tests.support.gradients import assert_same_passes


def slots_token_by_token(q, k, v, s):
    outputs = []
    for end in range(1, q.shape[1] + 1):
        weights = s[:, :end].softmax(1)
        keys, values = (torch.einsum("bthm,bthd->bhmd", weights, x[:, :end]) for x in (k, v))
        scores = torch.einsum("bhd,bhmd->bhm", q[:, end - 1], keys) * q.shape[3] ** -0.5
        outputs.append(torch.einsum("bhm,bhmd->bhd", scores.softmax(-1), values))
    return torch.stack(outputs, 1)


@pytest.mark.parametrize("seed", range(8))
def test_references_follow_their_formulas_in_blocks_of_any_size(seed, monkeypatch):
    torch.manual_seed(seed)
    batch, length, heads, key, value, slots = (
        int(torch.randint(1, n, ())) for n in (3, 20, *[6] * 4)
    )
    monkeypatch.setattr(reference, "BLOCK_SCORES", 4**seed)
    q, k, v, s = (torch.randn(batch, length, heads, size) for size in (key, key, value, slots))
    assert_same_passes(reference.attend, fused, [q, k, torch.randn_like(k)], 2e-5)
    assert_same_passes(attend_slots, slots_token_by_token, [q, k, v, s], 2e-5)


@pytest.mark.parametrize("rise", [76, -300])
def test_slots_take_logits_far_apart(rise):
    torch.manual_seed(0)
    q, k, v, s = torch.randn(4, 1, 12, 2, 8)
    s += 500 + torch.linspace(0, rise, 12)[:, None, None]
    assert_same_passes(attend_slots, slots_token_by_token, [q, k, v, s], 1e-4)


def test_the_backward_pass_keeps_no_scores(monkeypatch):
    monkeypatch.setattr(reference, "BLOCK_SCORES", 256 * 64)
    q, widths = torch.randn(1, 256, 1, 4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: widths.extend(saved.shape[-1:]) or saved, lambda saved: saved
    ):
        reference.attend(q, q, q)
        attend_slots(q, q, q, q)
    assert max(widths) == 4


@pytest.mark.parametrize("q", [torch.ones(8), torch.ones(12).half(), torch.ones(264).half()])
def test_flash_attention_says_what_it_does_not_support(q):
    with pytest.raises(NotImplementedError, match="FlashAttention"):
        require_flash_support(q)


@pytest.fixture
def evaluator(tmp_path, request):
    (tmp_path / "definitions").mkdir()
    with Evaluator(tmp_path, request.param) as opened:
        yield opened


def on_gpu(*values):
    return pytest.param("cuda:0", *values, marks=pytest.mark.gpu)


def assert_gradients_pass(evaluator, family, solutions, axes, dtypes):
    found = sweep(
        evaluator,
        family=family,
        axes=axes | {"batch_size": 2, "num_heads": 3},
        solutions=solutions,
        dtypes=dtypes,
        backward=True,
        iterations=1,
    )
    assert found.passed, [
        (o.point, o.cause, o.trace and o.evaluation.message) for o in found.outcomes
    ]
    assert all(trace.evaluation.performance.backward for trace in found.traces)


@pytest.mark.parametrize(
    ("evaluator", "family", "solutions", "axes"),
    [
        ("cpu", "causal_attention", ["sdpa", "torch"], {"seq_len": 33, "head_dim": 16}),
        ("cpu", "abc_attention", ["torch"], {"seq_len": 9}),
        on_gpu("causal_attention", ["sdpa"], {"seq_len": "2,129,333", "head_dim": "24,128"}),
        on_gpu("causal_attention", ["triton"], {"seq_len": "2,129,333", "head_dim": "24,128"}),
    ],
    indirect=["evaluator"],
)
def test_gradients_pass(evaluator, family, solutions, axes):
    assert_gradients_pass(evaluator, family, solutions, axes, "float32,bfloat16")


@pytest.mark.parametrize(
    ("evaluator", "solution", "module"),
    [on_gpu("fa2", "flash_attn"), on_gpu("fa3", "flash_attn_interface")],
    indirect=["evaluator"],
)
def test_flash_attention_gradients_pass(evaluator, solution, module):
    pytest.importorskip(module)
    axes = {"seq_len": "1,2,129,333,2049", "head_dim": 128}
    assert_gradients_pass(evaluator, "causal_attention", [solution], axes, "bfloat16")
