"""Writes the counts under calls/, which hold one line for each workload and counter.

A counter is a running total that only one copy of a dataset increases. Two lines of one counter
are therefore the same calls at two moments, and the greater stands for both. This keeps the files
from growing as a program runs, and lets `merge` count each call once.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from fibench.dataset.dataset import Dataset
from fibench.dataset.reading import Located, read_lines
from fibench.dataset.writing import replacing
from fibench.schema import Definition
from fibench.schema.record import digest
from fibench.schema.workload import CallCount


def add_calls(dataset: Dataset, definition: Definition, calls: Mapping[str, int]) -> None:
    """Adds to the counts of workloads, given by uuid. The caller holds the dataset's lock."""
    path, copy = dataset.calls_path(definition), _copy_id(dataset.root)
    own = {
        count.uuid: count
        for count in _counts(path, copy).values()
        if count.definition == definition.name
    }
    # A counter whose line was deleted may live on in another dataset, so its id is never reused.
    new = {"format": 1, "definition": definition.name, "id": f"{copy}-{os.urandom(8).hex()}"}
    totals = [
        own[uuid].model_copy(update={"calls": own[uuid].calls + more})
        if uuid in own
        else CallCount.model_validate(new | {"uuid": uuid, "calls": more})
        for uuid, more in calls.items()
    ]
    replace_counts(path, totals, mentioning=copy)


def replace_counts(path: Path, counts: Iterable[CallCount], mentioning: str = "") -> None:
    """Writes each count in place of its counter's line. All other lines stay, even bad ones."""
    by_key = {count.key: count for count in counts}
    outdated = {line for line, old in _counts(path, mentioning).items() if old.key in by_key}
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    kept = [text + b"\n" for line, text in enumerate(lines, 1) if text and line not in outdated]
    with replacing(path, is_locked=True) as file:
        file.writelines([*kept, *(count.to_json() for count in by_key.values())])


def _counts(path: Path, mentioning: str) -> dict[int | None, CallCount]:
    """The file's counts by line number, ordered from the least to the greatest."""
    found = [
        i for i in read_lines(CallCount, path, mentioning=mentioning) if isinstance(i, Located)
    ]
    return {one.line: one.record for one in sorted(found, key=lambda one: one.record.calls)}


def _copy_id(root: Path) -> str:
    """Tells this dataset from its copies, since no copy of a file has its inode and change time."""
    marker = root / "calls" / ".copy"
    marker.parent.mkdir(exist_ok=True)
    # Opening it for writing also makes a container take its own copy of an image's file.
    with marker.open("ab") as file:
        status = os.fstat(file.fileno())
    return digest(f"{status.st_ino} {status.st_ctime_ns}")[:16]
