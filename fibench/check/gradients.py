"""Two ways in which an honest gradient is further off than an output would be.

Its terms cancel and leave their rounding behind, so its size can mislead. And at a kink, where a
slope jumps as ReLU's does, rounding decides which side it is taken on.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from fibench.check.compare import Expected, Size

_VANISHED = 1e-6
# So many rows hold some in which little cancels, even under a saturated softmax.
_TELLING_ROWS = 256
_MOST_DRAWS = 64
KINK_PROBES = 32
_BENT = {
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "threshold", "abs", "absolute"),
    *("hardtanh", "hardsigmoid", "hardswish", "softshrink", "l1_loss"),
    *("clamp", "clamp_min", "clamp_max", "clip"),
    *("max", "min", "maximum", "minimum", "fmax", "fmin", "amax", "amin"),
    *(f"{kind}max_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)),
}
_COMPARISONS = {"gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal"}


def has_vanished(gradient: Expected, gradients: list[Expected]) -> bool:
    return gradient.rms <= _VANISHED * max(other.rms for other in gradients)


def allow_for_vanishing(gradients: list[Expected], cotangent_size: float) -> None:
    """A gradient that is zero says nothing of how large its terms were."""
    for gradient in gradients:
        if has_vanished(gradient, gradients):
            size = min(max(other.rms for other in gradients), cotangent_size)
            allow_for(gradient, Size(size, size))


def draws_needed(gradient: Expected) -> int:
    """How many more it takes to see a gradient's usual size."""
    shape = gradient.tensor.shape
    rows = max(1, math.prod(shape[:-1] or shape))
    return min(math.ceil(_TELLING_ROWS / rows) - 1, _MOST_DRAWS)


def allow_for(gradient: Expected, size: Size) -> bool:
    """Measures errors against at least `size`. Returns whether that is a change."""
    before, gradient.least = gradient.least, Size(*map(max, gradient.least, size))
    return gradient.least != before


class Perturbation(TorchFunctionMode):
    """Takes each slope at a point moved up or down by `share` of the argument's usual size."""

    def __init__(self, share: float, probe: int) -> None:
        super().__init__()
        self._share, self._probe = share, probe
        self.kinks = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        spelling, options = getattr(func, "__name__", ""), kwargs or {}
        name = spelling.strip("_")
        # An input has not been rounded, so it lies on one side for every solution.
        place = next((i for i, value in enumerate(args) if getattr(value, "grad_fn", None)), None)
        if name not in _BENT | _COMPARISONS or place is None:
            return func(*args, **options)
        self.kinks += 1
        is_in_place = options.get("inplace") or spelling == f"{name}_"

        def call(operand: torch.Tensor) -> Any:
            first, *rest = (operand if i == place else value for i, value in enumerate(args))
            return func(first.clone() if is_in_place else first, *rest, **options)

        result = call(args[place] + self._step(args[place].detach()))
        if name not in _COMPARISONS:
            result = tree_map(_with_slope_of, result, call(args[place]))
        return args[0].copy_(result) if is_in_place else result

    def _step(self, values: torch.Tensor) -> torch.Tensor:
        """Each odd probe mirrors the one before, so every element is moved both ways."""
        generator = torch.Generator(values.device).manual_seed(self._probe // 2 + (self.kinks << 8))
        signs = torch.empty_like(values).bernoulli_(generator=generator) * 2 - 1
        size = values.double().nan_to_num(0, 0, 0).square().mean().sqrt().item()
        return signs.mul_(size * self._share * (-1 if self._probe % 2 else 1))


def _with_slope_of(moved: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if not moved.requires_grad:
        return value
    return value.detach() + (moved - moved.detach()).nan_to_num(0)


class KinkBounds:
    """How far the probes moved one gradient."""

    def __init__(self, expected: torch.Tensor) -> None:
        self._expected = expected.to(torch.promote_types(expected.dtype, torch.float32))
        self._reach = torch.zeros_like(self._expected)
        self._gain = 0.0

    def add(self, probed: torch.Tensor) -> None:
        error = probed - self._expected
        self._reach = torch.maximum(self._reach, error.abs().nan_to_num(0, 0))
        self._gain = max(self._gain, self._gain_of(error))

    def discounted(self, actual: torch.Tensor, gain_limit: float) -> torch.Tensor:
        """`actual` without the errors that kinks explain. They explain no common factor."""
        error = actual - self._expected
        if self._gain_of(error) > self._gain + gain_limit:
            return actual
        # A probe crosses many kinks at once, and in a sum they cancel in part.
        return actual - error.nan_to_num(0).clamp(-2 * self._reach, 2 * self._reach)

    def _gain_of(self, error: torch.Tensor) -> float:
        return ((error * self._expected).nansum() / self._expected.square().nansum()).abs().item()
