"""Evaluating on a real Ray cluster of several nodes, with a CPU device on each."""

import json
import os
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import save_file

from fibench import Evaluator, FibenchError
from fibench.sandbox.confinement import confinement_gap
from tests.support.clusters import add_node, ray_cluster
from tests.support.manual import blocks
from tests.support.servers import Server, by, eventually
from tests.support.toys import DOUBLE, HONEST_DOUBLE, solve, workload, write_dataset

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as running:
        for _ in range(2):
            add_node(running)
        yield running


def test_blobs_travel_once_and_a_dead_nodes_work_is_redone(cluster, tmp_path, monkeypatch):
    import ray

    source = {"type": "safetensors", "path": "blob/x.safetensors"}
    cases = [workload(DOUBLE, n, x=source | {"tensor_key": str(n)}) for n in range(1, 10)]
    gate = tmp_path / "definitions/gate"
    waits = f"import os, time\nwhile not os.path.exists('{gate}'): time.sleep(0.01)\n"
    solutions = [solve(DOUBLE, HONEST_DOUBLE, name) for name in "abc"]
    dataset = write_dataset(tmp_path, DOUBLE, [], cases)
    (tmp_path / "blob").mkdir()
    save_file({str(n): torch.randn(n, 256) for n in range(1, 10)}, tmp_path / source["path"])
    puts, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda value: puts.append(value) or put(value))
    doomed, notices = add_node(cluster), []

    def kill_in_mid_run(results):
        """By now each device has done a first solution, and waits in the second."""
        if len(results) == len(cases):
            cluster.remove_node(doomed, allow_graceful=False)
            gate.touch()

    # To every other process this path means another folder, as if no file system were shared.
    monkeypatch.chdir(tmp_path)
    with Evaluator("/proc/self/cwd", ray=cluster.address, on_notice=notices.append) as evaluator:
        assert eventually(lambda: sum(device.is_healthy for device in evaluator.devices) == 3)
        assert evaluator.evaluate("double", solutions, save=False).passed
        # Device n begins with solution 2n.
        mixed = [
            s for a in solutions for s in (a, solve(DOUBLE, waits + HONEST_DOUBLE, a.name * 2))
        ]
        results = evaluator.evaluate("double", mixed, on_progress=kill_in_mid_run)
        assert evaluator.evaluate("double", solutions, save=False).passed
        assert eventually(lambda: sum(device.is_retired for device in evaluator.devices) == 1)
    due = [(solution.name, case.uuid) for solution in mixed for case in cases]
    assert results.passed
    assert [(trace.solution, trace.workload.uuid) for trace in results] == due
    assert sorted((t.solution, t.workload.uuid) for t in dataset.traces()) == sorted(due)
    assert any(doomed.node_id[:8] in notice and "redone" in notice for notice in notices)
    assert puts == [(tmp_path / source["path"]).read_bytes()]


def test_sweep_on_ray_with_the_guards_on(cluster, cli, tmp_path):
    log = f"{cluster.head_node.get_logs_dir_path()}/gcs_server.out"
    snoops = f"import os\nprint(os.environ)\ndef run(x):\n    open('{log}')\n    return x * 2"
    solutions = [solve(DOUBLE, HONEST_DOUBLE, "honest"), solve(DOUBLE, snoops, "snoops")]
    dataset = write_dataset(tmp_path, DOUBLE, solutions)
    _, output, _ = cli(
        *("sweep", "--dataset", tmp_path, "--definition", "double", "--axis", "rows=1,2,3"),
        *("--ray", cluster.address, "--json"),
    )
    assert json.loads(output)
    traces = list(dataset.traces())
    assert [t.evaluation.status for t in traces if t.solution == "honest"] == ["PASSED"] * 3
    refused = [t for t in traces if "PermissionError" in (t.evaluation.message or "")]
    assert len(refused) == 3 or confinement_gap()
    assert not any(os.environ["RAY_AUTH_TOKEN"] in trace.evaluation.log for trace in traces)


def test_manual_runs(cluster, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("init", ".")
    lines = blocks("docs/devices.md", "sh").replace("auto", cluster.address).splitlines()
    codes = [cli(*line.split()[1:])[0] for line in lines if line.startswith("fibench")]
    assert codes == [0, 0, 0]


def test_service_on_ray_takes_in_a_node_and_outlives_it(cluster, tmp_path):
    dataset = write_dataset(tmp_path, DOUBLE, [], [workload(DOUBLE, 1)])
    gate = tmp_path / "definitions/gate"
    waits = f"import os, time\nwhile not os.path.exists('{gate}'): time.sleep(0.01)\n"
    with Server(tmp_path, "--ray", cluster.address) as server:
        late = add_node(cluster)
        ids = []
        for name in "abc":
            ids.append(server.submit(by(name, waits + "def run(x): return x * 2", name)))
            server.wait_until_running(ids[-1])
        cluster.remove_node(late, allow_graceful=False)
        gate.touch()
        assert [server.task(id)["status"] for id in ids] == ["completed"] * 3
    assert sorted(trace.solution[0] for trace in dataset.traces()) == list("abc")


@pytest.mark.skipif(torch.cuda.is_available(), reason="its GPUs must not exist")
def test_each_gpu_gets_an_actor_and_one_that_does_not_work_is_retired(cluster, tmp_path):
    write_dataset(tmp_path, DOUBLE)
    node = add_node(cluster, num_gpus=2)
    with Evaluator(tmp_path, ray=cluster.address, on_notice=print) as evaluator:
        with pytest.raises(FibenchError, match="torch cannot use cuda:0"):
            _ = evaluator.environment
        names = [device.name for device in evaluator.devices if device.is_retired]
    cluster.remove_node(node)
    assert names == [f"{node.node_id[:8]}/gpu{index}" for index in (0, 1)]


@pytest.mark.parametrize(
    ("address", "device", "message"), [("local", None, "running"), ("auto", "cuda:1", "assigns")]
)
def test_no_cluster_is_started_and_no_gpu_is_named(cluster, tmp_path, address, device, message):
    write_dataset(tmp_path, DOUBLE)
    with pytest.raises(FibenchError, match=message):
        Evaluator(tmp_path, device, ray=address)
