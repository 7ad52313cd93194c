"""Reading the examples out of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples(page):
    """Each fenced block of a page, as its language and its text."""
    return re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def blocks(page, language):
    found = [text for kind, text in examples(page) if kind == language]
    assert found
    return "".join(found)
