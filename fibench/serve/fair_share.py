"""Picks the next tasks, from the client that has had the least device time.

Time is shared among addresses, and an address's time among its authors. So a flood delays a new
client only a little, even if its tasks hang or each names another author.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from heapq import heapify, heappop, heapreplace

from fibench.serve.task import Task

SLICE_S = 5.0
"""How far a client may get ahead of one that is waiting."""
# The assumed cost of a task, while a batch is being chosen.
_ESTIMATED_TASK_S = 0.25


@dataclass
class _Account:
    used_s: float
    open_tasks: int = 0
    waiting: deque[Task] = field(default_factory=deque)
    authors: dict[str, "_Account"] = field(default_factory=dict)


class FairShareScheduler:
    """Not thread-safe: `TaskQueue` holds its lock around every call."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._addresses: dict[str, _Account] = {}
        self._open_tasks = 0
        self.waiting = 0

    def has_room(self, address: str, author: str) -> bool:
        """Whether a client may add a task. Its own count threefold, so it cannot fill the queue."""
        host = self._addresses.get(address) or _Account(0)
        own = host.authors.get(author) or _Account(0)
        return self._open_tasks + host.open_tasks + own.open_tasks < self._capacity

    def add(self, task: Task) -> None:
        host = _join(self._addresses, task.record.address)
        _join(host.authors, task.record.author).waiting.append(task)
        self._open_tasks += 1
        self.waiting += 1

    def put_back(self, task: Task) -> None:
        self._accounts(task)[1].waiting.appendleft(task)
        self.waiting += 1

    def charge(self, task: Task, seconds: float) -> None:
        """Adds device time to a task's client, which may have left if the task was cancelled."""
        if host := self._addresses.get(task.record.address):
            host.used_s += seconds
            if own := host.authors.get(task.record.author):
                own.used_s += seconds

    def remove(self, task: Task, *, is_waiting: bool) -> None:
        host, own = self._accounts(task)
        if is_waiting:
            own.waiting.remove(task)
            self.waiting -= 1
        host.open_tasks -= 1
        own.open_tasks -= 1
        self._open_tasks -= 1
        if not self._open_tasks:
            self._addresses.clear()

    def take(self, most: int) -> list[Task]:
        """The next task, and others that can share its batch without jumping the queue by much."""
        hosts: list[tuple[float, int, list[tuple[float, int, _Account]]]] = []
        for order, host in enumerate(self._addresses.values()):
            if authors := [
                (a.used_s, i, a) for i, a in enumerate(host.authors.values()) if a.waiting
            ]:
                heapify(authors)
                hosts.append((host.used_s, order, authors))
        heapify(hosts)
        taken: list[Task] = []
        limit = hosts[0][0] + SLICE_S
        limits = {order: authors[0][0] + SLICE_S for _, order, authors in hosts}
        while hosts and hosts[0][0] <= limit and len(taken) < most:
            host_s, order, authors = hosts[0]
            if not authors or authors[0][0] > limits[order]:
                heappop(hosts)
                continue
            own_s, index, own = authors[0]
            if not own.waiting or not _can_join(own.waiting[0], taken):
                heappop(authors)
                continue
            taken.append(own.waiting.popleft())
            heapreplace(authors, (own_s + _ESTIMATED_TASK_S, index, own))
            heapreplace(hosts, (host_s + _ESTIMATED_TASK_S, order, authors))
        self.waiting -= len(taken)
        return taken

    def is_overdue(self, running: Collection[Task]) -> bool:
        """Whether a client of these tasks is more than a slice ahead of one that is waiting."""
        accounts = [self._accounts(task) for task in running]
        served = {id(own) for _, own in accounts}
        return any(
            (own.used_s - other.used_s if host is other_host else host.used_s - other_host.used_s)
            > SLICE_S
            for other_host in self._addresses.values()
            for other in other_host.authors.values()
            if other.waiting and id(other) not in served
            for host, own in accounts
        )

    def _accounts(self, task: Task) -> tuple[_Account, _Account]:
        host = self._addresses[task.record.address]
        return host, host.authors[task.record.author]


def _join(accounts: dict[str, _Account], name: str) -> _Account:
    """Adds a task to an account. One that was idle resumes no lower than the least active one."""
    account = accounts.get(name)
    if account is None or not account.open_tasks:
        least = min((a.used_s for a in accounts.values() if a.open_tasks), default=0)
        for idle in [n for n, a in accounts.items() if not a.open_tasks and a.used_s <= least]:
            del accounts[idle]
        account = accounts.setdefault(name, _Account(least))
    account.open_tasks += 1
    return account


def _can_join(task: Task, batch: list[Task]) -> bool:
    """Whether a task can share a batch. Names must differ, as they link traces to tasks."""
    return not batch or (
        task.record.spec_hash == batch[0].record.spec_hash
        and not (task.runs_alone or batch[0].runs_alone)
        and all(task.record.solution != other.record.solution for other in batch)
        and not any(_keep_apart(task, other) for other in batch)
    )


def _keep_apart(one: Task, other: Task) -> bool:
    clients = {(task.record.address, task.record.author) for task in (one, other)}
    return len(clients) > 1 and (one.avoids_other_clients or other.avoids_other_clients)
