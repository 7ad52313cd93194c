"""Writing a step's new keys and values into a paged cache, in place."""

from collections.abc import Iterator
from math import ceil

from fibench.catalog.family import Case, Constants, Family, Kernel, Signature, table, tensor
from fibench.schema import Tolerance

_NEW = "num_tokens num_kv_heads head_dim"
_POOL = "num_pages page_size num_kv_heads head_dim"
_CACHE = tensor("bfloat16", _POOL, "Only the listed slots change.", in_place=True)
_SIGNATURE = Signature(
    {
        "k": tensor("bfloat16", _NEW, "The new keys."),
        "v": tensor("bfloat16", _NEW, "The new values."),
        "k_cache": _CACHE,
        "v_cache": _CACHE,
        "slots": table("num_tokens", "Distinct places, as page * page_size + offset."),
    },
    {},
    ["num_pages >= (num_tokens + page_size - 1) // page_size"],
)


def append_case(page_size: int, queries: list[int], lengths: list[int]) -> Case:
    """Each sequence's last tokens. The pool holds only the pages that they fall in.

    An in-place input is restored before every timed call, and compared whole after it.
    """
    slots: list[int] = []
    num_pages = 0
    for new, length in zip(queries, lengths, strict=True):
        first = num_pages * page_size + (length - new) % page_size
        slots += range(first, first + new)
        num_pages = ceil((first + new) / page_size)
    return {"num_pages": num_pages, "slots": slots}


def _prompts(constants: Constants) -> Iterator[Case]:
    return (append_case(constants["page_size"], [size], [size]) for size in (1, 64, 972, 8192))


KV_APPEND = Family(
    name="gqa_paged_append",
    op_type="gqa_paged",
    description="Copies each new token's keys and values to its slot of a paged KV cache.",
    name_pattern="gqa_paged_append_kv{num_kv_heads}_d{head_dim}_ps{page_size}",
    constants={"num_kv_heads": 8, "head_dim": 128, "page_size": 16},
    signature=lambda constants: _SIGNATURE,
    cases=_prompts,
    kernels=[
        Kernel(
            "flashinfer",
            "FlashInfer's append, which writes keys and values in one launch.",
            "flashinfer_kernel:append",
            "plan_append",
        ),
        Kernel("torch", "Plain torch, by indexing.", "reference:append"),
    ],
    hooks={"generate": "distinct_slots", "cost": "append_cost"},
    # A copy has no rounding to allow for.
    rules={"tolerance": Tolerance(rtol=0, atol=0)},
)
FAMILIES = (KV_APPEND,)
