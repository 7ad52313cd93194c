"""What a user asks about: the axes of a kernel, or the kernels of a step."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import permutations
from numbers import Integral
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fibench.analysis.prediction.work import PAGES_READ, POOL, Axes
from fibench.dataset.reading import explain, read_bytes
from fibench.dataset.workload_check import broken_constraints
from fibench.errors import FibenchError, require_one_of
from fibench.schema import Definition, Workload

Kernels = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
Offset = tuple[str, str, int]
"""An axis, another, and by how much the first is larger."""
MAX_SIZE = 2**40


class Call(BaseModel):
    model_config = ConfigDict(extra="forbid")

    definition: str
    solution: str | None = None
    axes: dict[str, Any] = Field(default_factory=dict)
    count: int = Field(default=1, ge=1, le=MAX_SIZE, strict=True)


def calls_of(kernels: Kernels) -> list[Call]:
    """The calls of a step, from a list or from a YAML or JSON file that holds one."""
    entries: Any = kernels
    if isinstance(kernels, str | os.PathLike):
        try:
            entries = yaml.safe_load(read_bytes(Path(kernels)))
        except yaml.YAMLError as error:
            raise FibenchError(f"{kernels} is neither YAML nor JSON: {error}") from None
    is_list = isinstance(entries, Iterable) and not isinstance(entries, str | Mapping)
    calls = []
    for number, entry in enumerate(entries if is_list else (), 1):
        try:
            calls.append(Call.model_validate(entry))
        except ValidationError as error:
            raise FibenchError(f"kernel {number} of the step: {explain(error)[0]}") from None
    if not calls:
        raise FibenchError("a step is a list of kernels, each with a definition and axes")
    return calls


def complete_axes(
    given: Mapping[str, Any], definition: Definition | None, measured: Sequence[Axes]
) -> dict[str, int]:
    """Checks the axes, and adds those that follow from them."""
    needed = definition.var_axes if definition else list(measured[0])
    for name, size in given.items():
        if (
            isinstance(size, bool)
            or not isinstance(size, Integral)
            or not 0 <= int(size) <= MAX_SIZE
        ):
            raise FibenchError(f"{name} must be a whole number from 0 to 2**40, not {size!r}")
        if definition and name in definition.axes:
            if (constant := definition.axes[name].value) not in (None, size):
                raise FibenchError(f"the axis {name} is constant, at {constant}")
        else:
            require_one_of(name, needed, f"there is no axis {name!r}")
    known = {name: int(size) for name, size in given.items() if name in needed}
    alike = [axes for axes in measured if axes.keys() >= {*needed}]
    for name, other, distance in (
        *_declared_offsets(definition),
        *_measured_offsets(needed, alike),
    ):
        if other in known:
            known.setdefault(name, max(known[other] + distance, 0))
    if PAGES_READ in known:
        known.setdefault(POOL, known[PAGES_READ])
    axes = {name: known[name] for name in needed if name in known}
    if missing := [name for name in needed if name not in axes]:
        raise FibenchError(f"give a size for each axis; there is none for {', '.join(missing)}")
    if definition:
        workload = Workload(axes=axes, inputs={}, uuid="predicted")
        if broken := broken_constraints(definition, workload, Path()):
            raise FibenchError(f"for this shape of {definition.name}: {broken[0]}")
    return axes


def _declared_offsets(definition: Definition | None) -> Iterator[Offset]:
    for constraint in definition.constraints if definition else ():
        if found := re.fullmatch(r"(\w+) *== *(\w+) *\+ *(\d+)", constraint):
            yield found[1], found[2], int(found[3])
            yield found[2], found[1], -int(found[3])


def _measured_offsets(names: Sequence[str], measured: Sequence[Axes]) -> Iterator[Offset]:
    """Axes that kept their distance as they varied."""
    for name, other in permutations(names, 2):
        distances = {axes[name] - axes[other] for axes in measured}
        if len(distances) == 1 and len({axes[other] for axes in measured}) > 1:
            yield name, other, distances.pop()
