"""Picks one among the copies of a solution that sweeps have filed under different names."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fibench.analysis.current import has_changed_code, versions_of
from fibench.analysis.load.columns import Mask
from fibench.catalog.variants import carried, original_name
from fibench.dataset.current import Version, last_versions
from fibench.schema import Definition, Solution


def unversioned(solution: str, solution_hash: str | None) -> str:
    """The name, less the hash that a sweep adds to one that is taken."""
    return solution.removesuffix(f"_{solution_hash[:8]}") if solution_hash else solution


def out_of_date(
    traces: pd.DataFrame, definitions: Mapping[str, Definition], solutions: Mapping[str, Solution]
) -> Mask:
    """The traces of other code than a solution's current source, under whichever name.

    An export puts a solution's copies in one column, so a copy of an older source is left out.
    """
    is_stale, (groups, versions) = has_changed_code(traces), versions_of(traces)
    authors = dict(zip(traces["solution"], traces["author"].astype(object).fillna(""), strict=True))
    renamed = {}
    for index in np.unique(groups[~is_stale]):
        version, author = versions[index], authors[versions[index].solution]
        name = unversioned(version.solution, version.solution_hash)
        if _is_of_filed_source(version, author, definitions, solutions):
            renamed[index] = version._replace(solution=f"{author}/{name}", imports=None)
    last = last_versions(list(renamed.values()))
    return is_stale | ~np.isin(groups, [index for index, one in renamed.items() if one in last])


def _is_of_filed_source(
    version: Version,
    author: str,
    definitions: Mapping[str, Definition],
    solutions: Mapping[str, Solution],
) -> bool:
    """False if a sweep carried a filed solution to this definition, and that was edited since."""
    definition, name, digest = (
        definitions.get(version.definition),
        version.solution,
        version.solution_hash,
    )
    if not (definition and digest):
        return True
    if name in solutions:
        original = solutions.get(original_name(solutions[name]) or "")
    else:
        # A file that was swept leaves no record, so only its name tells.
        namesake = solutions.get(unversioned(name, digest).removesuffix(f"_{definition.name}"))
        origin = (
            definitions.get(namesake.definition) if namesake and namesake.author == author else None
        )
        original = namesake if origin and origin.op_type == definition.op_type else None
    return not original or carried(original, definition).hash == digest
