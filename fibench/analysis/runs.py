"""Finds the traces that a name such as `my_kernel` or `my_kernel@-2` stands for."""

import re

import pandas as pd

from fibench.analysis.current import PAIR, Tally, tally
from fibench.analysis.load.columns import optional
from fibench.analysis.load.filters import Filters
from fibench.analysis.load.grouping import oldest_first
from fibench.analysis.load.sources import Location, TraceSource
from fibench.analysis.load.traces import read
from fibench.dataset import Problem
from fibench.errors import FibenchError, did_you_mean
from fibench.failures import BROKEN_RULES

_RUN = re.compile(r"(?P<solution>.+)@(?P<run>-?[0-9]+)")


def traces_of(
    side: str, dataset: Location, hardware: str | None, allow_loose: bool, problems: list[Problem]
) -> Tally:
    """A solution's current results, one run of it, or the results in a JSONL file."""
    is_file = side.endswith(".jsonl")
    source = TraceSource(side if is_file else dataset)
    run = _RUN.fullmatch(side)
    names = None if is_file else [side, run["solution"]] if run else side
    # Few lines pass the filter, so the fast reader would save nothing.
    traces = read(source, Filters.of(solution=names, hardware=hardware), fast=False)
    problems += [problem for problem in source.problems if problem not in problems]
    if is_file:
        if (count := traces["solution"].nunique()) != 1:
            raise FibenchError(f"{side} must hold the results of one solution, and has {count}")
    elif traces.empty:
        where = f" on {hardware!r}" if hardware else ""
        name = run["solution"] if run else side
        hint = "" if name in source.solutions else did_you_mean(name, source.solutions)
        raise FibenchError(f"{source.path.absolute()} has no results for {name!r}{where}{hint}")
    elif run and side not in set(traces["solution"]):
        traces = _as_of(_one_run(traces, run["solution"], int(run["run"])), traces)
    else:
        traces = traces[traces["solution"] == side]
    counts = tally(traces, allow_loose=allow_loose)
    if counts.counted.empty:
        last_run = "" if is_file or run else f", or name its last run as {side}@-1"
        raise FibenchError(
            " ".join([f"no result of {side} counts.", *counts.notes, f"Add --remeasure{last_run}"])
        )
    return counts


def _as_of(run: pd.DataFrame, traces: pd.DataFrame) -> pd.DataFrame:
    """The run as if it were the last and its code were filed, with the failures that may stand."""
    is_on_hardware = traces["hardware"] == run["hardware"].iloc[0]
    is_near = traces["uuid"].isin(run["uuid"]) | traces["reason"].isin(BROKEN_RULES)
    others = traces[is_on_hardware & is_near & (traces["status"] != "PASSED")]
    others = others[optional(others, "solution_hash").notna() & ~others.index.isin(run.index)]
    joined = pd.concat([others.take(oldest_first(others)), run])
    unchanged = dict.fromkeys(["definition_changed", "solution_changed"], False)
    return joined.assign(timestamp=run["timestamp"].max(), **unchanged)


def _runs(traces: pd.DataFrame) -> list[pd.DataFrame]:
    """One solution's traces, oldest run first.

    A run is the traces that share a seed. Where a pair is there twice under one seed, or under
    none, its second result belongs to a second run.
    """
    traces = traces.take(oldest_first(traces))
    keys = traces[PAIR].assign(seed=optional(traces, "seed").astype(str).fillna(""))
    repeat = keys.groupby([*PAIR, "seed"], observed=True).cumcount()
    groups = traces.groupby([keys["hardware"], keys["seed"], repeat], observed=True, sort=False)
    return [run for _, run in groups]


def _one_run(traces: pd.DataFrame, solution: str, number: int) -> pd.DataFrame:
    found = _runs(traces)
    seeded = [run for run in found if number in set(optional(run, "seed").dropna())]
    if 0 < abs(number) <= len(found):
        return found[number - 1 if number > 0 else number]
    if seeded:
        return seeded[-1]
    listing = "".join(
        f"\n  {solution}@{place}: {run['timestamp'].min()}, {len(run)} workloads, "
        f"on {run['hardware'].iloc[0]}"
        for place, run in enumerate(found, 1)
    )
    raise FibenchError(f"{solution} has no run {number}. Its runs are:{listing}")
