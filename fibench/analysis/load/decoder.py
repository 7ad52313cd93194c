"""The trace records mirrored as msgspec structs, which decode about 50 times faster.

A struct is never more lenient than its record, and may be stricter: a line that it refuses goes
to the record reader. It has only the keys seen so far in valid traces, so an optional field costs
nothing until it is used, and a key that fibench does not know is read as fast as any other.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, get_args

from msgspec import Meta, Raw, Struct, defstruct
from msgspec.json import Decoder
from pydantic.fields import FieldInfo

from fibench.analysis.load.columns import BRANCHES, Keys, kind_of
from fibench.schema import (
    Correctness,
    Evaluation,
    Measurement,
    Performance,
    Provenance,
    Record,
    Status,
    Trace,
)
from fibench.schema.roofline import Roofline

_RECORDS: dict[str, type[Record]] = {
    "evaluation": Evaluation,
    "correctness": Correctness,
    "performance": Performance,
    "autograd": Performance,
    "backward": Performance,
    "forward": Performance,
    "roofline": Roofline,
    "provenance": Provenance,
}
_MAX_KEYS = 200

_Name = Annotated[str, Meta(min_length=1, max_length=240)]
_Number = Annotated[float, Meta(ge=0)]
_TYPES: dict[str, Any] = {
    "name": _Name,
    "moment": _Name,
    "text": str,
    "time": _Number,
    "float": _Number,
    "int": Annotated[int, Meta(ge=0, le=2**63 - 1)],
    "flag": bool,
}


@dataclass(frozen=True)
class Cell:
    """A value that goes straight to its column."""

    keys: Keys
    is_checked: bool = True
    """False for an unknown key, whose value may be any JSON."""


@dataclass(frozen=True)
class Part:
    """JSON that many lines repeat, such as a workload. Each distinct one is parsed once."""

    keys: Keys
    annotation: Any


@dataclass(frozen=True)
class Branch:
    struct: type[Struct]
    children: list["Cell | Part | Branch"]
    """In the order of the struct's fields."""
    blank: Struct
    """An empty struct, for the lines that lack this branch."""


class _Member(NamedTuple):
    child: Cell | Part | Branch
    annotation: Any
    default: tuple[Any, ...] = (None,)
    """Empty if the key is required."""


class TraceDecoder:
    """Decodes lines into structs, and adds to the structs each key that it meets."""

    def __init__(self) -> None:
        self._seen: dict[type[Record], set[str]] = defaultdict(set)
        self._seen[Trace] |= Trace.model_fields.keys()
        self._seen[Evaluation] |= {"correctness", "performance"}
        self._build()

    def learn(self, trace: Trace) -> bool:
        """Makes room for the trace's keys, and says whether any was new."""
        size = sum(map(len, self._seen.values()))
        for record in _records(trace) if size < _MAX_KEYS else ():
            self._seen[type(record)] |= set(filter(_is_attribute, record.model_fields_set))
        if has_grown := sum(map(len, self._seen.values())) > size:
            self._build()
        return has_grown

    def _build(self) -> None:
        self.root = self._mirror(Trace, ())
        self.decode = Decoder(self.root.struct).decode

    def _mirror(self, model: type[Record], parent: Keys) -> Branch:
        members = {
            key: _Member(Cell((*parent, key), is_checked=False), Any) for key in self._seen[model]
        }
        for name, field in model.model_fields.items():
            if name not in members and field.default is None:
                continue
            member = self._member(model, field, (*parent, name))
            # A trace without its optional keys is a workload, not a result.
            if field.is_required() or model is Trace:
                member = member._replace(default=())
            elif not isinstance(member.child, Part):
                is_nullable = NoneType in get_args(field.annotation)
                annotation = member.annotation | None if is_nullable else member.annotation
                member = _Member(member.child, annotation, (field.default,))
            members[name] = member
        return _branch(members)

    def _member(self, model: type[Record], field: FieldInfo, keys: Keys) -> _Member:
        if keys[-1] in _RECORDS and keys in BRANCHES:
            return _holding(self._mirror(_RECORDS[keys[-1]], keys))
        if keys[-1] == "measurements":
            inner = sorted(branch for branch in BRANCHES if branch[:-1] == keys)
            return _holding(_branch({k[-1]: _holding(self._mirror(Measurement, k)) for k in inner}))
        if field.annotation is Status:
            return _Member(Cell(keys), Literal[tuple(status.value for status in Status)])
        if (kind := kind_of(keys)) == "json":
            return _Member(Part(keys, field.annotation), Raw)
        if model is Correctness:
            return _Member(Cell(keys), _Number | Literal["NaN", "Infinity"])
        return _Member(Cell(keys), _TYPES["int" if int in get_args(field.annotation) else kind])


def _branch(members: dict[str, _Member]) -> Branch:
    fields: list[Any] = [
        (name, member.annotation, *member.default) for name, member in members.items()
    ]
    struct = defstruct("Mirror", fields, kw_only=True, gc=False, forbid_unknown_fields=True)
    children = [member.child for member in members.values()]
    return Branch(struct, children, struct(**dict.fromkeys(members)))


def _holding(branch: Branch) -> _Member:
    return _Member(branch, branch.struct)


def _records(record: Record) -> Iterator[Record]:
    yield record
    for name in _RECORDS.keys() & type(record).model_fields.keys():
        if child := getattr(record, name):
            yield from _records(child)
    if isinstance(record, Performance):
        yield from (record.measurements or {}).values()


def _is_attribute(key: str) -> bool:
    return key.isascii() and key.isidentifier() and not key.startswith("_")
