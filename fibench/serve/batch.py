"""Evaluates tasks with equal workloads and settings as one job. Only this runs the evaluator."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from fibench.errors import FibenchError
from fibench.evaluation.devices.pool import NoDevice
from fibench.evaluation.evaluator import Evaluator
from fibench.evaluation.messages import Skip
from fibench.schema import Status, Trace
from fibench.serve.dataset_cache import DatasetCache
from fibench.serve.policy import Policy
from fibench.serve.task import Task
from fibench.serve.task_queue import TaskQueue


class Batch:
    def __init__(self, queue: TaskQueue, tasks: list[Task], is_closing: Callable[[], bool]) -> None:
        self._queue, self._tasks, self._is_closing = queue, tasks, is_closing
        self._by_name = {task.record.solution: task for task in tasks}
        self._unreported: dict[Task, set[str]] = {}
        """The workloads that the judge has yet to report on, for a cancelled task too."""
        self._wrong: set[Task] = set()
        self._skip_causes: dict[Task, str] = {}
        self._charged_until = time.monotonic()
        self._is_overdue = False

    def run(self, evaluator: Evaluator, cache: DatasetCache, policy: Policy) -> str | None:
        """Ends or puts back each task. Returns the fault, if the store or the devices had one."""
        try:
            self._evaluate(evaluator, cache, policy)
        except (sqlite3.Error, NoDevice) as error:
            return str(error)
        except Exception as error:
            if not self._is_closing():
                self._isolate_or_fail(str(error) or repr(error))
        finally:
            self._queue.put_back(self._tasks)
        return None

    def _evaluate(self, evaluator: Evaluator, cache: DatasetCache, policy: Policy) -> None:
        solutions = []
        for task in self._tasks:
            submission = self._queue.submission(task)
            spec = policy.job_spec(submission, cache)
            solutions.append(submission.solution)
            if policy.saves(submission):
                author = submission.solution.author
                task.traces_path = evaluator.dataset.traces_path(spec.definition, author)
            if spec.unknown_uuids:
                cause = f"{spec.definition.name} has no workload with this uuid"
                task.skipped.append(Skip(None, spec.unknown_uuids, cause, is_fault=True))
            self._unreported[task] = {workload.uuid for workload in spec.workloads}
        if len(set(map(frozenset, self._unreported.values()))) > 1:
            raise FibenchError("the dataset has changed since these tasks were accepted")
        if not spec.workloads:
            for task in self._tasks:
                self._queue.finish(task, f"No workloads found for {spec.definition.name}")
            return
        stream = evaluator.stream(
            spec.definition,
            solutions,
            spec.workloads,
            seed=spec.seed,
            config=policy.config,
            save=False,
            should_stop=self._should_stop,
            spread=False,
            **spec.settings.to_dict(),
        )
        with closing(stream.outcomes):
            for outcome in stream.outcomes:
                with self._queue.lock:
                    self._record(outcome)

    def _record(self, outcome: Trace | Skip) -> None:
        """Adds an outcome to its tasks. The caller holds the queue's lock."""
        for task in [self._by_name[outcome.solution]] if outcome.solution else [*self._unreported]:
            if isinstance(outcome, Skip):
                uuids = [u for u in outcome.workloads if u in self._unreported.get(task, ())]
                if uuids and not task.is_finished:
                    task.skipped.append(replace(outcome, workloads=uuids))
                    self._skip_causes[task] = outcome.cause
            else:
                uuids = [outcome.workload.uuid]
                if not task.is_finished:
                    task.traces.append(outcome.to_json())
                if outcome.evaluation and outcome.evaluation.status is not Status.PASSED:
                    self._wrong.add(task)
            if task in self._unreported:
                self._mark_reported(task, uuids)

    def _mark_reported(self, task: Task, uuids: list[str]) -> None:
        self._charge([task])
        self._unreported[task].difference_update(uuids)
        if self._unreported[task]:
            task.notify()
            return
        del self._unreported[task]
        if not task.is_finished:
            # FlashInfer-Bench's clients take a completed task whose traces all pass for a pass.
            self._queue.finish(task, None if task in self._wrong else self._skip_causes.get(task))
        self._is_overdue = self._queue.scheduler.is_overdue(self._running())

    def _should_stop(self) -> bool:
        """Whether to end the job. That costs a new judge, so a task with traces finishes first."""
        if self._is_closing():
            return True
        has_cancelled = any(task.is_finished for task in self._unreported)
        if not (has_cancelled or self._is_overdue) or any(t.traces for t in self._running()):
            return False
        with self._queue.lock:
            self._charge(list(self._unreported))
            for task in self._running():
                task.avoids_other_clients |= has_cancelled
        return True

    def _isolate_or_fail(self, fault: str) -> None:
        """Any task may have caused the fault, so each gets one more try, in a batch of its own."""
        with self._queue.lock:
            self._charge(running := self._running())
            for task in running:
                if task.runs_alone:
                    self._queue.finish(task, fault)
                task.runs_alone = True

    def _running(self) -> list[Task]:
        return [task for task in self._tasks if not task.is_finished]

    def _charge(self, tasks: list[Task]) -> None:
        now = time.monotonic()
        for task in tasks:
            self._queue.scheduler.charge(task, (now - self._charged_until) / len(tasks))
        self._charged_until = now
