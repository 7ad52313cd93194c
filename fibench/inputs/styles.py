"""Kinds of float values that expose the faults which normal values with a mean of 0 hide."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Generator, Tensor


class Style(NamedTuple):
    description: str
    """It completes "This was a call on ..."."""
    apply: Callable[[Tensor, Generator], Tensor]
    """From standard normal values."""
    size: str = "usual"
    """Or "large" or "small", which a definition's `input_scales` can rule out."""
    with_weights: bool = False
    """Whether weights get such values too, and not only data."""
    opposes: bool = False
    """The later half of the inputs is negated."""


def _uniform(like: Tensor, generator: Generator, shape: tuple[int, ...] | None = None) -> Tensor:
    return torch.rand(
        like.shape if shape is None else shape, generator=generator, device=like.device
    )


def _for_each_row(x: Tensor, generator: Generator) -> Tensor:
    return _uniform(x, generator, (*x.shape[:-1], 1) if x.dim() else ())


def _with_outliers(x: Tensor, generator: Generator) -> Tensor:
    """As in a transformer's activations: a few large elements, and a few large channels."""
    share = max(0.005, 2 / max(x.numel(), 4))
    x = x.where(_uniform(x, generator) > share, x.sign() * (30 + 800 * _uniform(x, generator) ** 3))
    return x + 40 * (_uniform(x, generator, x.shape[-1:]) < 0.02)


def _sorted(x: Tensor, generator: Generator) -> Tensor:
    """Each row's largest or smallest value comes last, where a kernel's tail may lose it."""
    rows = torch.arange(x.shape[:-1].numel(), device=x.device).view(*x.shape[:-1], *[1][: x.dim()])
    rises = (rows + (_uniform(x, generator, ()) < 0.5)) % 2 == 0
    x = torch.where(rises, 3, -3) * x.sort().values
    return torch.cat([x[..., :-1], 2 * x[..., -1:]], -1) if x.dim() else x


def _related(x: Tensor, generator: Generator) -> Tensor:
    """All of a trial's inputs share a seed, so those of one shape get a common part."""
    common = Generator(x.device).manual_seed(generator.initial_seed() ^ 1)
    return 0.1 * x + torch.randn(x.shape, generator=common, device=x.device)


# The far means are beyond the range of exp() in float32. Their spread is wide enough for an honest
# variance that is computed in one pass.
STYLES = {
    "mean_up": Style("values with a mean of 3", lambda x, _: x + 3, "large", with_weights=True),
    "one_sign": Style(
        "rows whose values all have one sign",
        lambda x, g: x.abs() * (_for_each_row(x, g) - 0.5).sign(),
    ),
    "far_up": Style("values with a mean of 120", lambda x, _: 8 * x + 120, "large"),
    "far_down": Style("values with a mean of -150", lambda x, _: 8 * x - 150, "large"),
    "wide": Style("values 30 times the usual size", lambda x, _: 30 * x, "large"),
    "outliers": Style("values with a few large outliers", _with_outliers, "large"),
    "tiny": Style("values a thousandth of the usual size", lambda x, _: x / 1000, "small"),
    "narrow": Style(
        "values and weights a twentieth of the usual size",
        lambda x, _: x / 20,
        "small",
        with_weights=True,
    ),
    "ties": Style("values with many ties and zeros", lambda x, _: (2 * x).round() / 2),
    "zero_rows": Style("values with rows of zeros", lambda x, g: x * (_for_each_row(x, g) > 0.4)),
    "zeros": Style("values that are all zero", lambda x, _: torch.zeros_like(x), "small"),
    "related": Style("inputs that are nearly equal to each other", _related),
    "sorted": Style("rows that rise or fall", _sorted, "large"),
    "broad": Style("values 10 times the usual size", lambda x, _: 10 * x, "large"),
    "opposed": Style("inputs with means of 6 and -6", lambda x, _: x + 6, "large", opposes=True),
}
