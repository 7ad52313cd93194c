import re
import shlex
from pathlib import Path

import pandas as pd

from fibench.catalog import define

PAGE = (Path(__file__).parents[1] / "docs/sweeps.md").read_text()


def blocks(language):
    found = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    assert found
    return "".join(found)


def commands(language):
    return [shlex.split(line)[1:] for line in blocks(language).replace("\\\n", "").splitlines()]


def test_the_examples_run(cli, tmp_path, monkeypatch):
    define(tmp_path, "rmsnorm")
    monkeypatch.chdir(tmp_path)
    for command in commands("sh"):
        quick = ["--device", "cpu", "--iterations", 1] if command[0] == "sweep" else []
        code, out, error = cli(*command, *quick)
        assert code == 0, out + error
    assert pd.read_csv("batches.csv")["fused_to_parts_ratio"].notna().tolist() == [True, True]
    assert set(pd.read_parquet("traces.parquet")["status"]) == {"PASSED"}
    exec(blocks("python"), {})


def test_the_long_example_names_the_published_batches(shared):
    (path,) = shared.glob("seeds/004_*.txt")
    profile = pd.read_csv(path, sep="\t", skiprows=2)
    words = commands("console")[0]
    specs, ranks = words[words.index("--batch-spec") + 1 :], words[words.index("--tp") + 1]
    rows = zip(profile["num_tensor_parallel_workers"], profile["batch_spec"], strict=True)
    assert [(int(tp), spec) for tp in ranks.split(",") for spec in specs] == list(rows)
