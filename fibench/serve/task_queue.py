"""Changes the state of tasks. Every change happens under one lock, and a task ends only once."""

import threading
from collections.abc import Callable

import orjson

from fibench.serve.fair_share import FairShareScheduler
from fibench.serve.models import HTTPError, State, Submission
from fibench.serve.store import Store
from fibench.serve.task import Task, TaskRecord


class TaskQueue:
    def __init__(self, store: Store, capacity: int, on_notice: Callable[[str], None]) -> None:
        self.lock = threading.Condition()
        """Guards the store, the scheduler and every task."""
        self.scheduler = FairShareScheduler(capacity)
        self._store, self._on_notice = store, on_notice
        self._open: dict[str, Task] = {}
        self._append_faults: set[str] = set()
        self.append_traces()
        for record in store.unfinished():
            self._enqueue(record)

    def accept(self, record: TaskRecord, submission: bytes) -> None:
        with self.lock:
            earlier = self._store.submission(record.id)
            if earlier not in (None, submission):
                raise HTTPError(409, "this Idempotency-Key was used for another submission")
            if earlier is None:
                if not self.scheduler.has_room(record.address, record.author):
                    raise HTTPError(429, "the queue has no room for more of your tasks")
                self._store.add(record, submission)
                self._enqueue(record)

    def find(self, id: str) -> Task | bytes:
        """An open task, or the JSON of one that is over."""
        with self.lock:
            if found := self._open.get(id) or self._store.result(id):
                return found
        raise HTTPError(404, f"Task not found: {id}")

    def view(self, task: Task | bytes) -> bytes:
        with self.lock:
            return task if isinstance(task, bytes) else task.to_json()

    def submission(self, task: Task) -> Submission:
        with self.lock:
            stored = self._store.submission(task.record.id)
        assert stored
        return Submission.model_validate(orjson.loads(stored))

    def submission_of(self, solution: str) -> Submission | None:
        with self.lock:
            stored = self._store.submission_of(solution)
        return Submission.model_validate(orjson.loads(stored)) if stored else None

    def take(self, most: int) -> list[Task]:
        with self.lock:
            tasks = self.scheduler.take(most)
            for task in tasks:
                task.status = "running"
                task.notify()
            return tasks

    def put_back(self, tasks: list[Task]) -> None:
        """Queues again those of the tasks that are unfinished, without their traces so far."""
        with self.lock:
            for task in reversed(tasks):
                if task.status == "running":
                    task.status, task.traces, task.skipped = "pending", [], []
                    self.scheduler.put_back(task)
                    task.notify()
            self.lock.notify()

    def finish(self, task: Task, error: str | None = None) -> None:
        """Stores the result and appends the traces, before any client is told."""
        with self.lock:
            if task.is_finished:
                return
            status: State = "failed" if error else "completed"
            result = task.to_json(status=status, error=error)
            self._store.finish(task.record.id, result, task.traces_path, b"".join(task.traces))
            self.scheduler.remove(task, is_waiting=task.status == "pending")
            task.status, task.error = status, error
            del self._open[task.record.id]
            self.append_traces()
            task.notify()

    def append_traces(self) -> None:
        with self.lock:
            faults = set(self._store.append_traces())
            for fault in faults - self._append_faults:
                self._on_notice(f"traces are kept, and will be appended later: {fault}")
            self._append_faults = faults

    def notify_all(self) -> None:
        with self.lock:
            self.lock.notify_all()
            for task in self._open.values():
                task.notify()

    def _enqueue(self, record: TaskRecord) -> None:
        with self.lock:
            task = self._open[record.id] = Task(record)
            self.scheduler.add(task)
            self.lock.notify()
