"""`fibench eval` finds what the user names, and says what bears on its results."""

import os
import pwd

import pytest

from fibench import Dataset, FibenchError
from fibench.dataset.query import find_solution
from tests.support.toys import DOUBLE, HONEST_DOUBLE, solve, workload, write_dataset


@pytest.mark.parametrize(
    ("fault", "rerun", "reason"),
    [("y += 1", "rows=4", "mismatch"), ("x.zero_()", "rows=8", "input_modified")],
)
def test_a_lucky_rerun_warns_of_the_failure_that_stands(cli, tmp_path, fault, rerun, reason):
    (flag := tmp_path / "unlucky").touch()
    source = f"""
    import os
    def run(x):
        y = x * 2
        if os.path.exists({str(flag)!r}):
            {fault}
        return y
    """
    write_dataset(tmp_path, DOUBLE, [solve(DOUBLE, source)], [workload(DOUBLE, n) for n in (4, 8)])
    command = ("eval", "--all", "--dataset", tmp_path, "--device", "cpu", "--workload")
    code, _, errors = cli(*command, "rows=4")
    assert (code, "earlier failure" in errors) == (1, False)
    flag.unlink()
    code, _, errors = cli(*command, rerun)
    assert code == 0
    assert f"toy passed now, but its earlier failure ({reason} on rows=4) counts" in errors
    write_dataset(tmp_path, DOUBLE, [solve(DOUBLE, HONEST_DOUBLE)], [workload(DOUBLE, 4)])
    code, _, errors = cli(*command, "rows=4")
    assert (code, "earlier failure" in errors) == (0, False)


def test_the_exit_code_for_an_unreadable_record_is_explained(cli, tmp_path):
    write_dataset(tmp_path, DOUBLE, [solve(DOUBLE, HONEST_DOUBLE)], [workload(DOUBLE)])
    (tmp_path / "solutions/broken.json").write_text("{")
    code, _, errors = cli("eval", "--all", "--dataset", tmp_path, "--device", "cpu")
    assert (code, "error: what could not be read was not evaluated" in errors) == (2, True)


def test_a_folder_that_holds_no_solution_does_not_hide_a_filed_one(tmp_path, monkeypatch):
    dataset = write_dataset(tmp_path, DOUBLE, [filed := solve(DOUBLE, HONEST_DOUBLE)])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/notes.txt").write_text("slow on long rows")
    assert find_solution(dataset, "toy", None) == filed
    (tmp_path / "toy/main.py").write_text("def run(x): return x + x")
    with pytest.raises(FibenchError, match="both a filed solution and a folder"):
        find_solution(dataset, "toy", None)


def test_a_user_without_a_name_can_write_and_submit_a_solution(cli, tmp_path, monkeypatch):
    write_dataset(tmp_path, DOUBLE)
    monkeypatch.chdir(tmp_path)
    nameless = max({*range(50_000, 60_000)} - {entry.pw_uid for entry in pwd.getpwall()})
    monkeypatch.setattr(os, "getuid", lambda: nameless)
    for name in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "bare.py").write_text(HONEST_DOUBLE)
    assert cli("new", "fresh", "--definition", "double")[0] == 0
    for source in ("fresh", "bare.py"):
        assert cli("submit", source, "--definition", "double")[0] == 0
    assert [one.author for one in Dataset(tmp_path).solutions()] == [f"user{nameless}"] * 2
