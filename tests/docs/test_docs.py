"""The manual's examples run, its links lead somewhere, and its tables match the code."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fibench.check.tolerance import scaled_rule
from fibench.failures import STATUS_OF
from tests.support.manual import ROOT, blocks, examples


@pytest.mark.parametrize(
    "page", ["docs/datasets.md", "docs/evaluating.md", "docs/backward.md", "README.md"]
)
def test_examples_run(page, cli, tmp_path, monkeypatch):
    """A block that starts with a file name in a comment is that file."""
    monkeypatch.chdir(tmp_path)
    cli("init", ".")
    ran = 0
    for language, text in examples(page):
        if named := re.match(r"# (\S+\.\w+)\n", text):
            Path(named[1]).write_text(text)
        elif language == "python":
            exec(text, {})
        elif language == "sh":
            for program, *arguments in (shlex.split(s, comments=True) for s in text.splitlines()):
                if program == "cd":
                    monkeypatch.chdir(arguments[0])
                elif program == "fibench":
                    code, output, errors = cli(*arguments)
                    assert code == 0, (arguments, output, errors)
                    ran += 1
    assert ran >= 3


def test_demo_passes_one_solution_and_catches_the_other():
    assert "make demo" in blocks("README.md", "sh")
    output = subprocess.check_output([sys.executable, ROOT / "examples/demo.py"], text=True)
    assert re.search(r"mine +3/3", output)
    assert re.search(r"wrong_epsilon +0/3", output)


def test_links_lead_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page, file, anchor)


def test_verdicts_page_has_every_reason_and_the_limits_in_use():
    page = (ROOT / "docs/verdicts.md").read_text()
    assert all(f"`{reason}`" in page for reason in STATUS_OF)
    rows = re.findall(r"^\| `(b?float\w+)`[^|]*\| (\S+) \| (\S+) \| (\S+) \|$", page, re.MULTILINE)
    assert len(rows) == 6
    for precision, *limits in rows:
        rule = scaled_rule(precision, precision)
        assert [rule.of_spread, rule.of_value, rule.l2] == pytest.approx(list(map(eval, limits)))
