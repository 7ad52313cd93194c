"""The command that evaluates for others, over HTTP."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from fibench.cli.evaluate import add_evaluator_options, given_settings, open_evaluator
from fibench.cli.options import Commands, add_allow_loose, add_command
from fibench.cli.output import log, say
from fibench.errors import FibenchError, needing_extra
from fibench.serve import TOKEN_VARIABLE, checked_token

_SHORTEST_TOKEN = 16


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "serve", serve)
    parser.add_argument("--host", default="127.0.0.1", help="(default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any (default: 8000)")
    parser.add_argument("--max-body-mib", type=float, default=8, metavar="N", help="(default: 8)")
    parser.add_argument(
        "--max-queue", type=int, default=10_000, metavar="N", help="open tasks (default: 10000)"
    )
    parser.add_argument(
        "--allow-unconfined",
        action="store_true",
        help="serve even without Landlock, where a solution can read the token and alter results",
    )
    add_allow_loose(parser)
    add_evaluator_options(parser, "all")


def serve(arguments: Namespace) -> None:
    """Keep evaluators warm, and take solutions over HTTP."""
    import secrets

    given = os.environ.get(TOKEN_VARIABLE)
    token = checked_token(given) if given else secrets.token_urlsafe(24)
    if len(token) < _SHORTEST_TOKEN:
        raise FibenchError(f"{TOKEN_VARIABLE} needs at least {_SHORTEST_TOKEN} characters")
    if arguments.max_queue < 1 or not 0 < arguments.max_body_mib <= 64:
        raise FibenchError("--max-queue is at least 1, and --max-body-mib above 0 and at most 64")
    if not arguments.host.strip():
        raise FibenchError("--host is empty; 0.0.0.0 listens on every address")

    def announce(url: str) -> None:
        names = ", ".join(device.name for device in evaluator.devices if not device.is_retired)
        say(f"Serving {evaluator.dataset.root} at {url} on {names}")
        if not given:
            say(f"{TOKEN_VARIABLE}={token}")
        sys.stdout.flush()

    arguments.device = arguments.device or "all"
    confinement = {"hidden": _output_files(), "must_confine": not arguments.allow_unconfined}
    with open_evaluator(arguments, on_notice=log, **confinement) as evaluator:
        with needing_extra("serve"):
            from fibench.serve import server
        from fibench.evaluation.config import settings_from
        from fibench.serve.policy import Policy

        config = Path(arguments.config) if arguments.config else None
        settings = settings_from(given_settings(arguments), "settings")
        limits = (arguments.max_queue, int(arguments.max_body_mib * 2**20))
        policy = Policy(settings, config, arguments.save_results, arguments.allow_loose, *limits)
        server.serve(evaluator, policy, (arguments.host, arguments.port), token, announce, log)


def _output_files() -> list[Path]:
    """Where this process's output is redirected to. A printed token ends up there."""
    targets = (Path(os.path.realpath(f"/proc/self/fd/{number}")) for number in (1, 2))
    return [target for target in targets if target.is_file()]
