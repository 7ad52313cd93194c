"""Writes that leave a file whole, whatever else is running and however they fail."""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from fibench.dataset.index import note_write
from fibench.errors import FibenchError
from fibench.schema.record import digest


def file_name(name: str) -> str:
    """A name from a record as one path component, which can lead nowhere else."""
    quoted = re.sub(r"^\.", "%2E", quote(name, safe=" +=@,()"))
    return quoted if len(quoted) <= 240 else quoted[:200] + digest(name)


def write_file(path: Path, content: bytes, *, sync: bool = True) -> None:
    """Readers see the old file or the new one. With `sync`, the new one survives a power cut."""
    with replacing(path, sync=sync) as file:
        file.write(content)


def write_new(path: Path, content: bytes) -> None:
    """Leaves an existing file alone, since even an unreadable one is the user's."""
    if not path.exists():
        write_file(path, content)


@contextmanager
def replacing(path: Path, *, sync: bool = True, is_locked: bool = False) -> Iterator[BinaryIO]:
    """Yields a hidden draft, which takes the place of `path` if the block succeeds.

    A writer that `is_locked` against others reuses the draft that a killed one left behind.
    """
    draft = path.with_name(f".{digest(ascii(path.name)) if is_locked else os.urandom(8).hex()}.tmp")
    with _writing(path, "write", sync=sync):
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def append_lines(path: Path, lines: bytes, *, sync: bool = False) -> None:
    """Appends all of `lines`, or none if it fails. A kill may leave the last one torn."""
    with _writing(path, "append to", sync=sync), _open_at_end(path) as (file, newline):
        size, rest = file.tell(), memoryview(newline + lines)
        try:
            while rest:
                rest = rest[file.write(rest) :]
            if sync:
                os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise


def append_atomically(path: Path, lines: bytes) -> None:
    """Appends all of `lines` or none, even if it is killed, at the cost of copying the file."""
    with (
        _writing(path, "append to", sync=True),
        _open_at_end(path) as (file, newline),
        replacing(path.resolve(), is_locked=True) as draft,
    ):
        file.seek(0)
        shutil.copyfileobj(file, draft)
        os.fchmod(draft.fileno(), os.fstat(file.fileno()).st_mode)
        draft.write(newline + lines)


def sync_folder(folder: Path) -> None:
    """Makes the names in a folder survive a power cut, on file systems that can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


@contextmanager
def _writing(path: Path, verb: str, *, sync: bool) -> Iterator[None]:
    """Makes the file's folders beforehand, and syncs them afterwards."""
    try:
        created = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
        note_write(path)
        for changed in (path, *created) if sync else ():
            sync_folder(changed.parent)
    except OSError as error:
        raise FibenchError(f"cannot {verb} {path}: {error.strerror}") from None


@contextmanager
def _open_at_end(path: Path) -> Iterator[tuple[FileIO, bytes]]:
    """Yields the locked file, and the newline that it lacks if its last line is torn."""
    while True:
        with path.open("ab+", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # `append_atomically` may have replaced the file while this process waited.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                size = file.seek(0, os.SEEK_END)
                is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
                yield file, b"\n" if is_torn else b""
                return
