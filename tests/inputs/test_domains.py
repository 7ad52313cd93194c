"""Drawn values keep to their input's domain, and a domain that cannot be kept is refused."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from fibench.inputs.domains import integers_in, into_domain
from fibench.schema import Domain, TensorSpec
from fibench.schema.dtypes import range_of

SEEDED = settings(derandomize=True, deadline=None, max_examples=150)


@SEEDED
@given(st.sampled_from(["int8", "uint8", "int32", "int64"]), st.booleans(), st.data())
def test_integers_stay_within_their_bounds(dtype, distinct, data):
    least, most = range_of(dtype)
    low, high = sorted(data.draw(st.tuples(*[st.integers(least, most)] * 2)))
    low, high = data.draw(st.sampled_from([(low, high), (low, None), (None, high), (least, most)]))
    like = torch.empty(9, dtype=getattr(torch, dtype))
    domain = Domain(min=low, max=high, distinct=distinct)
    values = integers_in(domain, like, {}, torch.Generator().manual_seed(0)).tolist()
    assert low is None or low <= min(values)
    assert high is None or max(values) <= high


@SEEDED
@given(st.sampled_from([torch.float16, torch.bfloat16, torch.float32]), st.data())
def test_floats_stay_finite_and_within_their_bounds(dtype, data):
    ends = data.draw(st.tuples(*[st.floats(-65000, 65000)] * 2))
    low, high = sorted(torch.tensor(ends).to(dtype).tolist())
    low, high = data.draw(st.sampled_from([(low, high), (low, None), (None, high)]))
    x = torch.linspace(-900, 900, 1801)
    values = into_domain(x, Domain(min=low, max=high), dtype, is_stress=True).to(dtype)
    assert values.isfinite().all()
    assert low is None or low <= values.min()
    assert high is None or values.max() <= high


@pytest.mark.parametrize(
    ("dtype", "domain", "cause"),
    [
        ("int32", {"min": 0.5}, "the bound 0.5, which is no int32"),
        ("int8", {"max": 300}, "the bound 300, which is no int8"),
        ("int64", {"max": 2**64}, "which is no int64"),
        ("float16", {"min": 0, "max": 1e6}, "which is no float16"),
        ("float32", {"low": 0}, "unknown key 'low'"),
        ("float32", {"min": 2, "max": 1}, "`min` is above `max`"),
        ("float32", "postive", "should be 'positive' or 'probabilities'"),
    ],
)
def test_a_bad_domain_is_refused_with_one_cause(dtype, domain, cause):
    with pytest.raises(ValidationError) as raised:
        TensorSpec(shape=[], dtype=dtype, domain=domain)
    (error,) = raised.value.errors()
    assert cause in error["msg"]
