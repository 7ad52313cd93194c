"""Nsight Compute: how it is started, and how its table is read."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Sequence

from fibench.errors import FibenchError
from fibench.profiling.launches import Row, identities
from fibench.profiling.messages import MARKER
from fibench.profiling.session import REPORT, require_tool
from fibench.schema.profile import Counters, Launch

RANGE = "fibench"
"""The NVTX range outside which nothing is counted."""
METRICS = {
    "ncu_duration_ns": "gpu__time_duration.sum",
    "dram_bytes": "dram__bytes.sum",
    "dram_utilisation": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "l2_utilisation": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "sm_utilisation": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "tensor_utilisation": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
}
VARIABLES = {"LC_ALL": "C.UTF-8", "NV_COMPUTE_PROFILER_DISABLE_STOCK_FILE_DEPLOYMENT": "1"}
TABLE_OPTIONS = ("--csv", "--page=raw", "--print-units=base", "--print-kernel-base=mangled")
_NO_PERMISSION = (
    "the driver keeps its counters for administrators: run as root with CAP_PERFMON, "
    "or load it with NVreg_RestrictProfilingToAdminUsers=0"
)


def command() -> list[str]:
    return [
        require_tool("ncu"),
        "--config-file=off",
        # By default it would lock the clocks and the tensor cores' boost.
        *("--clock-control=none", "--pipeline-boost-state=dynamic"),
        *("--nvtx", f"--nvtx-include={RANGE}/", "--target-processes=all"),
        f"--metrics={','.join(METRICS.values())}",
        *TABLE_OPTIONS,
        f"--log-file={REPORT}",
    ]


def read_table(report: str, log: str = "") -> dict[int | None, list[Row]]:
    """Each kernel's symbol, geometry and counters, by the workload that its marker names."""
    table = list(csv.DictReader(line for line in report.splitlines() if line.startswith('"')))
    if not table and (errors := "\n".join(re.findall("==ERROR==.*", f"{log}\n{report}")[:5])):
        cause = _NO_PERMISSION if "ERR_NVGPUCTRPERM" in errors else errors
        raise FibenchError(f"Nsight Compute failed: {cause}")
    found = defaultdict(list)
    try:
        for row in table[1:]:
            ranges = " ".join(text for title, text in row.items() if "Push/Pop" in title)
            marker = re.search(rf"{MARKER}(\d+)", ranges)
            values = {n: _value(n, row[m], table[0][m]) for n, m in METRICS.items() if m in row}
            known = {name: value for name, value in values.items() if value is not None}
            found[int(marker[1]) if marker else None].append(
                {
                    "symbol": row["Kernel Name"],
                    "grid": _extent(row["Grid Size"]),
                    "block": _extent(row["Block Size"]),
                    "counters": Counters.model_validate(known),
                }
            )
    except (KeyError, TypeError, ValueError) as error:
        raise FibenchError(f"Nsight Compute's table cannot be read: {error!r}") from None
    return found


def with_counters(launches: Sequence[Launch], counted: Sequence[Row]) -> list[Launch]:
    """Adds the counters to one workload's launches, if both runs launched the kernel alike."""
    by_identity = dict(zip(identities(counted), counted, strict=True))
    return [
        launch.model_copy(update={"counters": by_identity[identity]["counters"]})
        if identity in by_identity
        else launch
        for identity, launch in zip(identities(map(vars, launches)), launches, strict=True)
    ]


def _value(name: str, text: str, unit: str) -> float | None:
    units = {"ncu_duration_ns": ("ns", "nsecond"), "dram_bytes": ("byte",)}.get(name, ("%",))
    if text in ("", "n/a") or not math.isfinite(number := float(text.replace(",", ""))):
        return None
    if unit not in units:
        raise ValueError(f"{METRICS[name]} is in {unit}, not {units[0]}")
    return round(number / 100, 4) if unit == "%" else round(number)


def _extent(text: str) -> tuple[int, ...]:
    x, y, z = (int(size.replace(",", "")) for size in text.strip("()").split(", "))
    return x, y, z
