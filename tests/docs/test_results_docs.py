"""The manual's examples and the notebook run on the repository's own H100 traces."""

import shlex
import shutil

import nbformat
from nbclient import NotebookClient

from fibench.schema import noise
from tests.support.manual import ROOT, blocks

PAGE = "docs/results.md"


def other_kernels(_, names):
    return [name for name in names if ".json" in name and "rmsnorm" not in name]


def test_the_examples_run(cli, tmp_path, monkeypatch):
    for folder in ("definitions", "solutions", "workloads", "traces"):
        shutil.copytree(ROOT / folder, tmp_path / "data" / folder, ignore=other_kernels)
    monkeypatch.chdir(tmp_path / "data")
    commands = [shlex.split(line) for line in blocks(PAGE, "sh").splitlines()]
    assert len(commands) > 5
    for _, *arguments in commands:
        code, _, errors = cli(*arguments)
        assert (code, errors) == (0, ""), arguments
    exec(blocks(PAGE, "python"), scope := {})
    assert scope["comparison"].ratio > 0


def test_the_manual_gives_the_noise_floors_in_use():
    for floor in (noise.REPLAYED_FLOOR, noise.EAGER_FLOOR, noise.HOST_FLOOR):
        assert f"| {floor:.0%} + {noise.JITTER_MS * 1000:g} µs |" in (ROOT / PAGE).read_text()


def test_the_notebook_runs_and_draws_its_plots():
    notebook = nbformat.read(ROOT / "examples/reading_traces.ipynb", as_version=4)
    NotebookClient(notebook, timeout=120).execute(cwd=ROOT / "examples")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    figures = [output.get("data", {}).get("application/vnd.plotly.v1+json") for output in outputs]
    assert [bool(figure["data"]) for figure in figures if figure] == [True] * 3
    assert not [output for output in outputs if output.get("name") == "stderr"]
