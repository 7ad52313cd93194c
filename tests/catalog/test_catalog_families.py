"""Each family through the real evaluator: its solutions pass, and a subtly wrong one fails."""

import pytest

from fibench import Evaluator, Solution
from fibench.catalog import FAMILIES, define, write_registry
from fibench.schema import Status

GROUPED = {"num_qo_heads": 4, "num_kv_heads": 2, "head_dim": 16}
LATENT = {"num_qo_heads": 2, "head_dim_ckv": 32, "head_dim_kpe": 8}
DELTA = {"num_q_heads": 2, "num_v_heads": 4, "head_size": 16}
EXPERTS = {"top_k": 4, "num_local_experts": 8, "hidden_size": 128, "intermediate_size": 128}
VOCABULARY = {"vocab_size": 200}

# For each family: constants that suit a CPU, a small workload, and a slip in the torch solution.
CASES = {
    # It skips each sequence's newest key.
    "gqa_paged_decode": (
        GROUPED,
        "num_kv_indices=1034",
        (">= visible[..., None]", ">= visible[..., None] - 1"),
    ),
    # Its lse has the wrong base.
    "gqa_paged_prefill": (GROUPED, "total_q=123", (" / math.log(2)", "")),
    # Each query sees one token of the future.
    "gqa_ragged_prefill": (GROUPED, "total_q=123", (">= visible", "> visible")),
    # Its softmax is 3% too sharp.
    "mla_paged_decode": (LATENT, "num_kv_indices=457", ("mul_(sm_scale)", "mul_(sm_scale * 1.03)")),
    # It rounds the cache to FP8.
    "mla_paged_prefill": (
        LATENT,
        "total_q=123",
        ("unsqueeze(-2).float()", "unsqueeze(-2).to(torch.float8_e4m3fn).float()"),
    ),
    # Its causal mask ignores the cached tokens.
    "mla_ragged_prefill": (
        {"num_qo_heads": 2, "qk_dim": 24, "vo_dim": 16},
        "total_q=123",
        ("keys - queries + 1 + query", "1 + query"),
    ),
    # It writes keys in place of values.
    "gqa_paged_append": ({"num_kv_heads": 2}, "num_tokens=64", ("[slots] = v", "[slots] = k")),
    # Each query sees one token of the future.
    "causal_attention": (
        {"head_dim": 16},
        "seq_len=77",
        ("> tokens[:, None]", "> tokens[:, None] + 1"),
    ),
    # Its slots are divided by the totals of the whole sequence.
    "abc_attention": (
        {"key_dim": 16, "value_dim": 24, "num_slots": 16},
        "seq_len=37",
        ("weights / totals)", "weights / totals[:, :, -1:])"),
    ),
    # It attends to padding.
    "dsa_sparse_attention": (
        LATENT | {"topk": 64},
        "num_tokens=8",
        ("slots[:, None] < 0", "slots[:, None] < -1"),
    ),
    # It ignores the keys' scales.
    "dsa_topk_indexer": (
        {"num_index_heads": 4, "index_head_dim": 16, "topk": 256},
        "batch_size=2",
        ("keys *= scales", "_ = scales"),
    ),
    # It reads the state before writing to it.
    "gdn_decode": (
        DELTA,
        "batch_size=4",
        ("yield (state * q", "yield ((state - correction[..., None] * k[..., None, :]) * q"),
    ),
    # It records the states in the wrong order.
    "gdn_mtp": (DELTA, "batch_size=4", ("torch.stack(states,", "torch.stack(states[::-1],")),
    # Within a chunk, corrections do not decay.
    "gdn_prefill": (DELTA, "total_seq_len=200", ("strength * between * (k", "strength * (k")),
    # It deals heads out to groups in turn.
    "mamba_ssu_decode": (
        {"nheads": 4, "head_dim": 16, "dstate": 16, "ngroups": 2},
        "batch_size=4",
        ("repeat_interleave(len(A) // y.shape[1], dim=1)", "repeat(1, len(A) // y.shape[1], 1)"),
    ),
    # It rounds float16 to bfloat16.
    "gemm": (
        {"N": 64, "K": 64},
        "M=16",
        ("linear(A, B)", "linear(A.bfloat16(), B.bfloat16()).half()"),
    ),
    # It picks groups by their best expert, not their best two.
    "moe_fp8_ds_routing": (
        EXPERTS | {"num_experts": 32, "n_group": 4, "topk_group": 2},
        "seq_len=57",
        ("grouped.topk(2)", "grouped.topk(1)"),
    ),
    # It scales every token by the scales of the first.
    "moe_fp8_renorm": (
        EXPERTS,
        "seq_len=7",
        ("hidden_states_scale.T", "hidden_states_scale.T[:1]"),
    ),
    # Its epsilon shows only when the rows are small.
    "rmsnorm": ({"hidden_size": 64}, "batch_size=16", ("eps=1e-05", "eps=1e-06")),
    # It misses the last row's residual.
    "fused_add_rmsnorm": (
        {"hidden_size": 64},
        "batch_size=16",
        ("+ residual", "+ torch.cat([residual[:-1], 0 * residual[-1:]])"),
    ),
    # It is one position behind.
    "rope": (
        {"head_size": 16, "rotary_dim": 8},
        "num_tokens=64,num_qo_heads=6",
        ("[positions, None]", "[positions - 1, None]"),
    ),
    # It keeps one token too many.
    "top_k_sampling": (VOCABULARY, "batch_size=16", ("ranks < top_k", "ranks <= top_k")),
    # It drops the token that crosses p.
    "top_p_sampling": (VOCABULARY, "batch_size=16", ("ends - weights <", "ends <")),
    # It keeps the right tokens, at a temperature of 1.25.
    "top_k_top_p_sampling": (
        VOCABULARY,
        "batch_size=16",
        ("multinomial(weights,", "multinomial(weights**0.8,"),
    ),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def bench(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    write_registry(folder)
    with Evaluator(folder, request.param) as evaluator:
        yield evaluator, request.param == "cpu"


def with_slip(solution, right, wrong):
    fields = solution.to_dict() | {"name": "wrong", "author": "test"}
    source = fields["sources"][0]
    assert source["content"].count(right) == 1
    source["content"] = source["content"].replace(right, wrong)
    return Solution.model_validate(fields)


@pytest.mark.parametrize("family", FAMILIES)
def test_right_passes_and_subtly_wrong_fails(bench, family):
    evaluator, on_cpu = bench
    shrunk, workload, slip = CASES[family]
    dataset = evaluator.dataset
    name = define(dataset.root, family, shrunk if on_cpu else {}).name
    plain = dataset.solution(f"torch_{name}")
    right = [s for s in dataset.solutions(name) if s.author == "baseline" or "triton" in s.name]
    solutions = [*([plain] if on_cpu else right), with_slip(plain, *slip)]

    results = evaluator.evaluate(name, solutions, [workload], save=False, budget_ms=1)

    assert not results.skipped
    verdicts = {trace.solution: trace.evaluation for trace in results}
    assert verdicts.pop("wrong").status is Status.INCORRECT_NUMERICAL
    assert len(verdicts) == len(solutions) - 1
    for verdict in verdicts.values():
        assert verdict.status is Status.PASSED, f"{verdict.message}\n{verdict.log}"
        assert not verdict.correctness.extra["trivial"]


@pytest.mark.parametrize("family", FAMILIES)
def test_backward_pass_is_checked_or_refused_with_a_reason(bench, family):
    evaluator, on_cpu = bench
    if not on_cpu:
        pytest.skip("the references differentiate alike on every device")
    shrunk, workload, _ = CASES[family]
    name = define(evaluator.dataset.root, family, shrunk).name
    options = {"backward": True, "iterations": 1, "warmup_runs": 0, "save": False}

    results = evaluator.evaluate(name, [f"torch_{name}"], [workload], **options)

    if results.skipped:
        assert "has no backward pass to check: it" in results.skipped[0].cause
    else:
        assert results[0].evaluation.status is Status.PASSED, results[0].evaluation.message
