"""Decoding CUPTI's buffers: ones laid out by its header, and ones that a GPU recorded."""

import ctypes
import json
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from fibench.timing import cupti
from fibench.timing.cupti import Activity, Buffer, read_activities, read_launches, read_markers
from tests.support import record_cupti as known
from tests.support.manual import ROOT

PACKAGES = Path(sysconfig.get_path("platlib"))
HEADERS = sorted(
    [
        *PACKAGES.glob("nvidia/*/include/cupti_activity.h"),
        *PACKAGES.glob("triton/backends/nvidia/include/cupti_activity.h"),
    ]
)
# Every byte that no field below sets is 0xA5, so a field read at a wrong place shows.
WRITER = r"""
#include <stdio.h>
#include <string.h>
#include <cupti_activity.h>
#define RECORD(type, name, fields) { type r; memset(&r, 0xA5, sizeof r); \
    r.kind = CUPTI_ACTIVITY_KIND_##name; fields; \
    fprintf(stderr, "%zu ", sizeof r); fwrite(&r, sizeof r, 1, stdout); }
#define RAN(from, to, stream, id) r.start = from; r.end = to; r.streamId = stream; \
    r.correlationId = id
#define COPY(way, id) RECORD(Memcpy, MEMCPY, RAN(id, 99, 7, id); r.bytes = 5000000000; \
    r.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_##way)
#define MARKER(owner, marker, id) RECORD(CUpti_ActivityExternalCorrelation, EXTERNAL_CORRELATION, \
    r.externalKind = CUPTI_EXTERNAL_CORRELATION_KIND_##owner; r.externalId = marker; \
    r.correlationId = id)
int main() {
    MARKER(CUSTOM2, 6000000000, 41) MARKER(CUSTOM0, 8, 42)
    RECORD(CUpti_ActivityAPI, DRIVER,) RECORD(CUpti_ActivityAPI, RUNTIME,)
    RECORD(Kernel, CONCURRENT_KERNEL, RAN(9000000000, 9000002500, 13, 41); r.name = (char *)4096;
        r.gridX = 70000; r.gridY = 5; r.gridZ = 3; r.blockX = 8; r.blockY = 4; r.blockZ = 2;
        r.registersPerThread = 168; r.staticSharedMemory = 1024; r.dynamicSharedMemory = 200000;
        r.localMemoryPerThread = 48)
    RECORD(Memset, MEMSET, RAN(100, 130, 7, 42); r.bytes = 4096)
    COPY(UNKNOWN, 0) COPY(HTOD, 1) COPY(DTOH, 2) COPY(HTOA, 3) COPY(ATOH, 4) COPY(ATOA, 5)
    COPY(ATOD, 6) COPY(DTOA, 7) COPY(DTOD, 8) COPY(HTOH, 9) COPY(PTOP, 10)
}
"""


@pytest.fixture(
    scope="module", params=HEADERS, ids=lambda path: path.relative_to(PACKAGES).parts[0]
)
def laid_out(request, tmp_path_factory):
    """A buffer that the C compiler filled, with the newest records that a header declares."""
    folder, header = tmp_path_factory.mktemp("cupti"), request.param
    types = re.findall(r"^} (CUpti_Activity(Kernel|Memcpy|Memset)\d+);", header.read_text(), re.M)
    # NVIDIA's runtime wheel lacks the crt/ headers, which Triton has.
    includes = [header.parent, *PACKAGES.glob("nvidia/*/include"), *(h.parent for h in HEADERS)]
    flags = [*(f"-D{short}={full}" for full, short in types), *(f"-I{path}" for path in includes)]
    (folder / "writer.c").write_text(WRITER)
    subprocess.run(["cc", "-w", "-O2", *flags, "writer.c", "-o", "writer"], cwd=folder, check=True)
    written = subprocess.run([folder / "writer"], capture_output=True, check=True)
    sizes = [int(size) for size in written.stderr.split()]
    offsets = [sum(sizes[:index]) for index in range(len(sizes))]
    return [Buffer(written.stdout, offsets, {4096: "gemm"})]


def test_times_are_read_where_the_header_puts_them(laid_out):
    assert read_activities(laid_out) == [
        *(Activity(start, 99, 7, None) for start in range(11)),
        Activity(100, 130, 7, None),
        Activity(9_000_000_000, 9_000_002_500, 13, "gemm"),
    ]


def test_launches_are_read_where_the_header_puts_them(laid_out):
    kernel, memset, *copies = read_launches(laid_out)
    fields = {"symbol": "gemm", "duration_ns": 2500, "grid": (70_000, 5, 3), "block": (8, 4, 2)}
    fields |= {"registers_per_thread": 168, "shared_memory_bytes": 201_024}
    assert kernel == (41, 9_000_000_000, fields | {"local_memory_bytes": 48})
    assert memset == (42, 100, {"symbol": "memset", "copied_bytes": 4096, "duration_ns": 30})
    assert copies == [
        (n, n, {"symbol": f"memcpy {way}", "copied_bytes": 5_000_000_000, "duration_ns": 99 - n})
        for n, way in enumerate(re.findall(r"COPY\(([A-Z]+), \d", WRITER))
    ]


def test_markers_of_other_profilers_are_ignored(laid_out):
    assert read_markers(laid_out) == {41: 6_000_000_000}


def test_a_name_that_is_missing_or_not_text_is_still_read():
    text = ctypes.create_string_buffer(b"gemm\xff")
    names = cupti._Names()
    assert (names[ctypes.addressof(text)], names[0]) == ("gemm\ufffd", "?")


@pytest.fixture(params=["stored", pytest.param("live", marks=pytest.mark.gpu)])
def recording(request, tmp_path):
    path = Path(__file__).with_name("cupti_h100.json")
    if request.param == "live":
        path = tmp_path / "live.json"
        subprocess.run([sys.executable, "-m", known.__name__, path], cwd=ROOT, check=True)
    if not path.exists():
        pytest.skip(f"record {path.name} on a GPU with python -m {known.__name__}")
    return json.loads(path.read_text())


def test_a_gpus_records_give_back_what_was_launched(recording):
    buffers = known.buffers_of(recording)
    launches = sorted(read_launches(buffers), key=lambda launch: launch[0])
    markers = read_markers(buffers)
    expected = [known.KERNEL_MARKER] * 2 + [known.TRANSFER_MARKER] * 4 + [None]
    assert [markers.get(correlation) for correlation, *_ in launches] == expected
    rows = [row for *_, row in launches]
    assert [(row["symbol"], row["copied_bytes"]) for row in rows[2:6]] == [
        ("memset", known.MEMSET_BYTES),
        ("memcpy HTOD", known.TO_DEVICE_BYTES),
        ("memcpy DTOD", known.ON_DEVICE_BYTES),
        ("memcpy DTOH", known.TO_HOST_BYTES),
    ]
    geometries = [*known.KERNELS, known.KERNELS[0]]
    for row, (grid, block, dynamic) in zip([*rows[:2], rows[6]], geometries, strict=True):
        assert (row["symbol"], row["grid"], row["block"]) == ("known_kernel", grid, block)
        assert row["shared_memory_bytes"] == known.STATIC_SHARED_BYTES + dynamic
        assert row["local_memory_bytes"] == 0
        # A thread is given no fewer than 16.
        assert row["registers_per_thread"] in (recording["registers"], 16)
    activities = read_activities(buffers)
    assert [one.end_ns - one.start_ns for one in activities] == [r["duration_ns"] for r in rows]
    assert [one.stream == activities[0].stream for one in activities] == [True] * 6 + [False]
    # The GPU's clock is only approximately the host's.
    began, ended = recording["span_ns"]
    assert all(began - 1e6 < one.start_ns < one.end_ns < ended + 1e6 for one in activities)
