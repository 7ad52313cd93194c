"""Drawing a token from each row of probabilities, after top-k, top-p or both."""

from collections.abc import Iterator
from itertools import cycle, islice

from fibench.catalog.family import Case, Constants, Family, Kernel, Signature, table, tensor

_FILTERS = {
    "top_k": table("batch_size", "Keeps this many of the likeliest tokens."),
    "top_p": table(
        "batch_size",
        "Keeps the fewest likeliest tokens that hold this share of what top-k has left.",
        "float32",
    ),
}
_REQUESTED = {"top_k": (20, 50, 5, 40, 100), "top_p": (0.9, 0.95, 0.8, 0.6)}


def _family(*filters: str) -> Family:
    def cases(constants: Constants) -> Iterator[Case]:
        for size in (1, 4, 16, 64):
            yield {name: list(islice(cycle(_REQUESTED[name]), size)) for name in filters}

    name = "_".join([*filters, "sampling"])
    probs = tensor("float32", "batch_size vocab_size", "Each row adds up to 1.")
    return Family(
        name=name,
        op_type="sampling",
        description=f"Draws a token from each row, independently, after {', then '.join(filters)}.",
        name_pattern=name + "_from_probs_v{vocab_size}",
        constants={"vocab_size": 128256},
        signature=lambda constants: Signature(
            {"probs": probs} | {name: _FILTERS[name] for name in filters},
            {"samples": tensor("int64", "batch_size", "Token ids.")},
        ),
        cases=cases,
        kernels=[
            Kernel(
                "flashinfer",
                "FlashInfer's rejection sampler, with its random state on the GPU.",
                "flashinfer_kernel:sample",
                "random_state",
            ),
            Kernel("torch", "Plain torch, by sorting.", "reference:sample"),
        ],
        hooks={
            "generate": "peaked_distributions",
            "compare": "implausible_draws",
            "cost": "sampling_cost",
        },
        rules={"input_scales": (1, 1), "draws": 1000},
    )


FAMILIES = (_family("top_k"), _family("top_p"), _family("top_k", "top_p"))
