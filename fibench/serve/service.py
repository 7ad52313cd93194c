"""Accepts submissions, and keeps a thread for each device that takes them to the evaluator."""

import math
import sqlite3
import threading
import uuid
from collections.abc import Callable

from fibench.dataset.submission import readable_json
from fibench.errors import FibenchError
from fibench.evaluation.evaluator import Evaluator
from fibench.evaluation.fleet.roster import NoDevice
from fibench.schema import Solution
from fibench.schema.record import digest
from fibench.serve.bodies import Receipt, Refusal, Submission
from fibench.serve.ledger import Ledger
from fibench.serve.shelf import Shelf
from fibench.serve.sitting import Sitting
from fibench.serve.task import Task, Ticket
from fibench.serve.terms import Rules

# Tasks in one job share the reference's work, and compile while another is timed.
_MOST_IN_A_JOB = 32
_ROUND_S = 1.0
_RETRY_S = 10.0
_LONGEST_NAME = 240


class Service:
    def __init__(
        self, evaluator: Evaluator, ledger: Ledger, rules: Rules, on_notice: Callable[[str], None]
    ) -> None:
        self.evaluator, self.ledger = evaluator, ledger
        self.shelf = Shelf(evaluator.dataset.root, on_notice)
        self.rules, self._on_notice = rules, on_notice
        self._closing = threading.Event()
        self._lanes: list[threading.Thread] = []
        self._busy_lanes = self._healthy_devices = 0
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()

    def is_closing(self) -> bool:
        return self._closing.is_set()

    def begin_closing(self) -> None:
        """Running tasks are dropped, to be run again at the next start."""
        self._closing.set()
        self.ledger.wake_everyone()

    def close(self) -> None:
        self.begin_closing()
        for lane in self._lanes:
            lane.join()
        self.evaluator.close()
        self._supervisor.join()

    def submit(self, submission: Submission, address: str, key: str | None) -> Receipt:
        """A `key` that is given again leads to the same task."""
        try:
            solution = _named_by_content(submission.solution)
            submission = submission.model_copy(update={"solution": solution})
            readable_json(solution)
            stored = submission.to_json()
            terms = self.rules.terms(submission, self.shelf)
        except (FibenchError, ValueError, TypeError) as error:
            raise Refusal(400, str(error)) from None
        uuids = [workload.uuid for workload in terms.workloads]
        ticket = Ticket(
            id=digest(key) if key else uuid.uuid4().hex,
            address=address,
            author=solution.author,
            definition=solution.definition,
            solution=solution.name,
            terms=digest([solution.definition, uuids, terms.settings.to_dict(), terms.seed]),
            total=len(uuids) + len(terms.unknown_uuids),
        )
        self.ledger.accept(ticket, stored)
        return Receipt(
            task_id=ticket.id,
            normalized_solution_name=solution.name,
            will_be_saved=self.rules.saves(submission),
        )

    def _supervise(self) -> None:
        """Keeps a lane for each working device. If none works, tasks wait."""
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
            with self.ledger.lock:
                self._healthy_devices = sum(device.is_healthy for device in devices)
                while len(self._lanes) < self._healthy_devices and not self.is_closing():
                    self._lanes.append(threading.Thread(target=self._drive, daemon=True))
                    self._lanes[-1].start()
                self.ledger.file_traces()
                self.ledger.lock.notify_all()
            is_starting = any(not (d.has_started or d.is_retired) for d in devices)
            self._closing.wait(_RETRY_S if fault else _ROUND_S / 10 if is_starting else _ROUND_S)

    def _drive(self) -> None:
        while tasks := self._next_tasks():
            try:
                Sitting(self.ledger, tasks, self.is_closing).run(
                    self.evaluator, self.shelf, self.rules
                )
            except (sqlite3.Error, NoDevice) as error:
                if not self._closing.wait(_ROUND_S):
                    self._on_notice(f"tasks are put back in the queue: {error}")
            with self.ledger.lock:
                self._busy_lanes -= 1

    def _next_tasks(self) -> list[Task]:
        ledger = self.ledger
        with ledger.lock:
            while not self.is_closing():
                if ledger.turns.waiting and self._busy_lanes < self._healthy_devices:
                    self._busy_lanes += 1
                    ledger.lock.notify()
                    fair_part = math.ceil(ledger.turns.waiting / self._healthy_devices)
                    return ledger.take(min(fair_part, _MOST_IN_A_JOB))
                ledger.lock.wait()
        return []


def _named_by_content(solution: Solution) -> Solution:
    """A trace has only this name to tell two versions, or two authors' copies, apart."""
    suffix = f"_{digest([solution.author, solution.hash])[:8]}"
    stem = solution.name.removesuffix(suffix)[: _LONGEST_NAME - len(suffix)]
    return solution.model_copy(update={"name": stem + suffix})
