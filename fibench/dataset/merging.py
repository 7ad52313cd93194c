"""Merges datasets. Everything is read and compared before anything is written."""

import hashlib
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, cast

import orjson

from fibench.dataset.calls import replace_counts
from fibench.dataset.dataset import Dataset, Named
from fibench.dataset.index import walk
from fibench.dataset.locks import locked
from fibench.dataset.problems import Problem
from fibench.dataset.reading import Located
from fibench.dataset.workload_check import content_hash, open_blob
from fibench.dataset.writing import append_atomically, file_name, replacing
from fibench.errors import FibenchError
from fibench.schema import BlobInput, Record, Trace, Workload
from fibench.schema.workload import CallCount

KINDS = ("definition", "solution", "blob", "workload", "trace")
_LFS_OID = b"version https://git-lfs.github.com/spec/v1\noid sha256:"


@dataclass(frozen=True)
class Conflict:
    """Two different things have one name."""

    kind: str
    name: str
    first: str
    second: str
    renamed_to: str
    """What the second is called if both are kept."""


@dataclass
class Outcome:
    added: Counter[str] = field(default_factory=Counter)
    duplicates: Counter[str] = field(default_factory=Counter)
    conflicts: list[Conflict] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    is_written: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether every record of the sources is now in the output."""
        return self.is_written and all(problem.severity != "error" for problem in self.problems)

    def count(self, kind: str, is_new: bool) -> None:
        (self.added if is_new else self.duplicates)[kind] += 1

    def to_dict(self) -> dict[str, Any]:
        return {
            "written": self.is_written,
            "added": {kind: self.added[kind] * self.is_written for kind in KINDS},
            "duplicates": {kind: self.duplicates[kind] for kind in KINDS},
            "conflicts": [asdict(conflict) for conflict in self.conflicts],
            "problems": [problem.to_dict() for problem in self.problems],
        }

    def lines(self) -> Iterator[str]:
        for one in self.conflicts:
            ending = f", and the second is now {one.renamed_to!r}" if self.is_written else ""
            places = f"{one.first} and {one.second}"
            yield f"conflict: the {one.kind} {one.name!r} differs in {places}{ending}"
        if not self.is_written:
            yield "Nothing was written. To rename the later of each and go on, add --keep-both."
            return
        for kind in KINDS:
            yield f"{kind}s: {self.added[kind]:,} added, {self.duplicates[kind]:,} already there"
        if not self.is_whole:
            yield "What could not be read was left out."


def merge(sources: Sequence[Path], output: Path, *, keep_both: bool = False) -> Outcome:
    """Adds the sources to `output`, which may be new. Doing so twice changes nothing.

    A conflict stops it with nothing written, unless `keep_both`: then the later record takes a
    name that ends in its hash, and whatever refers to it follows.
    """
    datasets = [Dataset(source) for source in sources]
    output = output.expanduser()
    is_new = not output.exists() or not any(output.iterdir())
    output.mkdir(parents=True, exist_ok=True)
    try:
        # Two merges into one dataset must not both find a trace absent.
        with locked(output):
            merger = _Merger(output)
            for dataset in datasets:
                merger.take(dataset)
                merger.outcome.problems += dataset.problems
            if keep_both or not merger.outcome.conflicts:
                merger.write()
            return merger.outcome
    finally:
        if is_new and not any(output.iterdir()):
            output.rmdir()


class _Claim(NamedTuple):
    """The hash of what has a name in the output, and where it was read."""

    content: str
    origin: str


class _Rename(NamedTuple):
    name: str
    old_hash: str
    new_hash: str


@dataclass
class _Source:
    """A dataset, and what its records are called in the output."""

    dataset: Dataset
    definitions: dict[str, _Rename] = field(default_factory=dict)
    solutions: dict[str, _Rename] = field(default_factory=dict)
    blobs: dict[PurePosixPath, PurePosixPath] = field(default_factory=dict)
    uuids: dict[tuple[str, str], str] = field(default_factory=dict)


class _Merger:
    """Takes in the output and then each source, and collects what has to be written."""

    def __init__(self, output: Path) -> None:
        self._output = output
        self._claims: dict[tuple[str, str, str], _Claim] = {}
        self._records: dict[tuple[str, str], Record] = {}
        self._lines_seen: set[bytes] = set()
        self._paths_taken: set[Path] = set()
        self._lfs_pointers: set[PurePosixPath] = set()
        self._workload_files: dict[str, Path] = {}
        self._totals: dict[tuple[str, str, str], tuple[Path, int]] = {}
        self._only_in_traces: dict[tuple[str, str], Workload] = {}
        self._forget_changes()
        if names := {path.name for path in output.glob("[!.]*")} - {"lost+found"}:
            if names == {"blob"}:
                (output / "definitions").mkdir()
            self.take(existing := Dataset(output))
            self._forget_changes()
            # The output's unreadable files must stay too.
            files = existing.files("definitions") + existing.files("solutions")
            self._paths_taken |= {path.relative_to(output) for path in files}

    def _forget_changes(self) -> None:
        self.outcome = Outcome()
        self._files: dict[Path, bytes] = {}
        self._copies: dict[Path, Path] = {}
        self._lines: dict[Path, list[bytes]] = defaultdict(list)
        self._counts: dict[Path, list[CallCount]] = defaultdict(list)

    def take(self, dataset: Dataset) -> None:
        source = _Source(dataset)
        for definition in dataset.filed_definitions():
            rename = self._take_named("definition", definition, definition.record, dataset.root)
            source.definitions[definition.record.name] = rename
        for filed in dataset.filed_solutions():
            solution = filed.record
            if renamed := source.definitions.get(solution.definition):
                solution = solution.edited(definition=renamed.name)
            source.solutions[solution.name] = self._take_named(
                "solution", filed, solution, dataset.root
            )
        for path in walk(dataset.root / "blob"):
            self._take_blob(source, PurePosixPath(path).relative_to(dataset.root))
        with_workloads = set()
        for folder in ("workloads", "traces"):
            for line in dataset.filed_traces(folder):
                trace = self._take_line(source, line)
                if folder == "workloads":
                    with_workloads.add(trace.definition)
                elif trace.definition not in with_workloads:
                    self._only_in_traces[trace.definition, trace.workload.uuid] = trace.workload
        for count in dataset.records("calls"):
            self._take_count(source, count)

    def write(self) -> None:
        """Each file appears whole, after all that it refers to, so a merge can stop anywhere."""
        output = self._output
        (output / "definitions").mkdir(exist_ok=True)
        for path, origin in self._copies.items():
            with replacing(output / path, is_locked=True) as file, origin.open("rb") as blob:
                shutil.copyfileobj(blob, file)
        for path, content in self._files.items():
            with replacing(output / path, is_locked=True) as file:
                file.write(content)
        for path, lines in (
            *self._workloads_from_traces().items(),
            *sorted(self._lines.items())[::-1],
        ):
            append_atomically(output / path, b"".join(lines))
        for path, counts in self._counts.items():
            replace_counts(output / path, counts)
        self.outcome.is_written = True

    def _workloads_from_traces(self) -> dict[Path, list[bytes]]:
        """Lines for the workloads that only traces have, which a workloads file would hide."""
        lines = defaultdict(list)
        for (definition, _), workload in self._only_in_traces.items():
            trace = Trace(definition=definition, workload=workload)
            if (path := self._workload_files.get(definition)) and self._is_new(trace):
                lines[path.with_stem(f"{path.stem[:230]}_from_traces")].append(trace.to_json())
                self.outcome.added["workload"] += 1
        return lines

    def _claim(
        self, kind: str, scope: str, name: str, claim: _Claim, other: str
    ) -> tuple[str, bool]:
        """The content's name in the output, `other` if `name` is taken, and whether it is new."""
        first = self._claims.get((kind, scope, name))
        if first is None:
            self._claims[kind, scope, name] = claim
        elif first.content != claim.content:
            renamed, is_new = self._claim(kind, scope, other, claim, f"{other}_")
            if is_new:
                conflict = Conflict(kind, name, first.origin, claim.origin, renamed)
                self.outcome.conflicts.append(conflict)
            return renamed, is_new
        return name, first is None

    def _take_named(self, kind: str, filed: Located[Named], record: Named, root: Path) -> _Rename:
        # Under another author a solution is another entry, though it builds the same.
        content = _digest([record.edited(name="_").hash, getattr(record, "author", None)]).hex()
        other = f"{record.name[:230]}_{content[:8]}"
        name, is_new = self._claim(kind, "", record.name, _Claim(content, str(filed.path)), other)
        record = cast(Named, record.edited(name=name))
        self.outcome.count(kind, is_new)
        if is_new:
            path = filed.path.relative_to(root)
            if name != filed.record.name:
                path = path.with_stem(file_name(name))
            while path in self._paths_taken:
                path = path.with_stem(f"{path.stem[:200]}_{_digest(path.stem).hex()[:8]}")
            self._paths_taken.add(path)
            self._records[kind, name] = record
            self._files[path] = record.to_json(indent=True)
        elif self._records[kind, name].model_dump() != record.model_dump():
            first = self._claims[kind, "", name].origin
            message = f"differs from {first} only in notes such as its description, which are lost"
            self.outcome.problems.append(Problem(filed.path, None, message, "warning"))
        return _Rename(name, filed.record.hash, record.hash)

    def _take_blob(self, source: _Source, path: PurePosixPath) -> PurePosixPath:
        origin = source.dataset.root / path
        if path in source.blobs or not origin.is_file():
            return source.blobs.get(path, path)
        root = source.dataset.root.resolve()
        if path.parts[0] != "blob" or not origin.resolve().is_relative_to(root):
            # Download caches link blobs to elsewhere, but no other file of the user's may follow.
            try:
                open_blob(origin, "numpy")
            except FibenchError as error:
                source.dataset.report(Problem(origin, None, str(error)))
                return path
        # A file outside blob/ that no workload of the output names is still not to be replaced.
        own = self._output / path
        if own != origin and ("blob", "", str(path)) not in self._claims and own.is_file():
            self._claims["blob", "", str(path)] = _Claim(_blob_hash(own)[0], str(own))
        content, is_pointer = _blob_hash(origin)
        other = str(path.with_stem(f"{path.stem[:200]}_{content[:8]}"))
        name, is_new = self._claim("blob", "", str(path), _Claim(content, str(origin)), other)
        self.outcome.count("blob", is_new)
        target = source.blobs[path] = PurePosixPath(name)
        if is_new or (target in self._lfs_pointers and not is_pointer):
            self._copies[Path(target)] = origin
            (self._lfs_pointers.add if is_pointer else self._lfs_pointers.discard)(target)
        return target

    def _take_line(self, source: _Source, filed: Located[Trace]) -> Trace:
        trace, path = filed.record, filed.path.relative_to(source.dataset.root)
        renames = {
            "definition": source.definitions.get(trace.definition),
            "solution": source.solutions.get(trace.solution or ""),
        }
        changes: dict[str, Any] = {noun: new.name for noun, new in renames.items() if new}
        name = changes.get("definition", trace.definition)
        if name != trace.definition:
            path = path.with_stem(file_name(name))
        origin = f"{filed.path}:{filed.line}"
        changes["workload"] = self._take_workload(source, name, trace.workload, origin)
        source.uuids.setdefault((trace.definition, trace.workload.uuid), changes["workload"].uuid)
        if trace.evaluation and (provenance := trace.evaluation.provenance):
            # A hash covers names, so a result that was current would otherwise look stale.
            hashes = {
                f"{noun}_hash": renamed.new_hash
                for noun, renamed in renames.items()
                if renamed and getattr(provenance, f"{noun}_hash") == renamed.old_hash
            }
            provenance = provenance.model_copy(update=hashes)
            changes["evaluation"] = trace.evaluation.model_copy(update={"provenance": provenance})
        trace = trace.model_copy(update=changes)
        if path.parts[0] == "workloads":
            self._workload_files.setdefault(name, path)
        if is_new := self._is_new(trace):
            self._lines[path].append(trace.to_json())
        self.outcome.count("trace" if trace.evaluation else "workload", is_new)
        return trace

    def _take_count(self, source: _Source, filed: Located[CallCount]) -> None:
        count, path = filed.record, filed.path.relative_to(source.dataset.root)
        renamed = source.definitions.get(count.definition)
        name = renamed.name if renamed else count.definition
        uuid = source.uuids.get((count.definition, count.uuid), count.uuid)
        count = count.model_copy(update={"definition": name, "uuid": uuid})
        path, known = self._totals.get(count.key, (path, 0))
        if count.calls > known:
            self._totals[count.key] = path, count.calls
            self._counts[path].append(count)

    def _take_workload(
        self, source: _Source, definition: str, workload: Workload, origin: str
    ) -> Workload:
        inputs = dict(workload.inputs)
        for name, given in workload.inputs.items():
            if isinstance(given, BlobInput):
                path = PurePosixPath(given.path)
                if (target := self._take_blob(source, path)) != path:
                    inputs[name] = given.model_copy(update={"path": str(target)})
        workload = workload.model_copy(update={"inputs": inputs})
        content = content_hash(workload)
        other = f"{workload.uuid[:230]}_{content[:8]}"
        uuid, _ = self._claim("workload", definition, workload.uuid, _Claim(content, origin), other)
        return workload.model_copy(update={"uuid": uuid})

    def _is_new(self, trace: Trace) -> bool:
        """Notes a trace, and says if it is new. Key order, spacing and defaults do not matter."""
        rest = trace.model_dump(mode="json", exclude={"workload"}, exclude_defaults=True)
        key = _digest([rest, trace.workload.uuid, trace.workload.model_extra])
        is_new = key not in self._lines_seen
        self._lines_seen.add(key)
        return is_new


def _digest(value: Any) -> bytes:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).digest()


def _blob_hash(path: Path) -> tuple[str, bool]:
    """The SHA-256 of the content, and whether the file is only a Git LFS pointer to it."""
    with path.open("rb") as file:
        head = file.read(len(_LFS_OID) + 66).replace(b"\r\n", b"\n")
        if head.startswith(_LFS_OID):
            return head[len(_LFS_OID) :][:64].decode("ascii", "replace"), True
        file.seek(0)
        return hashlib.file_digest(file, "sha256").hexdigest(), False
