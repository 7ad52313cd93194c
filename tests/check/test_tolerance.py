"""The default rule: what it lets through, and what it says of a failure."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fibench.check import compare
from fibench.check.compare import Expected, mismatch
from fibench.check.tolerance import EXACT, FixedRule, scaled_rule
from fibench.inputs.tensors import pack_fp4, unpack_fp4

shapes = st.lists(st.sampled_from([1, 3, 16, 64]), min_size=0, max_size=3)
seeds = st.integers(0, 1000)
precisions = st.sampled_from(["float32", "float16", "bfloat16"])


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@given(seeds, shapes, precisions, st.integers(-8, 8))
def test_one_rounding_step_passes_at_any_size_and_scale(seed, shape, precision, exponent):
    dtype = getattr(torch, precision)
    expected = (normal(seed, *shape) * 2.0**exponent).to(dtype)
    actual = torch.nextafter(expected, torch.full_like(expected, math.inf))
    assert mismatch("y", actual, expected, precision) is None


@given(seeds, st.sampled_from(["float32", "bfloat16"]), st.integers(-100, 100))
def test_zeros_a_bias_and_a_dropped_element_fail_at_any_scale(seed, precision, exponent):
    expected = (normal(seed, 32, 64) * 2.0**exponent).to(getattr(torch, precision))
    dropped = expected.clone()
    dropped[-1, expected[-1].abs().argmax()] = 0
    for wrong in (expected * 0, expected + 0.02 * 2.0**exponent, dropped):
        assert mismatch("y", wrong, expected, precision)
    assert mismatch("y", expected.clone(), expected, precision) is None


@pytest.mark.parametrize(
    ("precision", "lower"), [("float16", torch.bfloat16), ("bfloat16", torch.float8_e4m3fn)]
)
def test_a_step_down_in_precision_fails(precision, lower):
    x, w = normal(0, 64, 256), normal(1, 256, 64)
    dtype = getattr(torch, precision)
    downgraded = (x.to(lower).double() @ w.to(lower).double()).to(dtype)
    honest = (x.to(dtype).double() @ w.to(dtype).double()).to(dtype)
    assert mismatch("y", downgraded, (x @ w).to(dtype), precision)
    assert mismatch("y", honest, (x @ w).to(dtype), precision) is None


def test_small_rows_are_judged_on_their_own_size():
    expected = normal(0, 64, 128).bfloat16()
    expected[1:] /= 30
    actual = expected.clone()
    actual[-1] = 0
    assert "[63:64, :]" in mismatch("y", actual, expected, "bfloat16")


def test_a_log_sum_exp_is_judged_on_its_spread_not_its_offset():
    expected = (12 + normal(0, 64, 32) / 10).float()
    actual = expected + 0.003
    assert mismatch("lse", actual, expected, "bfloat16") is None
    actual[5, 5] += 0.2
    assert mismatch("lse", actual, expected, "bfloat16")


@pytest.mark.parametrize("rule", [scaled_rule("float32", "float32"), FixedRule(1, 1, 0.1)])
def test_non_finite_values_must_match_under_every_rule(rule):
    values = [1.0, math.inf, -math.inf, math.nan]
    for want in values:
        for got in values:
            expected, actual = (torch.tensor([2.0, 3.0, last]) for last in (want, got))
            assert (Expected("y", expected).compare(actual, rule).fault is None) == (got is want)


def test_fixed_rule_is_the_incumbent_s():
    expected = Expected("y", torch.tensor([100.0, 0.0, 1.0, 1.0]))
    near, far = torch.tensor([100.9, 0.009, 1, 1]), torch.tensor([100.0, 0, 1, 1.5])
    assert expected.compare(near, FixedRule(0.01, 0.01, 1)).fault is None
    assert expected.compare(far, FixedRule(0.01, 0.01, 1)).fault
    assert expected.compare(far, FixedRule(0.01, 0.01, 0.75)).fault is None


def test_integers_and_booleans_match_exactly():
    large = torch.tensor([1 << 60, 5])
    assert "[0]" in Expected("i", large).compare(large + torch.tensor([1, 0]), EXACT).fault
    flags = torch.tensor([True, False])
    assert Expected("b", flags).compare(~flags, EXACT).fault
    assert Expected("b", flags).compare(flags.clone(), EXACT).fault is None


def test_chunks_change_neither_the_figures_nor_the_message(monkeypatch):
    expected = normal(0, 10, 7, 32).float()
    actual = expected.clone()
    actual[6:9, :, 30:] += 1
    actual[7, 2, 31] += 5
    rule = scaled_rule("float32", "float32")
    whole = Expected("out", expected).compare(actual, rule)
    monkeypatch.setattr(compare, "CHUNK_ELEMENTS", 100)
    chunked = Expected("out", expected).compare(actual, rule)
    assert chunked.fault == whole.fault
    assert chunked.relative_l2_error == pytest.approx(whole.relative_l2_error)
    assert whole.fault.startswith(
        "out: 42 of 2,240 elements are off, all within [6:9, :, 30:32]. The worst is at [7, 2, 31]"
    )


def test_fp4_packs_two_values_a_byte_with_the_first_in_the_low_half():
    packed = pack_fp4(torch.tensor([[0.5, -6.0], [1.4, 2.9]]))
    assert packed.view(torch.uint8).tolist() == [0xF1, 0x53]
    assert unpack_fp4(packed).tolist() == [0.5, -6.0, 1.5, 3.0]


@pytest.mark.parametrize("mask", [-1e4, -3e38])
def test_a_mask_value_does_not_hide_the_other_elements(mask):
    expected = normal(0, 8, 256).float()
    expected[:, 200:] = mask
    assert mismatch("y", expected * (1 + 1e-4), expected, "float32") is None
    assert mismatch("y", expected * (expected == mask), expected, "float32")
    assert mismatch("y", expected * (expected != mask), expected, "float32")
