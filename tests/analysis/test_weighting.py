"""Counts of traced calls, as reports, listings and merges read them."""

import json
import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fibench import Dataset
from fibench.analysis import load_traces, rank
from tests.support.synthetic import trace, workload, write_dataset, write_lines

TIMES = {"decode": (1, 16, 1), "prefill": (4, 1, 1)}


def count(n, calls, flush="first"):
    return {"format": 1, "definition": "scale", "uuid": f"w{n}", "calls": calls, "id": flush}


def write_results(root):
    traces = [trace(name, n, ms) for name, own in TIMES.items() for n, ms in enumerate(own, 1)]
    return write_dataset(root, traces, workloads=[workload(n) for n in (1, 2, 3)])


def test_a_report_weights_workloads_by_their_calls(tmp_path, cli):
    def ranking(*options):
        output = json.loads(cli("report", "--dataset", tmp_path, "--json", *options)[1])
        return [(row["solution"], round(row["geomean_ms"], 2)) for row in output["leaderboard"]]

    assert "no calls/" in cli("report", "--dataset", write_results(tmp_path), "--weighted")[2]
    write_lines(tmp_path / "calls/scale.jsonl", [count(1, 2), count(2, 1), count(1, 1, "second")])
    assert ranking() == [("prefill", 1.59), ("decode", 2.52)]
    assert ranking("--weighted") == [("decode", 2), ("prefill", 2.83)]
    assert cli("report", "--dataset", tmp_path, "--weighted", "--html", tmp_path / "p.html")[0] == 0
    _, listing, _ = cli("list", "workloads", "--dataset", tmp_path, "--json")
    assert [row["calls"] for row in json.loads(listing)] == [3, 1, 0]


def test_calls_of_workloads_without_results_leave_an_empty_report(tmp_path, cli):
    write_lines(write_results(tmp_path) / "calls/scale.jsonl", [count(9, 2)])
    code, output, _ = cli("report", "--dataset", tmp_path, "--weighted", "--json")
    assert (code, json.loads(output)["leaderboard"]) == (0, [])


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return load_traces(write_results(tmp_path_factory.mktemp("results")))


@given(st.tuples(*[st.integers(1, 10**12)] * 3))
def test_the_mean_is_that_of_every_call(traces, weights):
    calls = {("scale", f"w{n}"): weight for n, weight in enumerate(weights, 1)}
    for row in rank(traces, calls=calls).leaderboard.itertuples():
        pairs = zip(weights, TIMES[row.solution], strict=True)
        logarithm = sum(weight * math.log(ms) for weight, ms in pairs) / sum(weights)
        assert row.geomean_ms == pytest.approx(math.exp(logarithm))


def test_a_bad_line_is_reported_and_hides_no_other(tmp_path, cli):
    lines = [b"\xef\xbb\xbf" + json.dumps(count(1, 2)).encode() + b"\r", b"", count(2, -1)]
    write_lines(write_results(tmp_path) / "calls/scale.jsonl", [*lines, count(3, 5)])
    assert Dataset(tmp_path).calls() == {("scale", "w1"): 2, ("scale", "w3"): 5}
    for command in (["validate"], ["report", "--weighted"]):
        assert "scale.jsonl:3" in "".join(cli(*command, "--dataset", tmp_path)[1:])


def test_merging_counts_each_call_once(tmp_path, cli):
    first, second = write_results(tmp_path / "first"), tmp_path / "second"
    write_lines(first / "calls/scale.jsonl", [count(1, 3), count(2, 1)])
    write_lines(shutil.copytree(first, second) / "calls/more.jsonl", [count(1, 1, "second")])
    for _ in range(2):
        assert cli("merge", first, second, "--output", tmp_path / "both")[0] == 0
    assert Dataset(tmp_path / "both").calls() == {("scale", "w1"): 4, ("scale", "w2"): 1}


def test_noise_averages_out_only_over_workloads_that_carry_weight(traces):
    def uncertainty(frame, *weights):
        calls = {("scale", f"w{n}"): weight for n, weight in enumerate(weights, 1)} or None
        board = rank(frame, calls=calls).leaderboard
        return dict(zip(board["solution"], board["uncertainty"], strict=True))

    assert uncertainty(traces, 7, 7, 7) == pytest.approx(uncertainty(traces))
    first_alone = uncertainty(traces[traces["uuid"] == "w1"])
    assert uncertainty(traces, 10**12, 1, 1) == pytest.approx(first_alone)
    assert first_alone != pytest.approx(uncertainty(traces))
