"""Causal attention over whole sequences of one length, as in training."""

from collections.abc import Callable

from fibench.catalog.family import Case, Constants, Family, Kernel, Signature, tensor

TOKENS = "batch_size seq_len num_heads"
NOT_EMPTY = "batch_size * seq_len * num_heads > 0"
_HEADS = f"{TOKENS} head_dim"


def batches(*sizes: tuple[int, int, int]) -> Callable[[Constants], list[Case]]:
    return lambda constants: [dict(zip(TOKENS.split(), size, strict=True)) for size in sizes]


FAMILIES = (
    Family(
        name="causal_attention",
        op_type="dense_attention",
        description="Each token attends to itself and to those before it, scaled by head_dim^-0.5.",
        name_pattern="causal_attention_d{head_dim}",
        constants={"head_dim": 128},
        signature=lambda constants: Signature(
            {
                "q": tensor("bfloat16", _HEADS, "Queries."),
                "k": tensor("bfloat16", _HEADS, "Keys."),
                "v": tensor("bfloat16", _HEADS, "Values."),
            },
            {"output": tensor("bfloat16", _HEADS, "Each query's mean of the values.")},
            [NOT_EMPTY],
        ),
        cases=batches((1, 128, 1), (3, 77, 2), (1, 1025, 8), (8, 512, 12), (2, 4096, 32)),
        reference="reference:attend",
        kernels=[
            Kernel("sdpa", "torch's fused attention.", "torch_kernels:fused"),
            Kernel("torch", "Builds the whole matrix of scores.", "torch_kernels:naive"),
            Kernel("triton", "Tiled, forward and backward.", "triton_kernel:attend"),
            Kernel("fa2", "FlashAttention-2.", "fa2_kernel:attend"),
            Kernel("fa3", "FlashAttention-3.", "fa3_kernel:attend"),
        ],
        hooks={"cost": "causal_cost"},
    ),
)
