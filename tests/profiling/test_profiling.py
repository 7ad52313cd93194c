"""The tools need a GPU, so most of these run the confined process bare, or read reports."""

import csv
import io
import json
import random
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fibench.analysis import BadLineWarning, load_profiles
from fibench.analysis.report.text import as_csv
from fibench.errors import FibenchError
from fibench.profiling import nsight
from fibench.profiling.findings import read_report
from fibench.profiling.jobs import Request
from fibench.profiling.launches import Marks, Recorded, family_of, typical
from fibench.profiling.messages import MARKER
from fibench.profiling.session import Session
from fibench.sandbox.confinement import is_confined
from fibench.schema.profile import Launch
from tests.support.manual import ROOT, examples
from tests.support.synthetic import H100, write_lines
from tests.support.toys import DOUBLE, HONEST_DOUBLE, solve, workload, write_dataset

OVERRUNS = """
import triton
import triton.language as tl

@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n))

def run(x):
    y = torch.empty_like(x)
    double[(triton.cdiv(x.numel(), 512),)](x, y, x.numel(), BLOCK=512)
    return y
"""


def kernel(symbol="k", ns=1000, blocks=4):
    return {"symbol": symbol, "duration_ns": ns, "grid": (blocks, 1, 1), "block": (128, 1, 1)}


def launch(**fields):
    return Launch(name="k", family="other", **kernel(**fields))


def ncu_table(*rows, bytes_unit="byte"):
    """As ncu prints its raw page. Each row is a workload's place, a symbol, blocks and bytes."""
    ranges = "thread Domain:Push/Pop_Range:PL_Type:PL_Value:CLR_Type:Color:Msg_Type:Msg"
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(["ID", ranges, "Kernel Name", "Block Size", "Grid Size", *METRICS])
    writer.writerow([""] * 5 + ["ns", bytes_unit] + ["%"] * 5)
    for place, symbol, blocks, size in rows:
        stack = f'7  "<default domain>:fibench:none"  "<default domain>:{MARKER}{place}:none" '
        geometry = ["(128, 1, 1)", f"({blocks}, 1, 1)"]
        writer.writerow([0, stack, symbol, *geometry, "1,504", f"{size:,}", 61.9, 2, 3, "n/a", 5])
    return f"==PROF== Connected to process 7\n{text.getvalue()}"


METRICS = list(nsight.METRICS.values())


@given(st.lists(st.integers(0, 4), min_size=1, max_size=6), st.integers())
def test_launches_find_their_call_however_records_arrive(counts, seed):
    marks, shuffler, expected = Marks(), random.Random(seed), {}
    for marker, count in enumerate(counts, 1):
        marks.spans[marker] = (1000 * marker, 1000 * marker + 900)
        for index in range(count):
            row, correlation = kernel(f"{marker}.{index}", 10), 10 * marker + index
            expected.setdefault(marker, []).append(row)
            start = 1000 * marker + index
            if shuffler.random() < 0.7:
                # The GPU's clock may disagree with the host's.
                marks.by_correlation[correlation], start = marker, shuffler.randrange(9000)
            marks.launches.append(Recorded(correlation, start, row))
    marks.launches.append(Recorded(1, 950, kernel("between calls", 10)))
    shuffler.shuffle(marks.launches)
    assert marks.bound() == expected


def test_a_duration_is_the_median_of_the_same_launch():
    calls = [[kernel(ns=ns), kernel(ns=10 * ns)] for ns in (3, 900, 2, 1)]
    calls.insert(0, [kernel("once", 5), kernel(ns=1)])
    assert [row["duration_ns"] for row in typical(calls)] == [2, 20]


@given(st.permutations([(0, "k", 4, 1000), (1, "k", 4, 2_000_000), (1, "j", 4, 3), (2, "k", 4, 9)]))
def test_counters_go_by_marker_and_kernel_and_never_by_order(rows):
    table = nsight.read_table(ncu_table(*rows))
    first, other_grid, second = nsight.with_counters(
        [launch(), launch(blocks=8), launch(symbol="j")], table[1]
    )
    assert (first.counters.dram_bytes, second.counters.dram_bytes) == (2_000_000, 3)
    assert (first.counters.ncu_duration_ns, first.counters.dram_utilisation) == (1504, 0.619)
    assert (other_grid.counters, first.counters.tensor_utilisation) == (None, None)
    assert [one.counters for one in nsight.with_counters([launch()] * 2, table[0])] == [None] * 2


def test_scaled_units_and_failures_of_nsight_are_refused():
    with pytest.raises(FibenchError, match="is in Mbyte, not byte"):
        nsight.read_table(ncu_table((0, "k", 4, 1), bytes_unit="Mbyte"))
    with pytest.raises(FibenchError, match="NVreg_RestrictProfilingToAdminUsers"):
        nsight.read_table("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission")


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_a_sample_report_of_nsight_is_read_in_base_units():
    home = Path(shutil.which("ncu")).resolve().parents[1]
    if not (sample := next(home.rglob("transposeCoalesced.ncu-rep"), None)):
        pytest.skip("needs Nsight Compute's samples")
    report = subprocess.check_output(["ncu", "--import", sample, *nsight.TABLE_OPTIONS], text=True)
    [row] = nsight.read_table(report)[None]
    assert (row["symbol"], row["grid"]) == ("_Z18transposeCoalescedPfS_ii", (256, 256, 1))
    assert 1e5 < row["counters"].ncu_duration_ns < 1e7
    assert 0.1 < row["counters"].dram_utilisation < 1


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("nvjet_hsh_128x256_64x4_2x1_v_bz_coopA_TNT", "gemm"),
        ("void cutlass::Kernel2<cutlass_80_wmma_tensorop_f16_s161616gemm_f16>(Params)", "gemm"),
        ("void cublasLt::splitKreduce_kernel<32, 16, int, float>(Params)", "splitk_reduce"),
        ("void cutlass::device_kernel<flash::enable_sm90<flash::FlashAttnFwdSm90<", "flash_attn"),
        ("void flashinfer::BatchDecodeWithPagedKVCacheKernel<0>(Params)", "flash_attn"),
        ("void flashinfer::norm::RMSNormKernel<8u, float>(float*)", "reduce"),
        ("void at::native::elementwise_kernel<at::native::direct_copy_kernel_cuda(", "copy"),
        ("void at::native::unrolled_elementwise_kernel<direct_copy, LoadWithCast<1>", "cast"),
        ("void at::native::vectorized_elementwise_kernel<4, FillFunctor<float>>", "elementwise"),
        ("memcpy HTOD", "copy"),
        ("mine", "other"),
    ],
)
def test_families(name, family):
    assert family_of(name) == family


def sanitizer_log(text):
    return "\n".join(f"========= {line}".rstrip() for line in text.strip().splitlines())


def test_repeats_of_a_fault_are_one_finding_on_the_marked_workloads():
    write = """Invalid __global__ write of size 4 bytes
    at void scale<(int)4>(float *, int)+0x{offset} in kernel.cu:9
    by thread ({place},0,0) in block (0,0,0)
    Access to 0x7f10 is out of bounds
    Saved host backtrace up to driver entry point at kernel launch time
        Host Frame: run in main.py:12
        Host Frame: {marker}{place} in target.py:150

"""
    writes = (write.format(offset=a, place=b, marker=MARKER) for a, b in [(50, 2), (90, 0), (5, 2)])
    tail = """Error: Race reported between Write access at tile+0x90 in main.py:41
    and Read access at tile+0x100 in main.py:51 [508 hazards]

Target application returned an error
ERROR SUMMARY: 1,024 errors
ERROR SUMMARY: 924 errors were not printed. Use --print-limit option to adjust the number"""
    report = read_report(sanitizer_log(f"COMPUTE-SANITIZER\n{''.join(writes)}{tail}"), [*"abc"])
    overrun, race = report.findings
    assert (report.errors, report.faults) == (1024, [])
    assert (overrun.count, overrun.workloads, overrun.source) == (3, ["c", "a"], "kernel.cu:9")
    assert overrun.kernel == "void scale<(int)4>(float *, int)"
    assert overrun.example.endswith("is out of bounds")
    assert (race.kernel, race.source, race.workloads) == ("tile", "main.py:41", [])


def test_a_sanitizer_that_saw_nothing_does_not_count_as_clean():
    assert read_report(sanitizer_log("COMPUTE-SANITIZER"), []).errors is None
    unsupported = sanitizer_log("Error: Device not supported.\nERROR SUMMARY: 1 error")
    assert read_report(unsupported, []) == ([], 1, ["Device not supported."])


def run_bare(root, source, rows, timeout):
    solution = solve(DOUBLE, source)
    dataset = write_dataset(root, DOUBLE, [solution], [workload(DOUBLE, n) for n in rows])
    [job] = Request("double", dataset=dataset, timeout=timeout).jobs([])
    # `env` stands between the supervisor and the solution, as a tool does.
    with Session(job, solution, ["env"]) as session, session.running("cpu", print):
        return [place for place, _ in session.each("check", job.workloads)], session.setbacks


def test_a_solution_is_confined_marked_timed_out_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "secret")
    source = f"""
    import inspect, os, subprocess, time

    def run(x):
        if len(x) == 1:
            assert "MY_TOKEN" not in os.environ
            assert "{MARKER}0" in [frame.function for frame in inspect.stack()]
            held = open("/proc/self/status").read().split("CapPrm:")[1].split()[0]
            assert int(held, 16) <= 2
            open(f"/proc/self/task/{{os.getpid()}}/comm", "w").write("as CUDA does")
        elif len(x) == 2:
            open({str(tmp_path / "escaped")!r}, "w")
        else:
            subprocess.Popen(["sleep", "987.25"], start_new_session=True)
            time.sleep(60)
        return x * 2
    """
    completed, setbacks = run_bare(tmp_path, source, [1, 2, 3, 4], timeout=1.5)
    causes = {setback.workloads[0]: setback.cause for setback in setbacks}
    if is_confined():
        assert completed == [0]
        assert causes["double-2"].startswith("PermissionError")
    assert causes["double-3"] == "it did not finish in 1.5 s"
    assert causes["double-4"].startswith("not run")
    assert ["sleep", "987.25"] not in [p.info["cmdline"] for p in psutil.process_iter(["cmdline"])]


@pytest.mark.skipif(not is_confined(), reason="needs Landlock")
def test_a_profiled_solution_cannot_read_the_servers_tasks(tmp_path):
    (tasks := tmp_path / ".fibench/tasks.sqlite").parent.mkdir()
    tasks.write_text("the sources of others")
    source = f"def run(x):\n    open({str(tasks)!r}).read()\n    return x * 2"
    _, [setback] = run_bare(tmp_path, source, [1], timeout=30)
    assert setback.cause.startswith("PermissionError")


def test_a_crash_is_explained_with_its_log(tmp_path):
    source = "import ctypes\ndef run(x):\n    print('about to')\n    ctypes.string_at(0)"
    _, [setback] = run_bare(tmp_path, source, [1], timeout=30)
    assert "killed by signal 11" in setback.cause
    assert "about to" in setback.log


def test_axes_make_the_workloads_of_a_sweep(tmp_path):
    dataset = write_dataset(tmp_path, DOUBLE, [solve(DOUBLE, HONEST_DOUBLE)], [workload(DOUBLE)])
    request = Request("double", axes={"rows": "2..8"}, dataset=dataset)
    [job] = request.jobs([])
    assert [one.axes["rows"] for one in job.workloads] == [2, 4, 8]
    with pytest.raises(FibenchError, match="not both"):
        next(replace(request, workloads=["rows=64"]).jobs([]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("profile", "name a --definition"),
        ("profile --solution toy --device cpu", "the device is a GPU"),
        ("profile --solution toy --axis rows", "give each axis once"),
        ("profile --solution toy --timeout 0", "timeout"),
        ("sanitize --solution toy --tool memchek", "did you mean 'memcheck'"),
        ("export-profiles", "there are no profiles"),
    ],
)
def test_bad_commands_are_explained(cli, tmp_path, arguments, message):
    write_dataset(tmp_path, DOUBLE, [solve(DOUBLE, HONEST_DOUBLE)], [workload(DOUBLE)])
    code, _, errors = cli(*arguments.split(), "--dataset", tmp_path)
    assert (code, message in errors) == (2, True), errors


def stored(op_type="gemm", day=1, counters=None, **axes):
    axes = axes or {"M": 16, "N": 64, "K": 32}
    fields = {"name": "=k", "family": "gemm", "registers_per_thread": 40, "counters": counters}
    copy = {"name": "memset", "symbol": "memset", "family": "elementwise", "duration_ns": 5}
    return {
        "format": 1,
        "definition": op_type,
        "solution": "s",
        "op_type": op_type,
        "axes": axes,
        "definition_hash": "d",
        "solution_hash": "s",
        "dtype": "float16",
        "calls": 7,
        "workload": {"axes": {}, "inputs": {}, "uuid": "w"},
        "environment": {"hardware": H100},
        "timestamp": f"2026-03-{day:02}T12:00:00+00:00",
        "output_elements": 1024,
        "launches": [copy, kernel(ns=1000 * day) | fields],
    }


def test_stored_profiles_load_as_a_row_for_each_launch(tmp_path):
    first = b"\xef\xbb\xbf" + json.dumps(stored(day=2)).encode() + b"\r"
    lines = [first, b"", stored(), b'{"torn', stored() | {"format": 2}, stored("toy", name=3)]
    write_lines(tmp_path / "profiles/all.jsonl", lines)
    with pytest.warns(BadLineWarning) as caught:
        launches = load_profiles(tmp_path, latest=True, hardware="h100")
    assert [str(w.message).split(":")[1] for w in caught] == ["4", "5"]
    gemm = launches[launches["definition"] == "gemm"]
    assert gemm[["launch", "duration_ns", "M"]].to_numpy().tolist() == [[0, 5, 16], [1, 2000, 16]]
    assert gemm["blocks"].dropna().tolist() == [4]
    assert launches["axes.name"].dropna().tolist() == [3, 3]
    assert "duration_ns" in load_profiles(write_lines(tmp_path / "empty.jsonl", []))


def test_the_shape_labelled_export(cli, tmp_path):
    heads = {"num_qo_heads": 32, "num_kv_heads": 8, "head_dim": 128}
    counted = stored(counters={"ncu_duration_ns": 1500, "dram_bytes": 864_640})
    lines = [counted, stored("gqa", len_indptr=3, total_kv=512, **heads), stored("toy", n=1)]
    write_lines(tmp_path / "profiles/all.jsonl", lines)
    options = ["--dataset", tmp_path, "--layout", "shape-labelled", "--hold-out", "gqa"]
    table = pd.read_csv(io.StringIO(cli("export-profiles", *options)[1]))
    gemm, attention, other = (row.dropna().to_dict() for _, row in table.iterrows())
    expected = {"M": 16, "gpu_time_duration_ms": 0.0015, "dram_bytes_sum": 864_640}
    assert gemm.items() >= (expected | {"source": "ncu:s", "kernel_name": "'=k"}).items()
    expected = {"bs": 2, "seq": 256, "kv_heads": 8, "held_out": True, "source": "cupti:s"}
    assert attention.items() >= expected.items()
    assert (other["numel"], other["launch_grid_size"], other["dtype"]) == (1024, 4, "fp16")


def test_the_shape_labelled_columns_are_the_published_ones(shared):
    from fibench.analysis.load.profiles import shape_labelled

    [table] = shared.glob("seeds/001_*.txt")
    cells = table.read_text().partition("|---")[0].split("|")
    assert list(shape_labelled([]).columns) == [cell.split()[0] for cell in cells if cell.strip()]


def test_a_header_is_no_formula():
    assert as_csv(pd.DataFrame({"=cmd()": [1], "plain": [2]})).startswith("'=cmd(),plain")


def test_reading_profiles_imports_no_torch(tmp_path):
    write_lines(tmp_path / "profiles/all.jsonl", [stored()])
    code = "from fibench.cli.main import main; import sys; assert not main(['export-profiles'])"
    code = f"import os; os.chdir({str(tmp_path)!r}); {code}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.gpu
def test_a_planted_overrun_is_found_on_its_workload(cli, tmp_path):
    solution = solve(DOUBLE, OVERRUNS, language="triton", target_hardware=["cuda"])
    write_dataset(tmp_path, DOUBLE, [solution], [workload(DOUBLE, rows) for rows in (2, 3)])
    code, output, errors = cli("sanitize", "--solution", "toy", "--dataset", tmp_path, "--json")
    assert code == 1, (output, errors)
    [check] = json.loads(output)["checks"]
    finding = check["findings"][0]
    assert finding["kind"].startswith("Invalid __global__ write")
    assert (finding["kernel"], finding["workloads"]) == ("double", ["double-3"])
    assert (finding["source"], check["completed"]) == ("main.py:9", ["double-2"])


@pytest.mark.parametrize("runs", ["reading", pytest.param("all", marks=pytest.mark.gpu)])
def test_the_examples_run(runs, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("init", ".")
    if runs == "reading":
        write_lines(tmp_path / "profiles/all.jsonl", [stored()])
    ran = 0
    for language, text in examples(ROOT / "docs/profiling.md"):
        if language == "python" and (runs == "all" or "load_" in text):
            exec(text, {})
        for _, *arguments in map(shlex.split, text.splitlines() if language == "sh" else ()):
            if runs == "all" or arguments[0] == "export-profiles":
                code, output, errors = cli(*arguments)
                assert code == 0, (arguments, output, errors)
                ran += 1
    assert ran >= 2
