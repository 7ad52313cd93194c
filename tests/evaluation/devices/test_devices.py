"""Several devices on one host."""

from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fibench import Evaluator, FibenchError
from fibench.evaluation.devices import scheduler
from fibench.evaluation.devices.local import Host, LocalJudge, device_names, local_judges
from fibench.evaluation.devices.pool import DevicePool
from fibench.evaluation.judge.workers import WorkerPool
from fibench.evaluation.messages import Job, JudgeOptions
from fibench.sandbox.policy import Policy
from fibench.schema import Settings, Trace
from tests.support.servers import eventually
from tests.support.toys import DOUBLE, HONEST_DOUBLE, solve, workload, write_dataset

SOLUTIONS = [solve(DOUBLE, HONEST_DOUBLE, name) for name in "ab"]


def job_of(rows):
    cases = [workload(DOUBLE, n) for n in rows]
    hashes = {case.uuid: "" for case in cases}
    fields = {"root": Path(), "definition_hash": "", "settings": Settings(), "seed": 0}
    return Job(
        definition=DOUBLE, solutions=SOLUTIONS, workloads=cases, workload_hashes=hashes, **fields
    )


def pairs(traces):
    return [(trace.solution, trace.workload.axes["rows"]) for trace in traces]


def with_reference(line):
    reference = f"import os\ndef run(x):\n    {line}\n    return x * 2"
    return DOUBLE.model_copy(update={"reference": reference})


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    dataset = write_dataset(tmp_path_factory.mktemp("devices"), DOUBLE)
    with Evaluator(dataset, "cpu,cpu", on_notice=print) as evaluator:
        assert eventually(lambda: all(device.is_healthy for device in evaluator.devices))
        yield evaluator


@given(st.sets(st.integers(1, 1 << 22), min_size=1, max_size=30), st.integers(1, 9))
def test_shards_hold_each_workload_once_and_every_solution(rows, count):
    sharded = scheduler.shards(job_of(rows), count)
    assert len(sharded) == min(count, len(rows))
    assert sorted(w.axes["rows"] for shard in sharded for w in shard.workloads) == sorted(rows)
    assert all(shard.workloads and len(shard.solutions) == 2 for shard in sharded)


def test_each_reference_runs_on_one_device_and_all_devices_work(pair, tmp_path):
    log = tmp_path / "runs"
    definition = with_reference(f"print(len(x), os.getpid(), file=open('{log}', 'a'), flush=True)")
    results = pair.evaluate(definition, SOLUTIONS, job_of(range(1, 7)).workloads)
    assert results.passed
    assert pairs(results) == [(name, rows) for name in "ab" for rows in range(1, 7)]
    assert sorted(pairs(pair.dataset.traces())) == pairs(results)
    runs = set(log.read_text().splitlines())
    assert (len(runs), len({run.split()[1] for run in runs})) == (6, 2)


def test_work_of_a_judge_that_dies_is_redone_once(pair, tmp_path):
    (fuse := tmp_path / "fuse").touch()
    line = f"if len(x) == 4 and os.path.exists('{fuse}'): os.remove('{fuse}'), os._exit(1)"
    results = pair.evaluate(with_reference(line), SOLUTIONS, job_of(range(1, 5)).workloads)
    assert not fuse.exists()
    assert pairs(results) == [(name, rows) for name in "ab" for rows in range(1, 5)]
    assert results.passed


def test_work_that_ends_every_judge_is_blamed_and_no_device_is(pair):
    for _ in range(3):
        with pytest.raises(FibenchError, match="judge exited with code 1"):
            pair.evaluate(with_reference("os._exit(1)"), SOLUTIONS, [workload(DOUBLE)])
    assert not any(device.is_retired for device in pair.devices)


class Dying(LocalJudge):
    def send(self, job):
        self._process.kill()


class Unlike(LocalJudge):
    def receive(self, timeout):
        message = super().receive(timeout)
        if message:
            message.environment = message.environment.model_copy(update={"hardware": "another"})
        return message


def test_bad_absent_and_unlike_devices_are_retired():
    notices = []
    with closing(Host()) as host:
        judges = [
            LocalJudge("good", "cpu", host),
            Dying("dying", "cpu", host),
            Unlike("unlike", "cpu", host),
            LocalJudge("absent", "cuda:97", host),
        ]
        with closing(DevicePool(judges.copy, JudgeOptions(), notices.append)) as pool:
            pool.start()
            pool.environment()
            for _ in range(2):
                assert eventually(lambda: all(m.state != "starting" for m in pool._live()))
                jobs = scheduler.shards(job_of([1, 2]), 2)
                outcomes = scheduler.run(pool, jobs, lambda: False, stays_open=True)
                traces = [outcome for outcome in outcomes if isinstance(outcome, Trace)]
                assert sorted(pairs(traces)) == [("a", 1), ("a", 2), ("b", 1), ("b", 2)]
            assert eventually(lambda: pool.environment() and pool.count() == 1)
    retired = dict(notice.split(" is retired: ") for notice in notices if "retired" in notice)
    assert "fails at work that others can do" in retired["dying"]
    assert "cannot be pooled" in retired["unlike"]
    assert "cannot use cuda:97" in retired["absent"]


@pytest.mark.parametrize(
    ("gpus", "cores", "gib", "each"),
    [(1, 16, 128, 13), (8, 128, 2048, 13), (8, 128, 96, 4), (8, 16, 16, 1)],
)
def test_judges_of_one_host_divide_its_cores_and_memory(monkeypatch, gpus, cores, gib, each):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=gib << 30))
    told = []
    host = SimpleNamespace(start_judge=told.append)
    for judge in local_judges([f"cuda:{index}" for index in range(gpus)], host):
        judge.start(JudgeOptions(with_triton=False))
    pools = [WorkerPool(None, "0", Policy(), options.judges) for options in told]
    assert [pool.room_for_compilers() for pool in pools] == [each] * gpus


def test_sweep_spreads_and_resumes(cli, tmp_path):
    dataset = write_dataset(tmp_path, DOUBLE, SOLUTIONS, [workload(DOUBLE)])
    where = ("--dataset", tmp_path, "--definition", "double", "--device")
    assert cli("sweep", *where, "cpu,cpu", "--axis", "rows=1,2,3")[0] == 0
    code, output, _ = cli("eval", *where, "cpu, cpu", "--resume")
    assert (code, "6 of these results were already up to date" in output) == (0, True)
    assert len(list(dataset.traces())) == 8


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ("cuda,cuda:0", "twice"),
        ("cpu,cuda:1", "pooled"),
        ("all,cpu", "not 'all'"),
        ("0", "not '0'"),
    ],
)
def test_bad_list_of_devices(devices, message):
    with pytest.raises(FibenchError, match=message):
        device_names(devices)
