"""Finds a family by its name, or by the signature of a definition."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module

from fibench.catalog.family import Constants, Family, Signature
from fibench.catalog.records import hooks_source
from fibench.errors import FibenchError, did_you_mean
from fibench.schema import Definition

_FOLDERS = "attention kv_append causal abc_attention dsa gdn mamba gemm moe rmsnorm rope sampling"
FAMILIES: dict[str, Family] = {
    family.name: replace(family, folder=folder)
    for folder in _FOLDERS.split()
    for family in import_module(f"fibench.catalog.{folder}.family").FAMILIES
}


def resolve(name: str, given: Mapping[str, float]) -> tuple[Family, Constants]:
    """A family, and its constants, with the given values checked and put in."""
    if not (family := FAMILIES.get(name)):
        hint = did_you_mean(name, FAMILIES) or f"; there are {', '.join(FAMILIES)}"
        raise FibenchError(f"there is no family {name!r}{hint}")
    for key, value in given.items():
        if key not in family.constants:
            hint = did_you_mean(key, family.constants) or f"; it has {', '.join(family.constants)}"
            raise FibenchError(f"{name} has no constant {key!r}{hint}")
        is_count = isinstance(family.constants[key], int)
        if type(value) not in ((int,) if is_count else (int, float)) or not 0 < value < 2**31:
            kind = "a whole number" if is_count else "a number"
            raise FibenchError(f"{key} must be {kind} above 0 and below 2**31, not {value!r}")
    constants = {**family.constants, **given}
    for requirement in family.requirements:
        if not requirement.is_met(constants):
            raise FibenchError(f"{name}: {requirement.text}")
    return family, constants


def with_family_rules(definition: Definition) -> Definition:
    """Gives a definition without hooks its family's rules, wherever it has set none of its own."""
    if definition.hooks is not None or not (found := matching_family(definition)):
        return definition
    family, signature = found
    if (constants := family.hook_constants(definition)) is None:
        return definition
    fields = {**family.rules, **definition.to_dict(), "hooks": hooks_source(family, constants)}
    for name, spec in signature.inputs.items():
        usage = spec.model_dump(include={"role", "in_place"}, exclude_unset=True)
        fields["inputs"][name] = usage | fields["inputs"][name]
    return Definition.model_validate(fields)


def matching_family(definition: Definition) -> tuple[Family, Signature] | None:
    """The family with this op type, and with inputs and outputs of these names and ranks."""
    for family in FAMILIES.values():
        if family.op_type == definition.op_type:
            for signature in (family.signature(family.constants), *family.other_signatures):
                if _outline(signature) == _outline(definition):
                    return family, signature
    return None


def _outline(operation: Signature | Definition) -> list[dict[str, int | None]]:
    """The names and ranks of the inputs and outputs, which are what hooks rely on."""
    return [
        {name: None if spec.shape is None else len(spec.shape) for name, spec in specs.items()}
        for specs in (operation.inputs, operation.outputs)
    ]
