"""What a dataset holds now, against which `dataset.current` judges its traces."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

from fibench.build.digests import cached_digest
from fibench.build.imports import fingerprints
from fibench.catalog.families import with_family_rules
from fibench.check.strictness import strictness
from fibench.dataset import Dataset
from fibench.dataset.current import Version, tolerance_of
from fibench.dataset.workload_check import open_blob, workload_hash
from fibench.errors import FibenchError
from fibench.schema import BlobInput, Definition, Solution, Tolerance, Workload
from fibench.schema.workload import SWEEP_SUFFIX


class DatasetState:
    """Nothing counts as changed where that cannot be told, as for a record that is not filed.

    With `runs_here`, the solutions are about to run on this machine, so every package that one
    imported must be the same here. Otherwise only the user's own packages are compared, since
    results are also read on machines with other installs. `tolerance` replaces the definitions'.
    """

    def __init__(
        self,
        definitions: Iterable[Definition],
        solutions: Iterable[Solution],
        *,
        runs_here: bool = False,
        tolerance: Tolerance | None = None,
    ) -> None:
        self._definitions = {one.name: one for one in definitions}
        self._solutions = {(one.definition, one.name): one for one in solutions}
        self._runs_here, self._tolerance = runs_here, tolerance
        self._root = Path()
        self._workloads: defaultdict[str, dict[str, Workload]] = defaultdict(dict)
        self._swept: set[tuple[str, str]] = set()
        self._strictness: dict[object, tuple[bool, bool]] = {}
        self._digest = cache(lambda name: fingerprints([name], installed=runs_here).get(name))
        self._workload_hash = cache(self._hash_workload)

    def read_workloads(self, dataset: Dataset, definition: str | None = None) -> "DatasetState":
        """Until this is called, no workload counts as changed."""
        self._root = dataset.root
        for line in dataset.filed_traces("workloads", definition):
            name, workload = line.record.definition, line.record.workload
            is_first = self._workloads[name].setdefault(workload.uuid, workload) is workload
            if is_first and line.path.name.endswith(SWEEP_SUFFIX):
                self._swept.add((name, workload.uuid))
        return self

    @property
    def has_workloads(self) -> bool:
        return any(self._workloads.values())

    def has_definition_changed(self, version: Version) -> bool:
        filed = self._definitions.get(version.definition)
        return filed is not None and version.definition_hash not in (None, filed.hash)

    def has_solution_changed(self, version: Version) -> bool:
        filed = self._solutions.get((version.definition, version.solution))
        if filed is not None and version.solution_hash not in (None, filed.hash):
            return True
        return any(
            self._digest(name) != digest and (self._runs_here or self._digest(name))
            for name, digest in version.imports or ()
        )

    def has_workload_changed(
        self, definition: str, workload: Workload, measured_hash: str | None
    ) -> bool:
        """Whether it was removed or edited. Some datasets have workloads only in their traces."""
        if not self._workloads[definition]:
            return False
        if (filed := self._workloads[definition].get(workload.uuid)) is None:
            return True
        if measured_hash and (digest := self._workload_hash(definition, workload.uuid)):
            return digest != measured_hash
        return _content(filed) != _content(workload)

    def is_swept(self, definition: str, uuid: str) -> bool:
        return (definition, uuid) in self._swept

    def strictness(self, definition: str, settings: Mapping[str, Any]) -> tuple[bool, bool]:
        """Whether a trace's tolerance is looser than the definition's, and whether stricter."""
        if "tolerance" not in settings:
            return False, False
        key = (definition, tolerance_of(settings))
        if key not in self._strictness:
            filed = self._definitions.get(definition)
            ruled = filed and with_family_rules(filed)
            standard = self._tolerance or (ruled.tolerance if ruled else Tolerance())
            try:
                used = Tolerance.model_validate(settings["tolerance"])
            except ValueError:
                self._strictness[key] = (True, True)
            else:
                self._strictness[key] = strictness(ruled, used, standard)
        return self._strictness[key]

    def _hash_workload(self, definition: str, uuid: str) -> str | None:
        """A filed workload's hash. None if it has no blobs, or if they were not downloaded."""
        workload = self._workloads[definition][uuid]
        blobs = [self._root / path for path in sorted(workload.blob_paths)]
        with suppress(FibenchError, OSError):
            for path in blobs:
                open_blob(path, "numpy")
            compute = partial(workload_hash, workload, self._root)
            return cached_digest(workload.to_json().decode(), blobs, compute) if blobs else None
        return None


def _content(workload: Workload) -> object:
    """A workload's axes and inputs, to compare. Scalars are text, in which NaN equals itself."""
    inputs = {
        name: (PurePosixPath(source.path), source.tensor_key)
        if isinstance(source, BlobInput)
        else (source.type, repr(getattr(source, "value", None)))
        for name, source in workload.inputs.items()
    }
    return workload.axes, inputs
