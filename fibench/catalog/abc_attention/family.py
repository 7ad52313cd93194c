"""Attention with bounded-memory control: tokens are pooled into a few slots, which queries read."""

from fibench.catalog.causal.family import NOT_EMPTY, TOKENS, batches
from fibench.catalog.family import Family, Kernel, Signature, tensor

FAMILIES = (
    Family(
        name="abc_attention",
        op_type="abc",
        description=(
            "Each slot pools the keys and the values so far, by a softmax of its logits over time. "
            "Each query attends to the slots, scaled by key_dim^-0.5."
        ),
        name_pattern="abc_attention_k{key_dim}_v{value_dim}_m{num_slots}",
        constants={"key_dim": 128, "value_dim": 128, "num_slots": 64},
        signature=lambda constants: Signature(
            {
                "q": tensor("bfloat16", f"{TOKENS} key_dim", "Queries."),
                "k": tensor("bfloat16", f"{TOKENS} key_dim", "Keys."),
                "v": tensor("bfloat16", f"{TOKENS} value_dim", "Values."),
                "s": tensor(
                    "bfloat16", f"{TOKENS} num_slots", "Logits, at most 80 above a slot's first."
                ),
            },
            {"output": tensor("bfloat16", f"{TOKENS} value_dim", "A mean of the slots' values.")},
            [NOT_EMPTY],
        ),
        cases=batches((2, 37, 4), (8, 64, 32), (8, 129, 32), (8, 512, 32), (1, 2048, 16)),
        kernels=[
            Kernel("fla", "fla's chunk_abc.", "fla_kernel:attend_slots"),
            Kernel("torch", "In float32, by blocks of rows.", "reference:attend_slots"),
        ],
        hooks={"cost": "slots_cost"},
        # Small logits make all slots alike, and the gradients of q and k then cancel to rounding.
        rules={"input_scales": (1, 1)},
    ),
)
