"""`submit`, `merge` and `init` lose nothing, whatever they are given and wherever they stop."""

import itertools
import json
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fibench import Dataset, FibenchError, Solution, catalog
from fibench.dataset.merging import merge
from fibench.dataset.reading import MAX_RECORD_BYTES
from fibench.dataset.submission import submit
from fibench.dataset.validation import validate
from tests.support import synthetic
from tests.support.toys import DOUBLE, HONEST_DOUBLE, solve, write_dataset

TOY = solve(DOUBLE, HONEST_DOUBLE)
OTHER = solve(DOUBLE, "def run(x): return x + x")


def contents(root):
    return {p.relative_to(root): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def with_source(path, content=""):
    return {"sources": [*TOY.to_dict()["sources"], {"path": path, "content": content}]}


@pytest.mark.parametrize(
    "change",
    [
        lambda: with_source("big.txt", "x" * MAX_RECORD_BYTES),
        lambda: with_source("escaped.txt", "\0" * (MAX_RECORD_BYTES // 6)),
        lambda: with_source("é" * 200),
        lambda: with_source("a/" * 3000 + "b"),
        lambda: with_source("solution.json"),
        lambda: {"notes": json.loads("[" * 220 + "]" * 220)},
        lambda: {"notes": json.loads("[" * 300 + "]" * 300)},
        lambda: {"notes": 1 << 70},
        lambda: {"description": "\ud800"},
    ],
)
def test_submit_refuses_what_could_not_be_read_back(tmp_path, change):
    dataset = write_dataset(tmp_path, DOUBLE, [TOY])
    before = contents(tmp_path)
    with pytest.raises(FibenchError, match="could not be read back"):
        submit(dataset, Solution(**TOY.to_dict() | change()), overwrite=True)
    assert contents(tmp_path) == before


def test_submit_checks_a_copy_that_skipped_validation(tmp_path):
    with pytest.raises(FibenchError, match="could not be read back: name"):
        submit(write_dataset(tmp_path, DOUBLE), TOY.model_copy(update={"name": "n" * 300}))


def test_force_replaces_no_other_solution_and_is_hidden_by_none(tmp_path):
    dataset = write_dataset(tmp_path, DOUBLE, [TOY])
    path = dataset.solution_path(DOUBLE, TOY)
    shutil.copy(path, tmp_path / "solutions/0.json")
    submit(dataset, OTHER, overwrite=True)
    assert (dataset.solution("toy").hash, len(dataset.files("solutions"))) == (OTHER.hash, 1)
    path.write_bytes(solve(DOUBLE, HONEST_DOUBLE, "renamed").to_json())
    with pytest.raises(FibenchError, match="holds 'renamed'"):
        submit(dataset, TOY, overwrite=True)


def test_a_listed_source_that_is_missing_is_named(tmp_path, cli):
    write_dataset(tmp_path, DOUBLE, [solve(DOUBLE, HONEST_DOUBLE, files={"table.bin": "01"})])
    cli("unpack", "toy", tmp_path / "work", "--dataset", tmp_path)
    (tmp_path / "work/table.bin").unlink()
    assert "'table.bin'" in cli("submit", tmp_path / "work", "--force", "--dataset", tmp_path)[2]


def test_a_submitted_file_and_its_new_folders_are_synced(tmp_path, monkeypatch):
    dataset, synced, fsync = write_dataset(tmp_path, DOUBLE), set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd)))
    path = submit(dataset, TOY)
    assert {one.stat().st_ino for one in (path, *path.parents[:5])} <= synced


def two_sources(root):
    """They conflict in a blob and a solution, and one has workloads only in its traces."""
    edited = synthetic.solution("a", source="def run(x):\n    return x + x\n")
    sources = []
    for n, solution in enumerate((synthetic.solution("a"), edited), 1):
        given = {"type": "safetensors", "path": "./blob/x.safetensors", "tensor_key": "x"}
        case = synthetic.workload(n) | {"inputs": {"x": given}}
        traces = [synthetic.trace(solution, n, 1.0) | {"workload": case}]
        source = synthetic.write_dataset(root / str(n), traces, [solution], [case] * (n - 1))
        count = {"format": 1, "definition": "scale", "uuid": f"w{n}", "calls": n, "id": "run"}
        synthetic.write_lines(source / "calls/scale.jsonl", [count])
        (source / "blob").mkdir()
        (source / "blob/x.safetensors").write_text(str(n))
        sources.append(source)
    return sources


def merge_until(step, sources, output):
    """Dies, with no cleanup, as it is about to sync for that time. Returns whether it finished."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    steps = itertools.count()
    os.fsync = lambda _: os._exit(1) if next(steps) == step else None
    try:
        merge(sources, output, keep_both=True)
    finally:
        os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_new", [True, False])
def test_a_merge_that_is_killed_anywhere_can_be_run_again(tmp_path, is_new):
    sources = two_sources(tmp_path)

    def output(name):
        return tmp_path / name if is_new else shutil.copytree(sources[0], tmp_path / name)

    assert merge(sources[not is_new :], whole := output("whole"), keep_both=True).is_whole
    for step in itertools.count():
        if merge_until(step, sources[not is_new :], stopped := output(f"step{step}")):
            break
        assert merge(sources[not is_new :], stopped, keep_both=True).is_whole
        assert contents(stopped) == contents(whole), step
    assert step > 10


def test_a_merge_that_runs_out_of_room_can_be_run_again(tmp_path):
    sources, limits = two_sources(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    merge(sources, tmp_path / "whole", keep_both=True)
    largest = max(map(len, contents(tmp_path / "whole").values()))
    for room in range(0, largest, largest // 8):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(FibenchError, match="File too large"):
                merge(sources, tmp_path / f"room{room}", keep_both=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert merge(sources, tmp_path / f"room{room}", keep_both=True).is_whole
        assert contents(tmp_path / f"room{room}") == contents(tmp_path / "whole")


def test_a_merge_replaces_no_file_that_the_output_does_not_refer_to(tmp_path):
    given = {"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}
    case = synthetic.workload(1) | {"inputs": {"x": given}}
    source = synthetic.write_dataset(tmp_path / "source", workloads=[case])
    output = synthetic.write_dataset(tmp_path / "output")
    for size, root in enumerate((source, output), 1):
        save_file({"x": np.ones(size)}, root / "x.safetensors")
    assert [conflict.kind for conflict in merge([source], output).conflicts] == ["blob"]
    assert len(load_file(output / "x.safetensors")["x"]) == 2


def add_line(path, **fields):
    workload = {"uuid": "mine", "axes": {"batch_size": 3}, "inputs": {}}
    with path.open("a") as file:
        file.write(json.dumps({"definition": "rmsnorm_h4096", "workload": workload | fields}))


def test_init_keeps_what_was_added_and_backs_up_what_was_edited(tmp_path, cli):
    cli("init", tmp_path)
    fresh, dataset = contents(tmp_path), Dataset(tmp_path)
    definition = dataset.definition("rmsnorm_h4096")
    add_line(workloads := dataset.workloads_path(definition))
    mine = dataset.solution("torch_rmsnorm_h4096").model_copy(update={"author": "me"})
    submit(dataset, mine, overwrite=True)
    dataset.definition_path(definition).rename(tmp_path / "definitions/moved.json")
    before = contents(tmp_path)
    assert (cli("init", tmp_path)[0], contents(tmp_path)) == (0, before)

    others = [next(path for path in fresh if path.parts[0] == top) for top in ("blob", "solutions")]
    for path in others:
        (tmp_path / path).write_text("edited")
    workloads.write_text(workloads.read_text().replace('"batch_size":7', '"batch_size":8'))
    edited = {p: data for p, data in contents(tmp_path).items() if data != before[p]}
    assert cli("init", tmp_path)[0] == 2
    code, _, notice = cli("init", tmp_path, "--force")
    assert (code, len(edited), contents(Path(notice.split()[-1]))) == (0, 3, edited)
    assert all((tmp_path / path).read_bytes() == fresh[path] for path in others)
    assert dataset.workloads("rmsnorm_h4096")[-1].uuid == "mine"
    assert (dataset.solution(mine.name).author, validate(Dataset(tmp_path))) == ("me", [])


def test_define_keeps_added_workloads_unless_they_no_longer_fit(tmp_path):
    name = "rmsnorm_h4096"
    first = catalog.define(tmp_path, "rmsnorm")
    add_line(path := Dataset(tmp_path).workloads_path(first))
    path.write_text(path.read_text() + "\n")
    add_line(path, uuid="pinned", axes={"batch_size": 3, "hidden_size": 4096})
    catalog.define(tmp_path, "rmsnorm", {"hidden_size": 64}, name=name, overwrite=True)
    uuids = {workload.uuid for workload in Dataset(tmp_path).workloads(name)}
    assert ("mine" in uuids, "pinned" in uuids, validate(Dataset(tmp_path))) == (True, False, [])
    assert "pinned" in next(tmp_path.glob(".replaced/**/*.jsonl")).read_text()
