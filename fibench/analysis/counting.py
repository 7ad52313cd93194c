"""The rule of `dataset.current` on a DataFrame.

Rows are grouped with NumPy, and the rule's own functions see each distinct case once.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fibench.analysis.by_pass import Pass, Rows, as_pass, fails_only_backward, has_backward
from fibench.analysis.columns import (
    FIELDS,
    Positions,
    axes_of,
    axis_values,
    codes_of,
    optional,
)
from fibench.catalog.state import DatasetState
from fibench.dataset import current
from fibench.dataset.current import Cause, Result, Version
from fibench.errors import FibenchError
from fibench.failures import BROKEN_RULES, WRONG_OUTPUTS
from fibench.schema import Workload
from fibench.schema.workload import SWEEP_KEY

SOLUTION = ["definition", "hardware", "solution"]
PAIR = [*SOLUTION, "uuid"]
SWEEP_LABELS = f"workload.{SWEEP_KEY}"
RULE_COLUMNS = (
    *(*PAIR, "status", "reason", "timestamp", "inputs", "libs", "fibench", "settings", "imports"),
    *("definition_hash", "solution_hash", "workload_hash"),
)
"""All that the rule reads, besides the axes and the times."""
_REMEDIES = {
    Cause.CODE_CHANGED: " `fibench eval` measures the current code.",
    Cause.LOOSER: " Add --allow-loose, or allow_loose=True in Python, to count them.",
}


class Tally(NamedTuple):
    counted: pd.DataFrame
    left_out: Counter[Cause]
    offences: dict[tuple[str, ...], str]
    """The rule that a solution broke, by its definition, hardware and name."""

    @property
    def notes(self) -> list[str]:
        notes = [
            f"Left out: {count:,} of the traces, {cause}.{_REMEDIES.get(cause, '')}"
            for cause in Cause
            if (count := self.left_out[cause])
        ]
        return notes + [
            f"{name} broke a rule ({reason}) on {hardware}, so none of its passes there count."
            for (_, hardware, name), reason in sorted(self.offences.items())
        ]


def latest(
    traces: pd.DataFrame, pass_: Pass | None = None, *, allow_loose: bool = False
) -> pd.DataFrame:
    """The result that counts for each solution on each workload and hardware.

    A run with a backward pass and one without do not replace each other. With `pass_`, there is
    one row for each, which has the status and the figures of that pass. With `allow_loose`, a
    pass under a looser tolerance than the definition's counts too.
    """
    if pass_ not in (None, "forward", "backward"):
        raise FibenchError(f"there is no pass {pass_!r}; use 'forward' or 'backward'")
    counted = tally(traces, allow_loose=allow_loose).counted
    return last_of_pass(counted, pass_) if pass_ else counted


def last_of_pass(counted: pd.DataFrame, pass_: Pass) -> pd.DataFrame:
    traces = as_pass(counted, pass_)
    return traces.take(np.sort(_newest(traces, _groups(traces, PAIR))))


def oldest_first(traces: pd.DataFrame) -> Positions:
    """Row numbers. Lines keep their order at equal times."""
    return np.argsort(_moments(traces), kind="stable")


def flag(traces: pd.DataFrame, name: str) -> Rows:
    """A column that `mark` adds. It is false in a frame that was made without a dataset."""
    return traces[name].eq(True).to_numpy(bool) if name in traces else np.zeros(len(traces), bool)


def mark(traces: pd.DataFrame, state: DatasetState) -> None:
    """Adds the columns that say how each trace differs from what the dataset holds now."""
    groups, versions = versions_of(traces)
    definition = np.array(list(map(state.has_definition_changed, versions)), bool)[groups]
    solution = np.array(list(map(state.has_solution_changed, versions)), bool)[groups]

    keys = ["definition", "uuid", "workload_hash", "inputs", *axes_of(traces)]
    groups = _groups(traces, keys, is_labelled := _has(traces, SWEEP_LABELS))
    rows = _newest(traces, groups)
    cells = zip(_cells(traces, keys[:4], rows), axis_values(traces.take(rows)), strict=True)
    answers = []
    for (name, uuid, digest, inputs), axes in cells:
        measured = Workload(uuid=uuid, axes=axes, inputs=inputs or {})
        answers += [state.has_workload_changed(name, measured, digest), state.is_swept(name, uuid)]
    workload, is_swept = np.array(answers, bool).reshape(-1, 2)[groups].T

    groups = _groups(traces, keys := ["definition", "settings"])
    cases = _cells(traces, keys, _newest(traces, groups))
    strictness = [state.strictness(name, settings or {}) for name, settings in cases]
    looser, stricter = np.array(strictness, bool).reshape(-1, 2)[groups].T

    traces["stale"] = definition | solution | workload
    traces["definition_changed"], traces["solution_changed"] = definition, solution
    traces["workload_changed"], traces["swept"] = workload, is_swept | is_labelled
    traces["looser_tolerance"], traces["stricter_tolerance"] = looser, stricter


def versions_of(traces: pd.DataFrame) -> tuple[Positions, list[Version]]:
    """Each row's index in the list of distinct versions, which is in order of their last use."""
    groups = _groups(traces, Version._fields)
    rows = _newest(traces, groups)
    order = np.lexsort((rows, _moments(traces)[rows]))
    cells = _cells(traces, Version._fields, rows[order])
    versions = [Version._make([*names, current.imports_of(imports)]) for *names, imports in cells]
    return np.argsort(order)[groups], versions


def tally(traces: pd.DataFrame, *, allow_loose: bool = False, apart: Rows | bool = False) -> Tally:
    """The whole rule. The rows in `apart` and the others do not replace each other."""
    has_code, has_workload = _has_current_code(traces), _has_current_workload(traces)
    kinds = 2 * has_backward(traces) + apart
    pairs = _groups(traces, PAIR)
    is_contested = has_code & _is_contested(traces, pairs)
    is_plain = has_code & has_workload & ~is_contested
    counted = _newest(traces, pd.factorize(4 * pairs + kinds)[0], is_plain)

    rows, repeats, results = _results(traces, is_contested, kinds, has_workload)
    left_out = Counter({Cause.CODE_CHANGED: int((~has_code).sum())})
    left_out[Cause.WORKLOAD_CHANGED] = int((has_code & ~has_workload).sum())
    for result, count in zip(results, repeats.tolist(), strict=True):
        if result.has_current_workload and (cause := result.left_out_for(allow_loose=allow_loose)):
            left_out[cause] += count
    decided = current.decide(results, allow_loose=allow_loose)
    causes = {rows[index]: results[cause] for index, cause in decided.items() if cause is not None}
    counted = np.sort(np.concatenate([counted[counted >= 0], rows[list(decided)]]))
    offences: dict[Any, str] = {r.solution: str(r.reason) for r in causes.values() if r.breaks_rule}
    frame = traces.take(counted)
    return Tally(
        _cancelled(frame, [*map(causes.get, counted)]) if causes else frame, +left_out, offences
    )


def _has_current_code(traces: pd.DataFrame) -> Rows:
    is_stale = flag(traces, "definition_changed") | flag(traces, "solution_changed")
    is_stale |= flag(traces, "stale") & ~flag(traces, "workload_changed")
    groups, versions = versions_of(traces)
    last = current.last_versions([versions[i] for i in np.unique(groups[~is_stale])])
    return np.asarray(~is_stale & np.array([v in last for v in versions], bool)[groups])


def _has_current_workload(traces: pd.DataFrame) -> Rows:
    is_filed, is_hashed = ~flag(traces, "workload_changed"), _has(traces, "workload_hash")
    if not is_hashed.any():
        return is_filed
    groups, hashes = _groups(traces, ["definition", "uuid"]), codes_of(traces["workload_hash"])
    last = hashes[_newest(traces, groups, is_filed & is_hashed)]
    return np.asarray(is_filed & (~is_hashed | (hashes == last[groups])))


def _is_contested(traces: pd.DataFrame, pairs: Positions) -> Rows:
    """The rows of each pair for which more than the newest result may matter."""
    is_wrong = traces["status"].isin(WRONG_OUTPUTS).to_numpy() & _has(traces, "fibench")
    is_unusual = is_wrong | flag(traces, "looser_tolerance") | flag(traces, "stricter_tolerance")
    found = np.isin(pairs, pairs[is_unusual])
    if (breaks_rule := optional(traces, "reason").isin(BROKEN_RULES).to_numpy()).any():
        solutions = _groups(traces, SOLUTION)
        found |= np.isin(solutions, solutions[breaks_rule])
    return found


def _results(
    traces: pd.DataFrame, among: Rows, kinds: Positions, has_workload: Rows
) -> tuple[Positions, Positions, list[Result]]:
    """The newest of each set of alike rows, oldest first, with how many rows it stands for."""
    names = [*PAIR, "status", "reason", "fibench", "settings", "libs"]
    chosen = np.flatnonzero(among)
    own = traces[[name for name in (*names, "timestamp") if name in traces]].take(chosen)
    looser, stricter = (flag(traces, f"{name}_tolerance") for name in ("looser", "stricter"))
    facts = [
        c[chosen] for c in (kinds, fails_only_backward(traces), looser, stricter, has_workload)
    ]
    groups = _groups(own, names, *facts)
    rows = _newest(own, groups)
    rows = rows[np.lexsort((rows, _moments(own)[rows]))]
    results = []
    for cells, kind, only_backward, *flags in zip(
        _cells(own, names, rows), *(column[rows].tolist() for column in facts), strict=True
    ):
        uuid, status, reason, fibench, settings, libs = cells[3:]
        checks = current.checks_of(fibench, settings or {}, libs or {})
        outcome = (status, reason, only_backward, checks, current.tolerance_of(settings or {}))
        results.append(Result(cells[:3], uuid, kind, *outcome, *flags))
    return chosen[rows], np.bincount(groups)[groups[rows]], results


def _cancelled(traces: pd.DataFrame, causes: Sequence[Result | None]) -> pd.DataFrame:
    """Each row that has a cause loses its times, and takes that failure's status and reason."""
    rows = np.array([cause is not None for cause in causes])
    cells = {name: traces[name] for name in traces.columns}
    for name in cells.keys() & FIELDS.keys():
        if FIELDS[name].keys[:2] in (("evaluation", "performance"), ("evaluation", "forward")):
            cells[name] = cells[name].mask(rows)
    texts: dict[str, Callable[[Result], str | None]] = {
        "status": lambda cause: cause.status,
        "reason": lambda cause: cause.reason,
        "message": lambda cause: f"it passed here, but its failure on {cause.workload} stands",
    }
    for name, text_of in texts.items():
        values = optional(traces, name).to_numpy(object, copy=True)
        values[rows] = [text_of(cause) for cause in causes if cause]
        cells[name] = pd.Series(values, traces.index, object if name == "message" else "category")
    return pd.DataFrame(cells)


def _has(traces: pd.DataFrame, name: str) -> Rows:
    return traces[name].notna().to_numpy() if name in traces else np.zeros(len(traces), bool)


def _cells(traces: pd.DataFrame, names: Sequence[str], rows: Positions) -> Iterator[Any]:
    taken = (optional(traces, name).take(rows).astype(object) for name in names)
    columns = [column.where(column.notna(), None).tolist() for column in taken]
    return zip(*columns, strict=True)


def _groups(traces: pd.DataFrame, names: Sequence[str], *more: Rows | Positions) -> Positions:
    """A number for each row, from 0 up, which rows share if they agree in all these columns."""
    numbers, size = np.zeros(len(traces), np.int64), 1
    for codes in (*(codes_of(traces[name]) for name in names if name in traces), *more):
        count = int(codes.max(initial=0)) + 1
        if size * count >= 2**63:
            numbers, size = pd.factorize(numbers)[0], len(traces)
        numbers, size = numbers * count + codes, size * count
    return pd.factorize(numbers)[0]


def _newest(traces: pd.DataFrame, groups: Positions, among: Rows | bool = True) -> Positions:
    """The newest row of each group, or -1 if none is `among` those that may be chosen."""
    rows = np.flatnonzero(np.broadcast_to(among, len(groups)))
    moments, size = _moments(traces)[rows], groups.max(initial=-1) + 1
    last, found = np.full(size, np.iinfo(np.int64).min), np.full(size, -1)
    np.maximum.at(last, groups[rows], moments)
    rows = rows[moments == last[groups[rows]]]
    np.maximum.at(found, groups[rows], rows)
    return found


def _moments(traces: pd.DataFrame) -> Positions:
    """As integers, of which an unreadable time is the lowest."""
    return np.asarray(traces["timestamp"].dt.tz_localize(None)).view(np.int64)
