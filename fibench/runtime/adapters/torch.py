"""`linear`, `rms_norm` and `scaled_dot_product_attention` of `torch.nn.functional`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fibench.runtime.adapters.adapter import Adapter, as_rows, bind_norm, definition_query
from fibench.runtime.dispatch import Binding, Dispatcher
from fibench.runtime.host import is_capturing
from fibench.runtime.signature import Arguments, Mismatch


def _bind_linear(rows: Tensor, weight: Tensor) -> Binding:
    if weight.dim() != 2 or not rows.dim() or not rows.numel():
        raise Mismatch("it is empty, or its weight is not a matrix")
    target = definition_query("gemm", rows, N=weight.shape[0], K=weight.shape[1])
    if rows.dim() == 2:
        return Binding(target)
    shape = (*rows.shape[:-1], len(weight))
    return Binding(
        target,
        inputs=lambda rows, weight: (as_rows(rows), weight),
        finish=lambda product, *_: product.view(shape),
    )


def _bind_attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> Binding:
    if q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or not q.numel() or not k.numel():
        raise Mismatch("its tensors are not [batch, head, token, dim], with values like keys")
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    if (len(k), k.shape[3], heads % kv_heads) != (batch, dim, 0):
        raise Mismatch("its keys do not pair with its queries")
    # torch lines a causal mask up with the first key, and the catalog with the last.
    if queries != (keys if is_causal else 1):
        raise Mismatch("it is neither causal over a whole sequence, nor one query over all keys")
    if is_causal and heads == kv_heads and math.isclose(scale, dim**-0.5):
        return Binding(
            definition_query("causal_attention", q, head_dim=dim),
            inputs=lambda *args: tuple(part.transpose(1, 2).contiguous() for part in args[:3]),
            finish=lambda output, q, *_: _laid_out_like(q, output.transpose(1, 2)),
        )
    if is_capturing():
        raise Mismatch("its tables cannot be made during a graph capture")
    # Where each KV head's keys lie together, as in a cache, it is a sequence and nothing is copied.
    folded = kv_heads if k.is_contiguous() else 1
    sequences = batch * folded
    with torch.inference_mode(False):
        steps = torch.arange(sequences + 1, dtype=torch.int32, device=q.device)
        tables = (steps * queries, steps * keys)

    def ragged(part: Tensor) -> Tensor:
        by_token = torch.unflatten(part, 1, (folded, -1)).transpose(2, 3)
        return by_token.flatten(0, 2).contiguous()

    def dense(results: Sequence[Tensor], q: Tensor, *_: object) -> Tensor:
        by_head = results[0].view(batch, folded, queries, -1, dim).transpose(2, 3)
        return _laid_out_like(q, by_head.flatten(1, 2))

    sizes = {"num_qo_heads": heads // folded, "num_kv_heads": kv_heads // folded, "head_dim": dim}
    return Binding(
        definition_query("gqa_ragged_prefill", q, **sizes),
        inputs=lambda q, k, v, *_: (ragged(q), ragged(k), ragged(v), *tables, scale),
        finish=dense,
        owns_structure=True,
    )


def _laid_out_like(q: Tensor, output: Tensor) -> Tensor:
    """The output with the strides that torch's kernels give it, as the caller may `view` it."""
    if q.is_contiguous():
        return output.contiguous()
    return output.transpose(1, 2).contiguous().transpose(1, 2)


_LINEAR = Dispatcher("linear", _bind_linear, key_argument=1, is_adapter=True)
_NORM = Dispatcher("rms_norm", bind_norm, is_adapter=True)
_ATTENTION = Dispatcher(
    "scaled_dot_product_attention", _bind_attention, key_argument=1, is_adapter=True
)


def _linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Dispatcher, Arguments]:
    if bias is not None:
        raise Mismatch("it has a bias, which torch adds within the same kernel")
    return _LINEAR, (input, weight)


def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> tuple[Dispatcher, Arguments]:
    if weight is None or eps is None or tuple(normalized_shape) != weight.shape:
        raise Mismatch("it needs a weight and an eps")
    return _NORM, (input, weight, eps)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Dispatcher, Arguments]:
    if attn_mask is not None or dropout_p or not (enable_gqa or query.shape[1] == key.shape[1]):
        raise Mismatch("it has a mask or dropout, or broadcasts its keys")
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    return _ATTENTION, (query, key, value, is_causal, scale)


ADAPTERS = (
    Adapter(("torch.nn.functional.linear",), _linear),
    Adapter(("torch.nn.functional.rms_norm",), _rms_norm),
    Adapter(("torch.nn.functional.scaled_dot_product_attention",), _attention),
)
