"""Filters on traces and profiles, such as by solution or by hardware."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fibench.analysis.load.columns import AXES, FIELDS, Keys
from fibench.errors import require_one_of
from fibench.schema import Status
from fibench.schema.workload import SWEEP_KEY

Names = str | Iterable[str] | None


@dataclass(frozen=True)
class Filters:
    """The values that each filtered column may have."""

    allowed: dict[str, frozenset[str]]
    fields: frozenset[Keys] | None = None
    """Besides the axes, the only fields that are needed. None stands for all."""

    @classmethod
    def of(cls, **filters: Names) -> "Filters":
        allowed = {
            column: frozenset([names] if isinstance(names, str) else names)
            for column, names in filters.items()
            if names is not None
        }
        if "status" in allowed:
            allowed["status"] = frozenset(map(_status, allowed["status"]))
        return cls(allowed)

    def of_columns(self, names: Iterable[str]) -> "Filters":
        """Keeps only these columns. Every field of a line is still validated."""
        fields = frozenset(FIELDS[name].keys for name in (*names, *self.allowed)) | {
            ("workload", SWEEP_KEY)
        }
        return Filters(self.allowed, fields)

    def needs(self, keys: Keys) -> bool:
        return self.fields is None or keys in self.fields or keys[:-1] == AXES

    def accepts(self, column: str, value: str) -> bool:
        """A hardware filter matches any part of the name, in upper or lower case."""
        if column not in self.allowed:
            return True
        if column == "hardware":
            return any(part.casefold() in value.casefold() for part in self.allowed[column])
        return value in self.allowed[column]

    def prefilter(self) -> Callable[[bytes], bool] | None:
        """A test on a line's bytes that is true for every selected trace, and for few others."""
        groups = [
            (column == "hardware", [_spelling(column, name) for name in names])
            for column, names in self.allowed.items()
            if all(map(_is_plain, names))
        ]

        def may_be_selected(line: bytes) -> bool:
            for any_case, spellings in groups:
                if not any(map((line.lower() if any_case else line).__contains__, spellings)):
                    # A torn line may have lost the name, and must still be reported.
                    return not line[-8:].rstrip().endswith(b"}")
            return True

        return may_be_selected if groups else None


def _spelling(column: str, name: str) -> bytes:
    return (name.lower() if column == "hardware" else f'"{name}"').encode()


def _is_plain(name: str) -> bool:
    """Whether every JSON writer leaves the name unescaped."""
    return name.isascii() and name.isprintable() and not set(name) & set("\"\\/<>&'+=")


def _status(name: str) -> str:
    require_one_of(name.upper(), Status.__members__, f"there is no status {name!r}")
    return name.upper()
