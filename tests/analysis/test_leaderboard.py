import csv
import io
import json
import math

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fibench.analysis import load_traces, rank
from tests.support.synthetic import B200, H100, definition, solution, trace, write_dataset


@pytest.fixture
def ranked(tmp_path):
    def run(traces, records=(), **options):
        return rank(load_traces(write_dataset(tmp_path, traces, records)), **options)

    return run


def times(name, *values, **options):
    return [trace(name, n, ms, **options) for n, ms in enumerate(values, 1)]


def ranks(report):
    return dict(zip(report.leaderboard["solution"], report.leaderboard["rank"], strict=True))


def test_speedups_are_geometric_means(ranked):
    records = [solution("plain", "baseline"), solution("tuned")]
    report = ranked([*times("plain", 10, 40), *times("tuned", 10, 10)], records)
    tuned, plain = report.leaderboard.to_dict("records")
    assert (tuned["solution"], tuned["baseline"], tuned["pass_rate"]) == ("tuned", "plain", 1)
    assert [tuned[f"speedup_over_{x}"] for x in ("reference", "baseline")] == pytest.approx([10, 2])
    assert (plain["rank"], plain["geomean_ms"], plain["best_on"]) == (2, pytest.approx(20), 1)
    assert list(report.best["tied_with"]) == [["tuned"], []]


def test_the_baseline_can_be_named(ranked):
    report = ranked([*times("a", 1), *times("b", 4)], baseline="a")
    assert list(report.leaderboard["speedup_over_baseline"]) == pytest.approx([1, 0.25])


def test_the_latest_result_counts_not_the_best_or_the_last_line(ranked):
    traces = [trace("a", 1, 9, day=3), trace("a", 1, 1), trace("b", 1, None, day=2)]
    a, b = ranked([*traces, trace("b", 1, 1)]).leaderboard.to_dict("records")
    assert (a["geomean_ms"], b["passed"], b["failed"]) == (pytest.approx(9), 0, 1)


def test_results_for_changed_code_or_workloads_are_left_out(ranked):
    edited = solution("a", source="def run(x):\n    return x + x\n")
    report = ranked([*times("a", 1), *times("b", 2)], [edited])
    assert ranks(report) == {"b": 1}
    assert "has changed" in report.notes[0]
    newer = trace("d", 1, 5, day=2)
    newer["evaluation"]["provenance"]["workload_hash"] = "edited"
    assert ranks(ranked([*times("c", 1), newer])) == {"d": 1}


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.floats(0.001, 100), min_size=3, max_size=3), min_size=2, max_size=4),
    st.sets(st.integers(0, 2), min_size=1),
    st.booleans(),
)
def test_nothing_is_gained_by_failing_or_skipping(tmp_path_factory, table, dropped, fails):
    def standing(own):
        others = [line for k, row in enumerate(table[1:]) for line in times(f"s{k}", *row)]
        records = [solution("own", "olga"), *(solution(f"s{k}", f"a{k}") for k in range(3))]
        root = write_dataset(tmp_path_factory.mktemp("d"), [*own, *others], records)
        report = rank(load_traces(root))
        rows = report.leaderboard.query("solution == 'own'").to_dict("records")
        return rows, list(report.authors.query("author == 'olga'")["rank"])

    honest = times("own", *table[0])
    kept = [line for n, line in enumerate(honest) if n not in dropped]
    (before,), (author_before,) = standing(honest)
    after, author_after = standing(kept + [trace("own", n + 1, None) for n in dropped] * fails)
    assert all(row["rank"] == len(table) >= before["rank"] for row in after)
    assert all(math.isnan(row["speedup_over_reference"]) for row in after)
    assert all(place >= author_before for place in author_after)


def test_differences_inside_the_noise_are_ties(ranked):
    close = {"a": 1.0, "b": 1.01, "c": 1.02, "d": 1.1}
    traces = [line for name, ms in close.items() for line in times(name, ms, ms)]
    assert ranks(ranked(traces)) == {"a": 1, "b": 1, "c": 3, "d": 4}
    assert ranks(ranked([*times("a", 0.002), *times("b", 0.00206)])) == {"a": 1, "b": 1}
    assert ranks(ranked([*times("a", 1), *times("b", 1.2, spread=0.3)])) == {"a": 1, "b": 1}


def test_hardware_and_clocks_never_meet(ranked):
    traces = [*times("a", 1, None), *times("b", 2, clock="cuda_events"), *times("c", 3, 3)]
    board = ranked([*traces, *times("a", 9, hardware=B200)]).leaderboard
    assert board[["hardware", "clock", "solution", "rank", "passed"]].to_numpy().tolist() == [
        [B200, "cupti", "a", 1, 1],
        [H100, "cupti", "c", 1, 2],
        [H100, "cupti", "a", 2, 1],
        [H100, "cuda_events", "b", 1, 1],
    ]


def test_frames_can_be_concatenated_and_ranked(tmp_path):
    first = write_dataset(tmp_path / "first", times("a", 2, provenance=None))
    second = write_dataset(tmp_path / "second", times("b", 1), [solution("b")])
    assert ranks(rank(pd.concat(map(load_traces, (first, second))))) == {"b": 1, "a": 2}


def test_the_seeds_two_gpus_get_a_board_each(shared):
    board = rank(load_traces(shared / "seeds/003/traces.jsonl")).leaderboard
    assert board[["hardware", "time", "workloads"]].to_numpy().tolist() == [
        ["NVIDIA B200", "latency_ms", 3],
        ["NVIDIA H100 NVL", "kernel_gpu_ms", 48],
    ]


def test_authors_rank_by_definitions_solved_and_then_by_their_best_solutions(ranked):
    entries = [
        (solution("ann_slow", "ann"), 50),
        (solution("ann_fast", "ann"), 2),
        (solution("ann_other", "ann", "other"), 8),
        (solution("bob_only", "bob"), 1),
        (solution("cy_one", "cy"), 4),
        (solution("cy_other", "cy", "other"), 8),
    ]
    records = [definition(), definition("other"), *(record for record, _ in entries)]
    authors = ranked([trace(record, 1, ms) for record, ms in entries], records).authors
    assert list(zip(authors["author"], authors["solved"], strict=True)) == [
        ("ann", 2),
        ("cy", 2),
        ("bob", 1),
    ]
    assert authors["speedup_over_reference"][0] == pytest.approx(25)


def test_every_format_shows_the_same_ranking(cli, tmp_path):
    write_dataset(tmp_path, [*times("quick", 1, 1), *times("broken", 0.1, None), b"{torn"])
    report = ("report", "--dataset", tmp_path)
    code, table, errors = cli(*report)
    assert (code, "all.jsonl:5" in errors) == (0, True)
    assert " ".join(table.splitlines()[2].split()) == "1 quick - 2/2 100% 1 1.00 ms 100x -"
    assert "(1,000x)" in table
    assert "Best per workload" in table
    rows = json.loads(cli(*report, "--json")[1])["leaderboard"]
    assert [row["speedup_over_reference"] for row in rows] == [pytest.approx(100), None]
    best = list(csv.DictReader(io.StringIO(cli(*report, "--format", "csv", "--table", "best")[1])))
    assert [(row["axes"], row["solution"]) for row in best] == [("n=1", "broken"), ("n=2", "quick")]
    assert "| 1 | quick | - | 2/2 |" in cli(*report, "--format", "markdown")[1]


def test_names_stay_text_in_every_format(cli, tmp_path):
    name = "=SUM(A1)|<b>[x](y)\n\x1b[2J"
    report = ("report", "--dataset", write_dataset(tmp_path, times(name, 1)), "--format")
    table, markdown, spreadsheet = (cli(*report, kind)[1] for kind in ("table", "markdown", "csv"))
    assert "\x1b" not in table + markdown + spreadsheet
    assert r"| =SUM(A1)\|\<b\>\[x\](y) " in markdown
    assert next(csv.DictReader(io.StringIO(spreadsheet)))["solution"].startswith("'=SUM")
    assert json.loads(cli(*report, "json")[1])["best"][0]["solution"] == name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--definition", "scael"], "did you mean 'scale'"),
        (["--hardware", "B200"], "no results for the hardware 'B200'"),
        (["--baseline", "quik"], "did you mean 'quick'"),
        (["--time", "kernel"], "did you mean 'kernel_ms'"),
        (["--format", "csv", "--table", "best", "authors"], "one table"),
    ],
)
def test_mistakes_are_named(cli, tmp_path, options, message):
    code, _, errors = cli(
        "report", "--dataset", write_dataset(tmp_path, times("quick", 1)), *options
    )
    assert (code, message in errors) == (2, True)


def test_nothing_to_rank_is_said(cli, tmp_path):
    assert "nothing to rank" in cli("report", "--dataset", write_dataset(tmp_path))[1]
    write_dataset(tmp_path, times("a", 1))
    assert "having no e2e_ms" in cli("report", "--dataset", tmp_path, "--time", "e2e_ms")[1]
