"""Rankings of solutions and of authors, and the best solution for each workload."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fibench.analysis import sweeps
from fibench.analysis.current import last_of_pass, tally
from fibench.analysis.load.columns import Row, axis_values
from fibench.analysis.matrix import ResultMatrix, matrices, mean_of_present
from fibench.analysis.passes import fails_only_backward, pass_of
from fibench.analysis.times import BACKWARD_ALONE, GROUP_KEYS, timed
from fibench.errors import FibenchError, did_you_mean
from fibench.schema import noise
from fibench.schema.solution import BASELINE_AUTHOR

_WEIGHTED = "Means are weighted by traced calls. Workloads that were never called are left out."
_SPEEDUPS = [
    *("speedup_over_reference", "speedup_over_baseline"),
    *("partial_speedup_over_reference", "partial_speedup_over_baseline"),
]
_LEADERBOARD = [
    *(*GROUP_KEYS, "rank", "solution", "author", "passed", "failed", "workloads", "pass_rate"),
    *("complete", "best_on", "geomean_ms", *_SPEEDUPS, "baseline", "uncertainty", "not_run"),
]
_BEST = [*GROUP_KEYS, "uuid", "axes", "solution", "ms", "tied_with"]
_AUTHORS = [*GROUP_KEYS[1:], "rank", "author", "solved", "definitions", "complete", *_SPEEDUPS]


@dataclass(frozen=True, repr=False)
class Report:
    leaderboard: pd.DataFrame
    """A row for each solution in each group: a definition, a hardware, a time and a clock."""
    authors: pd.DataFrame
    """A row for each author on each hardware, time and clock."""
    notes: list[str]
    results: pd.DataFrame
    """The traces that count."""
    matrices: list[ResultMatrix]

    @cached_property
    def best(self) -> pd.DataFrame:
        """A row for each workload in each group."""
        return _best(self.matrices, self.results)

    def __repr__(self) -> str:
        return f"<Report: {len(self.matrices)} leaderboards from {len(self.results):,} results>"


def rank(
    traces: pd.DataFrame,
    *,
    time: str | None = None,
    baseline: str | None = None,
    calls: Mapping[tuple[str, str], int] | None = None,
    allow_loose: bool = False,
    swept: bool = False,
) -> Report:
    """Ranks a frame from `load_traces`. `baseline` names a solution or an author.

    A solution that passes more workloads ranks higher, however slow. Only one that passes them all
    has a speedup. The others have `partial_...` figures, which must not be compared.

    With `calls`, each workload weighs as much as its count, and those without one are left out.
    With `allow_loose`, a pass under a looser tolerance than the definition's counts. With `swept`,
    so does a swept workload that only some solutions have run.
    """
    if baseline and len(traces):
        known = [*traces["solution"].unique(), *traces["author"].dropna().unique()]
        if baseline not in known:
            hint = did_you_mean(baseline, known)
            raise FibenchError(f"no solution or author named {baseline!r} has results here{hint}")
    counts = tally(traces, allow_loose=allow_loose)
    current, notes = counts.counted, counts.notes
    results = timed(last_of_pass(current, pass_of(time)), time)
    weights = np.ones(len(results))
    if calls is not None:
        keys = zip(results["definition"], results["uuid"], strict=True)
        weights, notes = np.array([calls.get(key, 0) for key in keys], float), [_WEIGHTED, *notes]
    elif not swept and (is_unshared := sweeps.unshared(results)).any():
        weights[is_unshared], notes = 0, notes + sweeps.notes_on(results[is_unshared])
    lacks_time = ((results["status"] == "PASSED") & results["ms"].isna()).to_numpy() & (weights > 0)
    is_ranked = ~lacks_time & (weights > 0)
    results = results[is_ranked].reset_index(drop=True)
    found = list(matrices(results, weights[is_ranked]))
    leaderboards = [list(_solutions(matrix, baseline or BASELINE_AUTHOR)) for matrix in found]
    if pass_of(time) == "forward":
        failed = current["solution"][fails_only_backward(current)]
        notes += [
            f"The backward pass of {name} fails on {count:,} of the workloads; "
            "see --time backward_latency_ms."
            for name, count in sorted(Counter(failed).items())
        ]
    elif results.empty:
        notes.append("No result has a backward pass; `fibench eval --backward` measures it.")
    elif "kernel" in str(time):
        notes.append(BACKWARD_ALONE)
    if lacks_time.any():
        notes.append(
            f"Left out for having no {time or 'time'}: {lacks_time.sum():,} of the passes."
        )
    return Report(
        pd.DataFrame([row for rows in leaderboards for row in rows], columns=_LEADERBOARD),
        pd.DataFrame(_authors(leaderboards), columns=_AUTHORS),
        notes,
        results,
        found,
    )


def _solutions(matrix: ResultMatrix, baseline_name: str) -> Iterator[Row]:
    baseline = matrix.baseline(baseline_name)
    baseline_ms = np.nan if baseline is None else matrix.ms[baseline]
    geomean_ms, over_reference, over_baseline = (
        np.exp(matrix.mean(np.log(values))).tolist()
        for values in (matrix.ms, matrix.over_reference, baseline_ms / matrix.ms)
    )
    ranks, workloads = noise.ranks(matrix.scores), matrix.ms.shape[1]
    evaluated, best_on = (matrix.rows >= 0).sum(axis=1), matrix.is_best.sum(axis=1)
    for index in matrix.order:
        passed, _, uncertainty = matrix.scores[index]
        is_complete = passed == workloads
        yield {
            **matrix.group,
            "rank": ranks[index],
            "solution": matrix.solutions[index],
            "author": matrix.authors[index],
            "passed": passed,
            "failed": int(evaluated[index]) - passed,
            "workloads": workloads,
            "not_run": workloads - int(evaluated[index]),
            "pass_rate": passed / int(evaluated[index]),
            "best_on": int(best_on[index]),
            "geomean_ms": geomean_ms[index] if is_complete else math.nan,
            **_speedups(is_complete, over_reference[index], over_baseline[index]),
            "baseline": None if baseline is None else matrix.solutions[baseline],
            "uncertainty": uncertainty if passed else math.nan,
        }


def _speedups(is_complete: bool, over_reference: float, over_baseline: float) -> Row:
    figures, blanks = [over_reference, over_baseline], [math.nan] * 2
    values = figures + blanks if is_complete else blanks + figures
    return {"complete": is_complete, **dict(zip(_SPEEDUPS, values, strict=True))}


def _best(found: Sequence[ResultMatrix], results: pd.DataFrame) -> pd.DataFrame:
    rows, samples = [], []
    for matrix in found:
        names = np.array(matrix.solutions, object)
        samples += matrix.workload_rows.tolist()
        for column, winner in enumerate(matrix.winners.tolist()):
            best = names[matrix.is_best[:, column]].tolist()
            rows.append(
                {
                    **matrix.group,
                    "solution": names[winner] if best else None,
                    "ms": matrix.ms[winner, column],
                    "tied_with": [name for name in best if name != names[winner]],
                }
            )
    workloads = results.take(samples)
    for row, uuid, axes in zip(rows, workloads["uuid"], axis_values(workloads), strict=True):
        row |= {"uuid": uuid, "axes": axes}
    places = {tuple(matrix.group.values()): place for place, matrix in enumerate(found)}
    rows.sort(key=lambda row: (places[tuple(map(row.get, GROUP_KEYS))], [*row["axes"].values()]))
    return pd.DataFrame(rows, columns=_BEST)


def _authors(leaderboards: Sequence[list[Row]]) -> list[Row]:
    """An author solves a definition by passing all its workloads with one solution."""
    groups: dict[tuple[str, ...], list[list[Row]]] = defaultdict(list)
    for rows in leaderboards:
        if rows[0]["time"]:
            groups[tuple(rows[0][name] for name in GROUP_KEYS[1:])].append(rows)
    return [
        dict(zip(GROUP_KEYS[1:], group, strict=True)) | row
        for group, own in sorted(groups.items())
        for row in _ranked_authors(own)
    ]


def _ranked_authors(leaderboards: Sequence[list[Row]]) -> list[Row]:
    solved: dict[str, dict[str, Row]] = {}
    for rows in leaderboards:
        for row in rows:
            own = solved.setdefault(row["author"], {}) if row["author"] else {}
            if row["complete"]:
                behind = row["geomean_ms"] / rows[0]["geomean_ms"]
                own.setdefault(row["definition"], row | {"behind": behind})
    scores, authors = [], []
    for author, own in solved.items():
        names = ("behind", "speedup_over_reference", "speedup_over_baseline")
        figures = np.array([[row[name] for row in own.values()] for name in names], float)
        behind, *speedups = mean_of_present(np.log(figures))
        uncertainty = sum(row["uncertainty"] for row in own.values()) / (len(own) or 1)
        scores.append(noise.Score(len(own), behind if own else 0.0, uncertainty))
        authors.append(
            {"author": author, "solved": len(own), "definitions": len(leaderboards)}
            | _speedups(len(own) == len(leaderboards), *np.exp(speedups))
        )
    ranked = zip(noise.ranks(scores), scores, authors, strict=True)
    order = sorted(ranked, key=lambda entry: (entry[0], entry[1].time, entry[2]["author"]))
    return [row | {"rank": place} for place, _, row in order]
