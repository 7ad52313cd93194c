"""Changes the mode or times of a file for a sandboxed process, if the file is its own.

Landlock does not cover these calls, and seccomp cannot read a path, so seccomp hands them to the
supervisor. That opens the file itself, so the process cannot swap the path after the check.
"""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Sequence
from contextlib import suppress

from fibench.sandbox.seccomp import SUPERVISED, number_of

# From linux/seccomp.h: an id, a process, a call and its arguments; then an id and an error.
_RECEIVE, _NOTIFICATION = 0xC0502100, struct.Struct("QI4xi12x6Q")
_RESPOND, _RESPONSE = 0xC0182101, struct.Struct("Q8xi4x")
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_PATH_MAX, _TWO_TIMES_BYTES = 4096, 32


def answer_call(listener: int, own_folders: Sequence[int]) -> None:
    """Answers one waiting call. `own_folders` are descriptors, since a folder may be renamed."""
    # The process may be killed at any point.
    with suppress(OSError):
        fcntl.ioctl(listener, _RECEIVE, notification := bytearray(_NOTIFICATION.size))
        key, process, number, *arguments = _NOTIFICATION.unpack(notification)
        call = next(name for name in SUPERVISED if number_of(name) == number)
        code = 0
        try:
            _perform(f"/proc/{process}", call, arguments, own_folders)
        except (OSError, OverflowError) as error:
            code = getattr(error, "errno", errno.EFAULT)
        fcntl.ioctl(listener, _RESPOND, _RESPONSE.pack(key, -code))


def _perform(process: str, call: str, arguments: list[int], own_folders: Sequence[int]) -> None:
    # Each is rewritten as fchmodat or utimensat: a folder, a path in it, and a new value.
    if call == "chmod":
        arguments.insert(0, _AT_FDCWD)
    elif call == "fchmod":
        arguments.insert(1, 0)
    folder, address, value, flags = ctypes.c_int(arguments[0]).value, *arguments[1:4]
    path = f"{process}/cwd" if folder == _AT_FDCWD else f"{process}/fd/{folder}"
    if address:
        name = os.fsdecode(_read(process, address, _PATH_MAX).partition(b"\0")[0])
        path = os.path.join(path, name.replace("/proc/self/", f"{process}/"))
    keeps_link = call == "utimensat" and flags & _AT_SYMLINK_NOFOLLOW
    file = os.open(path, os.O_PATH | (os.O_NOFOLLOW if keeps_link else 0))
    try:
        opened = f"/proc/self/fd/{file}"
        own = tuple(os.readlink(f"/proc/self/fd/{folder}") + "/" for folder in own_folders)
        if not os.readlink(opened).startswith(own):
            raise PermissionError(errno.EPERM, "")
        if call == "utimensat":
            times = _read(process, value, _TWO_TIMES_BYTES) if value else None
            if ctypes.CDLL(None, use_errno=True).utimensat(_AT_FDCWD, opened.encode(), times, 0):
                raise OSError(ctypes.get_errno(), "")
        else:
            # No set-user-ID bit, and no folder that could not be measured or removed.
            os.chmod(opened, value & 0o777 | (0o700 if os.path.isdir(opened) else 0))
    finally:
        os.close(file)


def _read(process: str, address: int, size: int) -> bytes:
    with open(f"{process}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address).ljust(size, b"\0")
