import pytest
from hypothesis import given
from hypothesis import strategies as st

from fibench import FibenchError
from fibench.catalog.kv_append.family import append_case
from fibench.schema.batch_spec import BatchSpec, Segment

SEGMENTS = st.lists(
    st.tuples(st.integers(1, 5), st.sampled_from([1, 2, 63, 1024]), st.integers(0, 2048)).map(
        lambda drawn: Segment(drawn[0], drawn[1], drawn[1] + drawn[2])
    ),
    min_size=1,
    max_size=5,
)


@given(SEGMENTS)
def test_a_spec_survives_its_spelling_and_splits_without_loss(segments):
    spec = BatchSpec.parse("_".join(f"{n}q{q}s{s}" for n, q, s in segments))
    assert BatchSpec.parse(str(spec)) == spec
    parts = [*zip(*spec.prefill.each_sequence(), strict=True)]
    parts += zip(*spec.decode.each_sequence(), strict=True)
    assert sorted(parts) == sorted((q, s) for n, q, s in segments for _ in range(n))


@given(SEGMENTS, st.sampled_from([1, 4, 16]))
def test_an_append_writes_each_token_to_its_own_slot_at_its_offset(segments, page_size):
    queries, lengths = BatchSpec.of(segments).each_sequence()
    case = append_case(page_size, queries, lengths)
    positions = [p for q, s in zip(queries, lengths, strict=True) for p in range(s - q, s)]
    assert [slot % page_size for slot in case["slots"]] == [p % page_size for p in positions]
    assert len(set(case["slots"])) == sum(queries)
    assert {slot // page_size for slot in case["slots"]} == set(range(case["num_pages"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q0", "impossible"),
        ("0q1s8", "impossible"),
        ("q8s4", "cannot be less than q"),
        ("q8s0", "cannot be less than q"),
        ("q64_", "no segment"),
        ("s512", "no segment"),
        ("65537q1", "beyond the limit"),
        ("4q1s1000000k", "beyond the limit"),
        ("q1_" * 10_000, "at most 256 segments"),
    ],
)
def test_impossible_specs_are_refused(text, message):
    with pytest.raises(FibenchError, match=message):
        BatchSpec.parse(text)
