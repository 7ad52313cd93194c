"""DeepSeek sparse attention: an indexer picks tokens, and latent attention reads only those."""

from collections.abc import Iterator
from math import ceil

from fibench.catalog.attention.family import SM_SCALE, attention_outputs, latent_inputs
from fibench.catalog.attention.workloads import LATENT_SM_SCALE
from fibench.catalog.family import (
    Case,
    Constants,
    Family,
    Kernel,
    Signature,
    multiple_of,
    table,
    tensor,
)
from fibench.catalog.traffic import allocate, skewed_lengths
from fibench.schema import Definition

_SLOTS = "Tokens of the cache, as page * page_size + offset; -1 is padding."


def _attention_cases(constants: Constants) -> Iterator[Case]:
    for queries, cached in ((1, 4096), (2, 16384), (8, 65536), (64, 262144), (2048, 32768)):
        num_pages = ceil(cached / constants["page_size"])
        yield {"num_tokens": queries, "num_pages": num_pages, "sm_scale": LATENT_SM_SCALE}


def _indexer_signature(constants: Constants) -> Signature:
    inputs = {
        "q_index_fp8": tensor(
            "float8_e4m3fn", "batch_size num_index_heads index_head_dim", "Queries."
        ),
        "k_index_cache_fp8": tensor(
            "int8",
            "num_pages page_size kv_cache_num_heads head_dim_with_scale",
            "Each page's bytes are all its FP8 keys, then a float32 scale for each key.",
        ),
        "weights": tensor("float32", "batch_size num_index_heads", "The weight of each head."),
        "seq_lens": table("batch_size", "The tokens of each sequence."),
        "block_table": table("batch_size max_num_pages", "Page ids."),
    }
    return Signature(
        inputs,
        {"topk_indices": tensor("int32", "batch_size topk", f"{_SLOTS} The order is free.")},
        ["topk <= max_num_pages * page_size"],
        {"kv_cache_num_heads": 1, "head_dim_with_scale": constants["index_head_dim"] + 4},
    )


def _indexer_cases(constants: Constants) -> Iterator[Case]:
    page_size = constants["page_size"]
    for batch_size, tokens in ((1, 300), (2, 9000), (1, 65536), (16, 80000), (64, 400000)):
        lengths = skewed_lengths(batch_size, tokens)
        counts = [ceil(length / page_size) for length in lengths]
        width, num_pages = max(*counts, ceil(constants["topk"] / page_size)), sum(counts) + 1
        table = [pages + [0] * (width - len(pages)) for pages in allocate(counts, num_pages)]
        yield {"num_pages": num_pages, "seq_lens": lengths, "block_table": table}


def _output_width(definition: Definition) -> Constants | None:
    topk = definition.axes[(definition.outputs["topk_indices"].shape or [])[-1]].value
    return {"topk": topk} if topk else None


FAMILIES = (
    Family(
        name="dsa_sparse_attention",
        op_type="dsa_paged",
        description="Latent attention in which each query sees only the tokens listed for it.",
        name_pattern="dsa_sparse_attention_h{num_qo_heads}_ckv{head_dim_ckv}_kpe{head_dim_kpe}"
        "_topk{topk}_ps{page_size}",
        constants={
            "num_qo_heads": 16,
            "head_dim_ckv": 512,
            "head_dim_kpe": 64,
            "topk": 2048,
            "page_size": 64,
        },
        signature=lambda constants: Signature(
            latent_inputs("num_tokens")
            | {"sparse_indices": table("num_tokens topk", _SLOTS)}
            | SM_SCALE,
            attention_outputs("num_tokens", "head_dim_ckv"),
        ),
        cases=_attention_cases,
        kernels=[Kernel("torch", "Plain torch, in float32.", "reference:sparse_attention")],
        hooks={"generate": "valid_selection", "cost": "sparse_cost"},
    ),
    Family(
        name="dsa_topk_indexer",
        op_type="dsa_paged",
        description="Picks each sequence's {topk} tokens of highest score, or all if it has fewer. "
        "A token's score is the sum over heads of weight * relu(q . k).",
        name_pattern="dsa_topk_indexer_fp8_h{num_index_heads}_d{index_head_dim}"
        "_topk{topk}_ps{page_size}",
        constants={"num_index_heads": 64, "index_head_dim": 128, "topk": 2048, "page_size": 64},
        signature=_indexer_signature,
        cases=_indexer_cases,
        kernels=[Kernel("torch", "Plain torch, in float32.", "reference:select_tokens")],
        hooks={
            "generate": "valid_index_cache",
            "compare": "wrong_selection",
            "cost": "indexer_cost",
        },
        rules={"input_scales": (1, 1)},
        hook_constants=_output_width,
        requirements=[multiple_of("index_head_dim", 4)],
    ),
)
