"""Options that several commands share."""

import argparse
import os
from collections.abc import Callable
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Handler = Callable[[argparse.Namespace], int | None]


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
