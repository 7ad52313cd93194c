"""Printing. Names, logs and sources come from users, so they are only ever shown as text."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

# Control characters but tab and newline, and those that reorder text.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str = "") -> None:
    print(printable(text))


def warn(text: str, severity: str = "warning") -> None:
    print(f"{severity}: {printable(text)}", file=sys.stderr)


def print_problems(problems: Iterable[object]) -> None:
    """Files and lines that were passed over. The command goes on without them."""
    for problem in problems:
        warn(str(problem))


def print_json(value: Any) -> None:
    import orjson

    print(orjson.dumps(value, option=orjson.OPT_INDENT_2).decode())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Never wraps or cuts a cell, so names can be copied. Columns after `left` align right."""
    cells = [[printable(str(cell)).replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        line = "  ".join(
            cell.ljust(width) if column < left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        print(f"\x1b[1m{line}\x1b[0m" if number == 0 and sys.stdout.isatty() else line)


def figure(value: float | None) -> str:
    """Three significant digits, which is what a repeat reproduces."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
