"""Attention batches of the sizes that serving engines see."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from math import ceil

from fibench.catalog.family import Case, Constants
from fibench.catalog.traffic import allocate, offsets, skewed_lengths

# For each batch size: the tokens attended to, and the tokens that the cache has room for.
# These are the sizes of FlashInfer-Bench's Llama-3.1-8B decode workloads.
_GQA_DECODE_SIZES = {
    1: (
        *((2, 18), (10, 11), (14, 15), (38, 55)),
        *((42, 59), (46, 63), (50, 67), (54, 71)),
        *((57, 74), (61, 78), (65, 82), (73, 9316)),
        *((98, 9341), (173, 223), (356, 406), (547, 597)),
    ),
    16: (
        *((1034, 1069), (1193, 1220), (1369, 1396), (1529, 1556)),
        *((1705, 1732), (1865, 1892), (2025, 2052), (2185, 2212)),
        *((2345, 2372), (2521, 2548), (2681, 2708), (2841, 2868)),
        *((3017, 3044), (4298, 4333), (12942, 81390), (20911, 30163)),
    ),
    64: (
        *((50902, 60071), (53334, 62605), (53782, 63053), (54166, 63437)),
        *((54550, 63821), (54934, 64205), (55382, 64653), (55766, 65037)),
        *((56150, 65421), (56534, 65805), (56982, 66253), (57366, 66637)),
        *((57750, 67021), (58134, 67405), (58582, 67853), (58966, 68237)),
    ),
}
_MLA_DECODE_SIZES = {
    1: ((8, 64), (608, 2048), (1908, 8192)),
    16: ((457, 2048), (5857, 16384), (17257, 65536)),
    64: ((22745, 65536), (68745, 131072)),
}
# The sequences, their new tokens, and their tokens that are cached already.
_PREFILL_SIZES = (
    (1, 7, 0),
    (1, 34, 1),
    (3, 123, 62),
    (1, 376, 5),
    (16, 64, 12000),
    (8, 1187, 2400),
    (1, 512, 7680),
    (1, 2048, 0),
    (12, 6053, 38),
    (2, 10870, 5),
)
# DeepSeek-V3's: 192 ** -0.5, times the square of its YaRN factor.
LATENT_SM_SCALE = 0.1352337747812271


def gqa_decode(constants: Constants) -> Iterator[Case]:
    return _decode(constants, _GQA_DECODE_SIZES)


def mla_decode(constants: Constants) -> Iterator[Case]:
    return _decode(constants, _MLA_DECODE_SIZES)


def paged_prefill(constants: Constants) -> Iterator[Case]:
    for case, lengths in _prefills(constants):
        # A server's pool does not shrink with the batch.
        tables = page_tables(constants["page_size"], lengths, max(2 * sum(lengths), 4096))
        if "num_kv_heads" in constants:
            tables["kv_last_page_len"].append(0)
        yield case | tables


def ragged_prefill(constants: Constants) -> Iterator[Case]:
    for case, lengths in _prefills(constants):
        yield case | {"kv_indptr": offsets(lengths), "total_kv": sum(lengths)}


def _decode(constants: Constants, sizes: Mapping[int, Sequence[tuple[int, int]]]) -> Iterator[Case]:
    for batch_size, pairs in sizes.items():
        for tokens, room in pairs:
            decoded = tokens // batch_size // 4
            prompts = skewed_lengths(batch_size, tokens - decoded * batch_size)
            lengths = [prompt + decoded for prompt in prompts]
            tables = page_tables(constants["page_size"], lengths, room, decoded)
            yield tables | {"batch_size": batch_size, "sm_scale": softmax_scale(constants)}


def _prefills(constants: Constants) -> Iterator[tuple[Case, list[int]]]:
    """The queries of each batch, and the full lengths of its sequences."""
    for count, new, cached in _PREFILL_SIZES:
        queries = skewed_lengths(count, new)
        prefixes = [length - 1 for length in skewed_lengths(count, cached + count)]
        case = {"qo_indptr": offsets(queries), "total_q": new, "sm_scale": softmax_scale(constants)}
        yield case, [sum(parts) for parts in zip(prefixes, queries, strict=True)]


def page_tables(page_size: int, lengths: list[int], room: int, decoded: int = 0) -> Case:
    counts = [ceil(length / page_size) for length in lengths]
    num_pages = max(sum(counts), ceil(room / page_size))
    return {
        "num_pages": num_pages,
        "kv_indptr": offsets(counts),
        "kv_indices": list(chain(*allocate(counts, num_pages, decoded // page_size))),
        "kv_last_page_len": [(length - 1) % page_size + 1 for length in lengths],
    }


def softmax_scale(constants: Constants) -> float:
    return float(constants["head_dim"] ** -0.5) if "head_dim" in constants else LATENT_SM_SCALE
