"""A sweep replaces no solution, so one may be filed in several versions. Only one is current."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fibench.analysis.by_pass import Rows
from fibench.analysis.counting import oldest_first
from fibench.catalog.variants import carried, original_name
from fibench.schema import Definition, Solution

_VERSION = ["definition", "author", "solution", "solution_hash"]


def unversioned(solution: str, solution_hash: str | None) -> str:
    """The name, less the hash that a sweep adds to one that is taken."""
    return solution.removesuffix(f"_{solution_hash[:8]}") if solution_hash else solution


def out_of_date(
    traces: pd.DataFrame, definitions: Mapping[str, Definition], solutions: Mapping[str, Solution]
) -> Rows:
    """The traces of changed code, and those of a source that is not its solution's current one.

    That is the filed source. Where none or several are filed, it is the last one measured.
    """
    outdated = (traces["definition_changed"] | traces["solution_changed"]).to_numpy(bool, copy=True)
    if "solution_hash" not in traces:
        return outdated
    is_known = traces["solution_hash"].notna() & traces["definition"].isin(list(definitions))
    rows = oldest_first(traces)
    rows = rows[(is_known.to_numpy() & ~outdated)[rows]]
    columns = traces[_VERSION].take(rows).astype(object).fillna("")
    versions = list(columns.itertuples(index=False, name=None))
    newest: dict[tuple[str, ...], str] = {}
    current = set()
    for version in dict.fromkeys(reversed(versions)):
        definition, author, name, digest = version
        original = _original(version, definitions, solutions)
        if original and carried(original, definitions[definition]).hash != digest:
            continue
        if newest.setdefault((definition, author, unversioned(name, digest)), digest) == digest:
            current.add(version)
    outdated[rows] = np.array([version not in current for version in versions], bool)
    return outdated


def _original(
    version: tuple[str, ...],
    definitions: Mapping[str, Definition],
    solutions: Mapping[str, Solution],
) -> Solution | None:
    """The filed solution that a sweep carried over to this definition, as it is now."""
    definition, author, name, digest = version
    if name in solutions:
        return solutions.get(original_name(solutions[name]) or "")
    # A file that was swept leaves no record, so only its name tells.
    namesake = solutions.get(unversioned(name, digest).removesuffix(f"_{definition}"))
    origin = definitions.get(namesake.definition) if namesake else None
    is_akin = origin and origin.op_type == definitions[definition].op_type
    return namesake if is_akin and namesake and namesake.author == author else None
