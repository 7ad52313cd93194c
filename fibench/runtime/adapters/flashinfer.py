"""FlashInfer's attention wrappers and norms.

A wrapper's own fields are read when it runs. What its kernel reads from a caller's buffer, and so
may change after `plan()`, is handed on as it is. The rest is copied once for each plan.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from flashinfer.utils import _unpack_paged_kv_cache
from torch import Tensor

from fibench.runtime.adapters.adapter import Adapter, bind_norm, definition_query
from fibench.runtime.definitions import Baseline
from fibench.runtime.dispatch import Binding, Dispatcher
from fibench.runtime.host import is_capturing
from fibench.runtime.session import active
from fibench.runtime.signature import Arguments, Mismatch

# The value of each of a wrapper's fields, and of run()'s options, that changes nothing.
_PLAIN_FIELDS = {
    "_pos_encoding_mode": "NONE",
    "_window_left": -1,
    "_logits_soft_cap": 0,
    "_kv_layout": "NHD",
    "_use_profiler": False,
    "_jit_module": None,
    "_custom_mask_buf": None,
    "_prefix_len_ptr": None,
    "_q_len_per_req": 1,
    "_batch_invariant": None,
    "_use_token_head_sf": False,
}
_PLAIN_OPTIONS = {
    **dict.fromkeys(("q_scale", "k_scale", "v_scale", "o_scale", "q_len_per_req"), 1),
    "window_left": -1,
    "return_lse_base_on_e": False,
    "lse_base": "log2",
    "lse_layout": "NH",
    "backend": "auto",
}
# The others lay out their tables or their queries differently.
_BACKENDS = ("auto", "fa2", "fa3")
_DELIVERY_OPTIONS = ("out", "lse", "return_lse", "enable_pdl")

_NORM_BASELINE = Baseline(
    "flashinfer",
    """import flashinfer


def run(hidden_states, weight):
    return flashinfer.norm.rmsnorm(hidden_states, weight, {eps!r})
""",
)
_FUSED_BASELINE = Baseline(
    "flashinfer",
    """import flashinfer


def run(hidden_states, residual, weight):
    # Any other solution needs two more kernels to work in place, and these copies weigh the same.
    output = hidden_states.clone()
    flashinfer.norm.fused_add_rmsnorm(output, residual.clone(), weight, {eps!r})
    return output
""",
)

_tables: "WeakKeyDictionary[Any, tuple[Any, Arguments]]" = WeakKeyDictionary()
"""For each wrapper, a plan and what was copied for it."""


def _grouped(family: str) -> Dispatcher:
    def bind(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Binding:
        heads, kv_heads, dim = q.shape[1], k.shape[-2], q.shape[2]
        if family == "gqa_ragged_prefill" and v.shape[-1] != dim:
            sizes = {"num_qo_heads": heads, "qk_dim": dim, "vo_dim": v.shape[-1]}
            return _binding("mla_ragged_prefill", q, sizes, 1)
        sizes = {"num_qo_heads": heads, "num_kv_heads": kv_heads, "head_dim": dim}
        return _binding(family, q, sizes | ({"page_size": k.shape[1]} if k.dim() == 4 else {}), 1)

    return Dispatcher(family, bind, is_adapter=True)


def _latent(family: str) -> Dispatcher:
    def bind(q_nope: Tensor, q_pe: Tensor, ckv_cache: Tensor, *_: Any) -> Binding:
        names = ("num_qo_heads", "head_dim_ckv", "head_dim_kpe", "page_size")
        sizes = (*q_nope.shape[1:], q_pe.shape[2], ckv_cache.shape[1])
        return _binding(family, q_nope, dict(zip(names, sizes, strict=True)), 2)

    return Dispatcher(family, bind, is_adapter=True)


def _binding(family: str, q: Tensor, sizes: dict[str, Any], queries: int) -> Binding:
    """Makes the first `queries` arguments contiguous, as they are small. No cache is copied."""
    return Binding(
        definition_query(family, q, **sizes),
        inputs=lambda *args: (*(part.contiguous() for part in args[:queries]), *args[queries:]),
    )


def _bind_fused_norm(rows: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Binding:
    def in_place(output: Tensor, rows: Tensor, residual: Tensor, *_: Any) -> None:
        residual.add_(rows)
        rows.copy_(output)

    target = definition_query(
        "fused_add_rmsnorm", rows, _FUSED_BASELINE, hidden_size=len(weight), eps=eps
    )
    return Binding(target, lambda *args: args[:3], in_place)


_DECODE, _PREFILL, _RAGGED = map(
    _grouped, ("gqa_paged_decode", "gqa_paged_prefill", "gqa_ragged_prefill")
)
_LATENT_DECODE, _LATENT_PREFILL = map(_latent, ("mla_paged_decode", "mla_paged_prefill"))
_NORM = Dispatcher("rmsnorm", partial(bind_norm, baseline=_NORM_BASELINE), is_adapter=True)
_FUSED_NORM = Dispatcher("fused_add_rmsnorm", _bind_fused_norm, is_adapter=True)


def _scale(wrapper: Any, q: Tensor, options: dict[str, Any]) -> Any:
    """The softmax's scale, if the call is attention as the families define it."""
    if is_capturing():
        raise Mismatch("a replay must follow later plans, which only FlashInfer's own kernel does")
    fields = vars(wrapper)
    for name, plain in _PLAIN_FIELDS.items():
        if (value := fields.get(name)) is not None and (plain is None or value != plain):
            raise Mismatch(f"no family has its {name.strip('_').removesuffix('_buf')}")
    _require_plain(options)
    if fields.get("_plan_info") is None or wrapper._backend not in _BACKENDS:
        raise Mismatch("it is not planned for the fa2 or fa3 backend")
    planned_dtype = getattr(fields.get("_input_contract"), "output_dtype", q.dtype)
    if fields.get("_cached_o_data_type", planned_dtype) != q.dtype:
        raise Mismatch("its output has another dtype than its queries")
    return q.shape[-1] ** -0.5 if wrapper._sm_scale is None else wrapper._sm_scale


def _require_plain(options: dict[str, Any]) -> None:
    for name, value in options.items():
        is_plain = not isinstance(value, Tensor) and value in (None, _PLAIN_OPTIONS.get(name))
        if not is_plain and name not in _DELIVERY_OPTIONS:
            raise Mismatch(f"no family has its {name}")


def _planned(wrapper: Any, buffers: str, derive: Callable[..., Arguments]) -> Arguments:
    plan, tables = _tables.get(wrapper, (None, ()))
    if plan is not wrapper._plan_info:
        with torch.inference_mode(False):
            tables = derive(*(getattr(wrapper, f"_{name}_buf").clone() for name in buffers.split()))
        _tables[wrapper] = wrapper._plan_info, tables
    return tables


def _decode(
    wrapper: Any, q: Tensor, paged_kv_cache: Any, **options: Any
) -> tuple[Dispatcher, Arguments]:
    scale, (k, v) = _scale(wrapper, q, options), _unpack_paged_kv_cache(paged_kv_cache, "NHD")
    indptr, used = _planned(wrapper, "paged_kv_indptr", lambda indptr: (indptr, int(indptr[-1])))
    last = [wrapper._paged_kv_last_page_len_buf] if k.shape[1] > 1 else []
    return _DECODE, (q, k, v, indptr, wrapper._paged_kv_indices_buf[:used], *last, scale)


def _prefill(
    wrapper: Any, q: Tensor, paged_kv_cache: Any, **options: Any
) -> tuple[Dispatcher, Arguments]:
    scale, (k, v) = _scale(wrapper, q, options), _unpack_paged_kv_cache(paged_kv_cache, "NHD")
    _require_causal(wrapper)

    def derive(qo_indptr: Tensor, indptr: Tensor, last: Tensor) -> Arguments:
        # The definition declares one length more than there are sequences.
        padded = [torch.nn.functional.pad(last, (0, 1), value=1)] if k.shape[1] > 1 else []
        return qo_indptr, indptr, int(indptr[-1]), *padded

    buffers = "qo_indptr paged_kv_indptr paged_kv_last_page_len"
    qo_indptr, indptr, used, *last = _planned(wrapper, buffers, derive)
    indices = wrapper._paged_kv_indices_buf[:used]
    return _PREFILL, (q, k, v, qo_indptr, indptr, indices, *last, scale)


def _ragged(
    wrapper: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> tuple[Dispatcher, Arguments]:
    scale = _scale(wrapper, q, options)
    _require_causal(wrapper)
    *tables, used = _planned(wrapper, "qo_indptr kv_indptr", lambda qo, kv: (qo, kv, int(kv[-1])))
    return _RAGGED, (q, k[:used], v[:used], *tables, scale)


class _LatentPlan(NamedTuple):
    """Copies the MLA wrapper's tables in `plan()`, after which the caller may overwrite them."""

    places: tuple[str, ...]

    def wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def plan(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            original(wrapper, *args, **kwargs)
            _tables.pop(wrapper, None)
            # Engines plan a graph's wrapper again by means of their own, which leave no sign.
            if active.is_on and not wrapper._use_cuda_graph:
                derive = partial(_latent_tables, page_size=wrapper._page_size)
                with suppress(RuntimeError):
                    _planned(wrapper, "qo_indptr kv_indptr kv_len_arr", derive)

        return plan


def _latent_tables(qo_indptr: Tensor, indptr: Tensor, lengths: Tensor, page_size: int) -> Arguments:
    pages = indptr.diff()
    if not torch.equal(pages, (lengths + page_size - 1) // page_size):
        return ()
    last = [(lengths - (pages - 1) * page_size).to(indptr.dtype)] if page_size > 1 else []
    if (qo_indptr.diff() == 1).all():
        return _LATENT_DECODE, [indptr], int(indptr[-1]), last
    return _LATENT_PREFILL, [qo_indptr, indptr], int(indptr[-1]), last


def _latent_parts(wrapper: Any, given: Any, *separate: Tensor | None) -> Any:
    """The compressed and the positional part of MLA's `query=` or `kv_cache=`.

    It is a pair, one packed tensor, or both in a tuple. FlashInfer 0.6 takes separate arguments.
    """
    if given is None and all(part is not None for part in separate):
        return separate
    is_alone = given is not None and all(part is None for part in separate)
    if not (is_alone and hasattr(wrapper, "_input_contract")):
        raise Mismatch("this FlashInfer does not take its queries and its cache in that way")
    if isinstance(given, Tensor):
        return given.tensor_split([wrapper._head_dim_ckv], dim=-1)
    return next((part for part in given if isinstance(part, tuple)), given)


def _mla(
    wrapper: Any,
    q_nope: Any = None,
    q_pe: Any = None,
    ckv_cache: Any = None,
    kpe_cache: Any = None,
    *,
    query: Any = None,
    kv_cache: Any = None,
    **options: Any,
) -> tuple[Dispatcher, Arguments]:
    q_nope, q_pe = _latent_parts(wrapper, query, q_nope, q_pe)
    ckv_cache, kpe_cache = _latent_parts(wrapper, kv_cache, ckv_cache, kpe_cache)
    scale, (plan, tables) = _scale(wrapper, q_nope, options), _tables.get(wrapper, (None, ()))
    if plan is not wrapper._plan_info:
        raise Mismatch("it was planned for a CUDA graph, or before the adapters were in place")
    if not tables:
        raise Mismatch("a sequence lists more pages than its length fills")
    dispatcher, offsets, used, last = tables
    if dispatcher is _LATENT_PREFILL:
        _require_causal(wrapper)
    indices = wrapper._kv_indices_buf[:used]
    return dispatcher, (q_nope, q_pe, ckv_cache, kpe_cache, *offsets, indices, *last, scale)


def _require_causal(wrapper: Any) -> None:
    if not wrapper._causal:
        raise Mismatch("it is not causal")


def _deliver_attention(
    results: tuple[Tensor, Tensor],
    *_: Any,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    **__: Any,
) -> Any:
    pairs = zip((out, lse), results, strict=True)
    delivered = tuple(result if given is None else given.copy_(result) for given, result in pairs)
    return delivered if return_lse else delivered[0]


def _norm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Any = None,
    enable_pdl: Any = None,
    **options: Any,
) -> tuple[Dispatcher, Arguments]:
    _require_plain(options)
    return _NORM, (input, weight, eps)


def _deliver_norm(
    result: Tensor, input: Any, weight: Any, eps: Any = 0, out: Any = None, *_: Any, **__: Any
) -> Any:
    return result if out is None else out.copy_(result)


def _fused_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: Any = None
) -> tuple[Dispatcher, Arguments]:
    return _FUSED_NORM, (input, residual, weight, eps)


ADAPTERS = (
    *(
        Adapter((f"flashinfer.Batch{wrapper}Wrapper.{method}",), route, _deliver_attention)
        for method in ("run", "run_return_lse")
        for wrapper, route in (
            ("DecodeWithPagedKVCache", _decode),
            ("PrefillWithPagedKVCache", _prefill),
            ("PrefillWithRaggedKVCache", _ragged),
        )
    ),
    Adapter(("flashinfer.BatchMLAPagedAttentionWrapper.run",), _mla, _deliver_attention),
    _LatentPlan(("flashinfer.BatchMLAPagedAttentionWrapper.plan",)),
    Adapter(("flashinfer.norm.rmsnorm", "flashinfer.rmsnorm"), _norm, _deliver_norm),
    Adapter(("flashinfer.norm.fused_add_rmsnorm", "flashinfer.fused_add_rmsnorm"), _fused_norm),
)
