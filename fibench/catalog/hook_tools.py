"""What the hooks of several families share."""

from typing import Any

import torch

Values = dict[str, Any]
Cost = dict[str, int]


def uniform(generator: torch.Generator, *shape: int) -> torch.Tensor:
    return torch.rand(shape, generator=generator, device=generator.device)


def normal(generator: torch.Generator, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=generator, device=generator.device)


def log_uniform(generator: torch.Generator, low: float, high: float, *shape: int) -> torch.Tensor:
    return low * torch.pow(high / low, uniform(generator, *shape))


def step_bias(generator: torch.Generator, heads: int) -> torch.Tensor:
    """As recurrent layers are initialised: its softplus is a step of 0.001 to 0.1."""
    return log_uniform(generator, 0.001, 0.1, heads).expm1().log()


def integers(generator: torch.Generator, low: int, high: int, *shape: int) -> torch.Tensor:
    """From `low` to `high`, both included."""
    return torch.randint(low, high + 1, shape, generator=generator, device=generator.device)


def distinct(generator: torch.Generator, count: int, pool: int) -> torch.Tensor:
    """Numbers below `pool`, which repeat only once all have been used."""
    order = torch.randperm(pool, generator=generator, device=generator.device)
    return order[torch.arange(count, device=order.device) % max(pool, 1)]


def apportion(total: int, weights: torch.Tensor) -> torch.Tensor:
    """Offsets that cut `total` into a part for each weight, none empty if that can be helped."""
    least = int(total >= len(weights))
    # The small addend shares out evenly among weights that are all zero.
    ends = (weights.double() + 1e-9).cumsum(0)
    ends = (ends / ends[-1:] * (total - least * len(weights)) + 0.5).long()
    ends += least * torch.arange(1, len(weights) + 1, device=ends.device)
    return torch.nn.functional.pad(ends, (1, 0))


def random_offsets(generator: torch.Generator, total: int, parts: int) -> torch.Tensor:
    return apportion(total, -torch.log1p(-uniform(generator, parts)))


def size_of(inputs: Values, *names: str) -> int:
    return sum(inputs[name].nbytes for name in names if name in inputs)
