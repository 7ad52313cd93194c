import json
import math
import multiprocessing
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import fibench
from fibench import Dataset, TracingConfig
from fibench.dataset.merging import merge
from fibench.dataset.validation import validate
from fibench.runtime.signature import Call
from fibench.runtime.tracing.sampler import Sampler
from tests.support.applied import GATHER, SHIFT, double, ones, times_source
from tests.support.toys import DOUBLE, define, solve, workload, write_dataset
from tests.support.verdicts import record

gather = fibench.apply("gather")(lambda x, order: x[order])


def counts(root, name="double"):
    dataset = Dataset(root)
    calls = dataset.calls()
    return {w.axes["rows"]: calls[name, w.uuid] for w in dataset.workloads(name)}


def saved(root, name="gather"):
    return [load_file(path) for path in sorted(root.glob(f"blob/workloads/*/{name}/*"))]


def test_calls_are_filed_once_and_counted_across_runs(tmp_path, cli):
    write_dataset(tmp_path, DOUBLE, workloads=[workload(DOUBLE, 7), workload(DOUBLE, 9)])
    for _ in range(2):
        with fibench.enable_tracing(tmp_path) as tracer:
            for rows in (1, 1, 7, 0, 1):
                assert torch.equal(double(ones(rows)), ones(rows) * 2)
            tracer.flush()
            double(ones(1))
    assert counts(tmp_path) == {1: 8, 7: 2, 9: 0}
    assert not validate(Dataset(tmp_path))
    _, listing, _ = cli("list", "workloads", "--dataset", tmp_path, "--json")
    assert sorted(row["calls"] for row in json.loads(listing)) == [0, 2, 8]


@pytest.mark.parametrize(
    ("policy", "keys"),
    [(None, {"order"}), ("dump_none", None), ("dump_all", {"x", "order"}), (["x"], {"x"})],
)
def test_float_data_is_saved_only_on_request(tmp_path, policy, keys):
    write_dataset(tmp_path, GATHER)
    values = {"x": torch.randn(4, 256), "order": torch.tensor([2, 0, 3, 1])}
    expected = {key: values[key].clone() for key in keys or ()}
    with fibench.enable_tracing(tmp_path, policy and TracingConfig(input_dump_policy=policy)):
        gather(*values.values())
        values["order"].zero_()
    torch.testing.assert_close(saved(tmp_path), [expected] if keys else [])
    assert not validate(Dataset(tmp_path))


def test_scalars_tell_calls_apart(tmp_path):
    write_dataset(tmp_path, SHIFT)
    with fibench.enable_tracing(tmp_path):
        for by in (0.5, 2, 0.5):
            fibench.apply("shift", args=(ones(), by), fallback=torch.add)
    assert [w.inputs["by"].value for w in Dataset(tmp_path).workloads("shift")] == [0.5, 2]


@pytest.mark.parametrize("odd", [math.inf, math.nan, 1 << 70])
def test_an_odd_scalar_costs_no_other_call_its_count(tmp_path, odd):
    write_dataset(tmp_path, SHIFT)
    with fibench.enable_tracing(tmp_path, TracingConfig(max_workloads=2)):
        for rows, by in ((1, odd), (2, 0.5), (2, 0.5)):
            fibench.apply("shift", args=(ones(rows), by), fallback=lambda *_: None)
    assert counts(tmp_path, "shift")[2] == 2
    assert not validate(Dataset(tmp_path))


def test_keywords_are_traced_beside_another_datasets_solutions(tmp_path):
    applied, traced = write_dataset(tmp_path / "a", SHIFT), write_dataset(tmp_path / "b", DOUBLE)
    with fibench.enable_apply(applied), fibench.enable_tracing(traced):
        double(x=ones())
    assert counts(traced.root) == {16: 1}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, 2),
        ({"filter_policy_kwargs": {"k": 2}}, 3),
        ({"filter_policy": "keep_all"}, 4),
        ({"filter_policy": "keep_first"}, 1),
        ({"filter_policy": "keep_first_k", "filter_policy_kwargs": {"k": 2}}, 2),
        ({"filter_policy": "keep_none"}, 0),
        ({"filter_policy": "keep_all", "max_bytes": 120}, 1),
    ],
)
def test_filters(tmp_path, options, kept):
    write_dataset(tmp_path, GATHER)
    with fibench.enable_tracing(tmp_path, {"gather": TracingConfig(**options)}):
        for order in ([0, 1], [0, 1], [1, 0], [1, 1], [0]):
            gather(ones(len(order)), torch.tensor(order))
    assert len(saved(tmp_path)) == len(Dataset(tmp_path).workloads("gather")) == kept


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=300), st.integers(1, 20))
def test_a_sample_is_within_budget_and_counts_every_call(sizes, budget):
    sampler = Sampler(TracingConfig(max_workloads=budget))
    for size in sizes:
        sampler.add(Call({"rows": size}, {"step": -size / 3}, None, False), lambda: b"")
    assert len(sampler.samples) <= budget
    assert sum(sample.calls for sample in sampler.samples) == len(sizes)
    assert {sample.call.axes["rows"] for sample in sampler.samples} <= set(sizes)


def test_a_sample_spans_the_sizes_and_finds_a_frequent_one_that_comes_late():
    sampler = Sampler(TracingConfig(max_workloads=16))
    for size in [*range(1, 4000), *[100] * 50_000]:
        sampler.add(Call({"rows": size}, {}, None, False), lambda: b"")
    kept = {sample.call.axes["rows"]: sample.calls for sample in sampler.samples}
    assert min(kept) < 4
    assert max(kept) > 2000
    assert 50_000 < kept[100] < 50_200


@given(st.lists(st.integers(0, 10**4), min_size=1, max_size=200), st.integers(1, 12))
def test_flushes_keep_to_the_budget_and_change_nothing_that_was_filed(sizes, budget):
    sampler, filed = Sampler(TracingConfig(max_workloads=budget)), {}
    for step, size in enumerate(sizes, 1):
        sampler.add(Call({"rows": size + 1}, {}, None, False), lambda: b"")
        if size % 5 == 0 or step == len(sizes):
            for sample in sampler.pin(leave_room=step < len(sizes)):
                assert filed.setdefault(id(sample), sample.call) is sample.call
                sample.filed_calls = sample.calls
    assert len(filed) <= budget
    assert sum(sample.filed_calls for sample in sampler.samples) == len(sizes)


def test_calls_are_filed_while_the_host_still_runs(tmp_path):
    write_dataset(tmp_path, DOUBLE)
    with fibench.enable_tracing(tmp_path, flush_seconds=0.01):
        for calls in (1, 2):
            double(ones())
            assert any(time.sleep(0.01) or counts(tmp_path) == {16: calls} for _ in range(3000))
    assert counts(tmp_path) == {16: 2}
    with pytest.raises(fibench.FibenchError, match="above 0"):
        fibench.enable_tracing(tmp_path, flush_seconds=0)


def test_threads_and_flushes_lose_no_call(tmp_path):
    write_dataset(tmp_path, DOUBLE)
    with fibench.enable_tracing(tmp_path, flush_seconds=0.001), ThreadPoolExecutor(4) as pool:
        list(pool.map(call_double, [2000] * 4))
    assert counts(tmp_path) == {3: 8000}


def test_integers_that_are_declared_data_stay_private(tmp_path):
    inputs = {"x": "float32 rows 256", "order": {"is": "int64 rows", "role": "data"}}
    write_dataset(tmp_path, define("gather", inputs, {"y": "float32 rows 256"}, GATHER.reference))
    with fibench.enable_tracing(tmp_path):
        gather(ones(2), torch.tensor([1, 0]))
    assert (counts(tmp_path, "gather"), saved(tmp_path)) == ({2: 1}, [])


def test_a_call_that_breaks_a_constraint_is_not_filed(tmp_path, caplog):
    write_dataset(tmp_path, GATHER.model_copy(update={"constraints": ["order[0].item() == 0"]}))
    with fibench.enable_tracing(tmp_path):
        for order in ([0], [1, 0]):
            gather(ones(len(order)), torch.tensor(order))
    assert (counts(tmp_path, "gather"), len(saved(tmp_path))) == ({1: 1}, 1)
    assert "breaks the constraint" in caplog.text


def call_double(times):
    for _ in range(times):
        double(torch.empty(3, 256))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_processes_file_their_own_calls_once(tmp_path):
    write_dataset(tmp_path, DOUBLE)
    with fibench.enable_tracing(tmp_path):
        call_double(1000)
        context = multiprocessing.get_context("fork")
        children = [context.Process(target=call_double, args=(n,)) for n in (1, 10, 100)]
        for step in ("start", "join"):
            for child in children:
                getattr(child, step)()
    assert (counts(tmp_path), len(count_lines(tmp_path))) == ({3: 1111}, 1)
    assert len(list(Dataset(tmp_path).filed_traces("workloads"))) == 1


def trace_double(root, times):
    with fibench.enable_tracing(root) as tracer:
        for _ in range(times):
            call_double(1)
            tracer.flush()


def count_lines(root):
    return [line for path in root.glob("calls/**/*.jsonl") for line in path.read_text().split()]


def test_counts_do_not_grow_with_flushes_or_runs(tmp_path):
    write_dataset(tmp_path, DOUBLE)
    for _ in range(5):
        trace_double(tmp_path, 4)
    assert (counts(tmp_path), len(count_lines(tmp_path))) == ({3: 20}, 1)


def test_counts_with_a_line_for_each_flush_are_kept_and_added_to(tmp_path):
    trace_double(write_dataset(tmp_path, DOUBLE), 1)
    (path,) = tmp_path.glob("calls/**/*.jsonl")
    line = json.loads(path.read_text())
    stored = "".join(f"{json.dumps(line | {'id': f'{n:032x}'})}\r\n" for n in range(50)) + '{"torn'
    path.write_bytes(stored.encode())
    trace_double(tmp_path, 3)
    assert counts(tmp_path) == {3: 53}
    assert path.read_bytes().startswith(stored.encode())
    assert path.read_bytes().count(b"\n") == 52


def test_copies_that_go_on_tracing_merge_to_the_true_count(tmp_path):
    first, second, both = (tmp_path / name for name in ("first", "second", "both"))
    trace_double(write_dataset(first, DOUBLE), 5)
    shutil.copytree(first, second)
    for total in (8, 11, 14):
        trace_double(first, 1)
        trace_double(second, 2)
        merge([second, first], both)
        assert (counts(both), len(count_lines(both))) == ({3: total}, 2)
    next(first.glob("calls/**/*.jsonl")).unlink()
    trace_double(first, 1)
    merge([first], both)
    assert counts(both) == {3: 15}


def test_the_host_outlives_a_dataset_that_cannot_be_written(tmp_path, caplog):
    write_dataset(tmp_path, DOUBLE)
    (tmp_path / "calls").touch()
    with fibench.enable_tracing(tmp_path) as tracer:
        assert fibench.apply("duble")(abs)(-ones()).min() == 1
        double(ones())
        double(ones(dtype=torch.float64))
        tracer.flush()
        (tmp_path / "calls").unlink()
    for message in ("did you mean 'double'", "x is float64", "calls of double are not saved"):
        assert message in caplog.text
    assert counts(tmp_path) == {16: 1}


def test_workloads_that_lived_in_traces_stay_listed(tmp_path):
    record(write_dataset(tmp_path, DOUBLE), DOUBLE, solve(DOUBLE, times_source(2)), 5, 0.1)
    with fibench.enable_tracing(tmp_path):
        double(ones())
    assert counts(tmp_path) == {5: 0, 16: 1}


@pytest.mark.gpu
def test_a_capture_is_counted_without_reading_a_tensor(tmp_path):
    write_dataset(tmp_path, GATHER)
    x, order = torch.randn(4, 256, device="cuda"), torch.arange(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with fibench.enable_tracing(tmp_path):
        gather(x, order)
        with torch.cuda.graph(graph):
            y, _ = gather(x, order), gather(x[:2], order[:2])
    graph.replay()
    assert torch.equal(y, x)
    assert counts(tmp_path, "gather") == {4: 2}
