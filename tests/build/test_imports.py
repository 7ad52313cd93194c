"""The packages that a solution imports are found, digested and recorded in its traces."""

import importlib
import os
import sys
import time
import zipfile

import pytest

from fibench.build.digests import cached_digest
from fibench.build.imports import fingerprints
from tests.support.toys import DOUBLE, Bench, solve


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def library(tmp_path, monkeypatch):
    put(tmp_path / "mylib/__init__.py", "raise SystemExit")
    put(tmp_path / "mylib/inner/kernel.cu", "one")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_a_package_is_digested_by_its_content_without_being_imported(library):
    first = fingerprints(["mylib", "json", "torch", "fibench", "absent", "mylib.inner", ""])
    assert list(first) == ["mylib"]
    assert "mylib" not in sys.modules
    put(library / "mylib/__pycache__/x.pyc", "bytecode")
    put(library / "mylib/.git/index", "hidden")
    (library / "mylib/inner/loop").symlink_to(library / "mylib")
    os.utime(library / "mylib/__init__.py", (0, 0))
    assert fingerprints(["mylib"]) == first
    put(library / "mylib/inner/kernel.cu", "two")
    assert fingerprints(["mylib"]) != first


def test_an_installed_package_is_digested_by_its_record(library):
    def installed(content, script):
        lines = f"mylib/__init__.py,sha256={content},1\n../../bin/my,sha256={script},1\n"
        put(library / "my_dist-1.dist-info/RECORD", lines)
        return fingerprints(["mylib"])

    assert installed("a", "here") == installed("a", "elsewhere") != installed("bb", "here")


def test_importing_a_package_does_not_change_its_digest(library, monkeypatch):
    put(library / "growing/__init__.py", f"__path__.append({str(library / 'mylib')!r})")
    before = fingerprints(["growing"])
    monkeypatch.setitem(sys.modules, "growing", None)
    del sys.modules["growing"]
    importlib.import_module("growing")
    assert fingerprints(["growing"]) == before != {}


def test_a_zipped_package_is_digested(tmp_path, monkeypatch):
    digests = []
    for text in ("x = 1", "x = 2"):
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            archive.writestr("zipped.py", text)
        monkeypatch.syspath_prepend(tmp_path / "all.zip")
        digests.append(fingerprints(["zipped"])["zipped"])
    assert digests[0] != digests[1]


def test_large_files_are_read_again_only_once_they_change(tmp_path):
    path, reads = tmp_path / "large", []

    def compute():
        reads.append(path.read_text()[0])
        return reads[-1]

    for letter in "ab":
        put(path, letter * (2 << 20))
        time.sleep(0.05)
        assert [cached_digest("key", [path], compute) for _ in range(2)] == [letter] * 2
    assert reads == ["a", "b"]


def test_a_trace_records_what_its_solution_imported(tmp_path, monkeypatch):
    sources = {
        "outer": "import inner",
        "inner": "",
        "lazy": "",
        "broken": "def (",
        "crashing": "import os\nos.abort()",
    }
    for name, text in sources.items():
        put(tmp_path / f"lib/{name}.py", text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"))
    monkeypatch.syspath_prepend(tmp_path / "lib")
    run = "\ndef run(x): return x * 2"
    lazily = "import importlib\ndef run(x):\n    importlib.import_module('lazy')\n    return x * 2"
    cases = [
        ("import outer, numpy" + run, None, ["inner", "numpy", "outer"]),
        (lazily, None, ["lazy"]),
        ("import broken" + run, "compile_error", ["broken"]),
        ("import crashing" + run, "crashed", ["crashing"]),
        # torch imports sympy for itself, and the solution's hash covers its own files.
        ("import torch.fx.experimental.symbolic_shapes, lazy" + run, None, []),
    ]
    with Bench(tmp_path, "cpu") as bench:
        for source, reason, names in cases:
            own = {} if names else {"lazy.py": ""}
            evaluation = bench.judge(DOUBLE, solve(DOUBLE, source, files=own))
            assert evaluation.reason == reason
            assert sorted(evaluation.provenance.imports) == names
            assert evaluation.provenance.imports == fingerprints(names)


def test_the_records_of_a_dataset_inside_a_package_are_not_part_of_it(library):
    root = library / "mylib/bench"
    put(root / "definitions/a.json", "{}")
    put(root / "workloads/a.jsonl", "{}")
    first = fingerprints(["mylib"])
    for name in ("traces/me/toy/a.jsonl", "solutions/me/b.json", "blob/c.safetensors"):
        put(root / name, "new")
    assert fingerprints(["mylib"]) == first
    digests = [first["mylib"]]
    for name in ("bench/solutions/code.py", "bench/tuning.json", "traces/table.jsonl"):
        put(library / "mylib" / name, "new")
        digests.append(fingerprints(["mylib"])["mylib"])
    assert len(set(digests)) == 4
