"""Printing. Names, logs and sources come from users, so they are only ever shown as text."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fibench.dataset import Problem

# Control characters but tab and newline, and those that reorder text.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]"
)
_warned: set[str] = set()


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str = "") -> None:
    print(printable(text))


def log(text: str, severity: str = "warning") -> None:
    print(f"{severity}: {printable(text)}", file=sys.stderr)


def warn(text: str, severity: str = "warning") -> None:
    """Like `log`, but a command says each thing once."""
    if f"{severity}: {text}" not in _warned:
        _warned.add(f"{severity}: {text}")
        log(text, severity)


def forget_warnings() -> None:
    _warned.clear()


def print_problems(problems: Iterable["Problem"]) -> None:
    """Files and lines that were passed over. The command goes on without them."""
    from fibench.dataset.problems import summarize

    for line in summarize(problems):
        warn(line)


def print_json(value: Any) -> None:
    """Escapes what a terminal would act on, and all that is not ASCII unless stdout takes UTF-8."""
    import orjson

    is_utf8 = (sys.stdout.encoding or "utf-8").lower() == "utf-8"

    def escaped(found: re.Match[str]) -> str:
        return found[0] if is_utf8 and found[0].isprintable() else json.dumps(found[0])[1:-1]

    print(re.sub(r"[^\n -~]", escaped, orjson.dumps(value, option=orjson.OPT_INDENT_2).decode()))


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
