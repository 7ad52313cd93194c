"""Accepts submissions, and runs a dispatcher thread for each device to evaluate them."""

import math
import threading
import uuid
from collections.abc import Callable

from fibench.dataset.submission import readable_json
from fibench.errors import FibenchError
from fibench.evaluation.evaluator import Evaluator
from fibench.schema import Solution
from fibench.schema.record import digest
from fibench.serve.batch import Batch
from fibench.serve.dataset_cache import DatasetCache
from fibench.serve.models import HTTPError, Receipt, Submission
from fibench.serve.policy import Policy
from fibench.serve.store import Store
from fibench.serve.task import Task, TaskRecord
from fibench.serve.task_queue import TaskQueue

# Tasks in one batch share the reference's work, and compile while another is timed.
_MAX_BATCH = 32
_ROUND_S = 1.0
_RETRY_S = 10.0
_LONGEST_NAME = 240


class Service:
    def __init__(
        self, evaluator: Evaluator, store: Store, policy: Policy, on_notice: Callable[[str], None]
    ) -> None:
        self.evaluator, self.policy, self._on_notice = evaluator, policy, on_notice
        self.queue = TaskQueue(store, policy.max_queue, on_notice)
        self.cache = DatasetCache(evaluator.dataset, on_notice)
        self._closing = threading.Event()
        self._dispatchers: list[threading.Thread] = []
        self._busy_dispatchers = self._healthy_devices = 0
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()

    def is_closing(self) -> bool:
        return self._closing.is_set()

    def begin_closing(self) -> None:
        """Stops the running tasks. They run again at the next start."""
        self._closing.set()
        self.queue.notify_all()

    def close(self) -> None:
        self.begin_closing()
        for dispatcher in self._dispatchers:
            dispatcher.join()
        self.evaluator.close()
        self._supervisor.join()

    def submit(self, submission: Submission, address: str, key: str | None) -> Receipt:
        """Queues a task. A repeated idempotency `key` gives the same task."""
        try:
            solution = _named_by_content(submission.solution)
            submission = submission.model_copy(update={"solution": solution})
            readable_json(solution)
            stored = submission.to_json()
            spec = self.policy.job_spec(submission, self.cache)
        except (FibenchError, ValueError, TypeError) as error:
            raise HTTPError(400, str(error)) from None
        uuids = [workload.uuid for workload in spec.workloads]
        record = TaskRecord(
            id=digest(key) if key else uuid.uuid4().hex,
            address=address,
            author=solution.author,
            definition=solution.definition,
            solution=solution.name,
            spec_hash=digest([solution.definition, uuids, spec.settings.to_dict(), spec.seed]),
            total=len(uuids) + len(spec.unknown_uuids),
        )
        self.queue.accept(record, stored)
        return Receipt(
            task_id=record.id,
            normalized_solution_name=solution.name,
            will_be_saved=self.policy.saves(submission),
        )

    def _supervise(self) -> None:
        """Keeps a dispatcher for each working device. If none works, tasks wait."""
        fault = None
        while not self.is_closing():
            try:
                _ = self.evaluator.environment
                fault = None
            except FibenchError as error:
                if str(error) != fault and not self.is_closing():
                    self._on_notice(f"no device works, so tasks wait: {error}")
                fault = str(error)
            devices = self.evaluator.devices
            with self.queue.lock:
                self._healthy_devices = sum(device.is_healthy for device in devices)
                while len(self._dispatchers) < self._healthy_devices and not self.is_closing():
                    self._dispatchers.append(threading.Thread(target=self._dispatch, daemon=True))
                    self._dispatchers[-1].start()
                self.queue.append_traces()
                self.queue.lock.notify_all()
            is_starting = any(not (d.has_started or d.is_retired) for d in devices)
            self._closing.wait(_RETRY_S if fault else _ROUND_S / 10 if is_starting else _ROUND_S)

    def _dispatch(self) -> None:
        while tasks := self._next_tasks():
            batch = Batch(self.queue, tasks, self.is_closing)
            fault = batch.run(self.evaluator, self.cache, self.policy)
            if fault is not None and not self._closing.wait(_ROUND_S):
                self._on_notice(f"tasks are put back in the queue: {fault}")
            with self.queue.lock:
                self._busy_dispatchers -= 1

    def _next_tasks(self) -> list[Task]:
        queue = self.queue
        with queue.lock:
            while not self.is_closing():
                if queue.scheduler.waiting and self._busy_dispatchers < self._healthy_devices:
                    self._busy_dispatchers += 1
                    queue.lock.notify()
                    fair_part = math.ceil(queue.scheduler.waiting / self._healthy_devices)
                    return queue.take(min(fair_part, _MAX_BATCH))
                queue.lock.wait()
        return []


def _named_by_content(solution: Solution) -> Solution:
    """Adds a hash to the name, so that traces of two versions or two authors stay apart."""
    suffix = f"_{digest([solution.author, solution.hash])[:8]}"
    stem = solution.name.removesuffix(suffix)[: _LONGEST_NAME - len(suffix)]
    return solution.model_copy(update={"name": stem + suffix})
