"""Lookups by name: they are cheap, they see changes, and they pass over nothing in silence."""

import json
import os
import pickle
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fibench import Dataset, FibenchError
from fibench.dataset.submission import submit
from tests.support.toys import DOUBLE, HONEST_DOUBLE, solve, workload, write_dataset

SOLUTION = solve(DOUBLE, HONEST_DOUBLE)
NAMES = ["a", "A", "é", 'q"\\', "a/b"]


def line(definition, rows=1, **options):
    fields = {"definition": definition, "workload": workload(DOUBLE, rows).to_dict()}
    return json.dumps(fields, **options) + "\n"


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.fixture
def root(tmp_path, monkeypatch):
    write_dataset(tmp_path, DOUBLE, [SOLUTION], [workload(DOUBLE)])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def many(root, count):
    """Half of the definitions have a workload, and those all lie in one file."""
    for n in range(count):
        put(root / f"definitions/{n}.json", json.dumps(DOUBLE.to_dict() | {"name": f"d{n}"}))
        fields = SOLUTION.to_dict() | {"name": f"s{n}", "definition": f"d{n}"}
        put(root / f"solutions/{n}/summary.json", '{"rounds": 3}')
        put(root / f"solutions/{n}.json", json.dumps(fields))
        put(root / f"traces/{n}.jsonl", "\r\n")
    put(root / "workloads/all.jsonl", "".join(line(f"d{n}") for n in range(0, count, 2)))
    time.sleep(0.05)
    return Dataset(root)


def test_looking_up_every_definition_takes_work_in_proportion(tmp_path):
    def work(count):
        dataset, calls = many(tmp_path / str(count), count), []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            for n in range(count):
                assert dataset.definition(f"d{n}").name == f"d{n}"
                assert [solution.name for solution in dataset.solutions(f"d{n}")] == [f"s{n}"]
                assert len(dataset.workloads(f"d{n}")) == 1 - n % 2
        finally:
            sys.setprofile(None)
        return len(calls)

    assert work(1000) < 12 * work(125)


@given(st.lists(st.tuples(st.sampled_from(NAMES), st.sampled_from("ab"), st.booleans())))
def test_a_lookup_finds_what_reading_everything_finds(tmp_path_factory, lines):
    root = tmp_path_factory.mktemp("lookup")
    (root / "workloads").mkdir()
    dataset = Dataset(root)
    for rows, (name, file, is_ascii) in enumerate(lines[:12]):
        with (root / f"workloads/{file}.jsonl").open("a") as out:
            out.write(line(name, rows, ensure_ascii=is_ascii) + "\r\n" * is_ascii)
        everything = list(Dataset(root).filed_traces("workloads"))
        for wanted in NAMES:
            expected = [one for one in everything if one.record.definition == wanted]
            assert list(dataset.filed_traces("workloads", wanted)) == expected
    assert dataset.problems == []


@pytest.mark.parametrize("count", [1, 150])
def test_an_open_dataset_sees_changes(tmp_path, count):
    dataset = many(tmp_path, count)
    for n in range(30):
        assert len(dataset.solutions("d0")) == 1 + n
        submit(Dataset(tmp_path), SOLUTION.model_copy(update={"name": f"{n}", "definition": "d0"}))
    put(tmp_path / "definitions/new.json", DOUBLE.to_json())
    assert dataset.definition("double").hash == DOUBLE.hash
    (tmp_path / "solutions/0.json").unlink()
    assert len(dataset.solutions("d0")) == len(pickle.loads(pickle.dumps(dataset)).solutions("d0"))
    assert len(dataset.solutions("d0")) == 30


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text.rstrip()[:-1] + ",}",
        lambda text: text.replace('"', "'"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"name"', '"Name"'),
        lambda _: "version https://git-lfs.github.com/spec/v1\n",
        lambda _: "",
    ],
)
@pytest.mark.parametrize(("folder", "name"), [("definitions", "double"), ("solutions", "toy")])
def test_a_broken_file_is_named_once_when_its_record_is_not_found(root, cli, damage, folder, name):
    (path,) = (root / folder).rglob("*.json")
    put(root / folder / "mine.json", damage(path.read_text()))
    path.unlink()
    lookup = ["unpack", name] if name == "toy" else ["list", "--definition", name]
    for command in (["show", name], lookup, ["validate"], ["report", f"--{folder[:-1]}", name]):
        code, *texts = cli(*command)
        assert (code > 0, "".join(texts).count("mine.json")) == (True, 1), command


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("workloads/lone.json", line("double", 5, indent=1)),
        ("workloads/lone.ndjson", line("double", 5)),
        ("workloads/lone.jsonl.txt", line("double", 5)),
        ("workloads/lone.jsonl", line("Double", 5)),
        ("workloads/lone/double.jsonl", line("duble", 5)),
        ("workloads/lone.jsonl", line("double", 5).replace("definition", "Definition")),
        ("workloads/lone.jsonl", line("double", 5).encode("utf-16")),
        ("workloads/lone.jsonl", "version https://git-lfs.github.com/spec/v1\nsize 4\n"),
        ("solutions/lone.json", ""),
        ("Workloads/double.jsonl", line("double", 5)),
        ("traces/lone.json", line("double", 5)),
        ("solutions/lone.jsonl", SOLUTION.to_json()),
        (
            "solutions/lone.json",
            json.dumps(SOLUTION.to_dict() | {"definition": "DOUBLE", "name": "x"}),
        ),
    ],
)
def test_a_record_that_is_not_read_is_named(root, cli, path, content):
    put(root / path, content)
    dataset = Dataset()
    assert len(dataset.solutions("double")) == len(dataset.workloads("double")) == 1
    assert list(dataset.traces("double")) == []
    place = "Workloads" if "W" in path else path
    assert {str(problem.path) for problem in dataset.problems} == {place}
    assert place in cli("validate")[1]


def test_validate_names_other_files_and_folders_that_it_cannot_read(root, cli):
    put(root / "definitions/more.jsonl", DOUBLE.to_json())
    put(root / "solutions/kernel.py", HONEST_DOUBLE)
    put(root / "solutions/README.md", "Ours")
    (root / "workloads/shut").mkdir(0)
    code, output, _ = cli("validate")
    assert (code, "more.jsonl: is not read" in output, "kernel.py" in output) == (1, True, True)
    assert ("README" in output, "shut" in output) == (False, os.getuid() != 0)


@pytest.mark.parametrize("text", [line("double", indent=1), f"[{line('double')[:-1]}]", "{}\r{}"])
def test_workloads_that_are_not_one_to_a_line_are_told_so(root, cli, text):
    put(root / "workloads/more.jsonl", text)
    assert "more.jsonl:1: a JSONL file needs one whole record" in cli("validate")[1]


def test_linked_folders_are_read_once(root):
    put(root / "elsewhere/more.JSONL", line("double", 5))
    (root / "workloads/link").symlink_to(root / "elsewhere")
    (root / "elsewhere/loop").symlink_to(root / "workloads")
    assert len(list(Dataset().filed_traces("workloads", "double"))) == 2


def test_a_name_in_another_letter_case_is_suggested(root):
    Dataset().definition_path(DOUBLE).rename("definitions/mine.json")
    with pytest.raises(FibenchError, match="did you mean 'double'"):
        Dataset().definition("DOUBLE")


def test_one_cause_is_printed_once(root, cli):
    for n in range(30):
        put(root / f"traces/{n}.jsonl", "".join(" " + '{"a' + "a" * k + "\n" for k in range(10)))
    for command in ("validate", "report", "export"):
        text = "".join(cli(command)[1:])
        assert (text.count("not valid"), "and 296 more" in text) == (1, True)
    assert len(json.loads(cli("validate", "--json")[1])) == 300


def test_workloads_with_one_fault_are_listed_together(root, cli):
    blobs = ({"type": "safetensors", "path": f"blob/{n}", "tensor_key": "x"} for n in range(50))
    write_dataset(root, DOUBLE, [], [workload(DOUBLE, n, x=x) for n, x in enumerate(blobs, 100)])
    for command in (["validate"], ["eval", "--all", "--workload", "double-1"]):
        assert "".join(cli(*command)[1:]).count("is missing") == 1


def test_json_escapes_what_a_terminal_would_act_on(root, cli):
    name = "é\x1b\x7f\x9b\u061c\u200f\u2028\u202e\u2066\U000e0041"
    write_dataset(root, DOUBLE, [solve(DOUBLE, HONEST_DOUBLE, name)])
    output = cli("show", name, "--json")[1]
    assert (json.loads(output)["name"], "é" in output) == (name, True)
    assert output.replace("\n", "").isprintable()
