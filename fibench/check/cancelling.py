"""Terms of a gradient cancel and leave their rounding behind, so its size can mislead."""

import math

from fibench.check.compare import Expected, Size

_VANISHED = 1e-6
# So many rows hold some in which little cancels, even under a saturated softmax.
_TELLING_ROWS = 256
_MOST_DRAWS = 64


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
