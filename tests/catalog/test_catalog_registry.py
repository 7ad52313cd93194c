import subprocess
import sys
from pathlib import Path

import orjson
import pytest

from fibench import Dataset, FibenchError
from fibench.catalog import write_registry
from fibench.dataset.validation import validate

CHECKOUT = Path(__file__).parents[2]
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


@pytest.fixture
def empty(tmp_path):
    (tmp_path / "definitions").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (
            ["gqa_paged_decode", "num_qo_heads=40", "page_size=16"],
            "gqa_paged_decode_h40_kv8_d128_ps16",
        ),
        (["gqa_paged_prefill", "page_size=1"], "gqa_paged_prefill_causal_h16_kv1_d128_ps1"),
        (["mla_paged_prefill", "page_size=64"], "mla_paged_prefill_causal_h16_ckv512_kpe64_ps64"),
        (["rmsnorm", "eps=1e-6", "--name", "../my norm"], "../my norm"),
    ],
)
def test_define_adds_a_valid_definition(cli, empty, arguments, name):
    code, out, _ = cli("define", *arguments, "--dataset", empty, "--json")
    assert (code, orjson.loads(out)["name"]) == (0, name)
    dataset = Dataset(empty)
    assert validate(dataset) == []
    assert dataset.solution(f"torch_{name}").definition == dataset.definition(name).name
    assert len(dataset.workloads(name)) == orjson.loads(out)["workloads"] > 0


def test_define_replaces_a_definition_only_by_force(cli, empty):
    assert cli("define", "rmsnorm", "--dataset", empty)[0] == 0
    changed = ("define", "rmsnorm", "eps=0.001", "--dataset", empty)
    assert cli(*changed)[0] == 2
    assert cli(*changed, "--force")[0] == 0
    assert "eps=0.001" in Dataset(empty).definition("rmsnorm_h4096").reference


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rmsnrom"], "did you mean 'rmsnorm'?"),
        (["rmsnorm", "hidden=64"], "did you mean 'hidden_size'?"),
        (["rmsnorm", "hidden_size"], "must look like head_dim=128"),
        (["rmsnorm", "hidden_size=0"], "must be a whole number above 0"),
        (["rmsnorm", "hidden_size=1.5"], "must be a whole number above 0"),
        (["rmsnorm", "eps=nan"], "must be a number above 0"),
        (["rmsnorm", "--name", "n" * 240], "a name has 1 to"),
        (["gqa_paged_decode", "num_qo_heads=30"], "must be a multiple of num_kv_heads"),
        (["rope", "rotary_dim=256"], "must be at most head_size"),
        (["moe_fp8_ds_routing", "top_k=200"], "the kept groups need top_k"),
        (["gemm", "N=2000000000"], "larger than the limit"),
    ],
)
def test_define_refuses_bad_input_and_writes_nothing(cli, empty, arguments, message):
    code, _, error = cli("define", *arguments, "--dataset", empty)
    assert code == 2
    assert message in error
    assert contents(empty) == {}


def test_define_lists_the_families(cli):
    assert "hidden_size=4096 eps=1e-05" in cli("define")[1]
    assert len({family["op_type"] for family in orjson.loads(cli("define", "--json")[1])}) == 14
