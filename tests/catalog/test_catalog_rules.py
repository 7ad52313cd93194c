"""The packed references and hooks, called directly."""

import math
from itertools import accumulate, pairwise
from pathlib import Path

import orjson
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fibench import Definition, Workload
from fibench.catalog import FAMILIES, with_family_rules
from fibench.catalog.records import make_definition
from fibench.inputs.draw import Inputs, Trial
from tests.support.toys import solve


class Operation:
    """A definition, with the names of its reference and hooks as attributes."""

    def __init__(self, definition):
        self.definition = definition
        exec(definition.reference, self.__dict__)
        exec(definition.hooks, self.__dict__)

    @classmethod
    def of(cls, family, **constants):
        return cls(make_definition(FAMILIES[family], FAMILIES[family].constants | constants))

    def draw(self, seed=0, **values):
        """Random inputs, for these axes and scalars."""
        scalars = {n: values.pop(n) for n in list(values) if n in self.definition.inputs}
        sources = {name: {"type": "scalar", "value": value} for name, value in scalars.items()}
        workload = Workload(axes=values, inputs=sources, uuid="drawn")
        inputs = Inputs(self.definition, workload, Path(), seed, torch.device("cpu"), self.generate)
        return inputs.draw(Trial("only"))


@pytest.fixture(autouse=True)
def repeatable():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def public(shared):
    lines = (shared / "public/signatures.jsonl").read_bytes().splitlines()
    definitions = [Definition(**orjson.loads(line), reference="def run(): ...") for line in lines]
    return {definition.name: definition for definition in definitions}


def bare(definition, **changes):
    """As a public definition comes: with no rules."""
    fields = definition.model_dump(include={"name", "op_type", "axes", "outputs", "reference"})
    inputs = {n: {"shape": s.shape, "dtype": s.dtype} for n, s in definition.inputs.items()}
    if not definition.outputs:
        # It must say what it writes to.
        inputs = {n: inputs[n] | {"in_place": s.in_place} for n, s in definition.inputs.items()}
    return Definition(**fields | {"inputs": inputs} | changes)


NOT_PUBLIC = {"gqa_paged_append", "causal_attention", "abc_attention"}


def test_rules_reach_every_public_definition(public):
    ruled = [with_family_rules(definition) for definition in public.values()]
    assert len(ruled) == 156
    assert [definition.name for definition in ruled if not definition.hooks] == []
    op_types = {FAMILIES[name].op_type for name in FAMILIES.keys() - NOT_PUBLIC}
    assert {definition.op_type for definition in ruled} == op_types


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bare_definition_gets_its_familys_rules_and_public_signature(family, public):
    bundled = Operation.of(family).definition
    ruled = with_family_rules(bare(bundled))
    assert (ruled.hooks, ruled.draws) == (bundled.hooks, bundled.draws)
    assert ruled.input_scales == bundled.input_scales
    for name, spec in bundled.inputs.items():
        assert (ruled.inputs[name].role, ruled.inputs[name].in_place) == (spec.role, spec.in_place)
    if family in NOT_PUBLIC:
        assert bundled.name not in public
        return
    ours, theirs = (
        [(name, spec.dtype, spec.shape) for name, spec in (d.inputs | d.outputs).items()]
        for d in (bundled, public[bundled.name])
    )
    assert ours == theirs


def test_a_definitions_own_choices_win_and_strangers_are_left_alone():
    sampler = Operation.of("top_k_sampling").definition
    assert with_family_rules(bare(sampler, input_scales=(0.5, 2))).input_scales == (0.5, 2)
    gemm = Operation.of("gemm").definition
    batched = {name: {"shape": ["M", "M", "K"], "dtype": "float16"} for name in "AB"}
    for definition in (
        bare(gemm, hooks=""),
        bare(gemm, op_type="my_gemm"),
        bare(gemm, inputs=batched),
        bare(Operation.of("moe_fp8_ds_routing").definition, name="groups_unknown"),
    ):
        assert with_family_rules(definition) is definition


PAGED = Operation.of("gqa_paged_prefill", num_qo_heads=4, num_kv_heads=2, head_dim=8, page_size=4)


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 13)), max_size=4),
    st.sampled_from([64, 1 << 14, 1 << 26]),
)
def test_attention_and_its_cost_match_a_loop_over_queries(sequences, tile_elements):
    PAGED.TILE_ELEMENTS = tile_elements
    qo_indptr = [0, *accumulate(queries for queries, _ in sequences)]
    kv_indptr = [0, *accumulate(math.ceil(keys / 4) for _, keys in sequences)]
    k, v = torch.randn(2, 6, 4, 2, 8)
    q, pages = torch.randn(qo_indptr[-1], 4, 8), torch.randint(6, (kv_indptr[-1],))
    tables = (qo_indptr, kv_indptr, pages, [(keys - 1) % 4 + 1 for _, keys in sequences] + [0])
    values = (q, k, v, *(torch.as_tensor(table).int() for table in tables), 0.3)

    output, lse = torch.zeros_like(q), torch.full(q.shape[:2], -math.inf)
    pairs, active, read = 0, 0, set()
    for (start, end), first, (_, keys) in zip(
        pairwise(qo_indptr), kv_indptr, sequences, strict=False
    ):
        for row in range(start, end):
            slots = [4 * int(pages[first + n // 4]) + n % 4 for n in range(keys - (end - 1 - row))]
            seen_k, seen_v = (x.flatten(0, 1)[slots].repeat_interleave(2, 1) for x in (k, v))
            scores = 0.3 * (seen_k * q[row]).sum(-1)
            output[row] = (scores.softmax(0)[..., None] * seen_v).sum(0)
            lse[row] = scores.exp().sum(0).log2()
            pairs, active, read = pairs + len(slots), active + bool(slots), read | set(slots)

    torch.testing.assert_close(PAGED.run(*values), (output, lse))
    moved = 128 * (len(read) + active) + output.nbytes + lse.nbytes
    cost = PAGED.cost({}, dict(zip(PAGED.definition.inputs, values, strict=True)))
    assert cost == {"flops": pairs * 4 * 32, "bytes": moved}


@given(st.integers(1, 6), st.integers(0, 9), st.floats(0, 1), st.integers(0, 99))
def test_random_page_tables_are_valid(count, spare_pages, fullness, seed):
    pages = count + spare_pages
    rows = count + round(fullness * (4 * pages - count))
    sizes = {"total_q": rows, "num_pages": 16, "len_indptr": count + 1, "num_kv_indices": pages}
    drawn = PAGED.draw(seed, sm_scale=0.3, **sizes)
    queries, last = drawn["qo_indptr"].diff(), drawn["kv_last_page_len"][:count]
    keys = 4 * (drawn["kv_indptr"].diff() - 1) + last
    assert (drawn["qo_indptr"][-1], drawn["kv_indptr"][-1]) == (rows, pages)
    assert ((queries >= 1) & (queries <= keys) & (last >= 1) & (last <= 4)).all()
    assert len(set(drawn["kv_indices"].tolist()) & set(range(16))) == pages


def test_chunks_of_the_delta_rule_match_its_steps():
    sizes = {"num_q_heads": 1, "num_v_heads": 2, "head_size": 8}
    chunked, stepped = (Operation.of(family, **sizes) for family in ("gdn_prefill", "gdn_decode"))
    drawn = chunked.draw(total_seq_len=150, num_seqs=3, len_cu_seqlens=4, scale=0.5)
    drawn |= {"v": drawn["v"].float(), "cu_seqlens": torch.tensor([0, 140, 140, 150])}
    output, states = chunked.run(**drawn)
    assert not states[1].any()
    for sequence, rows in ((0, slice(0, 140)), (2, slice(140, 150))):
        one = {name: drawn[name][None, rows] for name in "qkvab"}
        gates = {name: drawn[name] for name in ("A_log", "dt_bias", "scale")}
        expected = stepped.run(**one, **gates, state=drawn["state"][None, sequence])
        torch.testing.assert_close((output[None, rows], states[None, sequence]), expected)


def test_mamba_padding_changes_nothing():
    mamba = Operation.of("mamba_ssu_decode", nheads=2, head_dim=4, dstate=4, ngroups=1)
    drawn = mamba.draw(batch_size=2, state_cache_size=3)
    output, pool = mamba.run(**drawn | {"state_batch_indices": torch.tensor([-1, 1]).int()})
    assert output.flatten(1).any(1).tolist() == [False, True]
    assert (pool != drawn["state"]).flatten(1).any(1).tolist() == [False, True, False]


def test_the_indexer_may_break_ties_and_order_as_it_likes():
    indexer = Operation.of("dsa_topk_indexer", num_index_heads=8, topk=6, page_size=4)
    drawn = indexer.draw(batch_size=2, max_num_pages=4, num_pages=8)
    drawn["seq_lens"] = torch.tensor([16, 3]).int()
    picks = indexer.run(**drawn)

    def fault(picks, **changes):
        return indexer.compare(drawn | changes, {"topk_indices": picks}, {})

    def with_first(row, token):
        return picks.index_put((torch.tensor(row), torch.tensor(0)), token)

    worst = indexer.run(**drawn | {"weights": -drawn["weights"]})
    assert fault(picks.flip(1)) is None
    assert "leaves out one that scores" in fault(worst)
    assert fault(worst, weights=0 * drawn["weights"]) is None
    for token in (picks[0, 1], picks[1, 0], picks[1, -1]):
        assert "[0] must hold 6 distinct tokens" in fault(with_first(0, token))
    assert "[1] must hold 3 distinct tokens" in fault(with_first(1, picks[0, 0]))


def test_the_fp8_rule_allows_rounding_and_ties_but_no_bias_or_lost_token():
    moe = Operation.of(
        "moe_fp8_renorm", num_local_experts=16, hidden_size=128, intermediate_size=128
    )
    drawn = moe.draw(seq_len=200)
    drawn["routing_logits"][7] = 0
    drawn["routing_logits"][-1] = torch.arange(16) / 4
    right = moe.run(**drawn)
    rounding = (
        "activations = (8 * activations).to(torch.float8_e4m3fn).float() / 8; output.index_add_"
    )
    exec(moe.definition.reference.replace("output.index_add_", rounding), in_fp8 := {})
    rounded = in_fp8["run"](**drawn)

    def fault(output):
        return moe.compare(drawn, {"output": output}, {"output": right})

    assert (rounded - right).norm() > 0.02 * right.norm()
    assert fault(rounded) is None
    assert fault(right.index_fill(0, torch.tensor(7), 1)) is None
    assert "not finite" in fault(right.index_fill(0, torch.tensor(7), math.nan))
    assert "1 of 200 tokens are off" in fault(right.index_fill(0, torch.tensor(199), 0))
    assert "times the reference's" in fault(rounded * 1.04)


def test_fp4_experts_get_weights_that_fp4_holds_and_valid_routes(public):
    fields = public["trtllm_fp4_block_scale_routed_moe_topk8_e64_h4096_i1536"].to_dict()
    for axis, size in {"hidden_size": 32, "intermediate_size": 32, "gemm1_out_size": 64}.items():
        fields["axes"][axis]["value"] = size
    moe = Operation(with_family_rules(Definition(**fields)))
    drawn = moe.draw(seq_len=5)
    sizes = drawn["gemm1_weights"].abs().unique()
    assert (sizes / sizes[1]).tolist() == [0, 1, 2, 3, 4]
    assert math.log2(sizes[1]).is_integer()
    assert all(len(set(row) & set(range(64))) == 8 for row in (drawn["topk_ids"] >> 16).tolist())
    assert moe.cost({}, drawn)["flops"] == 5 * 8 * 2 * 3 * 32 * 32


SAMPLER = Operation.of("top_k_top_p_sampling")


def sampling_fault(inputs, weights, draws=1000):
    samples = torch.multinomial(torch.as_tensor(weights).float(), draws, replacement=True).T
    return SAMPLER.compare(inputs, {"samples": samples}, {})


def test_small_errors_show_on_a_whole_vocabulary():
    probs = SAMPLER.draw(batch_size=4)["probs"]
    inputs = {"probs": probs}
    assert sampling_fault(inputs, probs) is None
    assert sampling_fault(inputs, probs, draws=1) is None
    assert "expected" in sampling_fault(inputs, probs**1.2)
    assert "expected" in sampling_fault(inputs, probs * torch.linspace(1, 0.1, probs.shape[1]))
    assert "expected" in sampling_fault(inputs, probs == probs.amax(1, keepdim=True))
    outside = {"samples": torch.full((1, 4), probs.shape[1])}
    assert "outside the vocabulary" in SAMPLER.compare(inputs, outside, {})


@pytest.mark.parametrize(
    ("filters", "weights", "fault"),
    [
        ({"top_k": 2}, [4, 2, 0, 0, 0], None),
        ({"top_k": 2}, [4, 0, 2, 0, 0], None),
        ({"top_k": 2}, [4, 2, 2, 0, 0], None),
        ({"top_k": 2}, [0, 2, 2, 0, 0], "tied at the cut"),
        ({"top_k": 2}, [4, 2, 2, 1, 0], "token 3 was drawn"),
        ({"top_k": 0}, [4, 2, 2, 1.5, 0.5], None),
        ({"top_p": 0.8}, [4, 2, 2, 0, 0], None),
        ({"top_p": 0.8}, [4, 2, 2, 1.5, 0], None),
        ({"top_p": 0.85}, [4, 2, 2, 0, 0], "0 of 1000 draws hit"),
        ({"top_p": 0.0}, [1, 0, 0, 0, 0], None),
        ({"top_k": 3, "top_p": 0.45}, [1, 0, 0, 0, 0], None),
        ({"top_k": 3, "top_p": 0.45}, [4, 2, 0, 0, 0], "token 1 was drawn"),
    ],
)
def test_samplers_may_break_ties_as_they_like(filters, weights, fault):
    inputs = {"probs": [0.4, 0.2, 0.2, 0.15, 0.05]} | filters
    found = sampling_fault({name: torch.tensor([x]) for name, x in inputs.items()}, [weights])
    assert found is None if fault is None else fault in found


def test_false_alarms_are_no_likelier_than_stated():
    sampler = Operation.of("top_p_sampling", vocab_size=30)
    sampler.FALSE_ALARM_RATE = 0.05
    inputs = {"probs": sampler.draw(batch_size=2)["probs"]}
    runs = torch.multinomial(inputs["probs"], 200 * 100, replacement=True).T.view(200, 100, 2)
    assert sum(bool(sampler.compare(inputs, {"samples": run}, {})) for run in runs) <= 10


def test_a_familys_rules_are_used_only_where_the_reference_fits_them(bench):
    sampler = Operation.of("top_k_sampling", vocab_size=64).definition
    greedy = "def run(probs, top_k):\n    return probs.argmax(1)"
    case = Workload(uuid="w", axes={"batch_size": 4}, inputs={})
    fitting = bench.judge(bare(sampler), solve(sampler, sampler.reference), case)
    assert (fitting.status, fitting.correctness.extra["family"]) == ("PASSED", "top_k_sampling")
    misfit = bench.judge(bare(sampler, reference=greedy), greedy, case)
    assert (misfit.status, "family" in misfit.correctness.extra) == ("PASSED", False)
    assert "whose rules were not used, since the reference draws no random" in str(misfit.warnings)
