"""Which results count, in a DataFrame and in everything that reads one."""

import csv
import io
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from fibench import Dataset, FibenchError, Workload, predict
from fibench.analysis import compare, latest, load_profiles, load_traces, rank
from fibench.analysis.current import tally
from fibench.analysis.load.sources import TraceSource
from fibench.build.imports import fingerprints
from fibench.dataset import current
from fibench.dataset.workload_check import workload_hash
from fibench.failures import BROKEN_RULES, STATUS_OF
from fibench.schema import Tolerance
from tests.support.synthetic import (
    B200,
    H100,
    definition,
    solution,
    trace,
    workload,
    write_dataset,
    write_lines,
)

EDITED = solution("a", source="def run(x):\n    return x + x\n")
LOOSE = {"rtol": 0.2}


def run(name, n, outcome, *, tolerance=None, imports=None, rules="1", backward=False, **options):
    """`outcome` is a time, or the reason of a failure."""
    has_failed = isinstance(outcome, str)
    line = trace(name, n, None if has_failed else outcome, **options)
    evaluation = line["evaluation"]
    if has_failed:
        evaluation |= {"status": STATUS_OF[outcome], "reason": outcome}
        evaluation |= {"correctness": {}} if outcome in ("mismatch", "stale_output") else {}
    if origin := evaluation["provenance"]:
        origin["imports"] = imports
        origin["settings"] = {
            "tolerance": tolerance or {},
            "rules_hash": rules,
            "backward": backward,
        }
    return line


def swept(line):
    line["workload"]["sweep"] = {}
    return line


@pytest.fixture
def counted(tmp_path):
    def outcomes(*lines, records=(), workloads=(), **options):
        traces = load_traces(write_dataset(tmp_path, lines, records, workloads))
        rows = latest(traces, "forward", **options).sort_values(["solution", "uuid"])
        return [
            row.reason if row.status != "PASSED" else row.latency_ms for row in rows.itertuples()
        ]

    return outcomes


def test_two_sources_never_add_up(counted):
    lines = [run("a", 1, 1), run("a", 2, "mismatch"), run(EDITED, 2, 2, day=2)]
    assert counted(*lines) == [2]
    assert counted(*lines, run("a", 3, 3, day=3)) == [1, "mismatch", 3]
    assert counted(*lines, records=[solution("a")]) == [1, "mismatch"]


def test_two_versions_of_a_package_never_add_up(counted):
    old = [run("a", 1, 1, imports={"lib": "1"}), run("a", 2, 2, imports={"lib": "1", "lazy": "1"})]
    assert counted(*old, run("a", 3, 3, imports={})) == [1, 2, 3]
    assert counted(*old, run("a", 3, 3, imports={"lazy": "2"})) == [1, 3]
    assert counted(run("a", 1, "mismatch"), run("a", 1, 1, imports={"lib": "2"})) == [1]


def test_an_edit_to_ones_own_package_outdates_results(counted, tmp_path, monkeypatch):
    (path := tmp_path / "own_library.py").write_text("one")
    monkeypatch.syspath_prepend(tmp_path)
    line = run("a", 1, 1, imports=fingerprints(["own_library"]) | {"numpy": "another install"})
    assert counted(line) == [1]
    path.write_text("two")
    assert counted(line) == []


@pytest.mark.parametrize(
    ("own", "used", "pass_counts", "mismatch_counts"),
    [
        ({}, {}, True, True),
        ({}, {"rtol": 0.2}, False, True),
        ({}, {"atol": 0.5, "rtol": 0}, False, False),
        ({}, {"rtol": 0.01, "atol": 0.01}, False, True),
        ({}, {"rtol": 3e-5, "atol": 3e-5}, False, False),
        ({}, {"rtol": 0, "atol": 0, "required_matched_ratio": 0.9}, False, False),
        ({}, {"rtol": 1e-5, "atol": 1e-8}, True, False),
        ({}, {"precision": "bfloat16"}, False, True),
        ({}, {"precision": "float16"}, False, True),
        ({}, {"precision": "float32"}, True, True),
        ({}, {"truth": "float64"}, True, False),
        ({}, {"rtol": "much"}, False, False),
        (LOOSE, LOOSE, True, True),
        (LOOSE, {"rtol": 0.1}, True, False),
        (LOOSE, {"rtol": 0.2, "atol": 1}, False, True),
        (LOOSE, {"rtol": 0.2, "required_matched_ratio": 0.9}, False, True),
        ({"rtol": 0, "atol": 0}, {"precision": "float32"}, False, True),
        ({"precision": "bfloat16"}, {"precision": "float32"}, True, False),
    ],
)
def test_tolerances(counted, own, used, pass_counts, mismatch_counts):
    filed = definition(tolerance=Tolerance(**own))
    lines = [run("a", 1, 1, tolerance=used), run("b", 1, "mismatch", tolerance=used)]
    for line in lines:
        line["evaluation"]["provenance"]["definition_hash"] = filed.hash
    assert counted(*lines, records=[filed]) == [1] * pass_counts + ["mismatch"] * mismatch_counts
    assert counted(lines[0], records=[filed], allow_loose=True) == [1]


@pytest.mark.parametrize("order", [1, -1])
def test_a_loose_pass_hides_a_mismatch_only_when_asked(counted, order):
    lines = [run("a", 1, "mismatch"), run("a", 1, 1, tolerance=LOOSE)][::order]
    assert (counted(*lines), counted(*lines, allow_loose=True)) == (["mismatch"], [1])
    flaky = run("a", 1, "mismatch", tolerance=LOOSE)
    assert counted(flaky, *lines, allow_loose=True) == ["mismatch"]


@pytest.mark.parametrize("reason", STATUS_OF)
@pytest.mark.parametrize("backward", [False, True])
def test_what_a_rerun_replaces(counted, reason, backward):
    stands = reason in (*BROKEN_RULES, "mismatch", "stale_output", "wrong_shape", "wrong_dtype")
    failure = run("a", 1, reason, backward=backward)
    assert counted(failure, run("a", 1, 1, seed=8)) == [reason if stands else 1]


def test_what_lifts_a_wrong_output(counted):
    wrong, upgraded, edited = run("a", 1, "mismatch"), run("a", 1, 1), run("a", 1, 1)
    upgraded["evaluation"]["environment"]["libs"] = {"torch": "3"}
    edited["evaluation"]["provenance"]["workload_hash"] = "edited"
    for later in (run(EDITED, 1, 1), run("a", 1, 1, rules="2"), upgraded, edited):
        assert counted(wrong, later) == [1]
    assert counted(wrong, run("a", 1, "timeout"), run("a", 1, 1)) == ["mismatch"]
    assert counted(wrong, run("a", 1, 1, provenance=None)) == ["mismatch"]
    assert counted(run("a", 1, "mismatch", provenance=None), run("a", 1, 1)) == [1]


@pytest.mark.parametrize("reason", BROKEN_RULES)
def test_a_broken_rule_on_one_workload_wins_none(tmp_path, cli, reason):
    lines = [run("a", 1, 0.1), run("a", 2, reason, tolerance=LOOSE), run("b", 1, 5)]
    write_dataset(tmp_path, lines, workloads=[workload(1)])
    report = rank(load_traces(tmp_path))
    assert report.leaderboard[["solution", "passed", "best_on"]].to_numpy().tolist() == [
        ["b", 1, 1],
        ["a", 0, 0],
    ]
    assert f"a broke a rule ({reason})" in report.notes[-1]
    for name in ("a", "a@-1"):
        assert compare("b", name, tmp_path).verdict == "incomplete"
    rows = csv.DictReader(io.StringIO(cli("export", "--dataset", tmp_path, "--latest")[1]))
    assert [(row["reason"], row["latency_ms"]) for row in rows] == [(reason, ""), ("", "5.0")]
    assert cli("report", "--dataset", tmp_path, "--html", tmp_path / "page.html")[0] == 0


@pytest.mark.parametrize("options", [{}, {"provenance": None}], ids=["ours", "without hashes"])
def test_removed_and_edited_workloads_drop_out(counted, options):
    lines = [run("a", n, n, **options) for n in (1, 2, 3, 4)]
    filed = [workload(1), workload(2) | {"axes": {"n": 9}}, workload(3)]
    filed[2]["inputs"] = {"x": {"type": "scalar", "value": 1}}
    assert counted(*lines, workloads=filed) == [1]


def test_a_blob_counts_by_its_content(counted, tmp_path):
    case = workload(1) | {"inputs": {"x": {"type": "safetensors", "path": "x", "tensor_key": "x"}}}
    save_file({"x": np.ones(1)}, tmp_path / "x")
    line = run("a", 1, 1) | {"workload": case}
    line["evaluation"]["provenance"]["workload_hash"] = workload_hash(Workload(**case), tmp_path)
    assert counted(line, workloads=[case]) == [1]
    save_file({"x": np.zeros(1)}, tmp_path / "x")
    assert counted(line, workloads=[case]) == []
    (tmp_path / "x").write_text("version https://git-lfs.github.com/spec/v1")
    assert counted(line, workloads=[case]) == [1]


def test_not_run_is_not_failed(tmp_path, cli):
    write_dataset(tmp_path, [run("a", 1, 1), run("b", 1, 1), run("b", 2, "mismatch")])
    rows = json.loads(cli("report", "--dataset", tmp_path, "--json")[1])["leaderboard"]
    assert [(r["failed"], r["not_run"], r["pass_rate"]) for r in rows] == [(0, 1, 1), (1, 0, 0.5)]
    assert "not run" in cli("report", "--dataset", tmp_path)[1]
    write_dataset(tmp_path, [run("a", 1, 1), run("b", 1, 1), run("b", 2, 1)])
    assert "a was not run on 1" in compare("b", "a", tmp_path).regressions(5)[0]


def test_a_sweep_takes_over_no_leaderboard_and_no_comparison(tmp_path):
    def board(*lines, **options):
        report = rank(load_traces(write_dataset(tmp_path, lines)), **options)
        return [f"{r.solution} {r.passed}/{r.workloads}" for r in report.leaderboard.itertuples()]

    own = [run("quick", 1, 1), run("slow", 1, 5)]
    sweep = [swept(run("slow", n, 5)) for n in (2, 3)]
    assert board(*own, *sweep) == ["quick 1/1", "slow 1/1"]
    assert not compare("slow", "quick", tmp_path).regressions(5)
    assert board(*own, *sweep, swept=True) == ["slow 3/3", "quick 1/3"]
    assert board(*own, *sweep, swept(run("quick", 2, 1))) == ["quick 2/2", "slow 2/2"]
    assert board(*sweep, swept(run("quick", 2, 1))) == ["quick 1/1", "slow 1/1"]
    assert board(*sweep) == ["slow 2/2"]
    write_lines(tmp_path / "workloads/a.jsonl", [{"definition": "scale", "workload": workload(1)}])
    write_lines(
        tmp_path / "workloads/a.sweep.jsonl", [{"definition": "scale", "workload": workload(2)}]
    )
    assert board(*own, run("slow", 2, 5)) == ["quick 1/1", "slow 1/1"]


def test_comparing_runs_follows_the_rule(tmp_path):
    write_dataset(
        tmp_path, [run("a", 1, "mismatch", seed=1), run("a", 1, 1, seed=2), run("b", 1, 2)]
    )
    assert compare("b", "a@-1", tmp_path).verdict == "incomplete"
    write_dataset(tmp_path, [run("a", 1, 2, seed=1), run("a", 1, 1, seed=2, tolerance=LOOSE)])
    with pytest.raises(FibenchError, match="--allow-loose"):
        compare("a", dataset=tmp_path)
    assert compare("a", dataset=tmp_path, allow_loose=True).verdict == "faster"


@pytest.mark.parametrize(
    "command", [["report"], ["report", "--format", "csv"], ["export", "--latest"]], ids=" ".join
)
def test_commands_take_allow_loose(tmp_path, cli, command):
    write_dataset(tmp_path, [run("right", 1, 2), run("sloppy", 1, 1, tolerance=LOOSE)])
    _, out, err = cli(*command, "--dataset", tmp_path)
    assert ("sloppy" in out, "--allow-loose" in out + err) == (False, True)
    assert "sloppy" in cli(*command, "--dataset", tmp_path, "--allow-loose")[1]


@st.composite
def lines(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    outcome = one_of(1, 1, 1, "mismatch", "wrong_shape", "timeout", "input_modified")
    line = run(
        one_of("a", "a", "a", EDITED, "b"),
        one_of(1, 1, 2, 3),
        outcome,
        tolerance=one_of({}, {}, LOOSE, {"rtol": 0, "atol": 0}, {"atol": 0.01}),
        imports=one_of({}, {}, {}, None, {"p": "1"}, {"p": "2"}, {"p": "1", "q": "1"}),
        rules=one_of("1", "1", "2"),
        backward=(backward := one_of(False, False, True)),
        day=one_of(1, 2, 3),
        hardware=one_of(H100, H100, H100, B200),
    )
    evaluation = line["evaluation"]
    if backward and outcome != 1 and one_of(True, False):
        evaluation["forward"] = trace("a", 1, 1)["evaluation"]["performance"]
    evaluation["provenance"] |= one_of({}, {}, {}, {"workload_hash": "edited"})
    evaluation |= one_of({}, {}, {}, {}, {"provenance": None}, {"timestamp": "unreadable"})
    return line


@settings(max_examples=150)
@given(st.lists(lines(), max_size=14), st.booleans(), st.booleans(), st.booleans())
def test_the_frame_and_the_records_give_the_same_results(
    tmp_path_factory, drawn, has_solution, has_workloads, allow_loose
):
    for number, line in enumerate(drawn):
        line["evaluation"]["log"] = str(number)
    filed = ([solution("a")] * has_solution, [workload(1), workload(2)] * has_workloads)
    root = write_dataset(tmp_path_factory.mktemp("d"), drawn, *filed)
    expected = current.tally(
        Dataset(root).traces(), TraceSource(root).state, allow_loose=allow_loose
    )
    found = tally(load_traces(root), allow_loose=allow_loose)
    assert dict(zip(found.counted["log"], found.counted["status"], strict=True)) == {
        evaluation.log: (cause or own).evaluation.status
        for own, evaluation, cause in expected.counted
    }
    assert found.left_out == Counter(cause for _, cause in expected.left_out)


def test_the_report_says_that_a_wrong_output_stands(tmp_path):
    write_dataset(tmp_path, [run("a", 1, "mismatch"), run("a", 1, 1, seed=8)])
    assert rank(load_traces(tmp_path)).notes == [
        f"A wrong output of a on {H100} stands, although a rerun passed."
    ]


def test_an_empty_side_of_a_comparison_keeps_its_swept_workloads(tmp_path):
    write_dataset(tmp_path, [run("a", 1, 1), swept(run("b", 2, 1))])
    assert compare("a", "b", tmp_path).verdict == "incomplete"


def test_prediction_learns_only_from_what_counts(tmp_path):
    lines = [run("a", n, n) for n in (1, 2, 4)]
    options = {"dataset": tmp_path, "time": "latency_ms"}
    write_dataset(tmp_path, [*lines[:2], run("a", 4, 4, tolerance=LOOSE)])
    assert predict("scale", "a", {"n": 3}, allow_loose=True, **options).times
    with pytest.raises(FibenchError, match="at least 3 shapes"):
        predict("scale", "a", {"n": 3}, **options)
    write_dataset(tmp_path, [*lines, run("a", 8, "tampering")])
    with pytest.raises(FibenchError, match="no current, passing trace"):
        predict("scale", "a", {"n": 3}, **options)


def test_the_latest_profiles_are_of_the_current_code_and_workloads(tmp_path):
    def profile(record, n):
        line = trace(record, n, 1)
        launch = {"name": "k", "symbol": "k", "family": "other", "duration_ns": 1}
        sizes = {"axes": {"n": n}, "output_elements": n, "calls": 1, "launches": [launch]}
        kind = {"format": 1, "op_type": "elementwise", "dtype": "float32"}
        return line | line["evaluation"] | line["evaluation"]["provenance"] | sizes | kind

    def sizes(*records):
        write_dataset(tmp_path, records=records, workloads=[workload(1), workload(2)])
        return list(load_profiles(tmp_path, latest=True)["n"])

    write_lines(
        tmp_path / "profiles/a.jsonl", [profile("a", 1), profile(EDITED, 2), profile("b", 3)]
    )
    assert (sizes(), sizes(solution("a"))) == ([2], [1])
