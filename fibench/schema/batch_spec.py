"""vLLM's notation for a batch: `q64_8q1s512` is a prefill of 64 tokens and 8 decodes at 512."""

import re
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Self

from fibench.errors import FibenchError

MAX_VALUE = 2**31 - 1
MAX_SEGMENTS = 256
MAX_SEQUENCES = 65_536
_SEGMENT = re.compile(r"([0-9]{1,10})?q([0-9]{1,10}k?)(?:s([0-9]{1,10}k?))?")


class Segment(NamedTuple):
    sequences: int
    queries: int
    length: int
    """The keys of each sequence, its new tokens included."""

    def __str__(self) -> str:
        length = f"s{_short(self.length)}" if self.length > self.queries else ""
        return f"{self.sequences if self.sequences > 1 else ''}q{_short(self.queries)}{length}"


@dataclass(frozen=True)
class BatchSpec:
    segments: tuple[Segment, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = text.strip().lower().split("_")
        if len(parts) > MAX_SEGMENTS:
            raise FibenchError(f"a batch spec has at most {MAX_SEGMENTS} segments")
        spec = cls.of([_segment(part) for part in parts])
        if spec.sequences > MAX_SEQUENCES or spec.keys > MAX_VALUE:
            raise FibenchError(
                f"{text[:80]} is beyond the limit of {MAX_SEQUENCES:,} sequences "
                f"and {MAX_VALUE:,} tokens"
            )
        return spec

    @classmethod
    def of(cls, segments: list[Segment]) -> Self:
        """A spec in which equal neighbouring segments are joined, so that it has one spelling."""
        runs = groupby(segments, lambda segment: (segment.queries, segment.length))
        return cls(tuple(Segment(sum(s.sequences for s in run), *sizes) for sizes, run in runs))

    def __str__(self) -> str:
        return "_".join(map(str, self.segments))

    @property
    def prefill(self) -> Self:
        """The sequences with more than one new token, whether or not they extend a cache."""
        return self.of([segment for segment in self.segments if segment.queries > 1])

    @property
    def decode(self) -> Self:
        return self.of([segment for segment in self.segments if segment.queries == 1])

    @property
    def sequences(self) -> int:
        return sum(segment.sequences for segment in self.segments)

    @property
    def queries(self) -> int:
        return sum(segment.sequences * segment.queries for segment in self.segments)

    @property
    def keys(self) -> int:
        return sum(segment.sequences * segment.length for segment in self.segments)

    def pages(self, page_size: int) -> int:
        return sum(count * -(-length // page_size) for count, _, length in self.segments)

    def each_sequence(self) -> tuple[list[int], list[int]]:
        """For each sequence, the number of its new tokens, and its length."""
        spread = [segment for segment in self.segments for _ in range(segment.sequences)]
        return [segment.queries for segment in spread], [segment.length for segment in spread]


def whole_number(text: str) -> int:
    """Parses digits, where a final k multiplies by 1,024."""
    return int(text.removesuffix("k")) * (1024 if text.endswith("k") else 1)


def _segment(text: str) -> Segment:
    if not (found := _SEGMENT.fullmatch(text)):
        raise FibenchError(
            f"{text[:40]!r} is no segment of a batch spec, which looks like q64, 8q1s512 or q2ks8k"
        )
    count, queries, length = map(whole_number, (found[1] or "1", found[2], found[3] or found[2]))
    if not count or not queries:
        raise FibenchError(f"{text} is impossible: a segment needs a sequence and a new token")
    if queries > length:
        raise FibenchError(
            f"{text} is impossible: s counts the new tokens too, so it cannot be less than q"
        )
    return Segment(count, queries, length)


def _short(number: int) -> str:
    return str(number) if number % 1024 else f"{number // 1024}k"
