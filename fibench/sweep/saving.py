"""Saves the records that a sweep generated once a trace needs them, and leaves nothing else."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from fibench.dataset import Dataset
from fibench.dataset.writing import write_file, write_new
from fibench.schema import Workload
from fibench.schema.workload import SWEEP_SUFFIX
from fibench.sweep.target import Variant


class Saver:
    """Adds one variant's definition, solutions and workloads to the dataset, each at most once."""

    def __init__(self, dataset: Dataset, variant: Variant) -> None:
        self._dataset, self._variant = dataset, variant
        name = variant.definition.name
        self._workloads = {workload.uuid for workload in dataset.workloads(name)}
        self._only_in_traces = bool(dataset.unfiled_workloads(name))
        self._is_defined = any(f.record.name == name for f in dataset.filed_definitions(name))
        self._solutions = {solution.name for solution in dataset.solutions(name)}
        self.needed_blobs: set[Path] = set()

    def save(self, label: str, workload: Workload) -> None:
        dataset, definition = self._dataset, self._variant.definition
        solution = self._variant.solutions[label]
        self.needed_blobs.update(map(Path, workload.blob_paths))
        if not self._is_defined:
            write_new(dataset.definition_path(definition), definition.to_json(indent=True))
            self._is_defined = True
        if solution.name not in self._solutions and label not in self._variant.external:
            write_new(dataset.solution_path(definition, solution), solution.to_json(indent=True))
            self._solutions.add(solution.name)
        if workload.uuid not in self._workloads and not self._only_in_traces:
            dataset.append_workloads(definition, [workload], SWEEP_SUFFIX)
            self._workloads.add(workload.uuid)


@contextmanager
def temporary_blobs(
    root: Path, blobs: Mapping[str, bytes], keep: Container[Path] = ()
) -> Iterator[None]:
    """Writes blobs into the dataset for the judge, then removes the new ones not in `keep`."""
    new = {Path(name): content for name, content in blobs.items() if not (root / name).exists()}
    try:
        for path, content in new.items():
            write_file(root / path, content)
        yield
    finally:
        for path in (path for path in new if path not in keep):
            with suppress(OSError):
                (root / path).unlink()
                for folder in path.parents[:-1]:
                    (root / folder).rmdir()
