"""Copies of definitions and solutions for other constants or another dtype."""

import re
from collections.abc import Mapping
from typing import TypeVar

from fibench.catalog.families import matching_family, resolve
from fibench.catalog.family import Constants, Family
from fibench.catalog.records import make_definition
from fibench.schema import Definition, Solution
from fibench.schema.definition import dtype_of

VARIANT_DTYPES = ("bfloat16", "float16", "float32")
# With a dtype and a hash, a name stays within the 200 characters that a blob's file name allows.
_LONGEST_STEM = 181

Named = TypeVar("Named", Definition, Solution)


def find_origin(definition: Definition) -> tuple[Family | None, Constants]:
    """The family and constants that make exactly this definition, if there are any."""
    if found := matching_family(definition):
        family = found[0]
        stated = {**definition.const_axes, **(family.hook_constants(definition) or {})}
        constants = {name: stated.get(name, value) for name, value in family.constants.items()}
        if make_definition(family, constants, definition.name).hash == definition.hash:
            return family, constants
    return None, {}


def make_variant(family: Family, given: Constants) -> Definition:
    """The family's definition, with a name that shows every constant that is not the default."""
    _, constants = resolve(family.name, given)
    suffix = "".join(
        f"_{name}{value}"
        for name, value in constants.items()
        if f"{{{name}}}" not in family.name_pattern and value != family.constants[name]
    )
    return make_definition(family, constants, family.name_pattern.format_map(constants) + suffix)


def with_dtype(definition: Definition, dtype: str | None) -> Definition:
    """Changes every tensor that has the definition's narrowest float type."""
    if dtype in (None, old := dtype_of(definition)):
        return definition
    fields, name = definition.to_dict(), f"{definition.name[:_LONGEST_STEM]}_{dtype}"
    for spec in (*fields["inputs"].values(), *fields["outputs"].values()):
        if spec["dtype"] == old and spec["shape"] is not None:
            spec["dtype"] = dtype
    return Definition.model_validate(fields | {"name": name})


def carried(solution: Solution, definition: Definition) -> Solution:
    """The same sources as a solution of another definition. Its description names the original."""
    stem = solution.name.removesuffix(f"_{solution.definition}")
    name = f"{stem[: 230 - len(definition.name)]}_{definition.name}"
    copy = solution.edited(name=name, definition=definition.name)
    note = f"Carried over from {original_name(solution) or solution.name} as {copy.hash[:8]}."
    return copy.edited(description="\n".join(filter(None, [solution.description, note])))


def original_name(solution: Solution) -> str | None:
    """The solution that this one was carried over from, unless this one was edited since."""
    last_line = (solution.description or "").rpartition("\n")[2]
    found = re.fullmatch(rf"Carried over from (.+) as {solution.hash[:8]}\.", last_line)
    return found[1] if found else None


def with_free_name(record: Named, taken: Mapping[str, str]) -> Named:
    """Adds the record's hash to its name, if `taken` has another hash under that name."""
    if taken.get(record.name, record.hash) == record.hash:
        return record
    return record.edited(name=f"{record.name[:230]}_{record.hash[:8]}")
