import hashlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from fibench import Dataset, load_traces
from fibench.dataset.merging import merge
from tests.support.synthetic import (
    definition,
    solution,
    trace,
    workload,
    write_dataset,
    write_lines,
)

EDITED = solution("a", source="def run(x):\n    return x + x\n")


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def with_blob(root, content):
    given = {"type": "safetensors", "path": "./blob/x.safetensors", "tensor_key": "x"}
    case = workload(1) | {"inputs": {"x": given}}
    write_dataset(root, [trace("a", 1, 1.0) | {"workload": case}], workloads=[case])
    (root / "blob").mkdir()
    (root / "blob/x.safetensors").write_bytes(content)
    return root


@settings(max_examples=10)
@given(
    st.lists(st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 3))), min_size=1, max_size=3)
)
def test_the_output_is_the_union_and_merging_again_changes_nothing(tmp_path_factory, picks):
    root = tmp_path_factory.mktemp("merge")
    sources = [
        write_dataset(root / str(k), [trace(name, n, 1.0) for name, n in pairs], [solution("a")])
        for k, pairs in enumerate(picks)
    ]
    assert merge(sources, root / "out").is_whole
    merged = [(t.solution, t.workload.axes["n"]) for t in Dataset(root / "out").traces()]
    assert sorted(merged) == sorted({pair for pairs in picks for pair in pairs})
    before = contents(root)
    assert not merge([*sources, root / "out"], root / "out").added
    assert contents(root) == before


def test_spelling_makes_no_duplicate_and_repeats_and_unknown_keys_are_kept(tmp_path):
    line = trace("a", 1, 1.0, rack=3)
    respelt = json.dumps(trace("a", 1, 1.0, rack=3, reason=None), sort_keys=True).encode() + b"\r"
    first = write_dataset(tmp_path / "first", [line])
    second = write_dataset(tmp_path / "second", [respelt, trace("a", 1, 1.0, day=2)])
    outcome = merge([first, second], tmp_path / "out")
    assert (outcome.added["trace"], outcome.duplicates["trace"]) == (2, 1)
    assert next(Dataset(tmp_path / "out").traces()).to_dict() == line


def test_a_conflict_is_reported_and_nothing_is_written(cli, tmp_path):
    first = write_dataset(tmp_path / "first", [], [solution("a")])
    second = write_dataset(tmp_path / "second", [], [EDITED])
    code, output, _ = cli("merge", first, second, "--output", tmp_path / "out")
    assert code == 1
    assert (
        f"solution 'a' differs in {first}/solutions/1.json and {second}/solutions/1.json" in output
    )
    assert not (tmp_path / "out").exists()
    before = contents(first)
    assert not json.loads(cli("merge", second, "--output", first, "--json")[1])["written"]
    assert contents(first) == before


def test_keeping_both_solutions_keeps_each_ones_results(cli, tmp_path):
    first = write_dataset(tmp_path / "first", [trace("a", 1, 1.0)], [solution("a")])
    second = write_dataset(tmp_path / "second", [trace(EDITED, 1, 2.0)], [EDITED])
    for _ in range(2):
        assert cli("merge", second, "--output", first, "--keep-both")[0] == 0
    traces = load_traces(first)
    assert (list(traces["kernel_ms"]), traces["stale"].any()) == ([1, 2], False)
    assert Dataset(first).solution(traces["solution"][1]).sources == EDITED.sources


def test_keeping_both_definitions_carries_their_solutions_and_results_along(tmp_path):
    tripled, line = definition(factor=3), trace("b", 1, 1.0)
    line["evaluation"]["provenance"]["definition_hash"] = tripled.hash
    first = write_dataset(tmp_path / "first", [trace("a", 1, 1.0)])
    second = write_dataset(tmp_path / "second", [line], [tripled, solution("b")])
    (conflict,) = merge([first, second], tmp_path / "out", keep_both=True).conflicts
    row = load_traces(tmp_path / "out", solution="b").iloc[0]
    assert (row["definition"], row["stale"]) == (conflict.renamed_to, False)
    assert Dataset(tmp_path / "out").solution("b").definition == conflict.renamed_to


def test_different_blobs_at_one_path_stay_with_their_workloads(tmp_path):
    sources = [with_blob(tmp_path / name, name.encode()) for name in ("first", "second")]
    outcome = merge(sources, tmp_path / "out", keep_both=True)
    assert [conflict.kind for conflict in outcome.conflicts] == ["blob", "workload"]
    merged = Dataset(tmp_path / "out")
    workloads = merged.workloads("scale")
    blobs = [(merged.root / case.inputs["x"].path).read_bytes() for case in workloads]
    assert blobs == [b"first", b"second"]
    assert [line.workload for line in merged.traces()] == workloads


@pytest.mark.parametrize("step", [1, -1])
def test_a_blob_wins_over_its_lfs_pointer(tmp_path, step):
    oid = hashlib.sha256(b"data").hexdigest()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize 4\n".encode()
    sources = [with_blob(tmp_path / "pointer", pointer), with_blob(tmp_path / "real", b"data")]
    assert merge(sources[::step], tmp_path / "out").is_whole
    assert (tmp_path / "out/blob/x.safetensors").read_bytes() == b"data"


def test_a_link_out_of_the_dataset_is_followed_only_to_tensors(tmp_path):
    (tmp_path / "notes").write_text("private")
    save_file({"x": np.ones(1)}, tmp_path / "cached")
    blob = write_dataset(tmp_path / "first") / "blob"
    blob.mkdir()
    for name in ("notes", "cached"):
        (blob / name).symlink_to(tmp_path / name)
    assert not merge([blob.parent], tmp_path / "out").is_whole
    assert [path.name for path in (tmp_path / "out/blob").iterdir()] == ["cached"]


def test_workloads_known_only_from_traces_are_not_lost(tmp_path):
    first = write_dataset(tmp_path / "first", [trace("a", 2, 1.0)])
    second = write_dataset(tmp_path / "second", workloads=[workload(1)])
    merge([first, second], tmp_path / "out")
    assert [case.uuid for case in Dataset(tmp_path / "out").workloads("scale")] == ["w1", "w2"]


def test_an_unreadable_line_is_reported_and_the_rest_merged(cli, tmp_path):
    write_lines(tmp_path / "first/traces/t.jsonl", [b"{torn", trace("a", 1, 1.0)])
    code, output, errors = cli("merge", tmp_path / "first", "--output", tmp_path / "out")
    assert (code, "t.jsonl:1" in errors, "traces: 1 added" in output) == (1, True, True)


def test_a_folder_that_is_no_dataset_is_not_written_to(cli, tmp_path):
    code, _, errors = cli("merge", write_dataset(tmp_path / "first"), "--output", tmp_path)
    assert (code, "is not a dataset" in errors) == (2, True)
