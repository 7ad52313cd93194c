"""Which tracer and applier are in force. Each kind nests, and holds for the whole process."""

from collections.abc import Callable
from typing import Any, Self

from fibench.dataset import Dataset
from fibench.runtime.definitions import DefinitionIndex
from fibench.runtime.host import forkable_lock


class _Active:
    def __init__(self) -> None:
        self.sessions: dict[type, Any] = {}
        """The newest running session of each class."""
        self.is_on = False
        self.epoch = 0
        """Counts the changes, so that torch.compile traces again after each."""


active = _Active()
on_change: list[Callable[[], None]] = []
lock = forkable_lock()
_running: list["Session"] = []


class Session:
    """What `enable_tracing` and `enable_apply` start."""

    def __init__(self, dataset: Dataset, uses_adapters: bool) -> None:
        self.index, self.uses_adapters = DefinitionIndex(dataset), uses_adapters

    @classmethod
    def current(cls) -> Self | None:
        return active.sessions.get(cls)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        with lock:
            if self not in _running:
                _running.append(self)
                _update()
        return self

    def stop(self) -> None:
        """The session that was in force before this one takes over again."""
        with lock:
            if self in _running:
                _running.remove(self)
                _update()


def _update() -> None:
    active.sessions = {type(session): session for session in _running}
    active.is_on, active.epoch = bool(_running), active.epoch + 1
    for listener in on_change:
        listener()
