"""Files what a sweep made once a trace needs it, and leaves nothing else behind."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from fibench.dataset import Dataset
from fibench.dataset.writing import write_file, write_new
from fibench.schema import BlobInput, Workload
from fibench.sweep.variants import Variant

SUFFIX = ".sweep.jsonl"


class Filing:
    def __init__(self, dataset: Dataset, variant: Variant) -> None:
        self._dataset, self._variant = dataset, variant
        name = variant.definition.name
        self._workloads = {workload.uuid for workload in dataset.workloads(name)}
        # Workloads that are only in traces would be hidden by the first one to be filed.
        has_filed = any(dataset.filed_traces("workloads", name))
        self._lives_in_traces = bool(self._workloads) and not has_filed
        self._is_defined = any(f.record.name == name for f in dataset.filed_definitions(name))
        self._solutions = {solution.name for solution in dataset.solutions(name)}
        self._borrowed: set[Path] = set()

    @contextmanager
    def lending(self, blobs: Mapping[str, bytes]) -> Iterator[None]:
        """The judge reads blobs from the dataset, so they lie there even if nothing is saved."""
        root = self._dataset.root
        try:
            for name, content in blobs.items():
                if not (root / name).exists():
                    self._borrowed.add(root / name)
                    write_file(root / name, content)
            yield
        finally:
            while self._borrowed:
                path = self._borrowed.pop()
                with suppress(OSError):
                    path.unlink()
                    for folder in path.relative_to(root).parents[:-1]:
                        (root / folder).rmdir()

    def keep(self, label: str, workload: Workload) -> None:
        dataset, definition = self._dataset, self._variant.definition
        solution = self._variant.solutions[label]
        blobs = (source for source in workload.inputs.values() if isinstance(source, BlobInput))
        self._borrowed -= {dataset.root / blob.path for blob in blobs}
        if not self._is_defined:
            write_new(dataset.definition_path(definition), definition.to_json(indent=True))
            self._is_defined = True
        if solution.name not in self._solutions and label not in self._variant.unfiled:
            write_new(dataset.solution_path(definition, solution), solution.to_json(indent=True))
            self._solutions.add(solution.name)
        if workload.uuid not in self._workloads and not self._lives_in_traces:
            dataset.append_workloads(definition, [workload], SUFFIX)
            self._workloads.add(workload.uuid)
