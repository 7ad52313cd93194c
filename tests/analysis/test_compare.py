import json
import math
import random
import statistics
from collections import Counter
from pathlib import Path

import pytest

import fibench
from fibench.analysis import compare, remeasure
from fibench.errors import FibenchError
from tests.support.synthetic import B200, solution, trace, workload, write_dataset, write_lines


def times(name, *values, **options):
    return [trace(name, n, ms, **options) for n, ms in enumerate(values, 1)]


def test_each_workload_gets_an_interval_and_a_verdict(tmp_path):
    write_dataset(tmp_path, [*times("a", 1, 1, 1), *times("b", 0.5, 1.005, 8)])
    result = compare("a", "b", tmp_path)
    assert list(result.workloads["verdict"]) == ["faster", "no clear difference", "slower"]
    assert result.low < result.ratio == pytest.approx(4.02 ** (1 / 3))
    assert (result.verdict, result.high > result.ratio) == ("slower", True)
    mirrored = compare("b", "a", tmp_path)
    assert (mirrored.verdict, mirrored.high) == ("faster", pytest.approx(1 / result.low))


def test_noise_between_processes_is_rarely_a_difference_and_five_percent_always_is(tmp_path):
    draw, verdicts = random.Random(0), Counter()

    def run(name, slowdown):
        shift = slowdown * draw.gauss(1, 0.005)
        return times(name, *(ms * shift * draw.gauss(1, 0.002) for ms in (0.02, 0.1, 1)))

    for _ in range(20):
        write_dataset(tmp_path, [*run("a", 1), *run("copy", 1), *run("worse", 1.05)])
        verdicts.update((b, compare("a", b, tmp_path).verdict) for b in ("copy", "worse"))
    assert verdicts["copy", "no clear difference"] >= 19
    assert verdicts["worse", "slower"] == 20


def test_runs_of_one_solution(tmp_path):
    old = solution("a", source="def run(x):\n    return x + x\n")
    runs = [times(old, 1, 1, seed=500), times("a", 2, 2, seed=600, day=2)]
    write_dataset(
        tmp_path, [*runs[1], *runs[0], *times("a", 8, 8, seed=600, day=3)], [solution("a")]
    )
    assert compare("a", dataset=tmp_path).ratio == pytest.approx(4)
    assert compare("a@1", "a@2", tmp_path).ratio == pytest.approx(2)
    assert compare("a@500", "a", tmp_path).ratio == pytest.approx(8)
    with pytest.raises(FibenchError, match=r"no run 4(?s:.*)a@3: 2026-03-03"):
        compare("a@4", "a", tmp_path)


def test_runs_without_a_seed_and_results_in_files(tmp_path):
    before, after = (times("a", ms, ms, day=ms, provenance=None) for ms in (1, 3))
    assert compare("a", dataset=write_dataset(tmp_path, before + after)).ratio == pytest.approx(3)
    files = [write_lines(tmp_path / f"{n}.jsonl", run) for n, run in enumerate((before, after))]
    assert compare(*map(str, files), dataset="no dataset is needed").ratio == pytest.approx(3)


@pytest.mark.parametrize(
    ("candidate", "percent", "code"),
    [
        ([1.03] * 8, "5", 0),
        ([1.07] * 8, "5%", 1),
        ([1.005] * 8, "0", 0),
        ([0.9] * 7 + [1.5], "5", 1),
        ([0.1] * 7 + [None], "5", 1),
        ([0.1] * 7, "5", 1),
        ([1] * 8, "nan", 2),
    ],
)
def test_the_gate(cli, tmp_path, candidate, percent, code):
    write_dataset(tmp_path, [*times("a", *[1] * 8), *times("b", *candidate)])
    assert cli("compare", "a", "b", "--dataset", tmp_path, "--fail-if-slower", percent)[0] == code


def test_leaving_a_workload_out_is_never_faster(cli, tmp_path):
    write_dataset(tmp_path, [*times("a", 1, 1), *times("b", 0.1, None)])
    code, output, _ = cli("compare", "a", "b", "--dataset", tmp_path, "--json")
    result = json.loads(output)
    assert (code, result["verdict"]) == (0, "incomplete")
    assert result["workloads"][1]["verdict"] == "only A passes"
    for kind in ("table", "csv", "markdown"):
        assert (
            "RUNTIME_ERROR" in cli("compare", "a", "b", "--dataset", tmp_path, "--format", kind)[1]
        )


def test_a_workload_that_was_edited_is_not_compared(tmp_path):
    edited = times("b", 1, 0.1)
    edited[1]["evaluation"]["provenance"]["workload_hash"] = "edited"
    result = compare("a", "b", write_dataset(tmp_path, [*times("a", 1, 1), *edited]))
    assert (result.ratio, len(result.notes)) == (1, 1)


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (times("b", 1, hardware="NVIDIA L4"), "different hardware"),
        (times("b", 1, clock="cuda_events"), "different clocks"),
        (times(solution("b", definition="other"), 1), "different definitions"),
        (times("b", 1) + times("b", 1, hardware=B200), "choose one with --hardware"),
        ([], "no results for 'b'"),
    ],
)
def test_what_cannot_be_compared_is_refused(tmp_path, theirs, message):
    write_dataset(tmp_path, [*times("a", 1), *times("a", 1, hardware=B200), *theirs])
    with pytest.raises(FibenchError, match=message):
        compare("a", "b", tmp_path)


def test_remeasuring_finds_an_edit_slower_and_saves_nothing(cli, tmp_path):
    root = write_dataset(tmp_path / "data", [], [solution("a")], [workload(64)])
    edit = tmp_path / "edit.py"
    edit.write_text("import time\ndef run(x):\n    time.sleep(0.005)\n    return x * 2\n")
    options = ("--remeasure", "--rounds", 2, "--device", "cpu", "--fail-if-slower", 50, "--json")
    code, output, _ = cli("compare", "a", edit, "--dataset", root, *options)
    result = json.loads(output)
    assert (code, result["verdict"], result["clock"]) == (1, "slower", "host")
    assert fibench.load_traces(root).empty


@pytest.mark.gpu
def test_a_solution_and_its_copy_show_no_clear_difference():
    """One round, as with stored results, so that the noise floor alone must cover the repeat."""
    with fibench.Evaluator(Path(__file__).parents[2], "cuda") as evaluator:
        original = evaluator.dataset.solution("triton_rmsnorm_h4096")
        copy = original.model_copy(update={"name": "copy"})
        by_size = sorted(
            evaluator.dataset.workloads("rmsnorm_h4096"), key=lambda w: w.axes["batch_size"]
        )
        chosen = [by_size[index * (len(by_size) - 1) // 3] for index in range(4)]
        results = [remeasure(evaluator, original, copy, chosen, rounds=1) for _ in range(20)]
    overall = Counter(result.verdict for result in results)
    singly = Counter(verdict for result in results for verdict in result.workloads["verdict"])
    margin = statistics.median(result.high / result.ratio - 1 for result in results)
    print(f"\nOverall: {dict(overall)}\nBy workload: {dict(singly)}\nMedian margin: {margin:.2%}")
    for index, case in enumerate(chosen):
        rows = [result.workloads.iloc[index] for result in results]
        worst = max(abs(math.log(row["ratio"])) for row in rows)
        allowed = statistics.median(row["high"] / row["ratio"] - 1 for row in rows)
        print(f"{case.label}: {rows[0]['a_ms']:.4f} ms, worst {worst:.2%}, margin {allowed:.2%}")
    assert overall["no clear difference"] >= 19
    assert margin < 0.06, "an interval this wide would hide real changes"
