import json
import re
import shlex

import pandas as pd
import pytest
import torch

from fibench import Dataset
from fibench.catalog import define
from fibench.sweep.grid import Grid
from fibench.sweep.target import SweepTarget
from tests.support.manual import ROOT, blocks

PAGE = "docs/sweeps.md"


def commands(language):
    return [
        shlex.split(line)[1:] for line in blocks(PAGE, language).replace("\\\n", "").splitlines()
    ]


def long_example(word):
    return next(words for words in commands("console") if word in words)


def grid_of(words, folder):
    """Each case that the command would run: its dtype and all of its axes."""
    (folder / "definitions").mkdir()
    target = SweepTarget(Dataset(folder), None, words[words.index("--family") + 1], None)
    axes = dict(word.split("=") for word in words if "=" in word)
    shapes, left_out = Grid(target, axes, words[words.index("--dtype") + 1]).cases()
    assert not left_out
    return [{**shape.variant.constants, **shape.axes, **shape.point} for shape in shapes]


def test_the_examples_run(cli, tmp_path, monkeypatch):
    define(tmp_path, "rmsnorm")
    monkeypatch.chdir(tmp_path)
    for command in commands("sh"):
        quick = ["--device", "cpu", "--iterations", 1] if command[0] == "sweep" else []
        code, out, error = cli(*command, *quick)
        assert code == 0, out + error
    assert pd.read_csv("batches.csv")["fused_to_parts_ratio"].notna().tolist() == [True, True]
    assert set(pd.read_parquet("traces.parquet")["status"]) == {"PASSED"}
    assert pd.read_csv("attention.csv")["bwd_ms"].notna().tolist() == [True, True]
    assert pd.read_csv("budgets.csv")["grad"].sum() == 2
    exec(blocks(PAGE, "python"), {})


def test_the_long_example_names_the_published_batches(shared):
    (path,) = shared.glob("seeds/004_*.txt")
    profile = pd.read_csv(path, sep="\t", skiprows=2)
    words = long_example("--batch-spec")
    specs, ranks = words[words.index("--batch-spec") + 1 :], words[words.index("--tp") + 1]
    rows = zip(profile["num_tensor_parallel_workers"], profile["batch_spec"], strict=True)
    assert [(int(tp), spec) for tp in ranks.split(",") for spec in specs] == list(rows)


def test_the_attention_example_holds_the_published_grid(shared, tmp_path):
    (path,) = shared.glob("seeds/002_*.txt")
    published = set(pd.read_csv(path)[["dtype", "d", "seq_len"]].itertuples(index=False))
    cases = grid_of(long_example("causal_attention"), tmp_path)
    assert {(case["batch_size"], case["num_heads"]) for case in cases} == {(1, 1)}
    assert published == {(case["dtype"], case["head_dim"], case["seq_len"]) for case in cases}


def test_the_abc_example_holds_published_cases(shared, tmp_path):
    (path,) = shared.glob("seeds/000_*.txt")
    configs = map(json.loads, re.findall(r'\{"args".*?"present": \[\]\}', path.read_text()))
    published = {(*config["dims"].values(), config["dtype"]) for config in configs}
    names = ("batch_size", "num_heads", "key_dim", "seq_len", "num_slots", "value_dim", "dtype")
    cases = grid_of(long_example("abc_attention"), tmp_path)
    assert sum(tuple(map(case.get, names)) in published for case in cases) == 14


def test_the_planted_bug_is_found_and_shrunk(cli, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    define(tmp_path, "rmsnorm")
    monkeypatch.chdir(ROOT)
    command = [*long_example("examples/off_by_one.py"), "--dataset", tmp_path]
    if not torch.cuda.is_available():
        # The interpreter is slow, and has no bfloat16.
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        command += ["--dtype", "float32", "--axis", "batch_size=15..18", "--iterations", 1]
    code, out, _ = cli(*command)
    assert code == 1
    assert re.search(r"SMALLEST FAILURE off_by_one .*batch_size=17\b", out)
