"""What ran on the GPU, and when, from CUPTI."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

_BUFFER_BYTES = (256 << 10, 128 << 20)
# Room for a record every two microseconds.
_BYTES_PER_MS = 128 << 10


class Activity(NamedTuple):
    start_ns: int
    end_ns: int
    stream: int
    kernel: str | None
    """None for a copy or a memset."""


class Recorder:
    """One per process. It raises on creation if CUPTI is missing or cannot attach."""

    def __init__(self) -> None:
        from cupti import cupti

        self._cupti = cupti
        kinds = cupti.ActivityKind
        self._kinds = (kinds.CONCURRENT_KERNEL, kinds.MEMCPY, kinds.MEMSET)
        self._activities: list[Activity] = []
        self._buffer_bytes = _BUFFER_BYTES[0]
        cupti.activity_register_callbacks(lambda: (self._buffer_bytes, 0), self._collect)

    @contextmanager
    def recording(self, expected_ms: float = 0) -> Iterator[list[Activity]]:
        """The list is filled, in order of start, when the block ends with the GPU idle."""
        # A buffer that fills is parsed at once, under the GIL, which stalls the calls being timed.
        least, most = _BUFFER_BYTES
        self._buffer_bytes = min(least + int(expected_ms) * _BYTES_PER_MS, most)
        activities = self._activities = []
        for kind in self._kinds:
            self._cupti.activity_enable(kind)
        try:
            yield activities
        finally:
            for kind in self._kinds:
                self._cupti.activity_disable(kind)
            self._cupti.activity_flush_all(1)
            activities.sort(key=lambda activity: activity.start_ns)

    def _collect(self, records: list[Any]) -> None:
        kernel = self._kinds[0]
        self._activities.extend(
            Activity(r.start, r.end, r.stream_id, r.name if r.kind == kernel else None)
            for r in records
        )
