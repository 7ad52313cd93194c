"""The rows that `fibench list` prints, and the text of `fibench show`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from fibench.dataset.dataset import Dataset
from fibench.schema import Definition, Solution

Rows = list[dict[str, Any]]


def _definitions(dataset: Dataset, name: str | None) -> Rows:
    solutions = Counter(solution.definition for solution in dataset.solutions(name))
    workloads = Counter(f.record.definition for f in dataset.filed_traces("workloads", name))
    return [
        {
            "name": definition.name,
            "op_type": definition.op_type,
            "solutions": solutions[definition.name],
            "workloads": workloads[definition.name],
        }
        for definition in ([dataset.definition(name)] if name else dataset.definitions())
    ]


def _solutions(dataset: Dataset, definition: str | None) -> Rows:
    return [
        {
            "name": solution.name,
            "definition": solution.definition,
            "author": solution.author,
            "language": solution.spec.language,
        }
        for solution in dataset.solutions(definition and dataset.definition(definition).name)
    ]


def _workloads(dataset: Dataset, name: str | None) -> Rows:
    calls = dataset.calls()
    return [
        {"uuid": workload.uuid, "definition": definition.name, "axes": workload.axes}
        | ({"calls": calls[definition.name, workload.uuid]} if calls else {})
        for definition in ([dataset.definition(name)] if name else dataset.definitions())
        for workload in dataset.workloads(definition.name)
    ]


LISTINGS = {"definitions": _definitions, "solutions": _solutions, "workloads": _workloads}


def cell(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={item}" for key, item in value.items())
    return str(value)


def signature_lines(definition: Definition) -> Iterator[str]:
    for heading, tensors in (("inputs", definition.inputs), ("outputs", definition.outputs)):
        yield f"{heading}:"
        for name, spec in tensors.items():
            sizes = [_axis_text(definition, axis) for axis in spec.shape or ()]
            shape = " scalar" if spec.shape is None else f"[{', '.join(sizes)}]"
            yield f"  {name}: {spec.dtype}{shape}{', updated in place' if spec.in_place else ''}"


def _axis_text(definition: Definition, name: str) -> str:
    value = definition.axes[name].value
    return name if value is None else f"{name}={value}"


def describe(record: Definition | Solution) -> Iterator[str]:
    yield record.name
    if record.description:
        yield record.description
    if isinstance(record, Definition):
        yield from signature_lines(record)
        yield from (f"constraint: {constraint}" for constraint in record.constraints)
        yield f"\n--- reference\n{record.reference}"
    else:
        yield f"definition: {record.definition}\nauthor: {record.author}"
        yield from (f"{key}: {value}" for key, value in record.spec.to_dict().items())
        yield from (f"\n--- {source.path}\n{source.content}" for source in record.sources)
