import copy
import json
import math
import subprocess
import sys
from functools import reduce
from operator import getitem

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fibench
from fibench.analysis import BadLineWarning, load_traces
from fibench.analysis.load import chunks, columns
from fibench.analysis.load.filters import Filters
from fibench.analysis.load.sources import TraceSource
from fibench.analysis.load.traces import read
from fibench.errors import FibenchError
from fibench.schema import Trace
from tests.support.synthetic import B200, definition, solution, trace, write_dataset, write_lines


def read_both_ways(location, **filters):
    """The frame and the numbers of the bad lines, on which the two readers must agree."""
    sources = [TraceSource(location), TraceSource(location)]
    fast, slow = (
        read(source, Filters.of(**filters), fast=is_fast)
        for source, is_fast in zip(sources, (True, False), strict=True)
    )
    pd.testing.assert_frame_equal(fast, slow, check_exact=True)
    assert sources[0].problems == sources[1].problems
    return fast, [problem.line for problem in sources[0].problems]


def test_a_row_per_trace_with_fields_and_axes_as_columns(tmp_path):
    write_dataset(tmp_path, [trace("a", 8, 2.0), trace("a", 16, None)], [solution("a")])
    for source in (tmp_path, str(tmp_path), fibench.Dataset(tmp_path)):
        passed, failed = fibench.load_traces(source).to_dict("records")
        expected = {"solution": "a", "author": "ann", "status": "PASSED", "n": 8, "kernel_ms": 2}
        expected |= {"kernel_gpu_ms_clock": "cupti", "kernels": ["scale_kernel"], "seed": 7}
        assert passed.items() >= expected.items()
        assert math.isnan(failed["latency_ms"])


def test_the_seed_and_the_public_traces_are_read_whole(shared):
    seed, bad = read_both_ways(shared / "seeds/003/traces.jsonl")
    assert (len(seed), seed["kernel_ms"].count(), bad) == (51, 48, [])
    public, bad = read_both_ways(shared / "public/traces")
    assert (len(public), bad) == (242, [])
    assert set(public["author"]) == {"gpt-5", "gpt-5.2", "gpt-5.2_n", "Qwen3.5-27B"}


def test_awkward_lines_give_the_same_rows_through_both_readers(tmp_path):
    log = "é\x00\n" * (5 * 2**20 // 4)
    errors = {"max_relative_error": "NaN", "max_absolute_error": "Infinity"}
    unknown = trace("a", 5, 1.0, rack={"row": 3}) | {"note": "hello"}
    unknown["evaluation"]["performance"]["l2_cache_mode"] = "cold"
    unknown["workload"]["weight"] = 0.5
    path = write_lines(
        tmp_path / "t.jsonl",
        [
            b"\xef\xbb\xbf" + json.dumps(trace("a", 1, 1.0)).encode() + b"\r",
            json.dumps(trace("a", 9, 1.0)).encode()[:200],
            trace("a", 2, None, log=log),
            b" \r",
            trace("a", 3, None, status="INCORRECT_NUMERICAL", correctness=errors),
            trace("a", 4, 1.0, correctness={"max_relative_error": math.nan}),
            unknown,
            {"definition": "scale", "workload": unknown["workload"]},
            json.dumps(trace("a", 9, 1.0)).encode() * 2,
            json.dumps(trace("a", 9, 1.0)).encode().replace(b"random", b"\xff"),
            trace("a", 6, 1.0),
        ],
    )
    traces, bad = read_both_ways(path)
    assert (list(traces["n"]), bad) == ([1, 2, 3, 4, 5, 6], [2, 9, 10])
    assert traces["log"][1] == log
    assert traces["max_relative_error"][2:4].isna().all()
    assert traces["max_absolute_error"][2] == math.inf
    assert traces.iloc[4].filter(like=".").to_dict() == {
        "trace.note": "hello",
        "evaluation.rack": {"row": 3},
        "evaluation.performance.l2_cache_mode": "cold",
        "workload.weight": 0.5,
    }


def paths_in(value, parent=()):
    for key, child in value.items() if isinstance(value, dict) else ():
        yield (*parent, key)
        yield from paths_in(child, (*parent, key))


def trained():
    """A line with a roofline and a backward pass."""
    line = trace("a", 1, 1.0)
    forward, backward = line["evaluation"]["performance"], trace("a", 1, 3.0)["evaluation"]
    backward = backward["performance"] | {"reference_backward_ms": 9.0, "peak_memory_bytes": 64}
    backward["measurements"]["reference_backward_ms"] = backward["measurements"].pop("latency_ms")
    forward |= {"backward": backward, "roofline": {"bound": "memory", "speed_of_light": 0.5}}
    return line


def test_rooflines_and_both_passes_are_columns_that_the_fast_reader_reads(tmp_path, monkeypatch):
    failed = trace("a", 2, None, forward=trace("a", 2, 5.0)["evaluation"]["performance"])
    path = write_lines(tmp_path / "t.jsonl", [trained(), failed, trace("a", 3, 1.0)])
    traces, _ = read_both_ways(path)
    expected = {"backward_kernel_ms": 3, "reference_backward_ms": 9, "speed_of_light": 0.5}
    expected |= {"backward_peak_memory_bytes": 64, "reference_backward_ms_clock": "cupti"}
    assert traces.iloc[0].to_dict().items() >= expected.items()
    assert traces["forward_kernel_ms"].dropna().to_dict() == {1: 5}
    assert traces.filter(like=".").empty
    monkeypatch.delattr("fibench.analysis.load.chunks.RecordReader.read")
    assert len(read(TraceSource(path), Filters.of(), fast=True)) == 3


ODD_VALUES = [None, True, 0, -1, 1.5, 2**63, 10**30, math.inf, "", "5", "NaN", "x" * 300, [], {}]
EDITS = st.tuples(
    st.sampled_from(list(paths_in(trained()))),
    st.sampled_from(["replace", "delete", "novel", "odd key", "backward"]),
    st.sampled_from([*ODD_VALUES, "TIMEOUT", ["k"], {"k": 1}]),
)


@settings(max_examples=60)
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_the_readers_agree_on_any_damage(tmp_path_factory, edits):
    damaged = [trained()]
    for (*parents, key), action, value in edits:
        line = copy.deepcopy(damaged[0])
        holder = reduce(getitem, parents, line)
        if action == "delete":
            del holder[key]
        else:
            holder[key if action == "replace" else action] = value
        damaged.append(line)
    traces, bad = read_both_ways(write_lines(tmp_path_factory.mktemp("t") / "t.jsonl", damaged))
    assert len(traces) + len(bad) == len(damaged)


def test_every_field_of_a_record_has_a_column():
    schema = Trace.model_json_schema()["$defs"]
    ends = {key for field in columns.FIELDS.values() for key in field.keys}
    for record in ("Evaluation", "Performance", "Provenance", "Measurement", "Conditions"):
        assert schema[record]["properties"].keys() <= ends


def test_several_processes_read_what_one_does(tmp_path, monkeypatch):
    many = [trace(f"s{n % 3}", n, n % 5) for n in range(1, 60)]
    write_lines(tmp_path / "a.jsonl", [*many[:50], b"{torn"])
    write_lines(tmp_path / "b.jsonl", [b"{torn", *many[50:], trace("z", 99, 1.0, novel=1)])
    alone, _ = read_both_ways(tmp_path)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 4000)
    monkeypatch.setattr("fibench.analysis.load.traces.BYTES_PER_PROCESS", 10_000)
    together, bad = read_both_ways(tmp_path)
    pd.testing.assert_frame_equal(alone, together)
    assert bad == [51, 1]


def test_a_bad_line_is_named_and_hides_nothing(tmp_path):
    lacks_parts = trace("a", 2, None, status="PASSED")
    path = write_lines(tmp_path / "t.jsonl", [trace("a", 1, 1.0), lacks_parts, trace("a", 3, 1.0)])
    with pytest.warns(BadLineWarning, match=r"t\.jsonl:2: .*PASSED needs correctness"):
        assert list(load_traces(path)["n"]) == [1, 3]
    assert read_both_ways(path)[1] == [2]


def test_an_unmeasured_time_is_nan_even_where_it_was_written_as_zero(tmp_path):
    line = trace("a", 1, 1.0, performance={"latency_ms": 2, "kernel_gpu_ms": 0.0})
    traces, _ = read_both_ways(write_lines(tmp_path / "t.jsonl", [line]))
    assert traces.filter(regex="_ms$").iloc[0].dropna().to_dict() == {"latency_ms": 2}


def test_timestamps_are_utc_whatever_their_zone(tmp_path):
    stamps = ["2026-01-01T12:00:00+02:00", "2026-01-01T10:00:00", "2026-01-01T10:00:00Z", "soon"]
    path = write_lines(tmp_path / "t.jsonl", [trace("a", 1, 1.0, timestamp=t) for t in stamps])
    moments = read_both_ways(path)[0]["timestamp"]
    assert list(moments[:3]) == [pd.Timestamp("2026-01-01T10:00Z")] * 3
    assert moments[3] is pd.NaT


def test_an_axis_never_replaces_a_field(tmp_path):
    line = trace("a", 1, 1.0)
    line["workload"]["axes"] = {"seed": 3, "time": 4}
    row = load_traces(write_lines(tmp_path / "t.jsonl", [line])).iloc[0]
    assert (row["seed"], row["axes.seed"], row["axes.time"]) == (7, 3, 4)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"solution": "a"}, [1, 2]),
        ({"solution": ["a", "é"], "status": "passed"}, [1, 4]),
        ({"hardware": "b200"}, [3]),
        ({"definition": "a"}, []),
        ({"solution": []}, []),
    ],
)
def test_filters(tmp_path, filters, expected):
    traces = [trace("a", 1, 1.0), trace("a", 2, None), trace("ab", 3, 1.0, hardware=B200, log="a")]
    path = write_lines(tmp_path / "t.jsonl", [*traces, trace("é", 4, 1.0)])
    assert list(read_both_ways(path, **filters)[0].get("n", [])) == expected


def test_a_filter_parses_no_other_lines_yet_reports_torn_ones(tmp_path):
    invalid = trace("other", 1, 1.0, status="GREAT")
    path = write_lines(tmp_path / "t.jsonl", [invalid, b'{"definition": "sc', trace("a", 1, 1.0)])
    assert read_both_ways(path, solution="a")[1] == [2]


def test_traces_are_marked_when_their_code_has_changed(tmp_path):
    edited = solution("edited", source="def run(x):\n    return x + x\n")
    traces = [trace(name, 1, 1.0) for name in ("kept", "edited", "unfiled")]
    traces.append(trace("edited", 1, 1.0, provenance=None))
    write_dataset(tmp_path, traces, [solution("kept"), edited])
    assert list(load_traces(tmp_path)["stale"]) == [False, True, False, False]
    write_dataset(tmp_path, traces, [definition(factor=3), solution("kept"), edited])
    assert list(load_traces(tmp_path)["definition_changed"]) == [True, True, True, False]


def test_an_empty_dataset_still_has_the_columns(tmp_path):
    traces, _ = read_both_ways(write_dataset(tmp_path))
    assert traces.empty
    assert {"status", "kernel_ms", "author", "stale"} <= set(traces.columns)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(FibenchError, match="is not a dataset"):
        load_traces(tmp_path)
    with pytest.raises(FibenchError, match="there is no file"):
        load_traces(tmp_path / "t.jsonl")
    with pytest.raises(FibenchError, match="did you mean 'PASSED'"):
        load_traces(write_dataset(tmp_path), status="pass")


def test_loading_and_comparing_import_nothing_heavy(tmp_path):
    write_dataset(tmp_path, [trace("a", 1, 1.0), trace("b", 1, 1.0)])
    script = (
        "import sys, fibench, fibench.cli.main as cli; fibench.load_traces(); "
        "cli.main(['compare', 'a', 'b']); print({'torch', 'plotly', 'msgspec'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.endswith("set()\n")
