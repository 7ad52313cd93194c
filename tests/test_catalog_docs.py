import re
import shlex
from pathlib import Path

from fibench.catalog import FAMILIES, write_registry

PAGE = (Path(__file__).parents[1] / "docs/catalog.md").read_text()


def blocks(language):
    found = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    assert found
    return "\n".join(found)


def test_the_examples_run(cli, tmp_path, monkeypatch):
    write_registry(tmp_path)
    monkeypatch.chdir(tmp_path)
    for command in blocks("sh").splitlines():
        assert cli(*shlex.split(command)[1:])[0] == 0
    exec(blocks("python"), scope := {})
    assert "a higher score was passed over" in scope["results"][1].evaluation.message


def test_the_table_lists_each_family_with_its_solutions():
    assert f"holds {len(FAMILIES)} kernel families" in PAGE
    for name, family in FAMILIES.items():
        libraries = ", ".join(kernel.library for kernel in family.kernels)
        assert re.search(rf"`{name}`[^|]*\| {family.op_type} \| {libraries} \|", PAGE), name
