"""Options that several commands share."""

import argparse
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from fibench.errors import FibenchError

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Handler = Callable[[argparse.Namespace], int | None]
T = TypeVar("T")

MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}
"""For an option that takes several values, and may be given again."""


class _AddDataset(argparse.Action):
    def __call__(
        self, _: object, namespace: argparse.Namespace, value: object, flag: str | None = None
    ) -> None:
        namespace.datasets = [*(namespace.datasets or ()), value]
        if flag == "--local":
            # FlashInfer-Bench's spelling, with which naming nothing means everything.
            namespace.all = True


def add_allow_loose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-loose",
        action="store_true",
        help="count passes under a looser tolerance than the definition's",
    )


def add_allow_read(parser: argparse.ArgumentParser) -> None:
    text = "let solutions read this file or folder too; give it once for each"
    parser.add_argument("--allow-read", action="append", default=[], metavar="PATH", help=text)


def add_hardware(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hardware", metavar="NAME", help="a part of the name will do: H100")


def add_filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--definition", metavar="NAME", **MANY)
    parser.add_argument("--solution", metavar="NAME", **MANY)
    add_hardware(parser)


def add_table_output(parser: argparse.ArgumentParser, *layouts: str) -> None:
    text = ".csv or .parquet (default: print CSV)"
    parser.add_argument("--output", type=Path, metavar="FILE", help=text)
    parser.add_argument("--layout", choices=layouts, default=layouts[0])


def add_command(
    commands: Commands, name: str, handler: Handler, *, dataset: bool = True, json: bool = False
) -> argparse.ArgumentParser:
    """The handler's docstring is the command's help."""
    parser = commands.add_parser(name, help=handler.__doc__, description=handler.__doc__)
    parser.set_defaults(handler=handler)
    if dataset:
        parser.add_argument(
            "--dataset",
            "--local",
            dest="datasets",
            action=_AddDataset,
            metavar="DIR",
            help="the dataset (default: $FIB_DATASET_PATH, or else the current folder)",
        )
        parser.set_defaults(dataset=os.environ.get("FIB_DATASET_PATH", "."))
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def assignment(text: str, parse: Callable[[str], T], advice: str) -> tuple[str, T]:
    """Splits `NAME=VALUE`. `parse` raises a ValueError for a value that it does not take."""
    name, _, value = text.partition("=")
    with suppress(ValueError):
        if name.strip() and value:
            return name.strip(), parse(value)
    raise FibenchError(f"{text!r} {advice}")


def given_axes(texts: Sequence[str] | None, parse: Callable[[str], T], advice: str) -> dict[str, T]:
    axes = dict(assignment(text, parse, advice) for text in texts or ())
    if len(axes) < len(texts or ()):
        raise FibenchError("give each axis once")
    return axes


def given_grid(texts: Sequence[str] | None) -> dict[str, str]:
    return given_axes(texts, str, "must look like rows=1,2,4: give each axis once, with its values")
