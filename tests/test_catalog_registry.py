import subprocess
import sys
from pathlib import Path

import pytest

from fibench import Dataset, FibenchError
from fibench.catalog import write_registry
from fibench.dataset.validation import validate

CHECKOUT = Path(__file__).parents[1]
DECODE = "gqa_paged_decode_h32_kv8_d128_ps1"


def contents(root):
    return {
        path.relative_to(root): path.read_bytes()
        for folder in ("definitions", "solutions", "workloads", "blob")
        for path in (root / folder).rglob("*")
        if path.is_file()
    }


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    write_registry(folder)
    return folder


def test_the_checkout_holds_what_the_catalog_packs(registry):
    packed, committed = contents(registry), contents(CHECKOUT)
    differing = [path for path in packed if committed.get(path) != packed[path]]
    assert not differing, "run `make registry`"
    # Submitted solutions may lie beside the bundled ones, but no blob may be left over.
    workloads = b"".join(data for path, data in committed.items() if path.suffix == ".jsonl")
    blobs = [path for path in committed if path.suffix == ".safetensors"]
    assert [path for path in blobs if path.name.encode() not in workloads] == []


def test_the_registry_is_valid_and_small(registry):
    dataset = Dataset(registry)
    assert validate(dataset) == []
    assert sum(map(len, contents(registry).values())) < 8e6
    for definition in dataset.definitions():
        solutions = dataset.solutions(definition.name)
        assert [solution.author for solution in solutions].count("baseline") == 1
        assert any("CPU" in solution.spec.target_hardware for solution in solutions)


def test_decode_has_the_published_shapes(registry, shared):
    published = Dataset(shared / "public").workloads(DECODE)
    ours = Dataset(registry).workloads(DECODE)
    assert len(ours) == 48
    assert sorted(w.label for w in ours) == sorted(w.label for w in published)


def test_an_edited_file_stops_everything_unless_overwriting(tmp_path, registry):
    edited = tmp_path / "definitions/rmsnorm/rmsnorm_h4096.json"
    edited.parent.mkdir(parents=True)
    edited.write_text("mine")
    with pytest.raises(FibenchError, match=r"rmsnorm_h4096\.json would be overwritten"):
        write_registry(tmp_path)
    assert list(contents(tmp_path).values()) == [b"mine"]
    write_registry(tmp_path, overwrite=True)
    write_registry(tmp_path)
    assert contents(tmp_path) == contents(registry)


def test_packing_imports_no_torch(tmp_path):
    script = (
        "import pathlib, sys, fibench.catalog as catalog;"
        "catalog.write_registry(pathlib.Path(sys.argv[1]));"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 0
