"""Writing families into a dataset folder."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from fibench.catalog.families import FAMILIES, resolve
from fibench.catalog.family import Constants, Family
from fibench.catalog.records import make_definition, make_solutions, make_workload
from fibench.dataset.installing import install
from fibench.dataset.workload_check import MAX_TENSOR_BYTES
from fibench.dataset.writing import file_name
from fibench.errors import FibenchError
from fibench.schema import Definition, Trace
from fibench.schema.definition import bytes_of

# A blob's file name adds 45 characters to it.
_LONGEST_NAME = 200
_logger = logging.getLogger("fibench")


def write_registry(
    folder: Path, *, overwrite: bool = False, on_notice: Callable[[str], None] = _logger.warning
) -> None:
    """Lays out every family with its default constants. The bytes are the same every time."""
    files: dict[str, bytes] = {}
    for family in FAMILIES.values():
        files |= _files(family, family.constants, make_definition(family, family.constants))
    install(folder, files, overwrite, on_notice)


def define(
    folder: Path,
    family: str,
    constants: Mapping[str, float] | None = None,
    *,
    name: str | None = None,
    overwrite: bool = False,
    on_notice: Callable[[str], None] = _logger.warning,
) -> Definition:
    """Adds a family's definition for these constants, with its workloads and solutions."""
    chosen, values = resolve(family, constants or {})
    if name is not None and not 0 < len(name) <= _LONGEST_NAME:
        raise FibenchError(f"a name has 1 to {_LONGEST_NAME} characters")
    definition = make_definition(chosen, values, name)
    smallest = {axis: spec.value or 1 for axis, spec in definition.axes.items()}
    for key, spec in definition.inputs.items():
        if bytes_of(spec, smallest) > MAX_TENSOR_BYTES:
            raise FibenchError(
                f"{key} would be larger than the limit of {MAX_TENSOR_BYTES >> 30} GiB"
            )
    install(folder, _files(chosen, values, definition), overwrite, on_notice)
    return definition


def _files(family: Family, constants: Constants, definition: Definition) -> dict[str, bytes]:
    place = f"{family.op_type}/{file_name(definition.name)}"
    files = {f"definitions/{place}.json": definition.to_json(indent=True)}
    for solution in make_solutions(family, constants, definition):
        path = f"solutions/{solution.author}/{place}/{file_name(solution.name)}.json"
        files[path] = solution.to_json(indent=True)
    lines = []
    for case in family.cases(constants):
        workload, blobs = make_workload(definition, case)
        trace = Trace(definition=definition.name, workload=workload, solution=None, evaluation=None)
        lines.append(trace.to_json())
        files |= blobs
    return files | {f"workloads/{place}.jsonl": b"".join(lines)}
