"""The file lock with which fibench's processes take turns."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Locks a folder, or a file that is created if need be. Calls `on_wait` before it waits."""
    try:
        # Linux refuses O_CREAT on another user's file in /tmp, so that comes second.
        descriptor = os.open(path, os.O_RDONLY | (0 if path.is_dir() else os.O_NOFOLLOW))
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT)
        os.fchmod(descriptor, 0o644)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        # A child that was forked meanwhile shares the lock, and would hold it for life.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
