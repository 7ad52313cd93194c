"""Writes that leave a file whole, whatever else is running and however they fail."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from fibench.errors import FibenchError
from fibench.schema.record import digest


def file_name(name: str) -> str:
    """A name from a record as one path component, which can lead nowhere else."""
    quoted = re.sub(r"^\.", "%2E", quote(name, safe=" +=@,()"))
    return quoted if len(quoted) <= 240 else quoted[:200] + digest(name)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds off other processes that look before they write to this dataset."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        # A child that was forked meanwhile shares the lock, and would hold it for life.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def write_file(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FibenchError(f"cannot write {path}: {error.strerror}") from None


def write_new(path: Path, content: bytes) -> None:
    """A file that is there, yet could not be read as this record, is still its owner's."""
    if not path.exists():
        write_file(path, content)


def append_lines(path: Path, lines: bytes) -> None:
    """Appends all of `lines` or none, starting on a new line even after a torn one."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab+", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                lines = b"\n" + lines
            try:
                rest = memoryview(lines)
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.truncate(size)
                raise
    except OSError as error:
        raise FibenchError(f"cannot append to {path}: {error.strerror}") from None
