"""Keeps a definition's own code from hanging the judge, or from being blamed on a solution."""

import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fibench.inputs.tensors import is_out_of_memory

_GRACE_S = 3
_deadlines: list[tuple[float, str]] = []


class ReferenceFault(Exception):
    """The definition or the workload is broken, or too large. It is no solution's failure."""

    @property
    def is_out_of_memory(self) -> bool:
        return is_out_of_memory(self.__cause__)


class DefinitionFault(Exception):
    """A solution failed only by doing as the reference does. Other solutions may still pass."""


@contextmanager
def reference_deadline(what: str, timeout: float) -> Iterator[None]:
    too_slow = f"it did not finish in {timeout:g} s"

    def give_up(*_: object) -> None:
        raise TimeoutError(too_slow)

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, timeout)
    _deadlines.append((time.monotonic() + timeout + _GRACE_S, f"{what} failed: {too_slow}"))
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename.endswith(("reference>", "hooks>"))]
        place = f" (at its line {own[-1].lineno}: {own[-1].line})" if own else ""
        raise ReferenceFault(f"{what} failed: {type(error).__name__}: {error}{place}") from error
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        _deadlines.pop()


def start_watchdog(on_stuck: Callable[[str], None]) -> None:
    """Python cannot interrupt a native call or a hung kernel, so a thread watches the deadlines."""

    def watch() -> None:
        while not (late := [cause for due, cause in _deadlines[:] if time.monotonic() > due]):
            time.sleep(1)
        on_stuck(late[0])

    threading.Thread(target=watch, daemon=True).start()
