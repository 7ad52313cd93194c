"""Results with a backward pass, beside those without, in reports, comparisons and exports."""

import io
import json
import warnings

import pandas as pd
import pytest

import fibench
from fibench.analysis import compare, latest, rank
from fibench.analysis.export.passes import error_budgets
from tests.support.synthetic import definition, solution, trace, workload, write_dataset


def both(name, n, forward_ms, backward_ms, **options):
    """A run with `--backward`. A pass with no time fails."""
    line = trace(name, n, backward_ms and forward_ms, **options)
    evaluation = line["evaluation"]
    evaluation["provenance"]["settings"]["backward"] = True
    if forward_ms:
        forward, autograd, backward = (
            trace(name, n, ms)["evaluation"].get("performance")
            for ms in (forward_ms, 1.5 * forward_ms, backward_ms)
        )
        forward["autograd"] = autograd
        evaluation["performance" if backward else "forward"] = forward
        forward |= {"backward": backward} if backward else {}
    return line


def dataset(root, *lines):
    return write_dataset(root, lines, [solution(name) for name in {t["solution"] for t in lines}])


@pytest.mark.parametrize(("day", "forward_ms"), [(1, 3), (3, 2)], ids=["before", "after"])
def test_neither_pass_erases_the_other(tmp_path, cli, day, forward_ms):
    dataset(tmp_path, both("a", 1, 3.0, None, day=2), trace("a", 1, 2.0, day=day))
    traces = fibench.load_traces(tmp_path)
    assert sorted(latest(traces)["status"]) == ["PASSED", "RUNTIME_ERROR"]
    assert latest(traces, "backward")["status"].tolist() == ["RUNTIME_ERROR"]
    forward = latest(traces, "forward")[["status", "kernel_gpu_ms", "kernel_gpu_ms_clock"]]
    assert forward.to_numpy().tolist() == [["PASSED", forward_ms, "cupti"]]
    report = json.loads(cli("report", "--dataset", tmp_path, "--json")[1])
    assert report["leaderboard"][0]["geomean_ms"] == pytest.approx(forward_ms)
    assert "backward pass of a fails on 1" in report["notes"][0]
    exported = pd.read_csv(io.StringIO(cli("export", "--dataset", tmp_path, "--latest")[1]))
    assert sorted(exported["status"]) == ["PASSED", "RUNTIME_ERROR"]


@pytest.fixture
def trained(tmp_path):
    return dataset(
        tmp_path,
        both("a", 1, 1.0, 8.0),
        both("b", 1, 2.0, 4.0),
        both("wrong_gradient", 1, 0.5, None),
        both("wrong_output", 1, None, None),
        *(trace(name, 1, 1.0, day=2) for name in ("a", "wrong_gradient", "forward_only")),
    )


def test_report_ranks_backward_times(trained, cli):
    ranking = ("report", "--dataset", trained, "--time", "backward_kernel_gpu_ms")
    rows = json.loads(cli(*ranking, "--json")[1])["leaderboard"]
    assert [(row["solution"], row["passed"]) for row in rows] == [
        *(("b", 1), ("a", 1), ("wrong_gradient", 0), ("wrong_output", 0))
    ]
    assert rows[0]["geomean_ms"] == pytest.approx(4)
    assert rows[0]["speedup_over_reference"] == pytest.approx(25)
    assert (rows[0]["time"], rows[0]["clock"]) == ("backward_kernel_gpu_ms", "cupti")
    assert cli(*ranking, "--html", trained / "page.html")[0] == 0


def test_compare_takes_backward_times(trained, cli):
    found = compare("a", "b", trained, time="backward_kernel_gpu_ms")
    assert (found.ratio, found.verdict) == (pytest.approx(0.5), "faster")
    assert found.high < 0.51
    assert compare("a", "b", trained).ratio == pytest.approx(2)
    with pytest.raises(fibench.FibenchError, match="forward_only has no result with a backward"):
        compare("a", "forward_only", trained, time="backward_kernel_ms")


def test_gate_on_forward_times_stops_a_wrong_gradient(trained, cli):
    gate = ("--dataset", trained, "--fail-if-slower", "5")
    code, _, err = cli("compare", "a", "wrong_gradient", *gate)
    assert (code, "backward pass of wrong_gradient fails" in err) == (1, True)
    assert cli("compare", "a", "forward_only", *gate)[0] == 0


def test_report_says_when_no_result_has_a_backward_pass(tmp_path, cli):
    dataset(tmp_path, trace("a", 1, 1.0))
    assert "--backward" in cli("report", "--dataset", tmp_path, "--time", "backward_kernel_ms")[1]


def test_export_pairs_the_backward_pass_with_the_forward_pass_under_autograd(tmp_path):
    traces = fibench.load_traces(dataset(tmp_path, both("a", 1, 2.0, 5.0), both("b", 1, 4.0, None)))
    benches = error_budgets(traces, {"scale": definition()})["bench"].map(json.loads)
    assert [(bench["fwd_ms"], bench.get("bwd_ms")) for bench in benches] == [(3, 5), (6, None)]


@pytest.mark.parametrize("axes", [0, 90])
@pytest.mark.parametrize("backward", [False, True])
def test_wide_frames_are_not_fragmented(tmp_path, axes, backward):
    lines = [both("a", 1, 2.0, 5.0), both("b", 1, 4.0, None)] if backward else [trace("a", 1, 1.0)]
    for line in lines:
        line["workload"]["axes"] |= {f"axis{index}": 1 for index in range(axes)}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        traces = fibench.load_traces(dataset(tmp_path, *lines))
        ranked = [rank(traces, time=time) for time in (None, "backward_kernel_ms")]
    assert [len(report.results) for report in ranked] == ([2, 2] if backward else [1, 0])


def test_remeasuring_a_backward_time_runs_the_backward_pass(tmp_path, cli):
    write_dataset(tmp_path, records=[solution("a"), solution("b")], workloads=[workload(64)])
    options = ("--remeasure", "--rounds", "1", "--device", "cpu", "--time", "backward_kernel_ms")
    found = json.loads(cli("compare", "a", "b", "--dataset", tmp_path, *options, "--json")[1])
    assert found["time"] == "backward_kernel_ms"
    assert found["workloads"][0]["b_ms"] > 0
