"""What is exported of a solution that was edited between sweeps."""

import csv
import io
import shutil

import pytest

from fibench.catalog import define
from fibench.dataset.writing import write_file
from fibench.sweep import sweep
from tests.support.toys import solve

BASE = "causal_attention_d16"
RIGHT = """
def run(q, k, v):
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    output = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return output.transpose(1, 2)
"""
WRONG = RIGHT.replace("True", "False")


class Desk:
    def __init__(self, bench, cli):
        self._bench, self._cli, self._root = bench, cli, bench.dataset.root
        for folder in self._root.iterdir():
            shutil.rmtree(folder)
        self._definition = define(self._root, "causal_attention", {"head_dim": 16})
        self.warning = ""

    def file(self, source, name="mine"):
        return solve(self._definition, source, name)

    def submit(self, source, name="mine", definition=None):
        definition = definition or self._definition
        solution = solve(definition, source, name)
        write_file(self._bench.dataset.solution_path(definition, solution), solution.to_json())
        return name

    def sweep(self, solution, head_dim="8,16", seq_len=4, **options):
        axes = {"head_dim": head_dim, "seq_len": seq_len}
        sweep(self._bench, BASE, axes, solutions=solution, iterations=1, warmup_runs=0, **options)

    def rows(self):
        code, out, self.warning = self._cli(
            "export", "--dataset", self._root, "--layout", "attention-passes"
        )
        assert code == 0, self.warning
        rows = csv.DictReader(io.StringIO(out))
        return [" ".join(row[key] for key in ("d", "seq_len", "impl", "status")) for row in rows]


@pytest.fixture
def desk(bench, cli):
    return Desk(bench, cli)


@pytest.mark.parametrize("name", ["mine", f"mine_{BASE}"])
def test_only_the_filed_source_counts_wherever_it_was_carried(desk, name):
    desk.sweep(desk.submit(WRONG, name), "8,16,32")
    desk.sweep(desk.submit(RIGHT, name))
    assert desk.rows() == ["8 4 mine PASSED", "16 4 mine PASSED"]
    assert "left out 3 of the traces" in desk.warning


def test_an_older_files_backward_pass_does_not_hide_the_newer_one(desk):
    desk.sweep(desk.file(RIGHT), 8, "4,5", backward=True)
    desk.sweep(desk.file(WRONG), 8)
    assert desk.rows() == ["8 4 mine INCORRECT_NUMERICAL"]


def test_an_edited_file_counts_once_it_is_submitted(desk):
    desk.sweep(desk.submit(WRONG))
    desk.sweep(desk.file(RIGHT), seq_len=5)
    assert desk.rows() == ["8 4 mine INCORRECT_NUMERICAL", "16 4 mine INCORRECT_NUMERICAL"]
    assert "left out 2 of the traces, of mine, " in desk.warning
    desk.submit(RIGHT)
    assert desk.rows() == ["8 5 mine PASSED", "16 5 mine PASSED"]


def test_namesakes_are_no_versions_of_each_other(desk, bench):
    other = define(bench.dataset.root, "causal_attention", {"head_dim": 8})
    own = desk.submit(RIGHT + "# tuned", f"mine_{other.name}", other)
    sweep(bench, other.name, {"seq_len": 4}, solutions=own, iterations=1)
    desk.sweep(desk.submit(RIGHT), 16)
    desk.sweep(["sdpa", desk.file(RIGHT, "sdpa")], 8)
    assert desk.rows() == [
        *(f"8 4 {impl} PASSED" for impl in ("baseline/sdpa", "mine", "tests/sdpa")),
        "16 4 mine PASSED",
    ]
    assert not desk.warning
