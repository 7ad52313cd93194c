import shlex

import pandas as pd
from manual import blocks

from fibench.catalog import define

PAGE = "docs/sweeps.md"


def commands(language):
    return [
        shlex.split(line)[1:] for line in blocks(PAGE, language).replace("\\\n", "").splitlines()
    ]


def test_the_examples_run(cli, tmp_path, monkeypatch):
    define(tmp_path, "rmsnorm")
    monkeypatch.chdir(tmp_path)
    for command in commands("sh"):
        quick = ["--device", "cpu", "--iterations", 1] if command[0] == "sweep" else []
        code, out, error = cli(*command, *quick)
        assert code == 0, out + error
    assert pd.read_csv("batches.csv")["fused_to_parts_ratio"].notna().tolist() == [True, True]
    assert set(pd.read_parquet("traces.parquet")["status"]) == {"PASSED"}
    exec(blocks(PAGE, "python"), {})


def test_the_long_example_names_the_published_batches(shared):
    (path,) = shared.glob("seeds/004_*.txt")
    profile = pd.read_csv(path, sep="\t", skiprows=2)
    words = commands("console")[0]
    specs, ranks = words[words.index("--batch-spec") + 1 :], words[words.index("--tp") + 1]
    rows = zip(profile["num_tensor_parallel_workers"], profile["batch_spec"], strict=True)
    assert [(int(tp), spec) for tp in ranks.split(",") for spec in specs] == list(rows)
