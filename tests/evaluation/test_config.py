"""Config files: no setting in one is passed over in silence."""

import os
from pathlib import Path

import pytest

from fibench import FibenchError
from fibench.evaluation.config import check_config, effective_settings
from fibench.schema import Settings
from tests.support.toys import DOUBLE, HONEST_DOUBLE, solve, workload, write_dataset


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_dataset(tmp_path, DOUBLE, [solve(DOUBLE, HONEST_DOUBLE)], [workload(DOUBLE)])


def config(text):
    (path := Path("settings.yaml")).write_text(text)
    return path


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("definition_config: {duoble: {rtol: 0.1}}", "did you mean 'double'"),
        ("definition_config: {duble: }", "did you mean 'double'"),
        (f"op_type_config: {{{DOUBLE.op_type}s: {{}}}}", f"did you mean '{DOUBLE.op_type}'"),
        ("definition_config: {other: {rtoll: 0.1}}", "other: unknown key 'rtoll'"),
        ("definitions_config: {}", "did you mean 'definition_config'"),
        ("rtoll:", "did you mean 'rtol'"),
        ("tolerance: {margin: 1}", "unknown key 'margin'"),
        ("rtol: 0.1\nrtol: 0.2", ":2: not valid YAML: the key 'rtol' is given twice"),
        ("timeout: 1\ntimeout_seconds: 2", "not both"),
    ],
)
def test_a_mistake_is_refused(dataset, text, message):
    with pytest.raises(FibenchError, match=message):
        check_config(config(text), dataset)


@pytest.mark.parametrize(
    ("given", "real"), [("dlb", "dbl"), ("bdl", "dbl"), ("db", "dbl"), ("nl", "ln"), ("l", "ln")]
)
def test_a_slip_in_a_short_name_is_refused(dataset, given, real):
    short = DOUBLE.model_copy(update={"name": real})
    with pytest.raises(FibenchError, match=f"did you mean '{real}'"):
        check_config(config(f"definition_config: {{{given}: {{}}}}"), dataset, short)


@pytest.mark.parametrize("name", ["double2", "doubly", "gemm"])
def test_an_entry_for_another_dataset_is_only_reported(dataset, name):
    check_config(config(f"definition_config: {{{name}: {{}}, DOUBLE: {{}}}}"), dataset)
    (problem,) = dataset.problems
    assert (problem.severity, repr(name) in problem.message) == ("warning", True)


def test_nested_and_flat_tolerances_both_count(dataset):
    top = effective_settings(DOUBLE, Settings(), config("tolerance: {rtol: 0.1}\natol: 0.2"))
    assert (top.tolerance.rtol, top.tolerance.atol) == (0.1, 0.2)


def test_a_pipe_holds_for_every_definition():
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "w") as file:
            file.write("timeout: 7")
        for _ in range(2):
            assert effective_settings(DOUBLE, Settings(), Path(f"/dev/fd/{reader}")).timeout == 7


@pytest.mark.parametrize(
    "command", ["eval --all", "sweep --definition double --axis rows=1,2", "serve --port 0"]
)
def test_every_command_refuses_a_mistyped_name_once(dataset, cli, command):
    path = config("definition_config: {duoble: {rtol: 0.1}}")
    code, _, errors = cli(*command.split(), "--config", path, "--device", "cpu")
    assert (code, errors.count("did you mean 'double'")) == (2, 1)
