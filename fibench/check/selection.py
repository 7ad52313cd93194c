"""Judges the indices from a sort, a top-k or an argmax by the values that they select.

Where values are tied, several answers are right, and they need not be near each other.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fibench.check.dispatch import OperationMode, name_of

_SELECTING = ("sort", "argsort", "topk", "argmax", "argmin", "max", "min", "kthvalue", "median")
_MOST_RECORDED = 8


@dataclass(frozen=True)
class Selection:
    keys: torch.Tensor
    indices: torch.Tensor
    """Of as many dimensions as `keys`."""
    dim: int
    is_ordered: bool
    is_stable: bool
    """The reference asks for ties to keep their order."""

    def shaped(self, output: torch.Tensor) -> torch.Tensor | None:
        """`output` as indices into `keys`, if it is as large as these or as their first few."""
        others = self.indices.numel() // max(self.indices.shape[self.dim], 1)
        if not others or output.numel() % others or not 0 < output.numel() <= self.indices.numel():
            return None
        shape = list(self.indices.shape)
        shape[self.dim] = output.numel() // others
        return output.long().reshape(shape)

    def gave(self, output: torch.Tensor) -> bool:
        found = self.shaped(output)
        return found is not None and self.indices.narrow(self.dim, 0, found.shape[self.dim]).equal(
            found
        )

    def accepts(self, actual: torch.Tensor, expected: torch.Tensor, slack: torch.Tensor) -> bool:
        """`slack` is how far rounding can move each key."""
        chosen, due = self.shaped(actual), self.shaped(expected)
        assert chosen is not None and due is not None  # noqa: PT018
        if chosen.min() < 0 or chosen.max() >= self.keys.shape[self.dim]:
            return False
        if (chosen.sort(self.dim).values.diff(dim=self.dim) == 0).any():
            return False
        got, best = (self.keys.double().gather(self.dim, indices) for indices in (chosen, due))
        allowed = slack.gather(self.dim, chosen) + slack.gather(self.dim, due)
        if not self.is_ordered:
            got, best = got.sort(self.dim).values, best.sort(self.dim).values
            allowed = allowed.amax(self.dim, keepdim=True)
        if self.is_stable and not slack.any():
            return chosen.equal(due)
        return bool(((got == best) | ((got - best).abs() <= allowed)).all())


class SelectionRecorder(OperationMode):
    """Keeps the last few selections that the reference made."""

    def __init__(self) -> None:
        super().__init__()
        self.selections: list[Selection] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **kwargs or {})
        indices = tree_leaves(returned)[-1] if name_of(func) in _SELECTING else None
        if indices is not None and indices.dtype == torch.int64:
            parameters = func._schema.arguments
            given = {p.name: p.default_value for p in parameters}
            given |= dict(zip(given, args, strict=False)) | (kwargs or {})
            keys, dim = args[0].clone(), given.get("dim")
            if dim is None or not keys.dim():
                keys, indices, dim = keys.flatten(), indices.flatten(), 0
            if indices.dim() < keys.dim():
                indices = indices.unsqueeze(dim)
            flags = (bool(given.get("sorted", True)), bool(given.get("stable")))
            self.selections.append(Selection(keys, indices.clone(), dim, *flags))
            del self.selections[:-_MOST_RECORDED]
        return returned
