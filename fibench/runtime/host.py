"""Locks and warnings that are safe in the user's program, which may fork at any moment."""

import logging
import os
import sys
import threading
import time
from functools import lru_cache
from traceback import walk_stack

import torch

_POLL_S = 20e-6


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """Logs it, since the program may have turned warnings into errors."""
    logging.getLogger("fibench").warning("fibench: %s", message)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def forkable_lock() -> "threading.RLock":
    """A lock that is free in a forked child. It is never garbage collected."""
    lock = threading.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


class SpinLock:
    """Taken by `del lock.is_free`, which is atomic and far quicker than any of Python's locks."""

    __slots__ = ("is_free",)

    def __init__(self) -> None:
        self.is_free = True
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_free", True))

    def wait(self) -> bool:
        """Waits for the lock and takes it. False in a recursive call, which may hold it already."""
        caller = sys._getframe(1)
        if any(frame.f_code is caller.f_code for frame, _ in walk_stack(caller.f_back)):
            return False
        while True:
            try:
                del self.is_free
            except AttributeError:
                time.sleep(_POLL_S)
            else:
                return True
