"""A solution reads installed software and the user's own packages, and nothing else."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from fibench import Evaluator, FibenchError, evaluate
from fibench.sandbox.confinement import is_confined
from tests.support.toys import DOUBLE, HONEST_DOUBLE, Bench, solve, workload, write_dataset

pytestmark = pytest.mark.skipif(not is_confined(), reason="needs Landlock and seccomp")


def put(path, text="secret"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def reader_of(paths, header=""):
    """A solution that prints each of these paths that it can read or list."""
    return f"""
import os
{header}
for path in {list(map(str, paths))}:
    try:
        os.listdir(path) if os.path.isdir(path) else open(path, "rb").read(1)
        print(path)
    except PermissionError:
        pass
{HONEST_DOUBLE}"""


def test_neither_home_nor_dataset_nor_other_processes_can_be_read(tmp_path, monkeypatch):
    home, root = tmp_path / "home", tmp_path / "home/kernels"
    names = (".env", ".pgpass", "notes.txt", "project/train.py", "bin/deploy", ".local/share/key")
    secrets = [put(home / name) for name in names] + [put(root / ".envrc"), put(root / "blob/b")]
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
    write_dataset(root, DOUBLE, [solve(DOUBLE, HONEST_DOUBLE)], [workload(DOUBLE)])
    secrets += [*root.rglob("*.json*"), home, root, "/tmp", "/proc", "/etc/passwd"]
    secrets.append(f"/proc/{os.getpid()}/cmdline")
    with Bench(root, "cpu") as bench:
        evaluation = bench.judge(DOUBLE, reader_of([*secrets, torch.__file__]))
    assert (evaluation.status, evaluation.log.split()) == ("PASSED", [torch.__file__])


def test_own_packages_work_and_what_lies_beside_them_stays_unreadable(tmp_path, monkeypatch):
    put(tmp_path / "single.py", "ONE = 1")
    put(tmp_path / "spaced/inner/ops.py", "ZERO = 0")
    put(tmp_path / "mine/tables/factor.json", "2")
    reads_data = (
        "import pathlib\nTWO = int((pathlib.Path(__path__[0]) / 'tables/factor.json').read_text())"
    )
    put(tmp_path / "mine/__init__.py", reads_data)
    names = (
        ".env",
        "keys.json",
        "mine/.env",
        "mine/tables/.netrc",
        "spaced/notes.txt",
        ".git/x.py",
    )
    secrets = [put(tmp_path / name) for name in (*names, "solutions/other.py")]
    write_dataset(tmp_path, DOUBLE, [solve(DOUBLE, HONEST_DOUBLE)], [workload(DOUBLE)])
    secrets += tmp_path.glob("[dsw]*s/**/*.json*")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    header = "import single, mine, spaced.inner.ops as ops\nprint(single.ONE, mine.TWO, ops.ZERO)"
    with Bench(tmp_path, "cpu") as bench:
        evaluation = bench.judge(DOUBLE, reader_of(secrets, header))
        assert (evaluation.status, evaluation.log) == ("PASSED", "1 2 0\n")
        # An editor replaces the file, while a worker is already waiting.
        put(tmp_path / "new", "ONE = 11").rename(tmp_path / "single.py")
        assert bench.judge(DOUBLE, reader_of([], header)).log == "11 2 0\n"


def test_a_package_that_is_installed_editable_through_a_finder_works(tmp_path, monkeypatch):
    module, site = put(tmp_path / "project/src/mine/__init__.py", "TWO = 2"), tmp_path / "site"
    origin = {"url": (tmp_path / "project").as_uri(), "dir_info": {"editable": True}}
    put(site / "mine-1.dist-info/direct_url.json", json.dumps(origin))
    monkeypatch.setenv("PYTHONPATH", str(site))
    with Bench(tmp_path, "cpu") as bench:
        source = reader_of([module, put(tmp_path / "project/.env")])
        assert bench.judge(DOUBLE, source).log.split() == [str(module)]


def test_allow_read_adds_a_path_and_the_refusal_names_it(cli, tmp_path):
    table, root = put(tmp_path / "data/table.txt", "2"), tmp_path / "data/kernels"
    source = f"def run(x):\n    return x * int(open({str(table)!r}).read())"
    write_dataset(root, DOUBLE, [solve(DOUBLE, source)], [workload(DOUBLE)])
    command = ("eval", "--all", "--dataset", root, "--device", "cpu")
    code, output, _ = cli(*command)
    assert (code, "--allow-read" in output) == (1, True)
    assert cli(*command, "--allow-read", table.parent)[0] == 0
    curious = solve(DOUBLE, reader_of([table, *root.rglob("*.json*")]), "curious")
    [trace] = evaluate(DOUBLE, [curious], dataset=root, device="cpu", allow_read=table.parent)
    assert trace.evaluation.log.split() == [str(table)]
    with pytest.raises(FibenchError, match="does not exist"):
        Evaluator(root, allow_read=[tmp_path / "absent"])


@pytest.mark.parametrize("read", ["open({!r}).read()", "subprocess.check_output(['cat', {!r}])"])
def test_resume_tries_a_refused_read_again(tmp_path, read):
    table, root = put(tmp_path / "data/table.txt", "2"), tmp_path / "kernels"
    source = f"import subprocess\ndef run(x):\n    return x * int({read.format(str(table))})"
    broken = solve(DOUBLE, "def run(x):\n    return 1 / 0", "broken")
    write_dataset(root, DOUBLE, [solve(DOUBLE, source), broken], [workload(DOUBLE)])
    options = {"dataset": root, "device": "cpu", "resume": True}
    assert [t.evaluation.reason for t in evaluate("double", **options)] == ["exception"] * 2
    results = evaluate("double", allow_read=table, **options)
    assert {t.solution: t.evaluation.reason for t in results} == {
        "broken": "exception",
        "toy": None,
    }
    assert results.resumed == 1


def test_a_blob_reaches_a_solution_only_as_an_argument(bench):
    (blob := bench.dataset.root / "blob/x.safetensors").parent.mkdir(exist_ok=True)
    save_file({"x": torch.randn(4, 256)}, blob)
    case = workload(
        DOUBLE, 4, x={"type": "safetensors", "path": "blob/x.safetensors", "tensor_key": "x"}
    )
    evaluation = bench.judge(DOUBLE, reader_of([blob]), case)
    assert (evaluation.status, evaluation.log) == ("PASSED", "")


def test_reading_results_does_not_need_the_sandboxs_libraries():
    program = (
        "import sys, fibench.cli.main; assert not {'py_landlock', 'pyseccomp'} & {*sys.modules}"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_links_and_solution_folders_on_the_python_path_give_nothing_away(tmp_path, monkeypatch):
    project, root = tmp_path / "project", tmp_path / "kernels"
    write_dataset(root, DOUBLE, [], [workload(DOUBLE)])
    key, token = put(tmp_path / ".ssh/key"), put(project / ".env")
    put(project / "mine/__init__.py", "")
    put(project / "rival/solution.json", "{}")
    links = {
        "key.py": key,
        "mine/keys": key.parent,
        "mine/settings.txt": token,
        "mine/cases": root / "workloads/toy",
        "mine/table.txt": (table := put(tmp_path / "table.txt")),
        "linked.py": (module := put(tmp_path / "elsewhere/module.py")),
        "itself.py": project / "itself.py",
        "loop": project,
    }
    for name, target in links.items():
        (project / name).symlink_to(target)
    secrets = [key, token, put(project / "rival/main.py"), *root.rglob("*.jsonl")]
    monkeypatch.setenv("PYTHONPATH", str(project))
    with Bench(root, "cpu") as bench:
        evaluation = bench.judge(DOUBLE, reader_of([*secrets, table, module]))
    assert evaluation.log.split() == [str(table), str(module)]


def test_a_deep_namespace_package_works(tmp_path, monkeypatch):
    put(tmp_path / "a/b/c/d/ops.py", "from .e.more import TWO")
    put(tmp_path / "a/b/c/d/e/more.py", "TWO = 2")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    source = reader_of([put(tmp_path / "a/b/c/d/notes.txt")], "from a.b.c.d.ops import TWO")
    with Bench(tmp_path, "cpu") as bench:
        evaluation = bench.judge(DOUBLE, source)
    assert (evaluation.status, evaluation.log) == ("PASSED", "")
