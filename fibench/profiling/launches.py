"""Which call a launch belongs to, which launches are the same, and what kind each is."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Row = dict[str, Any]
"""The fields of a `Launch`."""

# The first that matches. Attention's names mention GEMMs, and a cast's mentions elementwise.
_FAMILIES = {
    "splitk_reduce": r"split_?k.*reduc|mergestates|fwd_?combine",
    "flash_attn": r"flash(?!infer)|fmha|attention|attn|sdpa|(?:decode|prefill)with\w*kvcache",
    "gemm": r"gemm|gemv|nvjet|matmul|xmma",
    "cast": r"loadwithcast|(?:float\w+|half)_copy_kernel|\bcast|_cast",
    "copy": r"memcpy|copy",
    "reduce": r"reduc|softmax|norm|scan",
    "elementwise": r"elementwise|memset|triton_poi",
}


class Recorded(NamedTuple):
    correlation: int
    """CUPTI's number for the API call that made the launch."""
    start_ns: int
    row: Row


@dataclass
class Marks:
    launches: list[Recorded] = field(default_factory=list)
    by_correlation: dict[int, int] = field(default_factory=dict)
    """The marker that was on the calling thread."""
    spans: dict[int, tuple[int, int]] = field(default_factory=dict)
    """When each marker was on. The GPU is idle at both ends."""

    def bound(self) -> dict[int, list[Row]]:
        """Each marker's launches, in order. Another thread's go to the marker that was open."""
        found = defaultdict(list)
        for correlation, start_ns, row in sorted(self.launches, key=lambda launch: launch[:2]):
            middle = start_ns + row["duration_ns"] // 2
            opened = (marker for marker, (on, off) in self.spans.items() if on <= middle <= off)
            if marker := self.by_correlation.get(correlation) or next(opened, None):
                found[marker].append(row)
        return found


def identities(rows: Iterable[Row]) -> list[Hashable]:
    """What a launch shares with itself in another call: its kernel, its geometry, and its place
    among the launches that have both, with their number."""
    keys = [(row["symbol"], row.get("grid"), row.get("block")) for row in rows]
    totals, seen = Counter(keys), Counter[Hashable]()
    found: list[Hashable] = []
    for key in keys:
        seen[key] += 1
        found.append((key, seen[key], totals[key]))
    return found


def typical(calls: Sequence[Sequence[Row]]) -> list[Row]:
    """The last call's launches, each with its median duration over the calls that have it."""
    durations = defaultdict(list)
    for rows in calls:
        for identity, row in zip(identities(rows), rows, strict=True):
            durations[identity].append(row["duration_ns"])
    return [
        row | {"duration_ns": statistics.median_low(durations[identity])}
        for identity, row in zip(identities(calls[-1]), calls[-1], strict=True)
    ]


def family_of(name: str) -> str:
    """The kind of kernel. Its own name is tried first, as its arguments' types can mislead."""
    short = short_name(name)
    texts = [name] if "elementwise" in short else [short, name]
    matches = (
        family
        for text in texts
        for family, pattern in _FAMILIES.items()
        if re.search(pattern, text[:4000], re.IGNORECASE)
    )
    return next(matches, "other")


def short_name(name: str) -> str:
    """A kernel's name without its return type, template arguments and parameters."""
    plain = name.replace("(anonymous namespace)::", "").removeprefix("void ")
    return re.split(r"[<(]", plain, maxsplit=1)[0] or name
