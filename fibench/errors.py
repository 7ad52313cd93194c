"""Errors whose message is meant for the user."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class FibenchError(Exception):
    """A fault of usage, data or environment. It is never a solution's failure."""


@contextmanager
def needing_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise FibenchError(f"{error}; install it with `pip install 'fibench[{name}]'`") from None


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A clause to end a message with, or nothing if no choice is close."""
    by_folded = {choice.casefold(): choice for choice in choices}
    close = get_close_matches(word.casefold(), by_folded, n=1, cutoff=cutoff)
    return f"; did you mean {by_folded[close[0]]!r}?" if close else ""


def require_one_of(word: str, choices: Collection[str], message: str) -> None:
    """Raises `message`, and ends it with the closest choice or else with all of them."""
    if word not in choices:
        hint = did_you_mean(word, choices) or f"; use one of {', '.join(choices)}"
        raise FibenchError(message + hint)
