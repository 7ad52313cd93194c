"""Splits a job over devices, and has another redo what one of them could not finish."""

import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from queue import Empty, SimpleQueue

from fibench.errors import FibenchError
from fibench.evaluation.devices.pool import POLL_S, DevicePool, DeviceState
from fibench.evaluation.messages import Fault, Job, JobDone, Notice, Result, Skip
from fibench.schema import Trace, Workload
from fibench.schema.definition import bytes_of

Outcome = Trace | Skip | str
"""Text is a notice for the user."""

# However small a workload is, evaluating it takes about as long as this much data would add.
_OVERHEAD_BYTES = 256 << 20
# Work that faults on two devices is itself at fault. Hosts may die for reasons of their own.
_MOST_FAULTS = 2
_MOST_LOSSES = 4


def shards(job: Job, count: int) -> list[Job]:
    """Splits a job by workload, so that each workload's reference runs on one device alone."""
    workloads = _unfinished(job)
    count = min(count, len(workloads))
    if count <= 1:
        return [job]

    def cost(workload: Workload) -> int:
        axes = job.definition.axis_values(workload)
        specs = (job.definition.inputs | job.definition.outputs).values()
        return _OVERHEAD_BYTES + sum(bytes_of(spec, axes) for spec in specs)

    loads, shard_of = [0] * count, {}
    for workload in sorted(workloads, key=cost, reverse=True):
        shard_of[workload.uuid] = lightest = loads.index(min(loads))
        loads[lightest] += cost(workload)
    sharded = []
    for index in range(count):
        # Each device begins with another solution, so that most find theirs already built.
        first = index * len(job.solutions) // count
        own = {
            "solutions": job.solutions[first:] + job.solutions[:first],
            "workloads": [w for w in workloads if shard_of[w.uuid] == index],
        }
        sharded.append(job.model_copy(update=own))
    return sharded


def run(
    pool: DevicePool, jobs: list[Job], should_stop: Callable[[], bool], *, stays_open: bool
) -> Generator[Outcome, None, None]:
    """Outcomes as they arrive. `should_stop` is asked on the caller's thread alone."""
    if len(jobs) == 1:
        yield from _ShardRunner(pool, jobs[0], should_stop, stays_open).run(0)
        return
    arrivals: SimpleQueue[Outcome | Exception | None] = SimpleQueue()
    is_over = threading.Event()

    def relay(index: int, job: Job) -> None:
        try:
            for outcome in _ShardRunner(pool, job, is_over.is_set, stays_open).run(index):
                arrivals.put(outcome)
        except Exception as error:
            arrivals.put(error)
        arrivals.put(None)

    threads = [threading.Thread(target=relay, args=pair, daemon=True) for pair in enumerate(jobs)]
    for thread in threads:
        thread.start()
    running = len(threads)
    try:
        while running and not should_stop():
            with suppress(Empty):
                if isinstance(arrival := arrivals.get(timeout=POLL_S), Exception):
                    raise arrival
                if arrival is None:
                    running -= 1
                else:
                    yield arrival
    finally:
        is_over.set()
        for thread in threads:
            thread.join()


class _ShardRunner:
    def __init__(
        self, pool: DevicePool, job: Job, should_stop: Callable[[], bool], stays_open: bool
    ) -> None:
        self._pool, self._should_stop, self._stays_open = pool, should_stop, stays_open
        self._job = job.model_copy(update={"done": set(job.done), "is_last": not stays_open})
        self._faults: dict[DeviceState, str] = {}
        self._losses = 0
        self._is_done = False

    def run(self, place: int) -> Generator[Outcome, None, None]:
        """It prefers the device at `place`, so a workload meets the same one in the next job."""
        while not self._is_done and (
            device := self._pool.acquire(place, self._faults, self._should_stop)
        ):
            try:
                yield from self._attempt(device)
            finally:
                self._pool.release(device, is_ready=self._is_done, restart=self._stays_open)
        if self._is_done:
            for faulty, fault in self._faults.items():
                self._pool.record_failure(faulty, fault)

    def _attempt(self, device: DeviceState) -> Generator[Outcome, None, None]:
        judge = device.judge
        judge.send(self._job)
        while not self._should_stop():
            match judge.receive(POLL_S):
                case Result(outcome=Trace() as trace):
                    self._job.done.add((str(trace.solution), trace.workload.uuid))
                    yield trace
                case Result(outcome=Skip() as skip):
                    names = [s.name for s in self._job.solutions if skip.solution in (None, s.name)]
                    self._job.done |= {(name, uuid) for name in names for uuid in skip.workloads}
                    yield skip
                case Notice(text=notice):
                    yield notice
                case JobDone():
                    self._is_done = True
                    return
                case Fault(cause=fault, is_lost=is_lost):
                    self._count(device, fault, is_lost=is_lost)
                    yield f"the rest of the work of {judge.name} is redone: {fault}"
                    return

    def _count(self, device: DeviceState, fault: str, *, is_lost: bool) -> None:
        """Raises if trying again would be of no use."""
        if is_lost:
            self._losses += 1
            is_hopeless = self._losses >= _MOST_LOSSES
        else:
            self._faults[device] = fault
            others = self._pool.count(but=self._faults)
            is_hopeless = len(self._faults) >= _MOST_FAULTS or not others
        if is_hopeless:
            raise FibenchError(fault)
        self._job.workloads = _unfinished(self._job)


def _unfinished(job: Job) -> list[Workload]:
    return [
        w for w in job.workloads if any((s.name, w.uuid) not in job.done for s in job.solutions)
    ]
