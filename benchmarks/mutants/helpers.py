"""Functions that a corpus's kernels may call. Each is copied into the kernels that name it."""

import torch


def truncated(x, bits):
    """Keeps `bits` bits of each float32 mantissa, and drops the rest. TF32 keeps 10."""
    return (x.float().contiguous().view(torch.int32) & -(1 << (23 - bits))).view(torch.float32)


def rounded(x, bits):
    """Rounds each mantissa to `bits` bits: 10 for float16, 7 for bfloat16, 3 for FP8."""
    mantissa, exponent = x.frexp()
    return torch.ldexp((mantissa * 2 ** (bits + 1)).round() / 2 ** (bits + 1), exponent)


def without_tail(x, dim, count):
    """Zeroes the last `count` entries along `dim`."""
    x = x.clone()
    x.narrow(dim, x.shape[dim] - count, count).zero_()
    return x


def tiled_sum(x, dim=None, keepdim=False):
    """Sums each of eight tiles, and adds them from the last to the first."""
    if dim is None:
        x, dim = x.flatten(), 0
    return sum(tile.sum(dim, keepdim) for tile in reversed(x.chunk(8, dim)))


def split_k(a, b):
    """A matrix product whose inner axis is cut into four parts."""
    parts = zip(a.chunk(4, -1), b.chunk(4, max(b.dim() - 2, 0)), strict=True)
    return sum(left @ right for left, right in parts)


def online_attention(scores, v, dtype=torch.float32, rescale=True):
    """softmax(scores) @ v by tiles of keys, with the probabilities rounded to `dtype`."""
    top, total, output = torch.full_like(scores[..., :1], -1e30), 0, 0
    for tile, values in zip(scores.split(16, -1), v.split(16, -2), strict=True):
        new_top = top.maximum(tile.amax(-1, keepdim=True))
        p, shrink = (tile - new_top).exp(), (top - new_top).exp() if rescale else 1
        total = total * shrink + p.sum(-1, keepdim=True)
        top, output = new_top, output * shrink + p.to(dtype).float() @ values
    return output / total


def iota(count, like):
    """0, 1, ... on the device of `like`."""
    return torch.arange(count, device=like.device)
