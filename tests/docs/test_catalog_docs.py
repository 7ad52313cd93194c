import re
import shlex

from fibench.catalog import FAMILIES, write_registry
from tests.support.manual import ROOT, blocks

PAGE = "docs/catalog.md"


def test_the_examples_run(cli, tmp_path, monkeypatch):
    write_registry(tmp_path)
    monkeypatch.chdir(tmp_path)
    for command in blocks(PAGE, "sh").splitlines():
        assert cli(*shlex.split(command)[1:])[0] == 0
    exec(blocks(PAGE, "python"), scope := {})
    assert "a higher score was passed over" in scope["results"][1].evaluation.message


def test_the_table_lists_each_family_with_its_solutions():
    assert f"holds {len(FAMILIES)} kernel families" in (ROOT / PAGE).read_text()
    for name, family in FAMILIES.items():
        libraries = ", ".join(kernel.library for kernel in family.kernels)
        assert re.search(
            rf"`{name}`[^|]*\| {family.op_type} \| {libraries} \|", (ROOT / PAGE).read_text()
        ), name
