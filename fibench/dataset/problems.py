"""What is wrong with a file or a line, and how to tell the user without repeating it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from fibench.errors import FibenchError

_MOST_CAUSES = 20
# Numbers, paths and uuids vary between the messages of one cause. Quoted names tell causes apart.
_DETAIL = re.compile(r"""('[^']*'|`[^`]*`)|(?<=uuid )\S+|(?<![^\s'`])[^\s'`\d/]*+[\d/][^\s'`]*""")


@dataclass(frozen=True)
class Problem:
    path: Path
    line: int | None
    message: str
    severity: Literal["error", "warning"] = "error"

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}" if self.line else str(self.path)

    def as_warning(self) -> "Problem":
        return replace(self, severity="warning")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"path": str(self.path).encode(errors="backslashreplace").decode()}


class BadRecord(FibenchError):
    def __init__(self, problem: Problem) -> None:
        super().__init__(str(problem))
        self.problem = problem


def cause_of(message: str) -> str:
    """A message without its numbers and paths, by which messages of one cause are grouped."""
    return _DETAIL.sub(r"\1", message)


def by_cause(problems: Iterable[Problem]) -> list[Problem]:
    """The first problem of each cause, with a message that says where else it occurs."""
    groups: defaultdict[tuple[str, str], list[Problem]] = defaultdict(list)
    for problem in dict.fromkeys(problems):
        groups[problem.severity, cause_of(problem.message)].append(problem)
    return [_joined(*group) for group in groups.values()]


def summarize(problems: Iterable[Problem]) -> list[str]:
    """A line for each of the first few causes, for a command whose job is something else."""
    lines = list(map(str, by_cause(problems)))
    if (more := len(lines) - _MOST_CAUSES) > 0:
        lines[_MOST_CAUSES:] = [f"and {more} more, which `fibench validate` lists"]
    return lines


def _joined(first: Problem, *others: Problem) -> Problem:
    if not others:
        return first
    places = ", ".join(other.place for other in others[:3])
    more = f" and {len(others) - 3:,} more" if others[3:] else ""
    return replace(first, message=f"{first.message} (likewise {places}{more})")
