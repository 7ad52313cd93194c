"""The rule of `dataset.current` on a DataFrame.

Rows are grouped with NumPy, and the rule's own functions see each distinct case once.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fibench.analysis.load import columns
from fibench.analysis.load.columns import FIELDS, Mask, Positions, flag, has, optional
from fibench.analysis.load.grouping import cells, groups_of, newest, oldest_first, one_of_each
from fibench.analysis.passes import Pass, as_pass, fails_only_backward, has_backward, with_values
from fibench.catalog.state import DatasetState
from fibench.dataset import current
from fibench.dataset.current import Cause, Result, Version
from fibench.errors import FibenchError
from fibench.failures import BROKEN_RULES, WRONG_OUTPUTS
from fibench.schema import Workload

SOLUTION = ["definition", "hardware", "solution"]
PAIR = [*SOLUTION, "uuid"]
_VERDICT = [*PAIR, "status", "reason", "fibench", "settings", "libs"]
RULE_COLUMNS = (*_VERDICT, *Version._fields, "workload_hash", "inputs", "timestamp")
"""All that the rule reads, besides the axes and the times."""
_REMEDIES = {
    Cause.CODE_CHANGED: (
        " `fibench eval` measures the current code. The results of an edited file count once"
        " `fibench submit --force` has filed it."
    ),
    Cause.LOOSER: " Add --allow-loose, or allow_loose=True in Python, to count them.",
}


class Tally(NamedTuple):
    counted: pd.DataFrame
    left_out: Counter[Cause]
    remarks: list[str]
    """A sentence for each solution whose passes are cancelled by a failure."""

    @property
    def notes(self) -> list[str]:
        return [
            f"Left out: {count:,} of the traces, {cause}.{_REMEDIES.get(cause, '')}"
            for cause, count in self.left_out.items()
        ] + self.remarks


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
    return traces.take(np.sort(newest(traces, groups_of(traces, PAIR))))


def mark(traces: pd.DataFrame, state: DatasetState) -> None:
    """Adds the columns that say how each trace differs from what the dataset holds now."""
    groups, versions = versions_of(traces)
    definition = np.array(list(map(state.has_definition_changed, versions)), bool)[groups]
    solution = np.array(list(map(state.has_solution_changed, versions)), bool)[groups]
    workload, is_swept = _workload_changes(traces, state)
    groups = groups_of(traces, keys := ["definition", "settings"])
    cases = cells(traces, keys, one_of_each(groups))
    strictness = [state.strictness(name, settings or {}) for name, settings in cases]
    looser, stricter = np.array(strictness, bool).reshape(-1, 2)[groups].T

    traces["stale"] = definition | solution | workload
    traces["definition_changed"], traces["solution_changed"] = definition, solution
    traces["workload_changed"] = workload
    traces["swept"] = is_swept | has(traces, columns.SWEEP_LABELS)
    traces["looser_tolerance"], traces["stricter_tolerance"] = looser, stricter


def versions_of(traces: pd.DataFrame) -> tuple[Positions, list[Version]]:
    """Each row's index in the list of distinct versions, which is in order of their last use."""
    groups = groups_of(traces, Version._fields)
    rows = oldest_first(traces, newest(traces, groups))
    found = cells(traces, Version._fields, rows)
    versions = [Version._make([*names, current.imports_of(imports)]) for *names, imports in found]
    return np.argsort(groups[rows])[groups], versions


def has_changed_code(traces: pd.DataFrame) -> Mask:
    return flag(traces, "definition_changed") | flag(traces, "solution_changed")


def tally(traces: pd.DataFrame, *, allow_loose: bool = False, apart: Mask | bool = False) -> Tally:
    """The whole rule. The rows in `apart` and the others do not replace each other."""
    has_code, has_workload = _has_current_code(traces), _has_current_workload(traces)
    kinds = 2 * has_backward(traces) + apart
    is_contested = has_code & _is_contested(traces, kinds)
    plain = newest(traces, groups_of(traces, PAIR, kinds), has_code & has_workload & ~is_contested)
    rows, repeats, results = _results(traces, is_contested, kinds, has_workload)
    decided = current.decide(results, allow_loose=allow_loose)
    chosen = np.sort(np.concatenate([plain[plain >= 0], rows[list(decided)]]))
    counted = traces.take(chosen)
    if causes := {rows[i]: results[cause] for i, cause in decided.items() if cause is not None}:
        counted = _cancelled(counted, [causes.get(row) for row in chosen])

    left_out = Counter({Cause.CODE_CHANGED: int((~has_code).sum())})
    left_out[Cause.WORKLOAD_CHANGED] = int((has_code & ~has_workload).sum())
    for result, count in zip(results, repeats.tolist(), strict=True):
        if result.has_current_workload and (cause := result.left_out_for(allow_loose=allow_loose)):
            left_out[cause] += count
    return Tally(counted, +left_out, _remarks(results, decided))


def _workload_changes(traces: pd.DataFrame, state: DatasetState) -> Mask:
    """Whether each trace's workload was removed or edited, and whether a sweep filed it."""
    if not state.has_workloads:
        return np.zeros((2, len(traces)), bool)
    keys = ["definition", "uuid", "workload_hash", "inputs"]
    is_hashed = has(traces, "workload_hash").all()
    groups = groups_of(traces, keys[:3] if is_hashed else keys + columns.axes_of(traces))
    rows, answers = one_of_each(groups), []
    sizes = columns.axis_values(traces.take(rows))
    for (name, uuid, digest, inputs), axes in zip(cells(traces, keys, rows), sizes, strict=True):
        measured = Workload(uuid=uuid, axes=axes, inputs=inputs or {})
        answers += [state.has_workload_changed(name, measured, digest), state.is_swept(name, uuid)]
    return np.array(answers, bool).reshape(-1, 2)[groups].T


def _has_current_code(traces: pd.DataFrame) -> Mask:
    is_fresh = ~has_changed_code(traces)
    if "solution_hash" not in traces:
        return is_fresh
    groups, versions = versions_of(traces)
    last = current.last_versions(
        [versions[i] for i in np.flatnonzero(np.bincount(groups[is_fresh]))]
    )
    return np.asarray(is_fresh & np.array([v in last for v in versions], bool)[groups])


def _has_current_workload(traces: pd.DataFrame) -> Mask:
    is_filed, is_hashed = ~flag(traces, "workload_changed"), has(traces, "workload_hash")
    if not is_hashed.any():
        return is_filed
    groups, hashes = groups_of(traces, ["definition", "uuid"]), groups_of(traces, ["workload_hash"])
    last = hashes[newest(traces, groups, is_filed & is_hashed)]
    return np.asarray(is_filed & (~is_hashed | (hashes == last[groups])))


def _is_contested(traces: pd.DataFrame, kinds: Positions) -> Mask:
    """The rows for which more than the newest result on their workload may matter."""

    def beside(rows: Mask, groups: Positions) -> Mask:
        return np.asarray(np.bincount(groups, rows)[groups] > 0)

    found = np.zeros(len(traces), bool)
    is_wrong = traces["status"].isin(WRONG_OUTPUTS).to_numpy() & has(traces, "fibench")
    is_unusual = flag(traces, "looser_tolerance") | flag(traces, "stricter_tolerance")
    if is_wrong.any() or is_unusual.any():
        pairs = groups_of(traces, PAIR)
        # Where every result is a wrong output of the same kind, the newest is the one that stands.
        found = beside(is_wrong, pairs) & beside(~is_wrong | (kinds > 0), pairs)
        found |= beside(is_unusual, pairs)
    if (breaks_rule := optional(traces, "reason").isin(BROKEN_RULES).to_numpy()).any():
        found |= beside(breaks_rule, groups_of(traces, SOLUTION))
    return found


def _results(
    traces: pd.DataFrame, among: Mask, kinds: Positions, has_workload: Mask
) -> tuple[Positions, Positions, list[Result]]:
    """The newest of each set of alike rows, oldest first, with how many rows it stands for."""
    chosen = np.flatnonzero(among)
    own = traces.filter([*_VERDICT, "timestamp"]).take(chosen)
    looser, stricter = flag(traces, "looser_tolerance"), flag(traces, "stricter_tolerance")
    facts = np.array([kinds, fails_only_backward(traces), looser, stricter, has_workload])[
        :, chosen
    ]
    groups = groups_of(own, _VERDICT, *facts)
    rows, results = oldest_first(own, newest(own, groups)), []
    for row, (kind, *flags) in zip(cells(own, _VERDICT, rows), facts.T[rows].tolist(), strict=True):
        uuid, status, reason, fibench, settings, libs = row[3:]
        checks = current.checks_of(fibench, settings or {}, libs or {})
        tolerance = current.tolerance_of(settings or {})
        results.append(Result(row[:3], uuid, kind, status, reason, checks, tolerance, *flags))
    return chosen[rows], np.bincount(groups)[groups[rows]], results


def _cancelled(traces: pd.DataFrame, causes: Sequence[Result | None]) -> pd.DataFrame:
    """Each row that has a cause loses its times, and takes that failure's status and reason."""
    rows = np.array([cause is not None for cause in causes])
    found = {name: traces[name] for name in traces.columns}
    for name in found.keys() & FIELDS.keys():
        if FIELDS[name].keys[:2] in (("evaluation", "performance"), ("evaluation", "forward")):
            found[name] = found[name].mask(rows)
    for name, values in (
        ("status", [c and c.status for c in causes]),
        ("reason", [c and c.reason for c in causes]),
        ("message", [c and f"it passed, but its failure on {c.workload} stands" for c in causes]),
    ):
        found[name] = with_values(optional(traces, name), rows, np.array(values, object))
    return pd.DataFrame(found)


def _remarks(results: Sequence[Result], decided: dict[int, int | None]) -> list[str]:
    passes = {r.pair: i for i, r in enumerate(results) if r.status == "PASSED" and not r.is_looser}
    found = set()
    for index, cause in decided.items():
        result = results[index if cause is None else cause]
        _, hardware, name = result.solution
        if result.breaks_rule:
            found.add(f"{name} broke a rule ({result.reason}) on {hardware}, so it passes nothing.")
        elif (
            result.status in WRONG_OUTPUTS
            and not result.fails_only_backward
            and passes.get(result.pair, -1) > index
        ):
            found.add(f"A wrong output of {name} on {hardware} stands, although a rerun passed.")
    return sorted(found)
