"""Checks a solution, and writes it into a dataset."""

import ast
from pathlib import Path, PurePosixPath

from fibench.dataset.dataset import Dataset
from fibench.dataset.packing import MANIFEST
from fibench.dataset.problems import BadRecord
from fibench.dataset.reading import MAX_RECORD_BYTES, TOO_LARGE, parse_record
from fibench.dataset.writing import sync_folder, write_file
from fibench.errors import FibenchError
from fibench.schema import Solution

# Linux allows 4,096 bytes, of which the folder that the sources are written to takes some.
_LONGEST_PATH, _LONGEST_FILE_NAME = 2048, 255


def submit(dataset: Dataset, solution: Solution, *, overwrite: bool = False) -> Path:
    """Returns where the solution is filed. Submitting the same one again changes nothing."""
    content = readable_json(solution)
    path = dataset.solution_path(dataset.definition(solution.definition), solution)
    if fault := source_fault(solution):
        raise FibenchError(f"{solution.name}: {fault}")
    # Two submissions of one name must not both find it free.
    with dataset.locked():
        holders = {one.path: one.record for one in dataset.records("solutions", solution.name)}
        former = [file for file, other in holders.items() if other.name == solution.name]
        if former and holders[former[0]].to_dict() == solution.to_dict():
            return former[0]
        if not overwrite and (former or path.exists()):
            raise FibenchError(
                f"{[*former, path][0]} already holds a different {solution.name!r}. "
                "Choose another --name, or replace it with --force"
            )
        if path in holders and path not in former:
            raise FibenchError(f"{path} holds {holders[path].name!r}; move that file first")
        moved = [file for file in former if not (path.exists() and file.samefile(path))]
        if moved[1:]:
            raise FibenchError(f"{moved[0]} and {moved[1]} have the same name; remove one first")
        write_file(path, content)
        for file in moved:
            file.unlink()
            sync_folder(file.parent)
    return path


def readable_json(solution: Solution) -> bytes:
    """The solution's file. It refuses one that could not be read back whole, or unpacked."""
    try:
        content = solution.to_json(indent=True)
        if len(content) > MAX_RECORD_BYTES:
            largest = max(solution.sources, key=lambda source: len(source.content))
            raise ValueError(f"it {TOO_LARGE}; its largest source is {largest.path}")
        if parse_record(Solution, content, Path()).to_dict() != solution.to_dict():
            raise ValueError("it holds a value that JSON cannot, such as NaN")
        for path in (PurePosixPath(source.path) for source in solution.sources):
            longest = max(len(part.encode()) for part in path.parts)
            if longest > _LONGEST_FILE_NAME or len(bytes(path)) > _LONGEST_PATH:
                raise ValueError(f"the path {str(path)[:60]}... is too long for a file")
            if path.parts[0] == MANIFEST:
                raise ValueError(f"`unpack` needs the name {MANIFEST}; rename that source")
    except (BadRecord, TypeError, ValueError) as error:
        cause = error.problem.message if isinstance(error, BadRecord) else error
        raise FibenchError(f"{solution.name!r} could not be read back: {cause}") from None
    return content


def source_fault(solution: Solution) -> str | None:
    """What is plainly wrong with a Python solution's entry file, found without running it."""
    spec = solution.spec
    if spec.is_compiled:
        return None
    entry = solution.entry_source
    try:
        tree = ast.parse(entry.content.removeprefix("\ufeff"))
    except SyntaxError as error:
        return f"{entry.path}:{error.lineno}: {error.msg}"
    except ValueError as error:
        return f"{entry.path}: {error}"
    except (RecursionError, MemoryError):
        return f"{entry.path} is nested too deeply for Python to parse"
    # The walk is breadth first, so it ends early for a function at the top level.
    names = (getattr(node, f, None) for node in ast.walk(tree) for f in ("name", "asname", "id"))
    if {spec.entry_symbol, "*"}.isdisjoint(names):
        return f"{entry.path} does not define {spec.entry_symbol!r}"
    return None
