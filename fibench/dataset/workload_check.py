"""Whether a workload fits its definition: axes, inputs, blobs and constraints."""

import ast
import hashlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

import orjson
from safetensors import SafetensorError, safe_open

from fibench.dataset.reading import LFS_HEADER, LFS_POINTER
from fibench.errors import FibenchError, did_you_mean
from fibench.schema import DTYPES, BlobInput, Definition, ScalarInput, TensorSpec, Workload
from fibench.schema.definition import bytes_of, shape_of
from fibench.schema.record import digest

MAX_TENSOR_BYTES = 256 << 30

# Constraints are evaluated outside any sandbox, so they get arithmetic and little else.
_FUNCTIONS = {function.__name__: function for function in (abs, all, any, int, len, max, min, sum)}
# numpy imports through its caller's builtins. A constraint cannot name this one.
_GLOBALS = {"__builtins__": {"__import__": __import__}}
_ATTRIBUTES = {"shape", "ndim", "item", "all", "any", "max", "min", "sum"}
_SYNTAX = (
    *(ast.Expression, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call),
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.Constant, ast.Load),
    *(ast.boolop, ast.unaryop, ast.cmpop, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv),
    *(ast.Mod, ast.BitAnd, ast.BitOr),
)


def all_faults(definition: Definition, workload: Workload, root: Path) -> list[str]:
    """What keeps the workload from running, or else the constraints that it breaks."""
    case = (definition, workload, root)
    return workload_faults(*case) or broken_constraints(*case)


def workload_faults(definition: Definition, workload: Workload, root: Path) -> list[str]:
    """Faults that keep the workload from running."""
    if faults := list(_name_faults(definition, workload)):
        return faults
    axes = definition.axis_values(workload)
    for name, spec in (definition.inputs | definition.outputs).items():
        if bytes_of(spec, axes) > MAX_TENSOR_BYTES:
            faults.append(f"{name} is larger than the limit of {MAX_TENSOR_BYTES >> 30} GiB")
    for name, spec in definition.inputs.items():
        source = workload.inputs.get(name)
        if isinstance(source, BlobInput):
            if fault := _blob_fault(root / source.path, source.tensor_key, spec, axes):
                faults.append(f"{name}: the blob {source.path} {fault}")
        elif isinstance(source, ScalarInput) and spec.shape:
            faults.append(f"{name} is a tensor, but the workload gives a scalar")
        elif source is None and spec.shape is None and not spec.optional:
            faults.append(f"the scalar {name} has no value")
    return faults


def broken_constraints(definition: Definition, workload: Workload, root: Path) -> list[str]:
    """The constraints that an otherwise valid workload breaks, but for those on random values."""
    broken = []
    for constraint in definition.constraints:
        tree = ast.parse(constraint, mode="eval")
        if not is_checkable(constraint):
            continue
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        scope: dict[str, Any] = {**_FUNCTIONS, **definition.axis_values(workload)}
        scope |= {n: _value(definition, workload, n, root) for n in used & definition.inputs.keys()}
        try:
            if not eval(compile(tree, "<constraint>", "eval"), _GLOBALS, scope):
                broken.append(f"breaks the constraint `{constraint}`")
        except (TypeError, AttributeError):
            pass  # It needs the values of a random tensor.
        except (NameError, LookupError, ArithmeticError, ValueError) as error:
            broken.append(f"the constraint `{constraint}` fails: {error}")
    return broken


def is_checkable(constraint: str) -> bool:
    return all(
        isinstance(node, _SYNTAX)
        and (not isinstance(node, ast.Attribute) or node.attr in _ATTRIBUTES)
        and (not isinstance(node, ast.Name) or not node.id.startswith("__"))
        and (not isinstance(node, ast.Constant) or isinstance(node.value, int | float))
        for node in ast.walk(ast.parse(constraint, mode="eval"))
    )


def workload_hash(workload: Workload, root: Path) -> str:
    """Covers axes, scalars and the content of blobs, but not where the blobs lie."""
    inputs: dict[str, Any] = {}
    for name, source in sorted(workload.inputs.items()):
        if isinstance(source, BlobInput):
            with (root / source.path).open("rb") as file:
                inputs[name] = [hashlib.file_digest(file, "sha256").hexdigest(), source.tensor_key]
        else:
            inputs[name] = source.to_dict()
    return digest([sorted(workload.axes.items()), inputs])


def content_hash(workload: Workload) -> str:
    """Equal for two spellings of one workload. Unlike `workload_hash`, it reads no blob."""
    # An input that is not listed is random, and `./blob/x` is `blob/x`.
    inputs = {
        name: [str(PurePosixPath(given.path)), given.tensor_key]
        if isinstance(given, BlobInput)
        else given.to_dict()
        for name, given in workload.inputs.items()
        if given.type != "random"
    }
    text = orjson.dumps([workload.axes, inputs], option=orjson.OPT_SORT_KEYS)
    return hashlib.sha256(text).hexdigest()


def open_blob(path: Path, framework: str) -> Any:
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_HEADER)) == LFS_HEADER:
                raise FibenchError(LFS_POINTER)
        return safe_open(path, framework)
    except FileNotFoundError:
        raise FibenchError("is missing") from None
    except (OSError, SafetensorError) as error:
        raise FibenchError(f"is not a readable safetensors file ({error})") from None


def _name_faults(definition: Definition, workload: Workload) -> Iterator[str]:
    for name in definition.var_axes:
        if name not in workload.axes:
            yield f"the axis {name} has no value"
    for name, value in workload.axes.items():
        if name not in definition.axes:
            yield f"there is no axis {name!r}{did_you_mean(name, definition.axes)}"
        elif definition.axes[name].value not in (None, value):
            yield f"the axis {name} is constant, at {definition.axes[name].value}"
    for name in workload.inputs:
        if name not in definition.inputs:
            yield f"there is no input {name!r}{did_you_mean(name, definition.inputs)}"


def _blob_fault(path: Path, key: str, spec: TensorSpec, axes: dict[str, int]) -> str | None:
    try:
        blob = open_blob(path, "numpy")
    except FibenchError as error:
        return str(error)
    if key not in (keys := blob.keys()):
        return f"has no tensor {key!r}{did_you_mean(key, keys)}"
    stored = blob.get_slice(key)
    dtype, shape = stored.get_dtype(), list(stored.get_shape())
    if spec.dtype == "float4_e2m1" and dtype in ("F4", "U8"):
        # safetensors counts FP4 values, where the format counts the bytes that hold two.
        dtype, shape = "F4", shape if dtype == "U8" else [*shape[:-1], shape[-1] // 2]
    declared = (DTYPES[spec.dtype].safetensors_name, list(shape_of(spec, axes)))
    if (dtype, shape) != declared:
        return f"holds {dtype}{shape}, where the definition declares {declared[0]}{declared[1]}"
    return None


def _value(definition: Definition, workload: Workload, name: str, root: Path) -> Any:
    source, spec = workload.inputs.get(name), definition.inputs[name]
    if isinstance(source, ScalarInput):
        return source.value
    if isinstance(source, BlobInput) and not DTYPES[spec.dtype].is_float:
        return open_blob(root / source.path, "numpy").get_tensor(source.tensor_key)
    shape = shape_of(spec, definition.axis_values(workload))
    return SimpleNamespace(shape=shape, ndim=len(shape))
