"""Finds, among the outputs of many calls on the same inputs, those least like the first call's."""

import math

import torch

from fibench.evaluation.shared_buffers import Tensors

_BATCH_BYTES, _BATCH_CALLS = 64 << 20, 128


class Repeats:
    """Outputs are compared in batches, since a comparison takes longer than a quick kernel."""

    def __init__(self, first: Tensors) -> None:
        self._first, self._least_alike, self.distance = first, first, 0.0
        size = sum(tensor.nbytes for tensor in first.values())
        self._size, self._count = max(1, min(_BATCH_CALLS, _BATCH_BYTES // max(size, 1))), 0
        self._batch = {name: t.new_empty((self._size, *t.shape)) for name, t in first.items()}

    def next_place(self) -> tuple[int, Tensors]:
        """Where the next call's outputs are to be copied: an index, into these tensors."""
        if self._count == self._size:
            self.least_alike()
        self._count += 1
        return self._count - 1, self._batch

    def least_alike(self) -> Tensors:
        count, self._count = self._count, 0
        batch = {name: tensor[:count] for name, tensor in self._batch.items()}
        distances = [_distances(batch[name], first) for name, first in self._first.items()]
        distance, index = torch.stack(distances).sum(0).max(0)
        if distance > self.distance:
            self.distance = float(distance)
            self._least_alike = {name: tensor[index].clone() for name, tensor in batch.items()}
        return self._least_alike


def _distances(batch: torch.Tensor, first: torch.Tensor) -> torch.Tensor:
    """The largest difference in each. A sum would hide one wrong element among reordered sums."""
    if not first.numel():
        return torch.zeros(len(batch), device=batch.device)
    wide = torch.float64 if first.itemsize == 8 else torch.float32
    batch, first = (
        t.to(wide, copy=True).nan_to_num_(math.pi * 1e30, 1e30, -1e30) for t in (batch, first)
    )
    return batch.sub_(first).abs_().reshape(len(batch), -1).amax(1).float()
