"""Catches writes just outside a tensor, by surrounding each tensor of one call with known bytes."""

import re
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fibench.check.dispatch import OperationMode, name_of
from fibench.failures import Failure
from fibench.inputs.tensors import copyable, is_plain

_GUARD_BYTES = 4096
_ALLOCATING = re.compile(r"(new_)?(empty|zeros|ones|full)(_like|_strided)?|clone")
# Guarded tensors live until the call has ended, so a solution with many would need more memory.
_MOST_TENSORS, _MOST_BYTES = 200, 8 << 30


class GuardBands(OperationMode):
    """As a mode, it guards the tensors that the solution allocates."""

    def __init__(self) -> None:
        super().__init__()
        self._guarded: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        self._bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if _ALLOCATING.fullmatch(name_of(func)) and not (kwargs or {}).get("pin_memory"):
            return self.guarded(result, f"a tensor of the shape {list(result.shape)} that it made")
        return result

    def guarded(self, value: Any, name: str) -> Any:
        """A copy of a tensor between two bands. Any other value is returned as it is."""
        size = value.untyped_storage().nbytes() if is_plain(value) and not value.is_meta else 0
        if not size or len(self._guarded) == _MOST_TENSORS or self._bytes + size > _MOST_BYTES:
            return value
        self._bytes += size
        # Each has a byte of its own, or a copy from one band to another would not show.
        raw = torch.full(
            (size + 2 * _GUARD_BYTES,),
            17 + len(self._guarded),
            dtype=torch.uint8,
            device=value.device,
        )
        storage = raw.untyped_storage()[_GUARD_BYTES : _GUARD_BYTES + size]
        copy = value.new_empty(0).set_(storage, 0, value.shape, value.stride())
        copyable(copy).copy_(copyable(value))
        self._guarded.append((name, raw[:_GUARD_BYTES], raw[-_GUARD_BYTES:]))
        return copy

    def check(self) -> None:
        for byte, (name, *bands) in enumerate(self._guarded, 17):
            before, after = (torch.stack(bands) != byte).sum(1).tolist()
            if before or after:
                place = "past the end" if after else "before the start"
                raise Failure(
                    "out_of_bounds",
                    f"it wrote {after or before:,} bytes {place} of {name}. Check the mask on its "
                    "last block; `fibench sanitize` names the line",
                )


def without_compiling() -> AbstractContextManager[object]:
    """Under a mode, torch.compile would compile again, or give a function up for good."""
    return (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else nullcontext()
    )
