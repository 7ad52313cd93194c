"""Limits for one output, from how far it moves when the reference's values are rounded otherwise.

Each such run of the reference is a probe. The limits start at the output's own rounding, and can
only grow with each probe, so an output that is within them early needs no more probes.
"""

import math
from copy import copy
from functools import cached_property

import torch

from fibench.check.compare import Expected, Limits
from fibench.check.tolerance import UNITS, MeasuredRule

# An element may be off by this many roundings of its own value, and this many times the mean
# movement in its row.
_OF_VALUE, _OF_ROW = 4, 3
# A row that barely moves still carries rounding from the others, as in a saturated softmax.
_OF_ALL_ROWS = 1 / 4
# An output that moves by this share of itself responds unevenly, so only gross errors can be told.
_ILL_CONDITIONED = 1 / 32


class Noise(Limits):
    def __init__(self, expected: Expected, rule: MeasuredRule) -> None:
        self._expected, self._rule = expected, rule
        tensor = expected.tensor
        self._is_discrete = not tensor.is_floating_point() or rule.dtype.startswith(
            ("float8", "float4")
        )
        self._unit = 0.0 if self._is_discrete else UNITS[rule.rounded_as]
        self.mean = 0.0
        """The mean movement of an element, in the probe that moved the output most."""
        self.floor = 0.0
        """Every row is taken to move at least this much."""
        self._reach: torch.Tensor | None = None
        self._changes = 0
        if not self._is_discrete:
            limits = torch.finfo(getattr(torch, rule.dtype))
            self.floor = limits.tiny * (limits.eps if rule.dtype == "float16" else 1)

    @cached_property
    def _rows(self) -> torch.Tensor:
        """The mean movement in each row.

        In a row of both signs, an element near zero is what is left of larger terms, and carries
        their rounding. That spares most honest kernels the first probe.
        """
        means = []
        for chunk in self._expected.chunks(self._expected.tensor):
            values = chunk.float().nan_to_num(0, 0, 0)
            # Twice the lesser of the positive and the negative values' share of the mean.
            means.append(_row_means(values.abs()) - _row_means(values).abs())
        return torch.cat(means).clamp_min_(0).nan_to_num_(0, 0).mul_(self._unit)

    def add(self, probed: torch.Tensor, *, is_wide: bool) -> None:
        """A wide probe shows only how far each element can move, and not how far is usual."""
        if not self._expected.tensor.numel():
            return
        moves = [error for _, error, _ in self._expected.differences(probed)]
        # 1.01 makes up for rounding down to bfloat16, which halves the memory.
        # A probe that is not finite allows nothing, or one pole would let any value pass.
        factor = 1.01 * (1 if is_wide or self._is_discrete else 2)
        reach = torch.cat([(move.nan_to_num(0, 0) * factor).bfloat16() for move in moves])
        self._reach = reach if self._reach is None else self._reach.maximum(reach)
        if not is_wide:
            rows = torch.cat([_row_means(move.nan_to_num(0, 0)).float() for move in moves])
            self._rows, self.mean = self._rows.maximum(rows), max(self.mean, rows.mean().item())
            self._changes = max(self._changes, int(reach.count_nonzero()))

    def adapted_to(self, actual: torch.Tensor) -> "Noise":
        """An output that was rounded to a coarser type and then widened is judged as that type."""
        precision = self._rule.precision
        if self._is_discrete or UNITS[precision] <= self._unit:
            return self
        coarse = getattr(torch, precision)
        if not any(
            torch.equal(t.to(coarse).to(t.dtype), t) for t in (actual, self._expected.tensor)
        ):
            return self
        adapted = copy(self)
        adapted._unit = UNITS[precision]
        return adapted

    def of_elements(self, rows: slice, size: torch.Tensor) -> torch.Tensor:
        limit = torch.zeros_like(size) if self._reach is None else self._reach[rows].to(size.dtype)
        if self._is_discrete:
            return limit
        return limit.maximum(_OF_ROW * self._usual(rows)).add_(size, alpha=_OF_VALUE * self._unit)

    def sums(self, rows: slice, error: torch.Tensor, size: torch.Tensor) -> list[torch.Tensor]:
        if self._is_discrete:
            return [error.count_nonzero()]
        # Errors average out only over many elements, and a whole row can share one. The largest
        # of many probes already allows for some of that.
        count = self._expected.tensor.numel()
        chance = 0.25 * math.sqrt(self._expected.width / count) + 0.75 / math.sqrt(count)
        usual, rounding = (
            self._usual(rows) * (1.25 + chance),
            size * (self._unit * (1.25 + 2.75 * chance)),
        )
        # The first is led by a row's large elements, and the second is not misled by a mask.
        by_row = _row_means(error) / _row_means(rounding).maximum(usual)
        return [by_row.sum() * self._expected.width, (error / (rounding + usual)).sum()]

    def overall_fault(self, sums: list[float]) -> str | None:
        count = self._expected.tensor.numel()
        if self._is_discrete:
            if sums[0] <= 1.5 * self._changes + 3 * math.sqrt(self._changes) + 4:
                return None
            return f"{sums[0]:,.0f} elements differ, where rounding changes {self._changes:,}"
        if (ratio := max(sums) / count) <= 1:
            return None
        return f"the mean error is {ratio:.3g} times its limit for {self._rule.precision}"

    def _usual(self, rows: slice) -> torch.Tensor:
        usual = self._rows[rows].clamp_min(max(self.floor, _OF_ALL_ROWS * self.mean))
        return usual * 3 if self.mean > _ILL_CONDITIONED * self._expected.rms else usual


def _row_means(values: torch.Tensor) -> torch.Tensor:
    """An output without long rows comes as one column, and counts as one row."""
    return values.mean(1, keepdim=True) if values.shape[1] > 1 else values.mean().expand_as(values)
