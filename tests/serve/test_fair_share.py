"""The order in which a server takes its clients' tasks."""

from hypothesis import given
from hypothesis import strategies as st

from fibench.serve.fair_share import SLICE_S, FairShareScheduler
from fibench.serve.task import Task, TaskRecord

_few = st.sampled_from("abc")


def add(scheduler, address, author, solution, spec=""):
    scheduler.add(task := Task(TaskRecord("", address, author, "", str(solution), spec, 1)))
    return task


def serve_one(scheduler, seconds):
    (task,) = scheduler.take(1)
    scheduler.charge(task, seconds)
    scheduler.remove(task, is_waiting=False)
    return task


@given(st.lists(st.tuples(_few, _few, _few, _few), max_size=40), st.integers(1, 8))
def test_each_task_is_taken_once_in_its_clients_order(records, most):
    scheduler = FairShareScheduler(1000)
    tasks, taken = [add(scheduler, *record) for record in records], []
    while scheduler.waiting:
        job = scheduler.take(most)
        assert 1 <= len({task.record.solution for task in job}) == len(job) <= most
        assert len({task.record.spec_hash for task in job}) == 1
        for task in job:
            scheduler.charge(task, 1)
            scheduler.remove(task, is_waiting=False)
        taken += job

    def client(task):
        return task.record.address, task.record.author

    assert sorted(taken, key=client) == sorted(tasks, key=client)


@given(st.integers(0, 20), st.floats(0.01, 600), st.booleans())
def test_newcomer_waits_for_at_most_one_task_of_a_flood(served, seconds, has_many_names):
    scheduler = FairShareScheduler(1000)
    for number in range(50):
        add(scheduler, "here", str(number) if has_many_names else "flood", number)
    for _ in range(served):
        serve_one(scheduler, seconds)
    newcomer = add(scheduler, "there" if has_many_names else "here", "ann", "mine")
    assert newcomer in (serve_one(scheduler, seconds), serve_one(scheduler, seconds))


def test_time_is_shared_rather_than_tasks():
    scheduler, used = FairShareScheduler(1000), {"slow": 0, "quick": 0}
    for number in range(200):
        for author in used:
            add(scheduler, "here", author, number)
    for _ in range(150):
        (task,) = scheduler.take(1)
        seconds = 10 if task.record.author == "slow" else 0.5
        scheduler.charge(task, seconds)
        used[task.record.author] += seconds
    assert abs(used["slow"] - used["quick"]) <= 10


def test_job_is_overdue_once_it_is_a_slice_ahead_of_one_who_waits():
    scheduler = FairShareScheduler(1000)
    for number in range(5):
        add(scheduler, "here", "flood", number)
    job = scheduler.take(5)
    scheduler.charge(job[0], 100)
    add(scheduler, "here", "ann", "mine")
    assert not scheduler.is_overdue(job)
    scheduler.charge(job[0], SLICE_S + 1)
    assert scheduler.is_overdue(job)


def test_flood_leaves_room_in_the_queue():
    scheduler = FairShareScheduler(90)
    while scheduler.has_room("here", "flood"):
        add(scheduler, "here", "flood", 0)
    assert scheduler.waiting == 30
    while scheduler.has_room("here", str(scheduler.waiting)):
        add(scheduler, "here", str(scheduler.waiting), 0)
    assert scheduler.waiting == 45
    assert scheduler.has_room("there", "ann")
