"""Rotary position embedding from a table of cosines and sines."""

from fibench.catalog.family import Family, Kernel, Signature, at_most, multiple_of, tensor

_Q = tensor("bfloat16", "num_tokens num_qo_heads head_size", "Queries.")
_K = tensor("bfloat16", "num_tokens num_kv_heads head_size", "Keys.")
_TABLE = tensor("float32", "max_seq_len rotary_dim", "A row of cosines, then sines.", role="weight")
_POSITIONS = tensor("int64", "num_tokens", "Each token's row of the table.")

FAMILIES = (
    Family(
        name="rope",
        op_type="rope",
        description="Rotates the first {rotary_dim} elements of each head, pairing each element of "
        "their first half with the one as far into their second half.",
        name_pattern="rope_with_cos_sin_cache_neox_style_d{head_size}_rd{rotary_dim}",
        constants={"head_size": 128, "rotary_dim": 64},
        signature=lambda constants: Signature(
            {"q": _Q, "k": _K, "cos_sin_cache": _TABLE, "positions": _POSITIONS},
            {"q_out": _Q, "k_out": _K},
        ),
        cases=lambda constants: [
            {"num_tokens": tokens, "num_qo_heads": q, "num_kv_heads": kv, "max_seq_len": 32768}
            for q, kv in ((6, 1), (48, 8))
            for tokens in (1, 64, 972, 8192)
        ],
        kernels=[
            Kernel("flashinfer", "FlashInfer's fused kernel.", "flashinfer_kernel:rotate"),
            Kernel("torch", "Plain torch, in float32.", "reference:rotate"),
        ],
        hooks={"generate": "valid_angles", "cost": "rotation_cost"},
        requirements=[multiple_of("rotary_dim", 2), at_most("rotary_dim", "head_size")],
    ),
)
