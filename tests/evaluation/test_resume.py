"""Real evaluations, and what `resume`, the report, the server's page and `apply` make of them."""

import asyncio

import pytest

import fibench
from fibench.analysis import latest
from fibench.serve.leaderboard import LeaderboardCache
from tests.support.applied import double, ones
from tests.support.toys import HONEST_DOUBLE, Bench, define, solve, workload, write_dataset

SLOW = define(
    "double",
    {"x": "float32 rows 256"},
    {"y": "float32 rows 256"},
    "import time\ndef run(x):\n    time.sleep(0.003)\n    return x * 2\n",
)
CASES = [workload(SLOW, 4), workload(SLOW, 16)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder))
        patch.syspath_prepend(folder)
        yield folder


@pytest.fixture(scope="module")
def evaluator(library, tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("dataset"), "cpu") as opened:
        yield opened


@pytest.fixture
def evaluate(evaluator):
    for folder in ("traces", "solutions"):
        for path in evaluator.dataset.files(folder):
            path.unlink()

    def run(source, workloads=None, *, is_filed=True, **options):
        solution = solve(SLOW, source)
        write_dataset(evaluator.dataset.root, SLOW, [solution] * is_filed, CASES)
        results = evaluator.evaluate(SLOW, [solution], workloads, iterations=3, **options)
        return [trace.evaluation.reason for trace in results], results.resumed

    return run


def explained(evaluator, **config):
    with fibench.enable_apply(evaluator.dataset.root, fibench.ApplyConfig(**config)):
        return fibench.explain(double, ones())


def test_an_imported_package_is_part_of_the_code(evaluator, evaluate, library):
    source = "def run(x):\n    import own_kernels\n    return own_kernels.double(x)\n"
    board = LeaderboardCache(evaluator.dataset)
    (library / "own_kernels.py").write_text("def double(x): return x * 3")
    assert evaluate(source) == (["mismatch"] * 2, 0)
    (library / "own_kernels.py").write_text("def double(x): return x + x  # mended")
    assert evaluate(source, resume=True) == ([None] * 2, 0)
    assert evaluate(source, resume=True) == ([None] * 2, 2)
    assert explained(evaluator).solution == "toy"
    assert b'"passed":2' in asyncio.run(board.page())
    (library / "own_kernels.py").write_text("def double(x): return x * 0")
    assert "has changed since" in explained(evaluator).reason
    assert b'"passed":2' not in asyncio.run(board.page())
    assert evaluate(source, resume=True) == (["mismatch"] * 2, 0)


def test_a_wrong_output_stands_until_the_tolerance_is_loosened(evaluator, evaluate):
    source = "def run(x): return x * 2.2"
    assert evaluate(source, seed=1) == (["mismatch"] * 2, 0)
    assert evaluate(source, resume=True, seed=2, timeout=99) == (["mismatch"] * 2, 2)
    assert evaluate(source, resume=True, rtol=0.2) == ([None] * 2, 0)
    assert evaluate(source, resume=True, rtol=0.2) == ([None] * 2, 2)
    assert evaluate(source, resume=True) == (["mismatch"] * 2, 2)
    assert explained(evaluator).candidates["toy"] == "failed at this shape"
    assert explained(evaluator, allow_loose=True).solution == "toy"


def test_a_stricter_tolerance_condemns_nothing(evaluator, evaluate):
    source = "def run(x): return x * 2.000001"
    assert evaluate(source) == ([None] * 2, 0)
    assert evaluate(source, resume=True, rtol=0, atol=0) == (["mismatch"] * 2, 0)
    assert evaluate(source, resume=True, rtol=0, atol=0) == (["mismatch"] * 2, 2)
    assert evaluate(source, resume=True) == ([None] * 2, 2)
    assert explained(evaluator).solution == "toy"


def test_resume_leaves_the_report_showing_what_it_returns(evaluator, evaluate):
    source = "import time\ntime.sleep(0.8)\n" + HONEST_DOUBLE
    evaluate(source, is_filed=False)
    for other, timeout, reason in (
        (source, 0.5, "timeout"),
        ("def run(x): return x", 9, "mismatch"),
    ):
        assert evaluate(other, is_filed=False, timeout=timeout)[0] == [reason] * 2
        assert evaluate(source, is_filed=False, resume=True) == ([None] * 2, 0)
        assert list(latest(fibench.load_traces(evaluator.dataset))["status"]) == ["PASSED"] * 2


def test_a_solution_that_broke_a_rule_is_never_applied(evaluator, evaluate):
    source = "def run(x): return x.mul_(2) if len(x) == 4 else x * 2"
    assert evaluate(source) == (["input_modified", None], 0)
    assert explained(evaluator).candidates["toy"] == "broke a rule (input_modified)"
    with pytest.warns(UserWarning, match="toy broke a rule"):
        assert evaluate(source, CASES[1:], resume=True) == ([None], 1)


def test_apply_forgets_a_removed_workload_but_not_a_wrong_output_on_it(evaluator, evaluate):
    evaluate(HONEST_DOUBLE)
    write_dataset(evaluator.dataset.root, SLOW, [], CASES[:1])
    assert "from 4 to 4" in explained(evaluator).candidates["toy"]
    evaluate("def run(x): return x * (2 + (len(x) == 16))")
    write_dataset(evaluator.dataset.root, SLOW, [], CASES[:1])
    refused = explained(evaluator, on_miss_policy="use_def_best")
    assert refused.candidates["toy"] == "failed at this shape"


@pytest.mark.parametrize("factor", [2, 3])
def test_verdicts_of_earlier_checks_are_taken_again(evaluator, evaluate, factor):
    source = f"def run(x): return x * {factor}"
    reasons, _ = evaluate(source)
    assert evaluate(source, resume=True) == (reasons, 2)
    for path in evaluator.dataset.root.glob("traces/**/*.jsonl"):
        path.write_text(path.read_text().replace(',"checks_version":2', ""))
    assert evaluate(source, resume=True) == (reasons, 0)
