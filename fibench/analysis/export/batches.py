"""Splits a fused call's time between its prefills and its decodes, by their times alone."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from fibench.analysis.current import last_of_pass
from fibench.analysis.export.tables import is_among
from fibench.analysis.load.columns import SWEEP_LABELS, optional, records
from fibench.analysis.times import require_ranked, timed
from fibench.errors import FibenchError
from fibench.schema.batch_spec import BatchSpec

_REPRESENTATION = "one_fused_call_split_by_its_pure_prefill_and_decode_times"


class Timing(NamedTuple):
    """One result on a batch's workload. A failure has no times."""

    model: str
    tp: int
    spec: BatchSpec
    operation: str
    hardware: str
    solution: str
    solution_hash: str
    time: str | None
    clock: str | None
    ms: float | None
    median_ms: float | None

    def partner(self, spec: BatchSpec) -> tuple[object, ...]:
        """The key of the result on another batch that may be compared with this one."""
        return (self.model, self.tp, spec, self.hardware, self.time, self.clock)


@dataclass(frozen=True)
class Projection:
    fused: Timing
    prefill_ms: float | None
    decode_ms: float | None
    append: Timing | None
    """The batch's fastest append to the KV cache, by any solution."""

    @property
    def ratio(self) -> float | None:
        """The fused time over the sum of its parts' times. Far from 1, the split means little."""
        parts = [
            ms
            for part, ms in (
                (self.fused.spec.prefill, self.prefill_ms),
                (self.fused.spec.decode, self.decode_ms),
            )
            if part.segments
        ]
        if self.fused.ms is None or None in parts:
            return None
        return self.fused.ms / sum(filter(None, parts))

    @property
    def projected_prefill_ms(self) -> float | None:
        return self._projected(self.prefill_ms)

    @property
    def projected_decode_ms(self) -> float | None:
        return self._projected(self.decode_ms)

    def to_dict(self) -> dict[str, Any]:
        """First the columns of a mixed-batch profile for Frontier, then what that leaves out."""
        fused, prefill, decode = self.fused, self.fused.spec.prefill, self.fused.spec.decode
        shares = (self.projected_prefill_ms, self.projected_decode_ms)
        return {
            "num_tensor_parallel_workers": fused.tp,
            "batch_spec": str(fused.spec),
            "num_prefill_seqs": prefill.sequences,
            "num_decode_seqs": decode.sequences,
            "total_prefill_tokens": prefill.queries,
            "total_decode_tokens": decode.queries,
            "decode_avg_kv_cache_size": decode.keys / decode.sequences if decode.segments else None,
            "attention_core_mean_ms": fused.ms,
            "attention_core_mean_as_median_ms": fused.median_ms,
            "kv_cache_update_median_ms": self.append and self.append.median_ms,
            "pure_prefill_reference_mean_ms": self.prefill_ms,
            "pure_decode_reference_mean_ms": self.decode_ms,
            "projected_prefill_mean_ms": self.projected_prefill_ms,
            "projected_decode_mean_ms": self.projected_decode_ms,
            "projection_sum_error_ms": self.ratio and sum(filter(None, shares)) - (fused.ms or 0),
            "representation": _REPRESENTATION,
            "fused_to_parts_ratio": self.ratio,
            "model": fused.model,
            "solution": fused.solution,
            "kv_cache_update_solution": self.append and self.append.solution,
            "hardware": fused.hardware,
            "time": fused.time,
            "clock": fused.clock,
        }

    def _projected(self, pure_ms: float | None) -> float | None:
        return None if pure_ms is None or self.ratio is None else pure_ms * self.ratio


def projections(traces: pd.DataFrame, time: str | None = None) -> list[Projection]:
    """Splits the time of each batch in these results. On a CPU, `time` defaults to `kernel_ms`."""
    require_ranked(time)
    if SWEEP_LABELS not in traces:
        return []
    current = last_of_pass(traces[traces[SWEEP_LABELS].notna()], "forward")
    is_cold = current["kernel_gpu_ms"].notna()
    return _project(
        timing
        for name, rows in (("kernel_gpu_ms", current[is_cold]), ("kernel_ms", current[~is_cold]))
        for timing in _timings(rows, time or name)
    )


def mixed_batches(
    traces: pd.DataFrame,
    time: str | None = None,
    *,
    models: Collection[str] | None = None,
    solutions: Collection[str] | None = None,
) -> pd.DataFrame:
    """A row for each solution on each batch and tensor-parallel size.

    A row draws on several definitions and solutions, so rows are filtered here and not as traces:
    by the undivided model's definition, and by a solution's name or its first words, such as `fa3`.
    """
    table = pd.DataFrame(
        row.to_dict()
        for row in projections(traces, time)
        if (not models or row.fused.model in models) and is_among(row.fused.solution, solutions)
    )
    if table.empty:
        filters = " under these filters" if models or solutions else ""
        raise FibenchError(f"there are no results on batch specs{filters}; see `fibench sweep`")
    figures = (name for name in table.columns if name.endswith(("_ms", "_size", "_ratio")))
    return table.astype(dict.fromkeys(figures, float))


def _timings(traces: pd.DataFrame, time: str) -> Iterator[Timing]:
    extras = {name: optional(traces, name) for name in ("solution_hash", f"{time}_median")}
    for row in records(timed(traces, time).assign(**extras)):
        match row[SWEEP_LABELS]:
            case {
                "model": str(model),
                "tp": int(tp),
                "batch_spec": str(spec),
                "operation": str(op),
            }:
                # The key is free for other tools to use, in ways of their own.
                with suppress(FibenchError):
                    yield Timing(
                        *(model, tp, BatchSpec.parse(spec), op),
                        *(row["hardware"], row["solution"], row["solution_hash"]),
                        *(row["time"], row["clock"], row["ms"], row[f"{time}_median"]),
                    )


def _project(timings: Iterable[Timing]) -> list[Projection]:
    """A row for each solution on each batch, but for those measured only as a part of another."""
    attention: dict[tuple[object, ...], Timing] = {}
    appends: dict[tuple[object, ...], list[Timing]] = {}
    asked_for = set()
    for timing in timings:
        if timing.operation == "attention":
            attention[timing.solution, timing.solution_hash, *timing.partner(timing.spec)] = timing
        else:
            asked_for.add((timing.model, timing.tp, timing.spec))
            if timing.ms:
                appends.setdefault(timing.partner(timing.spec), []).append(timing)

    def alone(fused: Timing, part: BatchSpec) -> float | None:
        found = attention.get((fused.solution, fused.solution_hash, *fused.partner(part)))
        return found.ms if found else None

    rows = [
        Projection(
            fused,
            alone(fused, fused.spec.prefill),
            alone(fused, fused.spec.decode),
            min(appends.get(fused.partner(fused.spec), ()), key=lambda t: t.ms or 0, default=None),
        )
        for fused in attention.values()
        if (fused.spec.prefill.segments and fused.spec.decode.segments)
        or (fused.model, fused.tp, fused.spec) in asked_for
    ]
    return sorted(rows, key=lambda row: _place(row.fused))


def _place(fused: Timing) -> tuple[str, str, int, int, int, str, str]:
    sizes = (fused.spec.keys, fused.spec.queries, str(fused.spec))
    return (fused.hardware, fused.model, fused.tp, *sizes, fused.solution)
