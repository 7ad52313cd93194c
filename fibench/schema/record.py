"""The base classes of all records, their hashing, and the field types that they share."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Self

import orjson
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    model_validator,
)
from pydantic_core import PydanticCustomError

from fibench.errors import did_you_mean


class Record(BaseModel):
    """Keeps keys that it does not know, and writes back only what was set."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    def __str__(self) -> str:
        return repr(self)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    def edited(self, **fields: Any) -> Self:
        """A copy with other values. Unlike `model_copy`, it validates, and keeps no cached hash."""
        return self.model_validate(self.to_dict() | fields)

    def to_json(self, *, indent: bool = False) -> bytes:
        options = orjson.OPT_APPEND_NEWLINE | (orjson.OPT_INDENT_2 if indent else 0)
        return orjson.dumps(self.to_dict(), option=options)

    def unknown_keys(self) -> Iterator[str]:
        """Dotted paths of the keys that fibench keeps but does not use."""
        yield from self.model_extra or ()
        for name in type(self).model_fields:
            value = getattr(self, name)
            children = value.items() if isinstance(value, dict) else [("", value)]
            for key, child in children:
                if isinstance(child, Record):
                    prefix = f"{name}.{key}".rstrip(".")
                    yield from (f"{prefix}.{unknown}" for unknown in child.unknown_keys())


class HandWritten(Record):
    """Refuses a key that looks like a misspelt field, since a typo must not become a default."""

    # Keys that give away another format, and what to tell the user.
    foreign_keys: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_typos(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        absent = cls.model_fields.keys() - data.keys()
        for key in data:
            if key in cls.model_fields:
                continue
            foreign = cls.foreign_keys.get(key)
            hint = f": {foreign}" if foreign else did_you_mean(str(key), absent, cutoff=0.75)
            if hint:
                raise PydanticCustomError(
                    "unknown_key", "unknown key '{key}'{hint}", {"key": key, "hint": hint}
                )
        return data


LAYOUT_2025 = "this file is in FlashInfer-Bench's 2025 layout"


def digest(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value)).hexdigest()[:32]


def _stay_inside(path: str) -> str:
    parsed = PurePosixPath(path)
    if parsed.is_absolute() or ".." in parsed.parts or not parsed.parts or "\0" in path:
        raise ValueError(f"{path!r} must be a relative path without '..'")
    return path


def _non_finite_as_text(value: float) -> float | str:
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


Name = Annotated[str, Field(min_length=1, max_length=240)]
RelativePath = Annotated[str, AfterValidator(_stay_inside)]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
SpeltNonFinite = PlainSerializer(_non_finite_as_text, return_type=Any, when_used="json")
