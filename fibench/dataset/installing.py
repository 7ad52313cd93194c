"""Writes the catalog's files into a dataset, without losing anything that its user put there."""

import time
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from fibench.dataset.dataset import Dataset
from fibench.dataset.problems import BadRecord
from fibench.dataset.reading import parse_record
from fibench.dataset.workload_check import all_faults
from fibench.dataset.writing import write_file
from fibench.errors import FibenchError
from fibench.schema import Definition, Solution, Trace, Workload
from fibench.schema.record import digest

BACKUP_FOLDER = ".replaced"


def install(
    root: Path, files: Mapping[str, bytes], overwrite: bool, on_notice: Callable[[str], None]
) -> None:
    """Writes `files`, given by relative path with each definition before its other files.

    Added workloads stay in their file. A file that differs in any other way is replaced only with
    `overwrite`, and is first copied to the backup folder.
    """
    root = root.expanduser()
    (root / "definitions").mkdir(parents=True, exist_ok=True)
    dataset = Dataset(root)
    with dataset.locked():
        wanted = dict(_placed(dataset, files))
        old = {path: path.read_bytes() for path in wanted if path.exists()}
        differing = [path for path in old if old[path] != wanted[path]]
        if differing and not overwrite:
            others = f" and {len(differing) - 1} more" if differing[1:] else ""
            raise FibenchError(
                f"{differing[0]}{others} would be overwritten, so nothing was written. "
                f"With --force, what differs is moved to {root / BACKUP_FOLDER} and replaced"
            )
        if differing:
            # The hash keeps apart two backups that are made within one second.
            version = digest([old[path].hex() for path in differing])[:6]
            backup = root / BACKUP_FOLDER / f"{time.strftime('%Y-%m-%d_%H%M%S')}_{version}"
            write_file(root / BACKUP_FOLDER / ".gitignore", b"*\n")
            for path in differing:
                write_file(backup / path.relative_to(root), old[path])
            on_notice(f"{len(differing)} of the files differed; the old ones are in {backup}")
        for path in sorted(wanted.keys() - old.keys()) + differing:
            write_file(path, wanted[path])


def _placed(dataset: Dataset, files: Mapping[str, bytes]) -> Iterator[tuple[Path, bytes]]:
    """Each file's path and content. A record goes to the file that already has its name."""
    definitions = {filed.record.name: filed for filed in dataset.filed_definitions()}
    solutions = {filed.record.name: filed for filed in dataset.filed_solutions()}
    for name, content in files.items():
        path = dataset.root / name
        if name.startswith("definitions/"):
            definition = parse_record(Definition, content, path)
            former = definitions.get(definition.name)
            path = former.path if former else path
        elif name.startswith("solutions/"):
            solution = parse_record(Solution, content, path)
            if filed := solutions.get(solution.name):
                if filed.record.author != solution.author:
                    continue
                path = filed.path
        elif name.startswith("workloads/"):
            content = _with_added(
                dataset, path, content, definition, former.record if former else None
            )
        yield path, content


def _with_added(
    dataset: Dataset, path: Path, content: bytes, new: Definition, old: Definition | None
) -> bytes:
    """The catalog's workloads, and then the user's own lines."""

    def is_outdated(workload: Workload) -> bool:
        """Whether it fitted the definition that is being replaced, but not the new one."""
        fitted = old and old != new and not all_faults(old, workload, dataset.root)
        return bool(fitted and all_faults(new, workload, dataset.root))

    bundled = [parse_record(Trace, line, path).workload for line in content.splitlines()]
    uuids = {workload.uuid for workload in bundled}
    unfiled = (w for w in dataset.unfiled_workloads(new.name) if w.uuid not in uuids)
    content += b"".join(Trace(definition=new.name, workload=w).to_json() for w in unfiled)
    existing = path.read_bytes() if path.exists() else b""
    added, replaced = [], []
    for line in filter(bytes.strip, existing.removeprefix(BOM_UTF8).splitlines()):
        with suppress(BadRecord):
            trace = parse_record(Trace, line, path, 1)
            is_workload = trace.definition == new.name and not trace.evaluation
            if is_workload and (trace.workload.uuid in uuids or is_outdated(trace.workload)):
                replaced.append(trace.workload)
                continue
        added.append(line + b"\n")
    return existing if replaced == bundled else content + b"".join(added)
