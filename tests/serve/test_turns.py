"""The order in which a server takes its clients' tasks."""

from hypothesis import given
from hypothesis import strategies as st

from fibench.serve.task import Task, Ticket
from fibench.serve.turns import SLICE_S, Turns

_few = st.sampled_from("abc")


def add(turns, address, author, solution, terms=""):
    turns.add(task := Task(Ticket("", address, author, "", str(solution), terms, 1)))
    return task


def serve_one(turns, seconds):
    (task,) = turns.take(1)
    turns.charge(task, seconds)
    turns.remove(task, is_waiting=False)
    return task


@given(st.lists(st.tuples(_few, _few, _few, _few), max_size=40), st.integers(1, 8))
def test_each_task_is_taken_once_in_its_clients_order(tickets, most):
    turns = Turns(1000)
    tasks, taken = [add(turns, *ticket) for ticket in tickets], []
    while turns.waiting:
        job = turns.take(most)
        assert 1 <= len({task.ticket.solution for task in job}) == len(job) <= most
        assert len({task.ticket.terms for task in job}) == 1
        for task in job:
            turns.charge(task, 1)
            turns.remove(task, is_waiting=False)
        taken += job

    def client(task):
        return task.ticket.address, task.ticket.author

    assert sorted(taken, key=client) == sorted(tasks, key=client)


@given(st.integers(0, 20), st.floats(0.01, 600), st.booleans())
def test_newcomer_waits_for_at_most_one_task_of_a_flood(served, seconds, has_many_names):
    turns = Turns(1000)
    for number in range(50):
        add(turns, "here", str(number) if has_many_names else "flood", number)
    for _ in range(served):
        serve_one(turns, seconds)
    newcomer = add(turns, "there" if has_many_names else "here", "ann", "mine")
    assert newcomer in (serve_one(turns, seconds), serve_one(turns, seconds))


def test_time_is_shared_rather_than_tasks():
    turns, used = Turns(1000), {"slow": 0, "quick": 0}
    for number in range(200):
        for author in used:
            add(turns, "here", author, number)
    for _ in range(150):
        (task,) = turns.take(1)
        seconds = 10 if task.ticket.author == "slow" else 0.5
        turns.charge(task, seconds)
        used[task.ticket.author] += seconds
    assert abs(used["slow"] - used["quick"]) <= 10


def test_job_is_overdue_once_it_is_a_slice_ahead_of_one_who_waits():
    turns = Turns(1000)
    for number in range(5):
        add(turns, "here", "flood", number)
    job = turns.take(5)
    turns.charge(job[0], 100)
    add(turns, "here", "ann", "mine")
    assert not turns.is_overdue(job)
    turns.charge(job[0], SLICE_S + 1)
    assert turns.is_overdue(job)


def test_flood_leaves_room_in_the_queue():
    turns = Turns(90)
    while turns.has_room("here", "flood"):
        add(turns, "here", "flood", 0)
    assert turns.waiting == 30
    while turns.has_room("here", str(turns.waiting)):
        add(turns, "here", str(turns.waiting), 0)
    assert turns.waiting == 45
    assert turns.has_room("there", "ann")
