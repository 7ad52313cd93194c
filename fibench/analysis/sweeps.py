"""Which swept workloads a ranking or a comparison covers."""

from collections import Counter, defaultdict

import numpy as np
import pandas as pd

from fibench.analysis.load.columns import Mask, flag


def unshared(results: pd.DataFrame, solution: str = "solution") -> Mask:
    """The results on swept workloads that would count against a solution for not running them.

    A swept workload is kept if every solution that passes one of the definition's own has run it.
    Where none does, it is kept if two solutions have run it, or if no workload is shared at all.
    """
    is_swept, found = flag(results, "swept"), np.zeros(len(results), bool)
    if not is_swept.any():
        return found
    names, uuids = (results[column].to_numpy(object) for column in (solution, "uuid"))
    is_own_pass = ~is_swept & (results["status"] == "PASSED").to_numpy()
    for group in results.groupby(["definition", "hardware"], observed=True).indices.values():
        rows = np.asarray(group)
        required, swept = set(names[rows[is_own_pass[rows]]]), rows[is_swept[rows]]
        ran = defaultdict(set)
        for uuid, name in zip(uuids[swept], names[swept], strict=True):
            ran[uuid].add(name)
        shared = {u for u, some in ran.items() if (some >= required if required else len(some) > 1)}
        if required or shared:
            found[swept] = [uuid not in shared for uuid in uuids[swept]]
    return found


def notes_on(left_out: pd.DataFrame) -> list[str]:
    if left_out.empty:
        return []
    failed = Counter(left_out["solution"][left_out["status"] != "PASSED"])
    return [
        f"Left out: {len(left_out):,} of the results, on swept workloads that not every solution "
        "has run. `fibench eval --all --resume` runs the others on them, and `report --swept` "
        "ranks them as they are.",
        *(f"{name} fails on {count:,} of those." for name, count in sorted(failed.items())),
    ]
