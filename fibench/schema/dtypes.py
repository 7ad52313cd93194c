"""The tensor element types of the format."""

import sys
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from fibench.errors import did_you_mean
from fibench.schema.record import AnyCase


class DTypeFacts(NamedTuple):
    torch_name: str
    safetensors_name: str
    itemsize: int
    is_float: bool


DTYPES = {
    "float64": DTypeFacts("float64", "F64", 8, True),
    "float32": DTypeFacts("float32", "F32", 4, True),
    "float16": DTypeFacts("float16", "F16", 2, True),
    "bfloat16": DTypeFacts("bfloat16", "BF16", 2, True),
    "float8_e4m3fn": DTypeFacts("float8_e4m3fn", "F8_E4M3", 1, True),
    "float8_e5m2": DTypeFacts("float8_e5m2", "F8_E5M2", 1, True),
    # An element is one byte, which holds two values.
    "float4_e2m1": DTypeFacts("float4_e2m1fn_x2", "F4", 1, True),
    "int64": DTypeFacts("int64", "I64", 8, False),
    "int32": DTypeFacts("int32", "I32", 4, False),
    "int16": DTypeFacts("int16", "I16", 2, False),
    "int8": DTypeFacts("int8", "I8", 1, False),
    "uint8": DTypeFacts("uint8", "U8", 1, False),
    "bool": DTypeFacts("bool", "BOOL", 1, False),
}


_LARGEST_FLOATS = {
    "float64": sys.float_info.max,
    "float32": 3.4028235e38,
    "float16": 65504,
    "bfloat16": 3.3895314e38,
    "float8_e4m3fn": 448,
    "float8_e5m2": 57344,
    "float4_e2m1": 6,
}


def range_of(name: str) -> tuple[float, float]:
    """The least and the greatest finite value."""
    if name in _LARGEST_FLOATS:
        return -_LARGEST_FLOATS[name], _LARGEST_FLOATS[name]
    count = 256 ** DTYPES[name].itemsize
    return (0, count - 1) if name == "uint8" else (-count // 2, count // 2 - 1)


def _known(name: str) -> str:
    if name not in DTYPES:
        hint = did_you_mean(name, DTYPES) or f"; use one of {', '.join(DTYPES)}"
        raise ValueError(f"unknown dtype {name!r}{hint}")
    return name


DType = Annotated[str, AnyCase, AfterValidator(_known)]
