"""Builds a family's definition, solutions and workloads for a set of constants."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from safetensors.numpy import save

from fibench.catalog.bundling import bundle, call, entry_point
from fibench.catalog.family import Case, Constants, Family, Kernel
from fibench.dataset.dataset import blob_path
from fibench.dataset.packing import single_file_solution
from fibench.schema import Axis, Definition, Solution, Workload
from fibench.schema.record import digest
from fibench.schema.solution import BASELINE_AUTHOR, Language

_HOOK_PARAMETERS = {
    "generate": ("axes", "inputs", "fresh", "generator"),
    "compare": ("inputs", "outputs", "expected"),
    "cost": ("axes", "inputs"),
}
_LIBRARIES: dict[str, tuple[Language, list[str], list[str]]] = {
    "torch": ("python", ["CPU", "NVIDIA GPU"], []),
    "sdpa": ("python", ["CPU", "NVIDIA GPU"], []),
    "triton": ("triton", ["NVIDIA GPU"], ["triton"]),
    "flashinfer": ("python", ["NVIDIA GPU"], ["flashinfer"]),
    "fla": ("python", ["NVIDIA GPU"], ["fla"]),
    "fa2": ("python", ["NVIDIA GPU"], ["flash_attn"]),
    "fa3": ("python", ["NVIDIA H100", "NVIDIA H200"], ["flash_attn_interface"]),
}


def make_definition(family: Family, constants: Constants, name: str | None = None) -> Definition:
    signature = family.signature(constants)
    values = {**constants, **signature.derived_axes}
    specs = signature.inputs | signature.outputs
    axes = [axis for spec in specs.values() for axis in spec.shape or ()]
    plain = (kernel for kernel in family.kernels if kernel.library == "torch")
    reference = Kernel("torch", "", family.reference) if family.reference else next(plain)
    return Definition(
        name=name or family.name_pattern.format_map(constants),
        op_type=family.op_type,
        description=family.description.format_map(constants),
        axes={
            axis: Axis(type="const", value=values[axis]) if axis in values else Axis(type="var")
            for axis in (*axes, *signature.derived_axes)
        },
        constraints=signature.constraints,
        inputs=signature.inputs,
        outputs=signature.outputs,
        reference=_source(family, reference, list(signature.inputs), constants, with_setup=False),
        hooks=hooks_source(family, constants),
        **family.rules,
    )


def hooks_source(family: Family, constants: Constants) -> str:
    targets = {hook: f"{family.folder}.hooks:{name}" for hook, name in family.hooks.items()}
    entry_points = [
        entry_point(hook, names, call("return", targets[hook], _arguments(names, constants)))
        for hook, names in _HOOK_PARAMETERS.items()
        if hook in targets
    ]
    return bundle(targets.values(), entry_points)


def make_solutions(
    family: Family, constants: Constants, definition: Definition
) -> Iterator[Solution]:
    for kernel in family.kernels:
        language, hardware, dependencies = _LIBRARIES[kernel.library]
        source = _source(family, kernel, list(definition.inputs), constants, with_setup=True)
        yield single_file_solution(
            source,
            {"language": language, "target_hardware": hardware, "dependencies": dependencies},
            name=f"{kernel.library}_{definition.name}",
            definition=definition.name,
            author=BASELINE_AUTHOR if kernel is family.kernels[0] else "fibench",
            description=kernel.description,
        )


def make_workload(definition: Definition, case: Case) -> tuple[Workload, dict[str, bytes]]:
    """The workload, and its blob, if it has one, by its path in the dataset."""
    identity = workload_id(definition, case)
    path = blob_path(definition, identity)
    sizes, arrays = dict(case), {}
    inputs: dict[str, dict[str, Any]] = {}
    for key, spec in definition.inputs.items():
        if key not in case:
            inputs[key] = {"type": "random"}
        elif spec.shape is None:
            inputs[key] = {"type": "scalar", "value": case[key]}
        else:
            inputs[key] = {"type": "safetensors", "path": f"./{path}", "tensor_key": key}
            arrays[key] = np.array(case[key], spec.dtype)
            sizes |= zip(spec.shape, arrays[key].shape, strict=True)
    axes = {axis: sizes[axis] for axis in definition.var_axes}
    workload = Workload.model_validate({"axes": axes, "inputs": inputs, "uuid": str(identity)})
    return workload, {path: save(arrays)} if arrays else {}


def workload_id(definition: Definition, case: Case) -> uuid.UUID:
    return uuid.UUID(digest([definition.name, case]), version=4)


def _source(
    family: Family, kernel: Kernel, inputs: list[str], constants: Constants, *, with_setup: bool
) -> str:
    """Without `with_setup`, as in a reference, `run` also calls the kernel's setup function."""
    run = f"{family.folder}.{kernel.run}"
    steps = {"plan": f"{run.partition(':')[0]}:{kernel.setup}"} if kernel.setup else {}
    steps |= {name: f"{family.folder}.{target}" for name, target in kernel.steps.items()}
    arguments = _arguments([*inputs, *steps], constants)
    body = [call(f"{name} =", target, arguments) for name, target in steps.items()]
    body.append(call("return", run, arguments))
    if kernel.setup and with_setup:
        entry_points = [
            entry_point("setup", inputs, body[0], '    return {"plan": plan}'),
            entry_point("run", [*inputs, "*", "plan"], *body[1:]),
        ]
    else:
        entry_points = [entry_point("run", inputs, *body)]
    return bundle([*steps.values(), run], entry_points)


def _arguments(variables: Sequence[str], constants: Constants) -> dict[str, str]:
    literals = {name: repr(value) for name, value in constants.items()}
    return literals | {name: name for name in variables}
