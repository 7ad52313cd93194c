"""The entry point. Command modules import the library only inside their handlers."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from fibench.cli import catalog, evaluate, export, predict, profile, registry, results, serve, sweep
from fibench.cli.output import forget_warnings, warn
from fibench.errors import FibenchError
from fibench.version import __version__

_GROUPS = (evaluate, registry, catalog, results, predict, sweep, export, profile, serve)
"""The modules that add commands, in the order of `--help`."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fibench", description="A registry of GPU kernel solutions, and their evaluator."
    )
    parser.add_argument("--version", action="version", version=f"fibench {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for group in _GROUPS:
        group.add_commands(commands)
    arguments = parser.parse_args(argv)
    forget_warnings()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        codes = []
        # Given several datasets, a command runs on each in turn.
        for dataset in getattr(arguments, "datasets", None) or [None]:
            arguments.dataset = dataset or getattr(arguments, "dataset", None)
            codes.append(int(arguments.handler(arguments) or 0))
        return max(codes)
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (FibenchError, OSError) as error:
        warn(str(error), "error")
        return 2
    except KeyboardInterrupt:
        return 130
