"""Digests of files, cached for as long as the files do not change."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from fibench.build.cache import cache_root
from fibench.dataset.index import stamp
from fibench.dataset.writing import write_file
from fibench.errors import FibenchError
from fibench.schema.record import digest

# Less than this is read as quickly as a cached digest. Opening a file is like reading 16 KiB.
_CACHED_FROM_BYTES, _BYTES_PER_OPEN = 1 << 20, 16 << 10
# File times move in ticks, so a file that was just written can change again under the same stamp.
_TICK_NS = 20_000_000


def cached_digest(key: str, files: Sequence[Path], compute: Callable[[], str]) -> str:
    """The result of `compute`, which must depend only on `key` and the content of `files`."""
    stamps = [stamp(path) or (0, 0, 0, 0) for path in files]
    if sum(size + _BYTES_PER_OPEN for _, size, _, _ in stamps) < _CACHED_FROM_BYTES:
        return compute()
    names = repr([key, *(str(path.absolute()) for path in files)])
    entry, stamped = cache_root() / "digests" / digest(names), f"{digest(repr(stamps))} "
    with suppress(OSError, ValueError):
        if (text := entry.read_text()).startswith(stamped):
            return text.removeprefix(stamped)
    is_settled = time.time_ns() > max(changed for *_, changed in stamps) + _TICK_NS
    result = compute()
    if is_settled:
        with suppress(FibenchError):  # A cache that cannot be written only costs time.
            write_file(entry, (stamped + result).encode())
    return result
