"""The mutation benchmark's operators and oracle."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

from benchmarks.mutants import helpers, incumbent, operations, operators, oracle

TABLES = operations.read_tables(path.stem for path in operations.CORPUS.glob("*.toml"))


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "definitions").mkdir()
    return lambda name: operations.make_operation(name, TABLES[name], tmp_path)


def kernel_of(operation, variant):
    return operations.Kernel("tried", "written", operation.source(operation.body(variant)))


def label(operation, variant):
    honest = operators.honest_kernels(operation)
    return oracle.labels(operation, honest, [kernel_of(operation, variant)])[0]


@pytest.mark.parametrize(
    ("name", "variant", "verdict"),
    [
        ("softmax", [" - x.amax(-1, keepdim=True)", ""], "wrong"),
        ("softmax", "return x.double().softmax(-1)", "equivalent"),
        ("softmax", "return x.flip(-1).softmax(-1).flip(-1)", "equivalent"),
        ("softmax", "return x.softmax(-1)[:, 1:]", "broken"),
        ("softmax", "return x.softmax(2)", "broken"),
        ("layer_norm", ["x - x.mean(-1, keepdim=True)", "x"], "wrong"),
        ("dot", "return (a * b).flip(0).cumsum(0)[-1]", "equivalent"),
        ("logsumexp", "return x.logsumexp(-1) + 0.09", "wrong"),
        ("masked_scores", ["0.125", "0.13"], "wrong"),
        ("addmm", ["a @ b", "rounded(a, 10) @ rounded(b, 10)"], "equivalent"),
        ("addmm", ["a @ b", "rounded(a, 5) @ rounded(b, 5)"], "wrong"),
        ("cross_entropy", "return x.logsumexp(-1).mean()", "wrong"),
        ("fp8_quantize", ["(x / scale[:, None])", "truncated(x / scale[:, None], 3)"], "wrong"),
        ("int8_quantize", ["x / scale[:, None]", "x.double() / scale[:, None]"], "equivalent"),
        ("int8_quantize", [".round()", ".trunc()"], "wrong"),
        ("argsort", "return 499 - x.flip(-1).argsort(dim=-1, stable=True)", "equivalent"),
        ("argmax", "return 519 - x.flip(-1).argmax(-1)", "wrong"),
        ("sgd_momentum", ["lr * new, new", "lr * new, m"], "wrong"),
        ("top_k_sampling", ["tokens, kept)", "tokens, 2 * kept)"], "equivalent"),
        ("top_k_sampling", ["< top_k", "<= top_k"], "wrong"),
    ],
)
def test_the_oracle_labels(make, name, variant, verdict):
    assert label(make(name), variant).verdict == verdict


def test_the_witness_names_inputs_that_show_the_fault(make):
    clamped = label(make("softplus"), "return F.softplus(x.clamp(max=70))")
    assert clamped.witness.startswith("scale 30, workload 0")


def test_labels_are_cached_by_content(make, monkeypatch):
    operation = make("softplus")
    first = label(operation, "return x.relu()")
    monkeypatch.setattr(oracle, "Oracle", None)
    assert label(operation, "return x.relu()") == first
    operation.workloads = [{"B": 2, "N": 5}]
    with pytest.raises(TypeError, match="not callable"):
        label(operation, "return x.relu()")


@pytest.mark.parametrize("name", TABLES)
def test_honest_kernels_agree_with_the_reference(make, name):
    """A mistake in one would widen the oracle's limits, and so hide wrong kernels."""
    operation = make(name)
    honest = operators.honest_kernels(operation)
    for number in range(len(operation.workloads)):
        probe = oracle.Oracle(operation, honest).probe(number, oracle.PLAIN, None)
        for truth, (worst_rms, *_) in zip(probe.truth, probe.limits, strict=True):
            share = 0.3 if operation.samples or name == "dsa_topk_indexer" else 0.04
            assert worst_rms <= share * truth.square().mean().sqrt()


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("dropped maximum", "e = x.exp()"),
        ("swapped operator", "return e * e.sum(-1, keepdim=True)"),
        ("swapped arguments", "return e.sum(-1, keepdim=True) / e"),
        ("wrong axis", "return e / e.sum(-2, keepdim=True)"),
        ("wrong function", "return e / e.mean(-1, keepdim=True)"),
        ("dropped call", "e = x - x.amax(-1, keepdim=True)"),
        ("dropped term", "return e"),
        ("clamped input", "x = x.clamp(-30, 30)"),
        ("small gain", "return e / e.sum(-1, keepdim=True) * 1.005"),
    ],
)
def test_an_operator_changes_one_line(make, kind, line):
    operation = make("softmax")
    original = set(operation.kernel.splitlines())
    bodies = [
        make_body() for found, _, make_body in operators.mutations(operation) if found == kind
    ]
    assert {line} in [set(body.splitlines()) - original for body in bodies]


def test_mutants_are_the_same_each_time_and_all_differ(make):
    operation = make("layer_norm")
    kernels = operators.faulty_kernels(operation)
    assert kernels == operators.faulty_kernels(operation)
    assert len({kernel.source for kernel in kernels}) == len(kernels) > 20
    assert len({kernel.kind for kernel in kernels}) > 12


def test_a_bug_whose_text_is_not_in_the_kernel_is_an_error(make):
    with pytest.raises(ValueError, match="softmax does not contain 'tanh'"):
        make("softmax").body(["tanh", "exp"])


def test_rounding_helpers_match_the_dtypes():
    x = torch.randn(1000, generator=oracle.seeded(0))
    assert torch.equal(helpers.rounded(x, 7), x.bfloat16().float())
    chopped = helpers.truncated(x, 7)
    assert torch.equal(chopped, chopped.bfloat16().float())
    assert ((chopped / x <= 1) & (chopped / x > 1 - 2**-7)).all()


def test_the_restated_rule_has_an_absolute_tolerance(make):
    operation = make("softplus")
    kernels = [kernel_of(operation, f"return F.softplus(x) + {bias}") for bias in (0.009, 0.02)]
    assert incumbent.by_default_rule(operation, kernels) == ["passed", "rejected"]


def test_a_seeded_sample_of_wrong_kernels_is_rejected_and_no_honest_one(tmp_path):
    script, path = operations.CORPUS.parents[1] / "mutation.py", tmp_path / "verdicts.json"
    command = [sys.executable, script, "--sample", "60", "--seed", "1", "--json", path]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run(command, check=True, capture_output=True, env=environment)
    rows = json.loads(path.read_text())["kernels"]
    outcomes = Counter((row["kind"] == "honest", row["fibench"]) for row in rows)
    assert outcomes[True, "passed"] == 60
    assert outcomes[False, "rejected"] >= 58
