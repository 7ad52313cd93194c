"""Export, from traces written by hand so that every figure is known."""

import csv
import io

import pandas as pd
import pytest

from fibench import Trace
from fibench.dataset.writing import append_lines
from fibench.schema.batch_spec import BatchSpec
from tests.support.toys import DOUBLE, write_dataset


def result(ms, solution="fa3_model", *, label=None, axes=None, hardware="H100", clock="cupti"):
    """A pass whose median is 0.9 of its mean, or without `ms` a failure."""
    evaluation = {"environment": {"hardware": hardware}, "timestamp": "2026-01-01T00:00:00+00:00"}
    if ms is None:
        evaluation |= {"status": "RUNTIME_ERROR", "reason": "out_of_memory", "message": "=1+1\nx"}
    else:
        spread = dict.fromkeys(("low", "high", "q05", "q25", "q75", "q95"), ms)
        counts = {"clock": clock, "samples": 12, "calls_per_sample": 1, "stable": True}
        measurements = {"kernel_gpu_ms": spread | counts | {"median": 0.9 * ms}}
        performance = {"kernel_gpu_ms": ms, "latency_ms": 2 * ms, "measurements": measurements}
        evaluation |= {"status": "PASSED", "correctness": {}, "performance": performance}
    case = {"axes": axes or {"rows": 1}, "inputs": {}, "uuid": str((label, axes))}
    case |= {"sweep": label} if label else {}
    return Trace(definition="double", solution=solution, workload=case, evaluation=evaluation)


def batch(spec, ms, solution="fa3_model", *, tp=1, operation="attention", **fields):
    label = {"model": "model", "tp": tp, "batch_spec": str(spec), "operation": operation}
    return result(ms, solution, label=label, **fields)


@pytest.fixture
def export(cli, tmp_path):
    dataset = write_dataset(tmp_path, DOUBLE)

    def run(traces, *arguments):
        append_lines(dataset.traces_path(DOUBLE, "me"), b"".join(t.to_json() for t in traces))
        code, out, error = cli("export", "--dataset", tmp_path, *arguments)
        return error if code else list(csv.DictReader(io.StringIO(out)))

    return run


def test_csv_leaves_the_unmeasured_empty_and_keeps_text_as_text(export):
    passed, failed = export([result(0.25, "@mine", axes={"=rows": 3}), result(None)])
    assert (passed["kernel_gpu_ms"], passed["kernel_gpu_ms_median"]) == ("0.25", "0.225")
    assert (passed["kernel_ms"], passed["speedup_factor"], failed["latency_ms"]) == ("", "", "")
    assert (passed["solution"], passed["axes.=rows"]) == ("'@mine", "3")
    assert (failed["reason"], failed["message"]) == ("out_of_memory", "'=1+1\nx")
    assert (passed["definition.dtype"], passed["definition.n256"]) == ("float32", "256")


def test_parquet_keeps_types_and_text_unchanged(export, tmp_path):
    odd = [result(1, label={"kv_len": 7}), result(1, label={"kv_len": [1]}), result(1, label=5)]
    export([result(0.25, "@mine"), result(None), *odd], "--output", tmp_path / "out.parquet")
    table = pd.read_parquet(tmp_path / "out.parquet")
    assert list(table["solution"][:2]) == ["@mine", "fa3_model"]
    assert table["kernel_gpu_ms"][0] == 0.25
    assert table["kernel_gpu_ms"].isna().tolist() == [False, True, False, False, False]
    assert table["rows"].dtype == "int64"
    assert list(table["sweep.kv_len"].dropna()) == ["7", "[1]"]


def test_an_empty_dataset_exports_its_header(export, tmp_path):
    assert export([]) == []
    export([], "--output", tmp_path / "out.parquet")
    assert "kernel_gpu_ms" in pd.read_parquet(tmp_path / "out.parquet").columns


def test_filters_and_latest(export):
    traces = [result(1), result(2), result(3, "other"), result(4, hardware="B200")]
    rows = export(traces, "--latest", "--solution", "fa3_model", "--hardware", "h100")
    assert [row["kernel_gpu_ms"] for row in rows] == ["2.0"]


def test_parts_are_never_taken_from_another_solution_gpu_clock_or_rank(export):
    traces = [
        *(batch("q64_8q1s512", 3), batch("q64", 1), batch("8q1s512", None)),
        batch("8q1s512", 1, "other"),
        batch("8q1s512", 1, hardware="B200"),
        batch("8q1s512", 1, tp=2),
        batch("q64_8q1s512", 1, "append", operation="append", clock="cuda_events"),
    ]
    (row,) = export(traces, "--layout", "mixed-batches")
    assert (row["attention_core_mean_ms"], row["pure_prefill_reference_mean_ms"]) == ("3.0", "1.0")
    assert [name for name, cell in row.items() if not cell] == [
        "kv_cache_update_median_ms",
        "pure_decode_reference_mean_ms",
        "projected_prefill_mean_ms",
        "projected_decode_mean_ms",
        "projection_sum_error_ms",
        "fused_to_parts_ratio",
        "kv_cache_update_solution",
    ]


def test_a_filtered_row_keeps_the_fastest_append(export, tmp_path):
    traces = [batch(spec, 2, name) for spec in ("q4_q1s9", "q4", "q1s9") for name in ("a_1", "b_1")]
    traces += [batch("q4_q1s9", ms, f"copy{ms}", operation="append") for ms in (2, 1, 3)]
    path = tmp_path / "batches.parquet"
    export(traces, "--layout", "mixed-batches", "--solution", "b", "--output", path)
    (row,) = pd.read_parquet(path).to_dict("records")
    assert (row["solution"], row["kv_cache_update_solution"]) == ("b_1", "copy1")
    assert (row["attention_core_mean_as_median_ms"], row["fused_to_parts_ratio"]) == (1.8, 0.5)


def test_each_name_of_a_filter_needs_a_row(export):
    layout = ("--layout", "mixed-batches")
    assert len(export([batch("q4_q1s9", 1)], *layout, "--definition", "model")) == 1
    assert "the definition 'nope'" in export([], *layout, "--definition", "model", "nope")
    assert "the solution 'nope'" in export([], *layout, "--solution", "fa3", "nope")


def test_a_published_profile_follows_from_its_three_times(export, shared):
    (path,) = shared.glob("seeds/004_*.txt")
    profile = pd.read_csv(path, sep="\t", skiprows=2, index_col=0)
    traces = []
    for row in profile.itertuples():
        spec, tp = BatchSpec.parse(row.batch_spec), row.num_tensor_parallel_workers
        traces += [
            batch(spec, row.attention_core_mean_ms, tp=tp),
            batch(spec.prefill, row.pure_prefill_reference_mean_ms, tp=tp),
            batch(spec.decode, row.pure_decode_reference_mean_ms, tp=tp),
            batch(spec, row.kv_cache_update_median_ms / 0.9, "copy", tp=tp, operation="append"),
        ]
    ours = pd.DataFrame(export(traces, "--layout", "mixed-batches"))
    assert list(ours.columns[: len(profile.columns)]) == list(profile.columns)
    keys = ["num_tensor_parallel_workers", "batch_spec"]
    ours, profile = (t.astype({keys[0]: int}).set_index(keys).sort_index() for t in (ours, profile))
    assert list(ours.index) == list(profile.index)
    for name in profile.columns.drop(["attention_core_mean_as_median_ms", "representation"]):
        assert list(ours[name].astype(float)) == pytest.approx(list(profile[name])), name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output", "table.xlsx"], "must end in .csv or .parquet"),
        (["--layout", "mixed-batches"], "no results on batch specs"),
        (["--layout", "mixed-batches", "--time", "kernel"], "did you mean 'kernel_ms'"),
        (["--time", "kernel_ms"], "goes with another --layout"),
        (["--definition", "duoble"], "did you mean 'double'"),
    ],
)
def test_bad_requests_are_refused(export, arguments, message):
    assert message in export([result(1)], *arguments)
