"""Compares one output with the reference's, a chunk at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fibench.check.tolerance import EXACT, FixedRule, GradientRule, Rule, ScaledRule, scaled_rule
from fibench.inputs.tensors import FP4, same_bits, unpack_fp4

CHUNK_ELEMENTS = 1 << 24
# Shorter rows are too small a sample to have a spread of their own.
_SHORTEST_ROW = 16
_SMALLEST_MASK = 900


@dataclass(frozen=True)
class Comparison:
    max_absolute_error: float = 0
    max_relative_error: float = 0
    relative_l2_error: float = 0
    fault: str | None = None
    """Why the output is wrong, or None if it passes."""
    name: str = ""
    is_far_off: bool = False
    """Many of its elements are off by several times their limits."""
    is_off_overall: bool = False
    """Its errors are too large on average, whether or not any single one is."""


class Size(NamedTuple):
    rms: float
    widest_spread: float


class Limits(ABC):
    """Limits that differ from element to element. Each method gets one chunk of rows."""

    @abstractmethod
    def of_elements(self, rows: slice, size: torch.Tensor) -> torch.Tensor:
        """The largest error allowed, given each |y|."""

    @abstractmethod
    def sums(self, rows: slice, error: torch.Tensor, size: torch.Tensor) -> list[torch.Tensor]:
        """Figures that are added up over the chunks, for `overall_fault`."""

    @abstractmethod
    def overall_fault(self, sums: list[float]) -> str | None:
        """What is wrong with an output of which no single element is too far off."""


class Expected:
    """A reference output, with the statistics that every comparison against it needs."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name = name
        self.tensor = _numbers(tensor)
        self.width = self.tensor.shape[-1] if self.tensor.dim() else 1
        if not _SHORTEST_ROW <= self.width <= CHUNK_ELEMENTS:
            self.width = 1
        self._wide = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        self.peak = self._mean = self._norm = 0.0
        self.least = Size(0, 0)
        """Errors are measured against values at least this large."""
        self._all_finite = True
        self._mask: float | None = None
        if self.tensor.is_floating_point() and self.tensor.numel():
            self._measure()

    @property
    def is_finite(self) -> bool:
        return self._all_finite

    @property
    def rms(self) -> float:
        return self._norm / math.sqrt(self.tensor.numel() or 1)

    @property
    def size(self) -> Size:
        # One element has no spread.
        return Size(self.rms, max(self.rms, self._spreads.amax().item() if self.rms else 0))

    def compare(
        self, actual: torch.Tensor, rule: Rule | Limits, *, explain: bool = True
    ) -> Comparison:
        """Without `explain`, a fault may be only the output's name, which is much quicker."""
        actual = _numbers(actual)
        if not self.tensor.numel() or (
            self._all_finite
            and same_bits(actual.contiguous(), self.tensor.contiguous())
            and actual.dtype == self.tensor.dtype
        ):
            return Comparison(name=self.name)
        parts = []
        for rows, error, size, bound in self._errors(actual, rule):
            figures = [
                error.amax(),
                (error / (size + 1e-8)).amax(),
                (error - bound).nan_to_num(0, math.inf).amax(),
                torch.linalg.vector_norm(error * (size != self._mask) if self._mask else error),
                (error > 3 * bound).sum(),
                *(rule.sums(rows, error, size) if isinstance(rule, Limits) else ()),
            ]
            parts.append(torch.stack([figure.to(error.dtype) for figure in figures]))
        absolutes, relatives, excesses, norms, far, *sums = zip(
            *torch.stack(parts).tolist(), strict=True
        )
        error_norm = math.hypot(*norms)
        l2 = error_norm / self._norm if self._norm else (math.inf if error_norm else 0)
        fault = None
        overall = rule.overall_fault(list(map(sum, sums))) if isinstance(rule, Limits) else None
        tolerates_some = isinstance(rule, FixedRule) and rule.required_matched_ratio < 1
        if max(excesses) > 0 and not (explain or tolerates_some):
            fault = self.name
        elif max(excesses) > 0:
            fault = self._describe(actual, rule, has_non_finite=math.isinf(max(absolutes)))
        elif overall:
            advice = "No element is far off, so suspect a bias or lost precision"
            fault = f"{self.name}: {overall}. {advice}"
        elif isinstance(rule, ScaledRule):
            # Rounding averages out only over many elements.
            count = self.tensor.numel()
            limit = rule.l2 + min(rule.of_value / math.sqrt(count), rule.l2)
            allowed = limit * max(self.rms, self.least.rms) + self._resolution
            if error_norm > allowed * math.sqrt(count):
                fault = (
                    f"{self.name}: the relative L2 error is {l2:.3g}, over the limit of "
                    f"{limit:.3g} for {rule.precision}. No element is far off, so suspect a bias "
                    f"or lost precision. {self._worst(actual, rule)[0]}"
                )
        is_far_off = sum(far) > max(64, self.tensor.numel() / 8)
        errors = (max(absolutes), max(relatives), l2)
        return Comparison(*errors, fault, self.name, is_far_off, is_off_overall=bool(overall))

    def constants(self) -> Iterator[torch.Tensor]:
        """The repeated values that have the best chance of passing for this output."""
        yield self.tensor.flatten()[0].expand_as(self.tensor)
        if self.tensor.is_floating_point():
            yield self.tensor.new_full((), self._mean).expand_as(self.tensor)

    def chunks(self, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.split(tensor.reshape(-1, self.width), CHUNK_ELEMENTS // self.width)

    def _measure(self) -> None:
        dtype = torch.finfo(self.tensor.dtype)
        self._resolution = dtype.tiny * dtype.eps
        spreads, totals = [], []
        for chunk in self.chunks(self.tensor):
            values = chunk.to(self._wide)
            finite = values.isfinite()
            values = values.where(finite, 0)
            if self._mask:
                values.masked_fill_(values.abs() == self._mask, 0)
            totals.append(torch.stack([finite.sum(), values.sum(), values.abs().amax()]).double())
            variance, mean = torch.var_mean(values, dim=1, correction=0, keepdim=True)
            spreads.append(torch.cat([variance, mean], dim=1))
        counts, sums, peaks = zip(*torch.stack(totals).tolist(), strict=True)
        self.peak = max(peaks)
        if not self._mask and self._is_mask(self.peak):
            self._mask = self.peak
            self._measure()
            return
        if self._wide == torch.float32 and not (self.peak == 0 or 1e-12 < self.peak < 1e12):
            # Squares of these would leave float32's range.
            self._wide = torch.float64
            self._measure()
            return
        variance, mean = torch.cat(spreads).double().unbind(1)
        count = max(sum(counts), 1)
        squares = (variance + mean.square()).sum().item() * self.width
        self._all_finite = count == self.tensor.numel()
        self._mean, self._norm = sum(sums) / count, math.sqrt(squares)
        overall = math.sqrt(max(squares / count - self._mean**2, 0))
        # A row that cancels to nothing still carries the rounding of its larger terms.
        floor = overall if self.width == 1 else overall / 4
        self._spreads = variance.sqrt().clamp_min(floor).to(self._wide).unsqueeze(1)

    def _is_mask(self, peak: float) -> bool:
        """Whether the largest magnitude stands in for infinity, as -1e4 does in masked scores.

        If it counted towards the spread, any value would pass for the elements that matter.
        """
        if peak < _SMALLEST_MASK:
            return False
        sizes = (chunk.to(self._wide).abs().nan_to_num_(0, 0) for chunk in self.chunks(self.tensor))
        found = [
            ((size == peak).sum().item(), (size * (size < peak)).amax().item()) for size in sizes
        ]
        return sum(count for count, _ in found) > 1 and max(rest for _, rest in found) < peak / 16

    def differences(
        self, other: torch.Tensor
    ) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        """For each chunk: its rows, |x - y| and |y|. A wrong NaN or infinity is infinitely off."""
        row = 0
        for x, y in zip(self.chunks(_numbers(other)), self.chunks(self.tensor), strict=True):
            if not y.is_floating_point():
                # Large integers that differ can be equal as floats.
                error, size = (
                    (x.double() - y.double()).abs().clamp_min(1) * (x != y),
                    y.double().abs(),
                )
            else:
                x, y = x.to(self._wide), y.to(self._wide)
                error, size = (x - y).abs_(), y.abs()
                if not self._all_finite:
                    error.masked_fill_((x == y) | (x.isnan() & y.isnan()), 0)
                    size.nan_to_num_(0, 0)
                error.nan_to_num_(math.inf, math.inf)
            yield slice(row, row := row + len(y)), error, size

    def _errors(
        self, actual: torch.Tensor, rule: Rule | Limits
    ) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor]]:
        """The `differences`, each with the largest errors allowed."""
        for rows, error, size in self.differences(actual):
            if isinstance(rule, Limits):
                bound = rule.of_elements(rows, size)
            elif isinstance(rule, FixedRule):
                bound = (size * rule.rtol).clamp_min_(rule.atol)
            else:
                spreads = self._spreads[rows]
                if isinstance(rule, GradientRule):
                    spreads = spreads.clamp_min(
                        self._spreads.amax().clamp_min(self.least.widest_spread) / 2
                    )
                floor = spreads * rule.of_spread + self._resolution
                bound = torch.add(floor, size, alpha=rule.of_value)
            yield rows, error, size, bound

    def _describe(
        self, actual: torch.Tensor, rule: Rule | Limits, *, has_non_finite: bool
    ) -> str | None:
        worst, count, where = self._worst(actual, rule)
        total = self.tensor.numel()
        tolerated = isinstance(rule, FixedRule) and 1 - count / total >= rule.required_matched_ratio
        if tolerated and not has_non_finite:
            return None
        return f"{self.name}: {count:,} of {total:,} elements are off{where}. {worst}"

    def _worst(self, actual: torch.Tensor, rule: Rule | Limits) -> tuple[str, int, str]:
        """The element furthest beyond its limit, how many are beyond, and the box they lie in."""
        shape = self.tensor.shape or torch.Size([1])
        lows, highs = list(shape), [0] * len(shape)
        count, worst = 0, (-math.inf, 0, 0.0)
        for rows, error, _, bound in self._errors(actual, rule):
            row = rows.start
            excess, index = (error - bound).nan_to_num(0, math.inf).flatten().max(0)
            if excess.item() > worst[0]:
                worst = (
                    excess.item(),
                    row * self.width + int(index),
                    bound.flatten()[index].item(),
                )
            off = (error > bound).flatten().nonzero().flatten() + row * self.width
            count += len(off)
            for axis, positions in enumerate(_unravel(off, shape) if len(off) else ()):
                lows[axis] = min(lows[axis], int(positions.min()))
                highs[axis] = max(highs[axis], int(positions.max()))
        box = ", ".join(
            ":" if (low, high + 1) == (0, size) else f"{low}:{high + 1}"
            for low, high, size in zip(lows, highs, shape, strict=True)
        )
        position = [int(part) for part in _unravel(torch.tensor(worst[1]), shape)]
        got, want = (t.reshape(shape)[tuple(position)].item() for t in (actual, self.tensor))
        text = (
            f"The worst is at {position}: {_digits(got)}, where the reference has {_digits(want)}"
        )
        if math.isnan(got):
            text += ". Outputs start as NaN, so it may never have been written"
        elif worst[2]:
            text += f" (±{worst[2]:.2g})"
        return text, count, f", all within [{box}]" if box.strip(":, ") else ", throughout"


def mismatch(name: str, actual: torch.Tensor, expected: torch.Tensor, precision: str) -> str | None:
    """The default rule, for a definition's `compare` hook to call on tensors of its choice."""
    rule: Rule = EXACT
    if expected.is_floating_point():
        dtype = str(expected.dtype).removeprefix("torch.").removesuffix("fn_x2")
        rule = scaled_rule(precision, dtype)
    return Expected(name, expected).compare(actual, rule).fault


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    return unpack_fp4(tensor) if tensor.dtype == FP4 else tensor


def _unravel(index: torch.Tensor, shape: torch.Size) -> list[torch.Tensor]:
    """As `torch.unravel_index`, whose first call spends half a second importing sympy."""
    return [index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _digits(value: float) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)
