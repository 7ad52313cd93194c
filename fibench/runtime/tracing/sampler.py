"""A bounded sample of a definition's calls, in which every call is counted."""

import math
import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from fibench.runtime.apply.results import Point
from fibench.runtime.config import TracingConfig
from fibench.runtime.signature import Call

# Sizes are first told apart exactly, then in 32 steps a doubling, then 16, and so on down.
_FINEST, _COARSEST = 64.0, 1 / 64


@dataclass
class Sample:
    call: Call
    blob: bytes
    """The saved tensors, as a safetensors file."""
    calls: int = 1
    is_pinned: bool = False
    """It is on its way to the dataset, so it stays as it is."""
    filed_calls: int = 0


class Sampler:
    """Calls fall in buckets of like size, which widen whenever there are too many.

    Each bucket keeps one of its calls, all being equally likely, so a frequent shape is kept in
    preference to its rare neighbours, and rare sizes far from any other are kept too.
    """

    def __init__(self, config: TracingConfig) -> None:
        self._config, self._policy = config, config.filter_policy
        self._k = config.filter_policy_kwargs.get("k", 1)
        # Seeded, so that the ranks of one model, which make the same calls, keep the same ones.
        self._random = random.Random(0)
        self._buckets: dict[Hashable, list[Sample]] = {}
        self._steps = _FINEST

    @property
    def samples(self) -> list[Sample]:
        return [sample for bucket in self._buckets.values() for sample in bucket]

    def pin(self, *, leave_room: bool) -> list[Sample]:
        """Returns the samples with unwritten calls. `leave_room` keeps half the free budget."""
        if leave_room:
            pinned = [len(sample.blob) for sample in self.samples if sample.is_pinned]
            config = self._config
            self._shrink(
                (config.max_workloads + len(pinned) + 1) // 2, (config.max_bytes + sum(pinned)) // 2
            )
        for sample in self.samples:
            sample.is_pinned = True
        return [sample for sample in self.samples if sample.calls > sample.filed_calls]

    def add(self, call: Call, snapshot: Callable[[], bytes] | None) -> None:
        """`snapshot` is called only if needed, and is None if tensors cannot be read now."""
        key = self._key(call)
        bucket = self._buckets.get(key, [])
        is_limited = self._policy in ("keep_first", "keep_first_k")
        has_room = len(self.samples if is_limited else bucket) < self._k
        if snapshot and self._steps == _FINEST and (has_room or self._policy == "keep_all"):
            self._keep(key, Sample(call, snapshot()))
        elif bucket:
            sample = self._nearest(bucket, call)
            sample.calls += 1
            is_other = not sample.is_pinned and sample.call[:2] != call[:2]
            if snapshot and is_other and self._random.random() * sample.calls < 1:
                sample.call, sample.blob = call, snapshot()
                self._shrink(self._config.max_workloads, self._config.max_bytes)
        elif snapshot and has_room:
            self._keep(key, Sample(call, snapshot()))

    def _keep(self, key: Hashable, sample: Sample) -> None:
        bucket = self._buckets.setdefault(key, [])
        if same := next((other for other in bucket if other.blob == sample.blob), None):
            same.calls += 1
            return
        bucket.append(sample)
        self._shrink(self._config.max_workloads, self._config.max_bytes)

    def _shrink(self, max_count: int, max_bytes: int) -> None:
        least = sum(sample.is_pinned for sample in self.samples) or 1
        while len(samples := self.samples) > least and (
            len(samples) > max_count or sum(len(sample.blob) for sample in samples) > max_bytes
        ):
            self._steps /= 2
            self._buckets = {}
            for sample in sorted(samples, key=lambda sample: not sample.is_pinned):
                bucket = self._buckets.setdefault(self._key(sample.call), [])
                if sample.is_pinned or not bucket:
                    bucket.append(sample)
                    continue
                kept = self._nearest(bucket, sample.call)
                kept.calls += sample.calls
                if not kept.is_pinned and self._random.random() * kept.calls < sample.calls:
                    kept.call, kept.blob = sample.call, sample.blob

    def _nearest(self, bucket: list[Sample], call: Call) -> Sample:
        if len(bucket) == 1:
            return bucket[0]
        point = Point.of(call.axes, {})
        return min(
            bucket, key=lambda s: (point.distance(Point.of(s.call.axes, {})), self._random.random())
        )

    def _key(self, call: Call) -> Hashable:
        axes = _by_average_lengths(call.axes) if self._policy == "attention" else call.axes
        values = (*axes.values(), *call.scalars.values())
        if self._steps == _FINEST:
            return tuple(value if value == value else "nan" for value in values)
        if self._steps < _COARSEST:
            return ()
        return tuple(
            (value < 0, int(math.log2(abs(value) + 1) * self._steps))
            if value and math.isfinite(value)
            else str(value)
            for value in values
        )


def _by_average_lengths(axes: dict[str, int]) -> dict[str, int]:
    sequences = max(axes.get("len_indptr", 2) - 1, 1)
    return {
        name: round(size / sequences) if name.startswith(("total_", "num_kv_indices")) else size
        for name, size in axes.items()
        if name not in ("num_pages", "len_indptr")
    }
