"""Reading, submitting and validating datasets, mostly through the command line."""

import json
import multiprocessing
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from fibench import Dataset, FibenchError, Trace
from fibench.dataset.reading import MAX_RECORD_BYTES
from fibench.dataset.writing import append_lines, file_name
from tests.support.toys import DOUBLE, HONEST_DOUBLE, define, solve, workload, write_dataset

GATHER = define(
    "gather",
    {"x": "float32 rows 256", "index": "int32 rows"},
    {"y": "float32 rows 256"},
    "def run(x, index): return x[index]",
    constraints=["rows > index.max().item()", "x.shape[0] == rows"],
)
RESULT = {
    "definition": "double",
    "workload": {"axes": {"rows": 3}, "inputs": {}, "uuid": "u3", "origin": "captured"},
    "solution": "toy",
    "evaluation": {
        "status": "INCORRECT_NUMERICAL",
        "environment": {"hardware": "H100", "rack": 7},
        "timestamp": "2026-01-01T00:00:00",
        "correctness": {"max_relative_error": "NaN", "max_absolute_error": "Infinity"},
    },
    "notes": {"nested": [1, None, "two"]},
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    write_dataset(tmp_path, DOUBLE, [solve(DOUBLE, HONEST_DOUBLE)], [workload(DOUBLE)])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_traces(root, text):
    (root / "traces").mkdir(exist_ok=True)
    (root / "traces/anywhere.jsonl").write_bytes(text.encode())


def test_unknown_keys_and_non_finite_errors_survive_a_read_and_a_write(root):
    write_traces(root, json.dumps(RESULT) + "\n" + json.dumps(RESULT).replace('"NaN"', "NaN"))
    assert [json.loads(trace.to_json()) for trace in Dataset().traces()] == [RESULT, RESULT]


def test_bad_lines_are_named_and_hide_nothing_else(root):
    line = json.dumps(RESULT)
    lines = [f"\ufeff{line}", "", line[:60], line.replace("INCORRECT_N", "ODD_N"), "[" * 5000, line]
    write_traces(root, "\r\n".join(lines))
    dataset = Dataset()
    assert len(list(dataset.traces())) == 2
    assert [(p.path.name, p.line) for p in dataset.problems] == [
        ("anywhere.jsonl", n) for n in (3, 4, 5)
    ]


def test_oversized_line_is_refused_and_the_next_is_read(root):
    write_traces(root, "x" * (MAX_RECORD_BYTES + 10) + "\n" + json.dumps(RESULT))
    dataset = Dataset()
    assert len(list(dataset.traces())) == 1
    assert "limit of 64 MiB" in dataset.problems[0].message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "destination_passing_style",
            "destination_pasing_style",
            "did you mean 'destination_passing",
        ),
        ('"author"', '"Author"', "did you mean 'author'"),
        ('"language"', '"languages"', "SOL-ExecBench"),
        ('"language"', '"build_commands": [], "language"', "2025 layout"),
        ('"path": "main.py"', '"path": "../main.py"', "relative path without '..'"),
        ('"path": "main.py"', '"path": "/main.py"', "relative path without '..'"),
        ('"author": "tests",', '"author": "tests"', "not valid UTF-8 JSON"),
    ],
)
def test_mistake_in_a_solution_is_named_with_its_line(root, cli, old, new, message):
    text = solve(DOUBLE, HONEST_DOUBLE, "other").to_json(indent=True).decode()
    (root / "new.json").write_text(text.replace(old, new))
    line = text[: text.index(old)].count("\n") + 1 + ("JSON" in message)
    code, _, error = cli("submit", "new.json")
    assert code == 2
    assert f"new.json:{line}:" in error
    assert message in error


def test_solution_as_windows_saves_it_is_filed_the_same(root, cli):
    solution = solve(DOUBLE, HONEST_DOUBLE, "other")
    text = solution.to_json(indent=True).decode().replace('"python"', '"Python"')
    (root / "NEW.JSON").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert cli("submit", "NEW.JSON")[0] == 0
    assert Dataset().solution("other").to_dict() == solution.to_dict()


def test_submit_never_overwrites_silently(root, cli):
    (root / "toy.py").write_text("def run(x):\n    return x + x\n")
    before = Dataset().solution("toy")
    code, _, error = cli("submit", "toy.py", "--definition", "double", "--author", "else")
    assert (code, "--force" in error, Dataset().solution("toy").hash) == (2, True, before.hash)
    assert cli("submit", "toy.py", "--definition", "double", "--author", "else", "--force")[0] == 0
    assert [solution.author for solution in Dataset().solutions()] == ["else"]
    assert cli("submit", "toy.py", "--definition", "double", "--author", "else")[0] == 0


def test_submit_refuses_what_cannot_work(root, cli):
    (root / "a.py").write_text("def run(x:\n")
    (root / "b.py").write_text("def go(x): pass\n")
    assert "a.py:1" in cli("submit", "a.py", "--definition", "double")[2]
    assert "does not define 'run'" in cli("submit", "b.py", "--definition", "double")[2]
    assert "did you mean 'double'" in cli("submit", "b.py", "--definition", "duble")[2]
    assert "--definition" in cli("submit", "b.py")[2]


def test_unpack_and_submit_give_the_same_solution_and_pack_no_hidden_file(root, cli):
    files = {"lib/helper.py": "TWO = 2\n", "table.bin": "01"}
    original = solve(DOUBLE, HONEST_DOUBLE, "many", files=files)
    (root / "many.json").write_bytes(original.to_json())
    assert cli("unpack", "many.json", "work")[0] == 0
    (root / "work/.secrets.txt").write_text("key")
    assert cli("submit", "work")[0] == 0
    assert Dataset().solution("many").hash == original.hash
    assert "not empty" in cli("unpack", "many", "work")[2]


def test_list_and_show_print_users_text_as_text(root, cli):
    write_dataset(root, DOUBLE, [solve(DOUBLE, "# \x1b[2J\n" + HONEST_DOUBLE, "a\x1b]0;x\x07")])
    listed, shown = cli("list", "solutions")[1], cli("show", "a\x1b]0;x\x07")[1]
    assert "\x1b" not in listed + shown
    assert r"a\x1b]0;x\x07" in listed
    assert "x: float32[rows, n256=256]" in cli("show", "double")[1]
    assert json.loads(cli("list", "--json")[1])[0]["solutions"] == 2


def test_mistyped_dataset_is_named(root, cli):
    (root / "empty").mkdir()
    assert "did you mean 'empty'" in cli("list", "--dataset", "emtpy")[2]
    assert "is not a dataset" in cli("list", "--dataset", "empty")[2]


def test_a_definition_s_readers_leave_other_files_alone(root):
    for folder, name in (
        ("definitions", "x.json"),
        ("solutions", "x.json"),
        ("workloads", "x.jsonl"),
    ):
        (root / folder / name).write_text('{"name": "other", "sources": ')
    dataset = Dataset()
    found = dataset.definition("double"), dataset.solutions("double"), dataset.workloads("double")
    assert all(found)
    assert dataset.problems == []


def test_workloads_come_from_traces_when_there_is_no_file(root):
    Dataset().workloads_path(DOUBLE).unlink()
    write_traces(root, f"{json.dumps(RESULT)}\n" * 2)
    assert [found.uuid for found in Dataset().workloads("double")] == ["u3"]


def test_stray_json_and_checkpoint_copies_do_no_harm(root, cli):
    filed = next((root / "solutions").rglob("toy.json"))
    (filed.parent / ".ipynb_checkpoints").mkdir()
    (filed.parent / ".ipynb_checkpoints/toy-checkpoint.json").write_text("{")
    (filed.parent / "summary.json").write_text('{"rounds": 3}')
    code, output, _ = cli("validate")
    assert (code, output.splitlines()[-1]) == (0, "Errors: 0. Warnings: 1.")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is missing"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\0" * 4, "not a readable safetensors file"),
        ({"indx": np.zeros(2, np.int32)}, "did you mean 'indx'"),
        ({"index": np.zeros(2, np.int64)}, "holds I64[2], where the definition declares I32[2]"),
        ({"index": np.array([0, 2], np.int32)}, "breaks the constraint `rows > index.max"),
    ],
)
def test_validate_names_what_is_wrong_with_a_blob(root, cli, content, message):
    blob = {"type": "safetensors", "path": "./index.safetensors", "tensor_key": "index"}
    write_dataset(root, GATHER, [], [workload(GATHER, 2, index=blob)])
    if isinstance(content, dict):
        save_file(content, root / "index.safetensors")
    elif content:
        (root / "index.safetensors").write_bytes(content)
    code, output, _ = cli("validate")
    assert code == 1
    assert "gather.jsonl:1:" in output
    assert message in output
    save_file({"index": np.array([1, 0], np.int32)}, root / "index.safetensors")
    assert cli("validate")[0] == 0


def test_validate_runs_no_code_and_refuses_huge_tensors_and_outside_blobs(root, cli):
    sly = DOUBLE.model_copy(
        update={"constraints": ["open('made', 'w')", "9**9**9 > 0", "__import__(rows)"]}
    )
    write_dataset(root, sly, [], [workload(DOUBLE), workload(DOUBLE, 1 << 40)])
    outside = workload(DOUBLE).to_dict()
    outside["inputs"]["x"] = {"type": "safetensors", "path": "../x", "tensor_key": "x"}
    append_lines(
        Dataset().workloads_path(DOUBLE),
        json.dumps({"definition": "double", "workload": outside}).encode(),
    )
    output = cli("validate")[1]
    assert not (root / "made").exists()
    assert output.count("is not checked") == 3
    assert "double.jsonl:2: x is larger than the limit of 256 GiB" in output
    assert "double.jsonl:3: workload.inputs.x.safetensors.path: '../x' must be" in output


@given(st.text(min_size=1, max_size=240) | st.sampled_from(["..", ".", "../x", "/", "a/../.."]))
def test_a_name_is_always_one_visible_path_component(name):
    component = file_name(name)
    assert "/" not in component
    assert not component.startswith(".")
    assert 0 < len(component.encode()) <= 240


def _append_many(path):
    for _ in range(50):
        append_lines(path, Trace.model_validate(RESULT | {"pad": "x" * 20_000}).to_json())


def test_concurrent_appends_after_a_torn_line_lose_nothing(root):
    write_traces(root, json.dumps(RESULT)[:50])
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.map(_append_many, [root / "traces/anywhere.jsonl"] * 3)
    dataset = Dataset()
    assert len(list(dataset.traces())) == 150
    assert [problem.line for problem in dataset.problems] == [1]


def test_append_that_runs_out_of_room_leaves_the_file_as_it_was(tmp_path):
    path = tmp_path / "traces.jsonl"
    append_lines(path, b"first\n")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
    try:
        with pytest.raises(FibenchError, match="cannot append"):
            append_lines(path, b"x" * (1 << 25) + b"\n")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == b"first\n"


def test_the_caller_never_imports_torch(root):
    program = (
        "import sys; from fibench.cli.main import main; "
        "codes = [main(c.split()) for c in ('list', 'validate', 'eval --all --device cpu')]; "
        "sys.exit(any(codes) or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


def test_every_public_workload_and_trace_is_read(shared):
    dataset = Dataset(shared / "public")
    assert sum(1 for _ in dataset.filed_traces("workloads")) == 663
    assert sum(1 for _ in dataset.traces()) == 242
    assert dataset.problems == []
