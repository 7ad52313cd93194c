"""Results on forward and backward passes, in the columns of two kinds of published table."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from fibench.analysis.export.tables import is_among
from fibench.analysis.export.versions import unversioned
from fibench.analysis.load.columns import Mask, Row, axis_values, records
from fibench.analysis.load.grouping import oldest_first
from fibench.analysis.passes import has_backward, map_settings
from fibench.analysis.times import require_ranked
from fibench.dataset.current import tolerance_of
from fibench.errors import FibenchError
from fibench.schema import Definition
from fibench.schema.definition import dtype_of

_KERNEL_TIMES = ("kernel_gpu_ms", "kernel_ms")
_MIB = 1 << 20
_POPCORN_SCHEMA = 3
_POPCORN_LIMITS = {"out_of_memory": "oom", "unsupported": "skip", "timeout": "timeout"}
_POPCORN_STATUSES = {"PASSED": "pass", "RUNTIME_ERROR": "crash", "COMPILE_ERROR": "crash"}


class _Result(NamedTuple):
    definition: Definition
    row: Row
    """Its columns, with None for any that it lacks."""
    dims: dict[str, int]
    """The variable and the constant axes."""
    has_backward: bool
    has_truth: bool

    @property
    def impl(self) -> str:
        name = unversioned(self.row["solution"], self.row["solution_hash"])
        return name.removesuffix(f"_{self.definition.name}")

    @property
    def cell(self) -> tuple[str | None, ...]:
        name = unversioned(self.row["solution"], self.row["solution_hash"])
        return name, *(self.row[key] for key in ("definition", "author", "uuid", "hardware"))

    def forward(self, column: str | None) -> Any:
        """A figure of the forward pass, whether or not the backward pass failed."""
        return self.row[f"{'' if self.row['status'] == 'PASSED' else 'forward_'}{column}"]

    def training(self, column: str | None) -> Any:
        """A figure of the forward pass, with autograd on if that was measured."""
        own = self.forward(f"autograd_{column}")
        return self.forward(column) if own is None else own

    def backward(self, column: str | None) -> Any:
        prefix = "" if str(column).startswith("reference_backward") else "backward_"
        return self.row[f"{prefix}{column}"]

    def time(self, chosen: str | None) -> str | None:
        return chosen or next(filter(self.training, _KERNEL_TIMES), None)


def attention_passes(
    traces: pd.DataFrame,
    definitions: Mapping[str, Definition],
    time: str | None = None,
    *,
    solutions: Collection[str] | None = None,
) -> pd.DataFrame:
    """A row for each solution on each case that has a `head_dim` and a `seq_len`."""
    _require_kernel_time(time)
    results = _results(traces, definitions, solutions)
    fitting = (result for result in results if {"head_dim", "seq_len"} <= result.dims.keys())
    chosen = _fullest(fitting, lambda result: result.cell, lambda result: result.has_backward)
    if not chosen:
        raise FibenchError("there are no such results with a head_dim and a seq_len")
    table = pd.DataFrame(_passes(result, time) for result in chosen).assign(impl=_impls(chosen))
    figures = (name for name in table.columns if name.endswith(("_ms", "_mib")))
    order = ["hardware", "dtype", "d", "seq_len", "other_axes", "impl"]
    return table.astype(dict.fromkeys(figures, float)).sort_values(order, ignore_index=True)


def error_budgets(
    traces: pd.DataFrame,
    definitions: Mapping[str, Definition],
    time: str | None = None,
    *,
    solutions: Collection[str] | None = None,
) -> pd.DataFrame:
    """A row for each solution on each case, with and without its backward pass."""
    _require_kernel_time(time)
    results = _results(traces, definitions, solutions)
    chosen = _fullest(results, lambda r: (r.cell, r.has_backward), lambda r: r.has_truth)
    if not chosen:
        raise FibenchError("there are no such results; see `fibench sweep`")
    chosen.sort(key=lambda result: result.has_backward)
    table = pd.DataFrame(_budgets(result, time) for result in chosen)
    return table.assign(impl=_impls(chosen)).astype({"reps": "Int64"})


def has_truth(traces: pd.DataFrame) -> Mask:
    """Whether each was judged against the reference in float64."""
    return map_settings(traces, lambda settings: "truth" in dict(tolerance_of(settings)))


def _fullest(
    results: Iterable[_Result],
    row_of: Callable[[_Result], Hashable],
    tells_more: Callable[[_Result], bool],
) -> list[_Result]:
    """The last result for each row. A pass does not replace an earlier result with more data."""
    rows: dict[Hashable, _Result] = {}
    for result in results:
        earlier = rows.setdefault(row_of(result), result)
        if tells_more(result) or not tells_more(earlier) or result.row["status"] != "PASSED":
            rows[row_of(result)] = result
    return list(rows.values())


def _impls(results: list[_Result]) -> list[str]:
    """The `impl` column. Where two authors use one name, the author is put in front."""
    owned = {(result.definition.name, result.impl, result.row["author"]) for result in results}
    authors = Counter((definition, impl) for definition, impl, _ in owned)
    shared = {impl for (_, impl), count in authors.items() if count > 1}
    return [f"{r.row['author']}/{r.impl}" if r.impl in shared else r.impl for r in results]


def _require_kernel_time(time: str | None) -> None:
    require_ranked(time)
    if time not in (None, *_KERNEL_TIMES):
        raise FibenchError(f"{time} does not time a backward pass alone; use kernel_ms")


def _results(
    traces: pd.DataFrame, definitions: Mapping[str, Definition], solutions: Collection[str] | None
) -> Iterator[_Result]:
    """The rows of the chosen solutions, oldest first."""
    names = [name for name in traces["solution"].unique() if is_among(name, solutions)]
    traces = traces[traces["solution"].isin(names) & traces["definition"].isin(list(definitions))]
    traces = traces.take(oldest_first(traces))
    facts = (axis_values(traces), has_backward(traces).tolist(), has_truth(traces).tolist())
    for row, axes, *flags in zip(records(traces), *facts, strict=True):
        definition = definitions[row["definition"]]
        dims = dict(sorted((definition.const_axes | axes).items()))
        yield _Result(definition, defaultdict(lambda: None, row), dims, *flags)


def _passes(result: _Result, chosen: str | None) -> Row:
    time = result.time(chosen)
    variable = (axis for axis in result.definition.var_axes if axis in result.dims)
    return {
        "dtype": dtype_of(result.definition),
        "d": result.dims["head_dim"],
        "seq_len": result.dims["seq_len"],
        "impl": result.impl,
        "fwd_ms": result.training(time),
        "bwd_ms": result.backward(time),
        "e2e_ms": result.backward("latency_ms"),
        "fwd_peak_mib": _in_mib(result.training("peak_memory_bytes")),
        "e2e_peak_mib": _in_mib(result.backward("peak_memory_bytes")),
        "status": result.row["status"],
        "reason": result.row["reason"],
        "other_axes": " ".join(f"{a}={result.dims[a]}" for a in variable if a != "seq_len"),
        **_origin(result, time),
    }


def _budgets(result: _Result, chosen: str | None) -> Row:
    definition, status, time = result.definition, result.row["status"], result.time(chosen)
    dtype, libraries = dtype_of(definition), result.row["libs"] or {}
    inputs, extra = result.row["inputs"] or {}, result.row["extra"] or {}
    scalars = {n: s["value"] for n, s in sorted(inputs.items()) if s["type"] == "scalar"}
    optional_tensors = (n for n, s in definition.inputs.items() if s.optional and s.shape)
    present = sorted(name for name in optional_tensors if name in inputs)
    identity = [list(result.dims.items()), [], f"torch.{dtype}", list(scalars.items()), present]
    config = {"args": scalars, "batch": [], "dims": result.dims, "dtype": dtype, "present": present}
    errors = extra.get("errors") or {}
    results = {f"out{index}": name for index, name in enumerate(definition.results)}
    gradients = {name: f"grad_{name}" for name in sorted(definition.inputs)}
    trials = extra.get("input_scales")
    bench = _bench(result, time)
    return {
        "schema": _POPCORN_SCHEMA,
        "op": definition.op_type,
        "impl": result.impl,
        "case": ",".join([*_spelt(result.dims), "batch=()", str(dtype), *_spelt(scalars)]),
        "case_id": hashlib.sha1(json.dumps(identity).encode()).hexdigest()[:12],
        "device": result.row["hardware"],
        "torch": libraries.get("torch"),
        "backend_version": libraries.get(result.impl) or libraries.get(f"{result.impl}-core"),
        "ts": (moment := result.row["timestamp"]) and moment.isoformat(),
        "ref_hash": (result.row["definition_hash"] or "")[:12] or None,
        "impl_hash": (result.row["solution_hash"] or "")[:12] or None,
        "status": _POPCORN_LIMITS.get("timeout" if status == "TIMEOUT" else result.row["reason"])
        or _POPCORN_STATUSES.get(status, "fail"),
        "reason": result.row["message"],
        "grad": result.has_backward,
        "benchmarked": bool(bench),
        "bench_error": None,
        "reps": (trials and len(trials)) if status == "PASSED" else 0,
        "config": json.dumps(config),
        "fwd": _json({key: errors.get(name) for key, name in results.items()}),
        "bwd": _json({key: errors.get(name) for key, name in gradients.items()}),
        "bench": bench,
        **_origin(result, time),
    }


def _bench(result: _Result, time: str | None) -> str | None:
    cells = {}
    for name, of_pass, field, memory in (
        ("fwd", result.training, time, "peak_memory_bytes"),
        ("bwd", result.backward, time, "peak_memory_bytes"),
        ("ref_fwd", result.forward, "reference_latency_ms", "reference_peak_memory_bytes"),
        ("ref_bwd", result.backward, "reference_backward_ms", "reference_peak_memory_bytes"),
    ):
        for suffix, quantile in (("ms", "median"), ("q20_ms", "q20"), ("q80_ms", "q80")):
            cells[f"{name}_{suffix}"] = of_pass(f"{field}_{quantile}")
        cells[f"{name}_mem_mb"] = _in_mib(of_pass(memory))
    return _json(cells)


def _origin(result: _Result, time: str | None) -> Row:
    return {
        "definition": result.definition.name,
        "solution": result.row["solution"],
        "workload": result.row["uuid"],
        "hardware": result.row["hardware"],
        "time": time,
        "clock": result.training(f"{time}_clock"),
    }


def _in_mib(count: float | None) -> float | None:
    return None if count is None else round(count / _MIB, 3)


def _spelt(values: Mapping[str, object]) -> list[str]:
    return [f"{name}={value}" for name, value in values.items()]


def _json(cells: Row) -> str | None:
    measured = {name: value for name, value in cells.items() if value is not None}
    return json.dumps(measured, sort_keys=True) if measured else None
