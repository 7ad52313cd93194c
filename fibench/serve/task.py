"""A task is an accepted submission. It is held in memory until it has a result."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import orjson

from fibench.evaluation.messages import Skip
from fibench.serve.models import State


@dataclass(frozen=True)
class TaskRecord:
    """The columns that are needed to queue a task. Its sources stay in the store."""

    id: str
    address: str
    author: str
    definition: str
    solution: str
    spec_hash: str
    """Covers the definition, workloads, settings and seed. Equal ones can share a batch."""
    total: int


@dataclass(eq=False)
class Task:
    record: TaskRecord
    status: State = "pending"
    traces: list[bytes] = field(default_factory=list)
    """As lines of JSONL."""
    skipped: list[Skip] = field(default_factory=list)
    error: str | None = None
    traces_path: Path | None = None
    """Where its traces will be appended, if anywhere."""
    runs_alone: bool = False
    """Its batch failed as a whole, and it may be the cause."""
    avoids_other_clients: bool = False
    """A cancellation stopped its batch. Other clients must not be able to do that again."""
    listeners: set[Callable[[], object]] = field(default_factory=set)

    @property
    def is_finished(self) -> bool:
        return self.status in ("completed", "failed")

    def to_json(self, *, traces_from: int = 0, **changes: Any) -> bytes:
        record = self.record
        view = {
            "task_id": record.id,
            "status": self.status,
            "definition": record.definition,
            "solution": record.solution,
            "traces": [orjson.Fragment(line[:-1]) for line in self.traces[traces_from:]] or None,
            "error": self.error,
            "skipped": list(map(asdict, self.skipped)),
            "total": record.total,
        }
        return orjson.dumps(view | changes)

    def notify(self) -> None:
        for listener in list(self.listeners):
            listener()
