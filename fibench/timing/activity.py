"""What ran on the GPU, and when, from CUPTI."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

_BUFFER_BYTES = 256 << 10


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
        cupti.activity_register_callbacks(lambda: (_BUFFER_BYTES, 0), self._collect)

    @contextmanager
    def recording(self) -> Iterator[list[Activity]]:
        """The list is filled, in order of start, when the block ends with the GPU idle."""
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
