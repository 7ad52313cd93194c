"""Stored profiles as a table of launches, in fibench's columns or labelled with their shapes."""

import math
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import pandas as pd

from fibench.analysis.load.columns import Row, moments
from fibench.analysis.load.filters import Filters, Names
from fibench.analysis.load.sources import Location, TraceSource, jsonl_files, warn_of
from fibench.catalog.state import DatasetState
from fibench.dataset import Dataset, Problem
from fibench.dataset.current import Version, last_versions, moment_of
from fibench.dataset.dataset import is_dataset
from fibench.dataset.reading import read_lines
from fibench.errors import FibenchError
from fibench.schema.profile import FOLDER, Counters, Launch, Profile

_ORIGIN = ("definition", "solution", "hardware", "uuid")
_COUNTS = (
    *("duration_ns", "blocks", "threads_per_block"),
    *(f"{extent}_{axis}" for extent in ("grid", "block") for axis in "xyz"),
    *("registers_per_thread", "shared_memory_bytes", "local_memory_bytes", "copied_bytes"),
)
_TYPES = {
    "launch": "int64",
    **dict.fromkeys(("name", "family"), "string"),
    **dict.fromkeys(_COUNTS, "Int64"),
    **{n: "Int64" if n.endswith(("_ns", "_bytes")) else "float64" for n in Counters.model_fields},
    **dict.fromkeys(("symbol", "op_type", "dtype", "definition_hash", "solution_hash"), "string"),
    "timestamp": "object",
}
_LABELS = ("M", "N", "K", "bs", "seq", "n_heads", "head_dim", "kv_heads", "numel")
_LABELLED_TYPES = {
    **dict.fromkeys(("source", "gpu", "model", "kernel_family", "kernel_name", "dtype"), "string"),
    "held_out": "bool",
    **dict.fromkeys(_LABELS, "Int64"),
    "op_type": "string",
    "gpu_time_duration_ms": "float64",
    **dict.fromkeys(("launch_block_size", "launch_grid_size", "dram_bytes_sum"), "Int64"),
    "launch_registers_per_thread": "Int64",
}
_UNCOUNTED = Counters()
_SHORT_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


def load_profiles(
    source: Location = ".",
    *,
    definition: Names = None,
    solution: Names = None,
    hardware: Names = None,
    latest: bool = False,
) -> pd.DataFrame:
    """A row for each launch that `fibench profile` stored in a dataset, or in one JSONL file.

    With `latest`, only the last profile of each solution on each workload and GPU model counts,
    and none from before the solution, definition or workload changed.
    """
    wanted = Filters.of(definition=definition, solution=solution, hardware=hardware)
    profiles, problems = read_profiles(source, wanted, latest=latest)
    warn_of(problems)
    return launch_table(profiles)


def read_profiles(
    source: Location, wanted: Filters, *, latest: bool
) -> tuple[list[Profile], list[Problem]]:
    root = source.root if isinstance(source, Dataset) else Path(source).expanduser()
    if not root.exists():
        raise FibenchError(f"there is no dataset or file at {root}")
    files = [root] if root.is_file() else jsonl_files(root / FOLDER)
    lines = [line for path in files for line in read_lines(Profile, path)]
    profiles = [line.record for line in lines if not isinstance(line, Problem)]
    profiles = [one for one in profiles if all(map(wanted.accepts, _ORIGIN, _origin(one)))]
    if latest:
        state = TraceSource(root).state if is_dataset(root) else DatasetState((), ())
        profiles = _current(profiles, state)
    return profiles, [line for line in lines if isinstance(line, Problem)]


def _current(profiles: list[Profile], state: DatasetState) -> list[Profile]:
    """The newest of each, if it is of the code and the workload that count."""
    kept = []
    for one in sorted(profiles, key=lambda one: moment_of(one.timestamp)):
        names = (one.definition, one.environment.hardware, one.solution)
        version = Version(*names, one.definition_hash, one.solution_hash, None)
        has_changed = state.has_definition_changed(version) or state.has_solution_changed(version)
        if not (has_changed or state.has_workload_changed(one.definition, one.workload, None)):
            kept.append((one, version))
    last = last_versions([version for _, version in kept])
    return list({_origin(one): one for one, version in kept if version in last}.values())


def launch_table(profiles: Collection[Profile]) -> pd.DataFrame:
    """An axis whose name is another column's, or is no plain word, gets `axes.` in front."""
    axes = {
        axis: axis if axis.isidentifier() and axis not in {*_TYPES, *_ORIGIN} else f"axes.{axis}"
        for one in profiles
        for axis in one.axes
    }
    types = dict.fromkeys(_ORIGIN, "string") | dict.fromkeys(axes.values(), "Int64") | _TYPES
    table = _table((row for one in profiles for row in _rows(one, axes)), types)
    return table.assign(timestamp=pd.DatetimeIndex(moments(table["timestamp"].tolist()), tz="UTC"))


def shape_labelled(profiles: Iterable[Profile], held_out: Collection[str] = ()) -> pd.DataFrame:
    """A row for each kernel, with the GEMM or attention shape of the call that launched it."""
    rows = []
    for one in profiles:
        shared = _labels(one) | {
            "gpu": one.environment.hardware,
            "model": one.definition,
            "dtype": _SHORT_DTYPES.get(one.dtype or "", one.dtype),
            "held_out": one.definition in held_out,
            "op_type": one.op_type,
        }
        rows += [shared | _measured(one, launch) for launch in one.launches if launch.grid]
    return _table(rows, _LABELLED_TYPES)


def _origin(one: Profile) -> tuple[str, str, str, str]:
    return one.definition, one.solution, one.environment.hardware, one.workload.uuid


def _table(rows: Iterable[Row], types: dict[str, str]) -> pd.DataFrame:
    listed = list(rows)
    return pd.DataFrame(
        {n: pd.Series([row.get(n) for row in listed], dtype=kind) for n, kind in types.items()}
    )


def _rows(one: Profile, axis_columns: dict[str, str]) -> Iterator[Row]:
    shared = vars(one) | dict(zip(_ORIGIN, _origin(one), strict=True))
    shared = {name: value for name, value in shared.items() if name in (*_ORIGIN, *_TYPES)}
    shared |= {axis_columns[axis]: size for axis, size in one.axes.items()}
    for number, launch in enumerate(one.launches):
        row = vars(launch) | shared | vars(launch.counters or _UNCOUNTED) | {"launch": number}
        if launch.grid and launch.block:
            row["blocks"], row["threads_per_block"] = map(math.prod, (launch.grid, launch.block))
            row["grid_x"], row["grid_y"], row["grid_z"] = launch.grid
            row["block_x"], row["block_y"], row["block_z"] = launch.block
        yield row


def _labels(one: Profile) -> Row:
    axes = one.axes
    if one.op_type == "gemm" and {"M", "N", "K"} <= axes.keys():
        return {name: axes[name] for name in "MNK"}
    if "num_qo_heads" not in axes or "len_indptr" not in axes:
        return {"numel": one.output_elements}
    sequences = axes["len_indptr"] - 1
    keys = axes.get("total_kv", axes.get("num_kv_indices", 0) * axes.get("page_size", 1))
    return {
        "bs": sequences,
        "seq": round(keys / sequences) if sequences > 0 else None,
        "n_heads": axes["num_qo_heads"],
        "head_dim": axes.get("head_dim"),
        "kv_heads": axes.get("num_kv_heads"),
    }


def _measured(one: Profile, launch: Launch) -> Row:
    counters = launch.counters or _UNCOUNTED
    return {
        "source": f"{'ncu' if counters.ncu_duration_ns else 'cupti'}:{one.solution}",
        "kernel_family": launch.family,
        "kernel_name": launch.name,
        "gpu_time_duration_ms": (counters.ncu_duration_ns or launch.duration_ns) / 1e6,
        "launch_block_size": math.prod(launch.block or ()),
        "launch_grid_size": math.prod(launch.grid or ()),
        "dram_bytes_sum": counters.dram_bytes,
        "launch_registers_per_thread": launch.registers_per_thread,
    }
