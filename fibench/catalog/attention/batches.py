"""A valid attention workload for any list of sequences."""

from fibench.catalog.attention.workloads import page_tables, softmax_scale
from fibench.catalog.family import Case
from fibench.catalog.traffic import offsets
from fibench.schema import Definition

_VAR_AXES = {"batch_size", "len_indptr", "total_q", "total_kv", "num_pages", "num_kv_indices"}


def takes_batches(definition: Definition) -> bool:
    """For a definition with an attention family's inputs: whether its axes are the usual ones."""
    return "kv_indptr" in definition.inputs and set(definition.var_axes) <= _VAR_AXES


def batch_axes(page_size: int, sequences: int, queries: int, pages: int) -> dict[str, int]:
    """What `batch_case` comes to, without making its tables."""
    return {
        "batch_size": sequences,
        "len_indptr": sequences + 1,
        "total_q": queries,
        "total_kv": pages * page_size,
        "num_kv_indices": pages,
        "num_pages": pages + 1,
    }


def batch_case(definition: Definition, queries: list[int], lengths: list[int]) -> Case:
    """Each sequence has `lengths` keys, of which the last `queries` are new."""
    constants = definition.const_axes
    page_size = constants.get("page_size", 1)
    pages = sum(-(-length // page_size) for length in lengths)
    case: Case = batch_axes(page_size, len(lengths), sum(queries), pages)
    case |= {"qo_indptr": offsets(queries), "sm_scale": softmax_scale(constants)}
    if "kv_indices" not in definition.inputs:
        return case | {"kv_indptr": offsets(lengths)}
    # A spare page and interleaved tails, so that a kernel which ignores the table is wrong.
    case |= page_tables(page_size, lengths, case["num_pages"] * page_size, min(lengths) // 4)
    last = definition.inputs.get("kv_last_page_len")
    if last and last.shape == ["len_indptr"]:
        case["kv_last_page_len"].append(0)
    return case
