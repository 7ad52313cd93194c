"""Brings drawn values into the domain that an input is declared, or was found, to have."""

from collections.abc import Mapping

import torch

from fibench.schema import Domain, TensorSpec

WIDEST_INTEGER = 1024
_MOST_SHUFFLED = 1 << 20
_NAMED = {"positive": Domain(min=0), "probabilities": Domain(min=0, max=1)}


def bounds_of(domain: Domain | str | None) -> Domain:
    return _NAMED[domain] if isinstance(domain, str) else domain or Domain()


def takes_indices(spec: TensorSpec) -> bool:
    """Whether it is an integer tensor that may hold indices or lengths, and does not say."""
    return spec.dtype in ("int32", "int64") and spec.shape is not None and spec.domain is None


def into_domain(
    x: torch.Tensor, domain: Domain | str, dtype: torch.dtype, *, is_stress: bool
) -> torch.Tensor:
    """Maps any real values to valid ones. They avoid a bound, where a reference may have a pole."""
    low, high = bounds_of(domain).min, bounds_of(domain).max
    limits = torch.finfo(dtype)
    least = limits.tiny if dtype.itemsize == 1 else max(limits.tiny, 1e-12)
    if domain == "probabilities":
        # A stress trial is left out if the reference cannot take zeros.
        return x.softmax(-1).clamp_min(0 if is_stress else limits.tiny)
    if low is not None and high is not None:
        margin = min(limits.eps * max(abs(low), abs(high)) / ((high - low) or 1), 0.5)
        share = (1.5 * x.double()).sigmoid().clamp(least if low == 0 else margin, 1 - margin)
        return low * (1 - share) + high * share
    if low is not None:
        return (low + x.abs().clamp_min(max(least, limits.eps * abs(low)))).clamp_max(limits.max)
    if high is not None:
        return (high - x.abs().clamp_min(max(least, limits.eps * abs(high)))).clamp_min(limits.min)
    return x


def integers_in(
    domain: Domain | str, like: torch.Tensor, axes: Mapping[str, int], generator: torch.Generator
) -> torch.Tensor:
    """Uniform, but with both ends of the range among them, since that is where kernels slip."""
    bounds, limits = bounds_of(domain), torch.iinfo(like.dtype)
    low, high = max(-WIDEST_INTEGER, limits.min), min(WIDEST_INTEGER - 1, limits.max)
    if bounds.index is not None:
        low, high = 0, min(max(axes[bounds.index] - 1, 0), limits.max)
    elif bounds.min is not None:
        low = 1 if domain == "positive" else int(bounds.min)
        high = min(max(high, low + high), limits.max)
    elif bounds.max is not None:
        low = max(min(low, int(bounds.max) + low), limits.min)
    high = high if bounds.max is None else int(bounds.max)
    count, size, device = like.numel(), high + 1 - low, like.device
    if bounds.distinct and count and size > max(64 * count, _MOST_SHUFFLED):
        # One from each of `count` equal spans, so that the whole range need not be listed.
        span = min(size // count, limits.max // count)
        spans = torch.randperm(count, generator=generator, device=device) * span
        offsets = torch.randint(span, (count,), generator=generator, device=device)
        return (low + spans + offsets).view_as(like).to(like.dtype)
    if bounds.distinct and count:
        # Throughout if there are enough values, and else within each row.
        width = count if count <= size else min(like.shape[-1], size)
        order = torch.rand((-(-count // width), size), generator=generator, device=device).argsort()
        return (low + order[:, :width]).flatten()[:count].view_as(like).to(like.dtype)
    like.random_(low, high + 1 if high < limits.max else None, generator=generator)
    if count > 2:
        first = int(torch.randint(count, (), generator=generator, device=device))
        like.view(-1)[first], like.view(-1)[first - 1] = low, high
    return like
