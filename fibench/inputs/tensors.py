"""Small operations that must work for every dtype of the format."""

from typing import Any

import torch

from fibench.schema import DTYPES

# The magnitudes of FP4 E2M1, by their three-bit code.
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4 = torch.float4_e2m1fn_x2


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[name].torch_name)
    return dtype


def is_plain(value: Any) -> bool:
    """Whether it is an ordinary dense tensor, whose memory a kernel can read."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_neg())
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def as_words(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's bits, in the widest integers that fit: quick to copy and compare."""
    # A lone element counts as contiguous whatever its stride.
    flat = tensor.as_strided((1,), (1,)) if tensor.numel() == 1 else tensor.reshape(-1)
    raw = flat.view(torch.uint8) if tensor.numel() else tensor.new_empty(0).byte()
    aligned = raw.numel() and raw.numel() % 8 == 0 and raw.storage_offset() % 8 == 0
    return raw.view(torch.int64) if aligned else raw


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(as_words(first), as_words(second))


def copyable(tensor: torch.Tensor) -> torch.Tensor:
    """Views FP4 as bytes, since torch has almost no kernels for it."""
    return tensor.view(torch.uint8) if tensor.dtype == FP4 else tensor


def poison(tensor: torch.Tensor) -> None:
    """Fills with a value that a kernel is unlikely to produce, so unwritten elements show."""
    tensor = copyable(tensor)
    if tensor.is_floating_point():
        tensor.fill_(torch.nan)
    else:
        tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max - 2)


def unpack_fp4(tensor: torch.Tensor) -> torch.Tensor:
    packed = torch.atleast_1d(tensor.view(torch.uint8)).long()
    values = torch.tensor([*FP4_MAGNITUDES, *(-m for m in FP4_MAGNITUDES)], device=tensor.device)
    return values[torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)]


def pack_fp4(pairs: torch.Tensor) -> torch.Tensor:
    """Rounds a last dimension of two values into one byte, the first in its low half."""
    magnitudes = torch.tensor(FP4_MAGNITUDES, device=pairs.device)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    codes = torch.bucketize(pairs.abs(), midpoints, out_int32=True) + 8 * (pairs < 0)
    return (codes[..., 0] + 16 * codes[..., 1]).to(torch.uint8).view(FP4)


def is_out_of_memory(error: BaseException | None) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    kinds = (MemoryError, torch.OutOfMemoryError)
    return isinstance(error, kinds) or "allocate memory" in str(error)
