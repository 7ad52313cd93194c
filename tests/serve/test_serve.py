"""`fibench serve` and `eval --remote`, as real processes on loopback."""

import asyncio
import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil
import pytest

from fibench import Dataset, Definition, Trace, Workload, load_traces
from fibench.dataset.writing import append_lines, write_file
from fibench.sandbox.confinement import confinement_gap
from fibench.serve.client import Client
from fibench.serve.leaderboard import LeaderboardCache
from fibench.serve.store import Store
from fibench.serve.task import TaskRecord
from tests.support.manual import ROOT, examples
from tests.support.servers import CRASHES, HANGS, TOKEN, Server, by, eventually, is_alive, soak
from tests.support.toys import (
    DOUBLE,
    HONEST_DOUBLE,
    HONEST_NORM,
    NORM,
    solve,
    workload,
    write_dataset,
)

CASES = [workload(DOUBLE, rows) for rows in (1, 2, 3)]
WRONG = "def run(x):\n    return x * 3\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    write_dataset(root, DOUBLE, [solve(DOUBLE, HONEST_DOUBLE, "filed")], CASES)
    with Server(root, "--max-body-mib", 0.25, "--max-queue", 60, token=None) as running:
        yield running
        assert not re.search("Traceback|Warning", running.log.read_text())


@pytest.fixture
def remote(server, cli, monkeypatch):
    monkeypatch.setenv("FIBENCH_TOKEN", server.token)
    return lambda *arguments: cli("eval", "--remote", server.url, *arguments)


def saved(server, solution):
    return [trace for trace in Dataset(server.root).traces() if trace.solution == solution]


def statuses(task):
    return [trace["evaluation"]["status"] for trace in task["traces"]]


def test_flashinfer_benchs_routes_and_bodies(server):
    get = server.http.get
    health = {"status": "ok", "workers": [{"device": "cpu", "healthy": True}], "queue_size": 0}
    assert get("/health").json() == health
    assert {"/evaluate", "/tasks/batch"} <= {e["path"] for e in get("/").json()["endpoints"]}
    assert get("/definitions").json() == [{"name": "double", "description": None}]
    assert Definition(**get("/definitions/double").json()).hash == DOUBLE.hash
    assert [Workload(**w) for w in get("/definitions/double/workloads").json()] == CASES
    assert Workload(**get("/workloads/double-2").json()) == CASES[1]

    body = {"solution": by("ann").model_dump(mode="json"), "workload_uuids": None}
    receipt = server.http.post("/evaluate", json=body).json()
    name = receipt["normalized_solution_name"]
    assert re.fullmatch(r"toy_[0-9a-f]{8}", name)
    ids = [receipt["task_id"], server.submit(by("ann", WRONG), workload_uuids=["double-2"])]
    right, wrong = server.http.post("/tasks/batch", json={"task_ids": ids, "timeout": 90}).json()
    assert (right["status"], right["solution"], right["error"]) == ("completed", name, None)
    assert statuses(right) == ["PASSED"] * 3
    assert (wrong["status"], statuses(wrong)) == ("completed", ["INCORRECT_NUMERICAL"])
    assert server.task(ids[0], 0) == right
    assert saved(server, name) == [Trace(**trace) for trace in right["traces"]]
    assert get(f"/solutions/{name}").json()["sources"] == body["solution"]["sources"]

    for path in (
        "definitions/x",
        "definitions/x/workloads",
        "workloads/x",
        "tasks/x",
        "solutions/x",
    ):
        assert (get(path).status_code, list(get(path).json())) == (404, ["detail"])
    nothing = server.task(server.submit(by("ann"), workload_uuids=["x"]))
    assert (nothing["status"], nothing["traces"]) == ("failed", None)


def test_only_health_is_open_and_only_on_loopback(server):
    listening = psutil.Process(server.process.pid).net_connections()
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
    routes += [("get", "/docs"), ("get", "/openapi.json"), ("get", "/x"), ("post", "/health")]
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        assert stranger.get("/health").status_code == 200
        for given in (b"", b"Bearer", b"Bearer \xe9", b"Basic !", server.token.encode()):
            for method, path in routes:
                reply = stranger.request(method, path, headers={"Authorization": given})
                assert reply.status_code == 401, (method, path, given)
        browser = ("anyone", server.token)
        assert "swagger" in stranger.get("/docs", auth=browser).text
        assert stranger.post("/shutdown", auth=browser).status_code == 401


def test_bad_bodies_are_refused_with_a_reason(server):
    def refusal(content):
        headers = {"Content-Type": "application/json"}
        reply = server.http.post("/evaluate", content=content, headers=headers)
        return reply.status_code, str(reply.json().get("detail"))

    def changed(solution=None, **fields):
        return refusal(json.dumps({"solution": by("ann").to_dict() | (solution or {}), **fields}))

    assert refusal(b" " * 300_000)[0] == refusal(b" " * 1000 for _ in range(300))[0] == 413
    for content in (b"", b"{", b"\xff", b"[]", b"[" * 200_000):
        assert refusal(content)[0] in (400, 422)
    assert changed({"definition": "duble"}) == (
        400,
        "Definition not found: duble; did you mean 'double'?",
    )
    assert changed({"description": "\ud800"})[0] in (400, 422)
    assert changed({"sources": [{"path": "../main.py", "content": "0"}]})[0] == 422
    assert "255 characters" in changed({"sources": [{"path": "a/" * 9999, "content": ""}]})[1]
    spec = by("ann").spec.to_dict() | {"entry_point": "m" * 100_000 + "::run"}
    assert len(changed({"spec": spec})[1]) < 2000
    assert "30,000 values" in changed({"notes": [0] * 30_000})[1]
    assert "32 deep" in changed({"notes": json.loads("[" * 40 + "]" * 40)})[1]
    long_name = [*by("ann").to_dict()["sources"], {"path": "é" * 200, "content": ""}]
    assert "could not be read back" in changed({"sources": long_name})[1]
    assert changed(workload_uuid=["double-1"])[0] == 422
    assert "at most 300" in changed(settings={"timeout": 301})[1]
    assert "unknown key" in changed(settings={"config": "settings.yaml"})[1]
    assert "no workload matches" in changed(workloads=["rows=9"])[1]
    assert server.http.get("/health").json()["queue_size"] == 0
    marked = "\ufeff" + json.dumps({"solution": by("ann").to_dict()}, indent=1)
    assert refusal(marked.replace("\n", "\r\n").encode())[0] == 200


def test_progress_is_streamed_and_a_hang_can_be_cancelled(server):
    id = server.submit(by("ann", "def run(x):\n    while len(x) == 3: pass\n    return x * 2"))
    behind, traces, events = server.submit(by("ann", name="behind")), [], []
    with server.http.stream("GET", f"/tasks/{id}/events") as stream:
        for line in stream.iter_lines():
            if line.startswith("event: "):
                events.append(line[7:])
            elif line and events[-1] == "progress":
                traces += json.loads(line[6:])["traces"] or []
                if len(traces) == 2:
                    server.http.delete(f"/tasks/{id}")
    assert set(events[:-1]) == {"progress"}
    assert events[-1] == "result"
    task = server.task(id)
    assert (task["status"], task["error"], task["traces"]) == ("failed", "cancelled", traces)
    assert len(saved(server, task["solution"])) == 2
    assert statuses(server.task(behind)) == ["PASSED"] * 3
    assert server.http.delete(f"/tasks/{behind}").json()["status"] == "completed"


def test_flood_is_refused_and_starves_nobody(server):
    flood = []
    while True:
        body = {"solution": by("flood", HANGS, f"f{len(flood)}").to_dict()}
        body |= {"settings": {"timeout": 2}, "workloads": ["rows=1"]}
        if (reply := server.http.post("/evaluate", json=body)).status_code != 200:
            break
        flood.append(reply.json()["task_id"])
    assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")
    # By now the rest of the flood is in one job, which has to make way.
    server.wait_until_running(flood[5])
    assert statuses(server.task(server.submit(by("ann")))) == ["PASSED"] * 3
    ends = [server.http.delete(f"/tasks/{id}").json() for id in reversed(flood)]
    assert sum(end["error"] == "cancelled" for end in ends) >= len(flood) / 2


def test_client_that_cancels_its_hangs_pays_for_them_and_starves_nobody(server):
    def hang():
        names = (f"h{len(flood)}", f"i{len(flood)}")
        flood.extend(server.submit(by("quitter", HANGS, name)) for name in names)

    flood, slow = [], "import time\ntime.sleep(1.5)\n" + HONEST_DOUBLE
    hang()
    server.wait_until_running(flood[0])
    # The first cannot share a job with the hangs, and the second can.
    own = [server.submit(by("patient", slow), workloads=only) for only in (["rows=1"], None)]
    # Tasks go by time used, so on a busy machine the patient client waits more rounds.
    for turn, id in enumerate(flood):
        if turn > 60 or all(server.task(one, 0)["status"] == "completed" for one in own):
            break
        server.wait_until_running(id)
        if len(flood) - turn < 8:
            hang()
        server.task(id, 0.3)
        server.http.delete(f"/tasks/{id}")
    ends = [server.task(id, 0)["status"] for id in own]
    for id in reversed(flood):
        server.http.delete(f"/tasks/{id}")
    assert ends == ["completed"] * 2


def test_solution_that_dodges_a_workload_has_not_passed(server, remote, cli, tmp_path):
    source = "def run(x):\n    if len(x) == 2: import absent_package\n    return x * 2\n"
    task = server.task(server.submit(by("ann", source)))
    assert (task["status"], statuses(task)) == ("failed", ["PASSED"])
    assert "absent_package" in task["error"]
    (file := tmp_path / "dodges.py").write_text(source)
    arguments = ("--definition", "double", "--solution", file)
    assert cli("eval", "--dataset", server.root, "--device", "cpu", *arguments)[0] == 2
    assert remote(*arguments)[0] == 2
    wrong = server.task(server.submit(by("ann", source.replace("* 2", "* 3"))))
    assert (wrong["status"], wrong["error"]) == ("completed", None)
    some = server.task(server.submit(by("ann"), workload_uuids=["double-1", "x"]))
    assert (some["status"], statuses(some)) == ("completed", ["PASSED"])


def test_two_authors_of_the_same_solution_are_each_credited(server):
    names = [server.task(server.submit(by(one, name="twin")))["solution"] for one in ("al", "bo")]
    traces = load_traces(server.root, solution=names)
    assert sorted(traces["author"]) == ["al"] * 3 + ["bo"] * 3
    fetched = server.http.get(f"/solutions/{names[1]}").json()
    again = server.http.post("/evaluate", json={"solution": fetched}).json()
    assert (fetched["author"], again["normalized_solution_name"]) == ("bo", names[1])


def test_viewers_of_the_leaderboard_share_a_rendering_and_one_thread(tmp_path):
    dataset = write_dataset(tmp_path, DOUBLE)
    write_file(traces := dataset.traces_path(DOUBLE, "ann"), b"")
    threads = []

    class Busy(LeaderboardCache):
        def _render(self):
            append_lines(traces, b"a result arrives meanwhile\n")
            threads.append(threading.active_count())
            return b"page"

    async def view(board):
        return await asyncio.gather(*(board.page() for _ in range(50)))

    before = threading.active_count()
    assert asyncio.run(view(Busy(dataset))) == [b"page"] * 50
    assert len(threads) <= 2
    assert max(threads) <= before + 2


def test_a_solution_of_any_name_can_be_fetched(server):
    name = server.task(server.submit(by("ann", name="a/b\nc?")))["solution"]
    assert server.http.get(f"/solutions/{quote(name, safe='')}").json()["name"] == name


def test_repeated_request_makes_one_task(server):
    def post(solution):
        body, headers = {"solution": solution.to_dict()}, {"Idempotency-Key": "once"}
        return server.http.post("/evaluate", json=body, headers=headers)

    first, second = (post(by("ann", name="once")).json() for _ in range(2))
    assert first == second
    assert len(saved(server, server.task(first["task_id"])["solution"])) == 3
    assert post(by("ann", WRONG)).status_code == 409


@pytest.mark.parametrize(
    ("author", "fields"),
    [("ann", {"seed": 1}), ("ann", {"settings": {"atol": 9.0}}), ("baseline", {})],
)
def test_what_could_sway_the_leaderboard_is_not_saved(server, author, fields):
    task = server.task(server.submit(by(author, name="sways"), **fields))
    assert statuses(task) == ["PASSED"] * 3
    assert not saved(server, task["solution"])


def test_leaderboard_follows_the_results_and_names_stay_text(server):
    server.http.get("/leaderboard").raise_for_status()
    server.task(server.submit(by("../<img src=x>", name="</script><b>newcomer")))
    page = server.http.get("/leaderboard").text
    assert "newcomer" in page
    assert "<b>newcomer" not in page
    assert "<img src=x>" not in page


@pytest.mark.skipif(bool(confinement_gap()), reason="needs Landlock")
def test_solution_reaches_neither_the_token_nor_the_tasks(server):
    store, pid = server.root / ".fibench/tasks.sqlite", server.process.pid
    assert server.token in server.log.read_text()
    attempts = [
        *(f"open('{store}{end}', '{mode}')" for end in ("", "-wal") for mode in "ra"),
        f"open('{store}-journal', 'w')",
        f"os.truncate('{store}', 0)",
        f"os.remove('{store}')",
        f"os.link('{store}', 'mine')",
        f"os.rename('{store.parent}', '{store.parent}2')",
        f"open('{server.log}')",
        *(f"open('/proc/{pid}/{name}', 'rb').read(1)" for name in ("environ", "mem", "fd/1")),
        f"socket.create_connection(('127.0.0.1', {server.port}))",
        f"os.kill({pid}, 0)",
    ]
    source = f"""
    import os, socket
    for attempt in {attempts}:
        try:
            eval(attempt)
            print(attempt)
        except OSError as error:
            assert error.errno in (1, 13, 18), error
    def run(x): return x * 2
    """
    evaluation = server.task(server.submit(by("eve", source)))["traces"][0]["evaluation"]
    assert (evaluation["status"], evaluation["log"]) == ("PASSED", "")


def test_remote_eval_prints_the_local_table_without_torch(server, cli, tmp_path):
    (file := tmp_path / "mine.py").write_text("def run(x):\n    return x * 2 + (len(x) == 2)\n")
    arguments = ["eval", "--definition", "double", "--solution", str(file), "--seed", "5"]
    code, local, _ = cli(*arguments, "--dataset", server.root, "--device", "cpu")
    program = (
        "import sys; sys.modules.update(torch=None, fastapi=None); "
        "from fibench.cli.main import main; sys.exit(main())"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments, "--remote", server.url],
        env=os.environ | {"FIBENCH_TOKEN": server.token},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    def words(table):
        return re.sub(r"_[0-9a-f]{8}|[\d,]*\.\d+|---+", "", table).split()

    assert done.returncode == code == 1
    assert "2/3" in local
    assert words(done.stdout) == words(local)
    assert "will not save" in done.stderr


def test_remote_eval_of_a_filed_solution_and_its_errors(server, remote, cli, monkeypatch):
    code, output, _ = remote("--solution", "filed", "filed", "--workload", "rows=2", "--json")
    assert (code, [t["workload"]["uuid"] for t in json.loads(output)["traces"]]) == (
        0,
        ["double-2"],
    )
    assert "not found" in remote("--solution", "absent")[2]
    assert "does not go with" in remote("--solution", "filed", "--device", "cpu")[2]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert "cannot reach" in cli("eval", "--remote", url, "--solution", "filed")[2]
    for token, message in (("wrong", "refuses the token"), ("", "set FIBENCH_TOKEN")):
        monkeypatch.setenv("FIBENCH_TOKEN", token)
        code, _, errors = remote("--solution", "filed")
        assert (code, message in errors) == (2, True)


def test_interrupted_client_cancels_its_task(server):
    def interrupt(_):
        raise KeyboardInterrupt

    with Client(server.url, server.token) as client:
        with pytest.raises(KeyboardInterrupt):
            client.evaluate([by("ann", HANGS, name) for name in "ab"], on_progress=interrupt)
        # Either would hold the only device for ten minutes.
        assert statuses(server.task(server.submit(by("ann")))) == ["PASSED"] * 3


def test_new_definition_is_served_without_a_restart(server):
    dataset = write_dataset(server.root, NORM, [], [workload(NORM, 1)])
    assert eventually(lambda: server.http.get("/workloads/norm-1").is_success)
    assert statuses(server.task(server.submit(solve(NORM, HONEST_NORM)))) == ["PASSED"]
    dataset.definition_path(NORM).unlink()
    assert eventually(lambda: server.http.get("/definitions/norm").status_code == 404)


def test_manual_runs_and_lists_every_route(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIBENCH_TOKEN", TOKEN)
    cli("init", ".")
    (_, serve), *others = examples("docs/serving.md")
    with Server(tmp_path, *serve.split()[4:]) as server:
        for language, text in others:
            text = text.replace("http://127.0.0.1:8000", server.url)
            if text.startswith("# mine.py"):
                Path("mine.py").write_text(text)
            elif language == "python":
                exec(text, {})
            elif text.startswith("fibench"):
                assert "1/1" in cli(*text.split()[1:])[1]
        page = (ROOT / "docs/serving.md").read_text()
        assert all(f"{path}`" in page for path in server.http.get("/openapi.json").json()["paths"])


def test_second_server_and_weak_token_are_refused(server, cli, monkeypatch):
    command = ("serve", "--dataset", server.root, "--device", "cpu", "--port", 0)
    assert "another `fibench serve`" in cli(*command)[2]
    monkeypatch.setenv("FIBENCH_TOKEN", "short")
    assert "at least 16" in cli(*command)[2]


def test_no_serving_where_solutions_cannot_be_confined(cli, tmp_path, monkeypatch):
    write_dataset(tmp_path, DOUBLE)
    monkeypatch.setattr("fibench.sandbox.confinement.landlock_version", lambda: 0)
    code, _, errors = cli("serve", "--dataset", tmp_path, "--device", "cpu", "--port", 0)
    assert (code, "--allow-unconfined" in errors) == (2, True)


def test_serving_goes_on_after_the_fork_server_is_killed(server):
    children = psutil.Process(server.process.pid).children()
    (fork_server,) = (child for child in children if "import serve;" in str(child.cmdline()))
    fork_server.kill()
    ids = [server.submit(by("ann", name=name)) for name in "abc"]
    assert [statuses(server.task(id)) for id in ids] == [["PASSED"] * 3] * 3


def test_tasks_outlast_a_shutdown_and_a_judge_that_dies(tmp_path):
    reference = "import os\ndef run(x):\n    if len(x) == 3: os._exit(1)\n    return x * 2"
    dataset = write_dataset(tmp_path, DOUBLE.model_copy(update={"reference": reference}), [], CASES)
    gate = tmp_path / "definitions/gate"
    waits = f"import os, time\nwhile not os.path.exists('{gate}'): time.sleep(0.01)\n"
    tells = "print(os.environ, open('/proc/self/environ').read())\n"
    with Server(tmp_path, device="cpu,cpu") as server:
        assert "no results yet" in server.http.get("/leaderboard").text
        fatal = server.task(server.submit(by("ann"), workloads=["rows=3"]))
        assert (fatal["status"], "judge exited" in fatal["error"]) == ("failed", True)
        id = server.submit(by("ann", waits + tells + HONEST_DOUBLE), workloads=["rows=1"])
        server.wait_until_running(id)
        crashed = server.task(server.submit(by("bob", CRASHES), workloads=["rows=1"]))
        assert statuses(crashed) == ["RUNTIME_ERROR"]
        assert [w["healthy"] for w in server.http.get("/health").json()["workers"]] == [True] * 2
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert server.http.post("/shutdown").json() == {"status": "shutting_down"}
        assert server.process.wait(30) == 0
        assert eventually(lambda: not any(is_alive(process) for process in family))
        gate.touch()
        server.start()
        task = server.task(id)
        assert statuses(task) == ["PASSED"]
        assert "PATH" in str(task)
        assert TOKEN not in str(task)
        assert server.task(crashed["task_id"]) == crashed
    assert len(list(dataset.traces())) == 2


def test_each_submission_has_one_result_across_a_kill(tmp_path):
    _, counts = soak(tmp_path, submissions=40, clients=4, timeout=2)
    assert counts == {"PASSED": 36, "TIMEOUT": 2, "RUNTIME_ERROR": 2}


@pytest.mark.parametrize("written", [b"", b"one\n", b"one\ntwo\n"])
def test_crash_while_appending_neither_loses_nor_doubles_a_trace(tmp_path, written):
    store, path = Store(tmp_path), Path(tmp_path, "traces.jsonl")
    store.add(TaskRecord("id", "", "", "", "", "", 2), b"{}")
    store.finish("id", b"result", path, b"one\ntwo\n")
    store.close()
    path.write_bytes(written)
    for _ in range(2):
        store = Store(tmp_path)
        assert (store.append_traces(), store.unfinished(), store.result("id")) == (
            [],
            [],
            b"result",
        )
        store.close()
    assert path.read_bytes() == b"one\ntwo\n"


def test_a_store_of_format_1_opens_whole(tmp_path):
    (tmp_path / ".fibench").mkdir()
    with closing(sqlite3.connect(tmp_path / ".fibench/tasks.sqlite")) as stored:
        stored.executescript("""
            CREATE TABLE tasks (id TEXT PRIMARY KEY, address TEXT, author TEXT, definition TEXT,
                solution TEXT, terms TEXT, total INTEGER, submission BLOB);
            CREATE TABLE results (id TEXT PRIMARY KEY, result BLOB);
            CREATE TABLE unfiled (id TEXT PRIMARY KEY, path TEXT, lines BLOB);
            INSERT INTO tasks VALUES ('open', '::1', 'ann', 'double', 'toy', 'hash', 3, x'7b7d');
            INSERT INTO results VALUES ('done', x'5b5d');
            INSERT INTO unfiled VALUES ('done', 'traces/t.jsonl', x'310a');
            PRAGMA user_version = 1;
        """)
    with closing(Store(tmp_path)) as store:
        assert store.unfinished() == [TaskRecord("open", "::1", "ann", "double", "toy", "hash", 3)]
        assert (store.submission_of("toy"), store.result("done")) == (b"{}", b"[]")
        assert store.append_traces() == []
    assert (tmp_path / "traces/t.jsonl").read_text() == "1\n"


def test_the_store_syncs_each_commit_and_the_traces_that_it_forgets(tmp_path, monkeypatch):
    store, path, synced, fsync = Store(tmp_path), tmp_path / "traces/new.jsonl", set(), os.fsync
    assert store._db.execute("PRAGMA synchronous").fetchone() == (2,)
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd)))
    store.finish("id", b"result", path, b"one\n")
    assert store.append_traces() == []
    store.close()
    assert synced == {one.stat().st_ino for one in (path, *path.parents[:2])}


@pytest.mark.gpu
def test_all_gpus_serve_on_after_a_hung_kernel_is_cancelled(tmp_path):
    write_dataset(tmp_path, DOUBLE, [], CASES)
    spins = "def run(x):\n    if len(x) == 2: torch.cuda._sleep(1 << 60)\n    return x * 2"
    with Server(tmp_path, device="all") as server:
        assert server.http.get("/health").json()["workers"][0]["device"] == "cuda:0"
        id = server.submit(by("ann", spins))
        assert eventually(lambda: server.task(id, 0)["traces"])
        assert server.task(id, 0.5)["status"] == "running"
        server.http.delete(f"/tasks/{id}")
        assert statuses(server.task(server.submit(by("bob")))) == ["PASSED"] * 3
