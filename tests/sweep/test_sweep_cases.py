"""From a user's words to cases: values, samples, shrinking and valid workloads."""

import time
from itertools import combinations, pairwise, product
from random import Random

import orjson
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fibench import Dataset, Definition, FibenchError, Trace, Workload
from fibench.catalog import FAMILIES, define
from fibench.dataset.workload_check import broken_constraints, workload_faults
from fibench.dataset.writing import write_file
from fibench.sweep.batches import heads_per_rank
from fibench.sweep.grid import Grid
from fibench.sweep.sampling import candidate_sizes, cover_pairs, coverage
from fibench.sweep.shrinking import MAX_PROBES, shrink
from fibench.sweep.target import SweepTarget
from fibench.sweep.values import parse_values
from tests.support.toys import DOUBLE, HONEST_DOUBLE, solve, workload, write_dataset


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("4, 1,2,2", (1, 2, 4)),
        ("1K..4k", (1024, 2048, 4096)),
        ("0,3..20", (0, 3, 6, 12, 20)),
        ("10..1000x10", (10, 100, 1000)),
        ("1..5x1.5", (1, 2, 3, 5)),
        ("7..7", (7,)),
        ("1e-6,0.5", (1e-6, 0.5)),
        (range(3), (0, 1, 2)),
    ],
)
def test_values(text, values):
    assert parse_values("rows", text).listed == values


@pytest.mark.parametrize(
    "given",
    ["", "1,,2", "-1", "8..4", "0..4", "1..8x1", "nan", "٣", "9" * 5000, "4194304k", [], [True]],
)
def test_bad_values_are_refused(given):
    with pytest.raises(FibenchError, match="rows"):
        parse_values("rows", given)


@given(st.integers(1, 10**6), st.integers(0, 10**6), st.sampled_from([1.1, 1.5, 2, 10]))
def test_a_range_has_both_ends_and_no_gap_beyond_its_factor(low, width, factor):
    values = parse_values("rows", f"{low}..{low + width}x{factor}").listed
    assert (values[0], values[-1]) == (low, low + width)
    assert all(b <= (a + 0.5) * factor + 0.5 for a, b in pairwise(values))


def test_heads_are_divided_and_kv_heads_copied():
    shares = [tuple(heads_per_rank(32, 4, tp).values()) for tp in (1, 2, 4, 8)]
    assert shares == [(32, 4), (16, 2), (8, 1), (4, 1)]
    for heads in ((32, 4, 3), (24, 4, 6), (4, 4, 8)):
        with pytest.raises(FibenchError, match="cannot be dealt out"):
            heads_per_rank(*heads)


def test_a_pool_holds_edges_primes_and_real_sizes():
    sizes = candidate_sizes(1, 8000, [972], Random(0))
    assert sizes[0] == 1
    assert {63, 64, 65, 127, 129, 509, 7168, 972, 8000} <= set(sizes)
    assert max(sizes) == 8000
    assert len(sizes) == len(set(sizes))


POOLS = st.lists(st.integers(1, 5), min_size=2, max_size=4).map(
    lambda counts: {f"axis{index}": list(range(count)) for index, count in enumerate(counts)}
)


def pairs_in(points):
    return {frozenset(pair) for point in points for pair in combinations(point.items(), 2)}


@given(POOLS, st.integers(0, 99))
def test_a_large_enough_sample_covers_every_pair(pools, seed):
    points = cover_pairs(pools, 1000, lambda point: True, Random(seed))
    grid = [dict(zip(pools, values, strict=True)) for values in product(*pools.values())]
    assert pairs_in(points) == pairs_in(grid)
    assert coverage(pools, points).covered == coverage(pools, points).total
    assert len({tuple(point.values()) for point in points}) == len(points)


def test_a_cover_is_far_smaller_than_the_grid_and_keeps_to_what_is_valid():
    pools = dict.fromkeys("abcde", range(6))
    assert len(cover_pairs(pools, 1000, lambda point: True, Random(0))) < 70
    points = cover_pairs(pools, 1000, lambda p: p["a"] <= p["b"], Random(0))
    assert all(point["a"] <= point["b"] for point in points)
    assert coverage(pools, points) == (360 - 15, 360, "pairs of values")


def shrunk(start, fails):
    pools = {name: candidate_sizes(1, 5000, [], Random(0)) for name in start}
    probes = []

    def first_failing(points):
        probes.extend(points)
        return next(filter(fails, points), None)

    smallest = shrink(start, pools, list(start), first_failing)
    assert len(probes) <= MAX_PROBES
    return smallest


@given(st.sampled_from([8, 32, 128]), st.integers(2, 30), st.integers(1, 5000))
def test_shrinking_finds_the_first_edge_of_a_tile(tile, tiles, other):
    start = {"rows": tile * tiles + 1, "other": other}
    smallest = shrunk(start, lambda p: p["rows"] > tile and p["rows"] % tile == 1)
    assert smallest == {"rows": tile + 1, "other": 1}


@given(st.integers(1, 4999))
def test_shrinking_finds_a_threshold_exactly(threshold):
    assert shrunk({"rows": 5000}, lambda point: point["rows"] >= threshold) == {"rows": threshold}


@pytest.fixture
def empty(tmp_path):
    (tmp_path / "definitions").mkdir()
    return Dataset(tmp_path)


def grid_of(dataset, definition=None, family=None, dtypes=None, **axes):
    return Grid(SweepTarget(dataset, definition, family, None), axes, dtypes)


def assert_valid(shape, root):
    made, blobs = shape.generate()
    for path, content in blobs.items():
        write_file(root / path, content)
    case = (shape.variant.definition, made, root)
    assert workload_faults(*case) + broken_constraints(*case) == []


def sample_of(grid, count):
    return grid.sample(count, Random(0))[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_samples_valid_workloads(empty, family):
    shapes = sample_of(grid_of(empty, family=family), 6)
    assert len({shape.generate()[0].uuid for shape in shapes}) == 6
    for shape in shapes:
        assert_valid(shape, empty.root)


def test_a_dtype_reaches_inputs_that_the_catalog_keeps_in_blobs(empty):
    (shape,), _ = grid_of(empty, family="top_p_sampling", dtypes="bfloat16").cases()
    assert shape.variant.definition.inputs["top_p"].dtype == "bfloat16"
    assert_valid(shape, empty.root)


def test_public_attention_signatures_get_valid_tables(empty, shared):
    lines = (shared / "public/signatures.jsonl").read_bytes().splitlines()
    signatures = [found for found in map(orjson.loads, lines) if "kv_indptr" in found["inputs"]]
    assert len(signatures) > 20
    for fields in signatures:
        definition = Definition(**fields | {"reference": "def run(): pass"})
        target = SweepTarget(empty, definition, None, [solve(definition, "")])
        (shape,), _ = Grid(target, {"batch_size": 3, "ragged": 1}, None).cases()
        assert_valid(shape, empty.root)


def test_an_id_follows_from_the_content_alone(empty):
    def ids(**axes):
        shapes, _ = grid_of(empty, family="gqa_paged_decode", **axes).cases()
        return [shape.generate()[0].uuid for shape in shapes]

    assert ids(batch_size="2", kv_len="8,9")[1] == ids(kv_len=[9], ragged=0, batch_size="2..2")[0]
    assert len({*ids(batch_size="1,2", kv_len="8,9", page_size="1,4")}) == 8


@pytest.mark.parametrize(
    ("family", "ids"),
    [
        ("gemm", ["bdb2b044", "4f003a7b", "abe41f00"]),
        ("gdn_prefill", ["1862efaf", "ca8f3618", "0e5961a1"]),
        ("gqa_paged_decode", ["fc4f1a08", "bfb4d7b3", "0bbf85a7"]),
        ("gqa_ragged_prefill", ["b6c4f1de", "b665b478", "2f5231d9"]),
    ],
)
def test_a_sample_has_the_ids_that_stored_results_are_resumed_by(empty, family, ids):
    cases = sample_of(grid_of(empty, family=family), 3)
    assert [case.generate()[0].uuid[:8] for case in cases] == ids


def test_a_case_that_is_filed_already_keeps_its_id(empty):
    name = define(empty.root, "rmsnorm", {"hidden_size": 64}).name
    shapes, _ = grid_of(empty, name, batch_size="16,17").cases()
    filed = empty.workloads(name)
    assert [shape.generate()[0] in filed for shape in shapes] == [True, False]


def test_an_axis_that_is_left_out_is_as_in_the_first_filed_workload(empty):
    definition = define(empty.root, "causal_attention")
    path = empty.workloads_path(definition)
    second = empty.workloads(definition.name)[1]
    write_file(path, Trace(definition=definition.name, workload=second).to_json())

    def sizes(**target):
        shapes, _ = grid_of(Dataset(empty.root), seq_len=4, head_dim="16,128", **target).cases()
        return {tuple(shape.axes.values()) for shape in shapes}

    assert sizes(definition=definition.name) == {(3, 4, 2)}
    assert sizes(family="causal_attention") == {(1, 4, 1)}
    path.rename(path.with_suffix(".sweep.jsonl"))
    assert sizes(definition=definition.name) == {(1, 4, 1)}


def test_the_catalogs_own_sizes_still_follow_a_constant(empty):
    name = define(empty.root, "dsa_topk_indexer").name
    by_name, by_family = (
        grid_of(empty, *target, page_size=16).cases()[0][0].axes
        for target in ((name, None), (None, "dsa_topk_indexer"))
    )
    assert by_name == by_family != empty.workloads(name)[0].axes


def test_constraints_settle_the_axes_that_were_not_named(empty):
    (shape,), _ = grid_of(empty, family="gdn_prefill", num_seqs=5, total_seq_len=9).cases()
    assert shape.axes["len_cu_seqlens"] == 6
    shapes, _ = grid_of(empty, family="mamba_ssu_decode", batch_size="1,9").cases()
    assert [shape.axes["state_cache_size"] for shape in shapes] == [4, 9]
    _, (left_out,) = grid_of(empty, family="gdn_mtp", batch_size="1,9", pool_size=4).cases()
    assert left_out == (
        {"batch_size": 9, "pool_size": 4},
        "breaks the constraint `pool_size >= batch_size`",
    )


def test_constants_and_dtypes_get_definitions_of_their_own(empty):
    define(empty.root, "rmsnorm", {"hidden_size": 64, "eps": 0.5})
    grid = grid_of(empty, None, "rmsnorm", "float16,bfloat16", hidden_size=64, eps="1e-5,1e-6")
    halves, _, clashing, _ = definitions = [s.variant.definition for s in grid.cases()[0]]
    assert [definition.name for definition in definitions] == [
        "rmsnorm_h64_eps1e-06_float16",
        "rmsnorm_h64_float16",
        "rmsnorm_h64_eps1e-06",
        f"rmsnorm_h64_{definitions[3].name[-8:]}",
    ]
    assert {spec.dtype for spec in (halves.inputs | halves.outputs).values()} == {"float16"}
    assert "eps=1e-06" in clashing.reference


def test_torch_dtypes_and_a_lone_case_are_taken(empty):
    target = SweepTarget(empty, None, "gemm", None)
    for dtypes in (torch.float32, [torch.float32]):
        assert Grid(target, {}, dtypes, {"M": 2}).points() == [{"M": 2, "dtype": "float32"}]
    assert Grid(target, {}, None, {"dtype": torch.float32}).points() == [{"dtype": "float32"}]
    with pytest.raises(FibenchError, match="'int8' cannot be swept"):
        Grid(target, {}, [torch.int8])
    with pytest.raises(FibenchError, match="a case maps axes to values"):
        Grid(target, {}, None, ["M=2"])


def test_integers_from_a_blob_are_not_replaced_by_noise(tmp_path):
    fields = DOUBLE.to_dict()
    fields["inputs"]["x"]["dtype"] = "int32"
    definition = Definition(**fields)
    blob = {"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}
    stored = Workload(axes={"rows": 4}, inputs={"x": blob}, uuid="stored")
    dataset = write_dataset(tmp_path, definition, [solve(definition, "")], [stored])
    with pytest.raises(FibenchError, match="needs a `generate` hook"):
        grid_of(dataset, "double", rows=8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"definition": "double", "row": 1}, "did you mean 'rows'"),
        ({"definition": "double", "rows": 1.5}, "whole numbers"),
        ({"definition": "double", "n256": 1}, "is constant"),
        ({"definition": "double", "dtypes": "flaot16"}, "did you mean 'float16'"),
        ({"definition": "double", "family": "gemm"}, "only one"),
        ({"definition": "double", "rows": range(10**12)}, "1 to 1,000 values"),
        ({"family": "moe_fp8_renorm", "dtypes": "float16"}, "no dtype to sweep"),
        ({"family": "gqa_paged_decode", "kv_len": 0}, "from 1"),
        ({"family": "gqa_paged_decode", "num_pages": 4}, "It has batch_size, kv_len, ragged"),
        ({"family": "gemm", "M": range(1000), "N": range(1000)}, "the limit is 10,000"),
        ({"family": "gemm", "N": range(1, 300)}, "the limit is 256"),
    ],
)
def test_bad_and_oversized_grids_are_refused_quickly(tmp_path, options, message):
    dataset = write_dataset(tmp_path, DOUBLE, [solve(DOUBLE, HONEST_DOUBLE)], [workload(DOUBLE)])
    start = time.process_time()
    with pytest.raises(FibenchError, match=message):
        grid_of(dataset, **options).cases()
    assert time.process_time() - start < 1


def test_a_huge_table_is_left_out_without_being_made(empty):
    shapes, (left_out,) = grid_of(empty, family="gqa_paged_decode", kv_len="8,1000000k").cases()
    assert len(shapes) == 1
    assert "longer than the limit" in left_out.cause
