"""One decoding step of Mamba-2's selective state space."""

from fibench.catalog.family import Family, Kernel, Signature, multiple_of, table, tensor

_STATES = "state_cache_size nheads head_dim dstate"
_TIED = "It is the same throughout a head."
_SIGNATURE = Signature(
    {
        "state": tensor("bfloat16", _STATES, "A pool of states, which is left unchanged."),
        "x": tensor("bfloat16", "batch_size nheads head_dim", "The new tokens."),
        "dt": tensor("bfloat16", "batch_size nheads head_dim", f"Before softplus. {_TIED}"),
        "A": tensor("float32", "nheads head_dim dstate", f"The rate of decay, below 0. {_TIED}"),
        "B": tensor("bfloat16", "batch_size ngroups dstate", "Writes x to the state."),
        "C": tensor("bfloat16", "batch_size ngroups dstate", "Reads the state."),
        "D": tensor("bfloat16", "nheads head_dim", f"The weight of x in the output. {_TIED}"),
        "dt_bias": tensor("bfloat16", "nheads head_dim", f"Added to dt. {_TIED}"),
        "state_batch_indices": table("batch_size", "Distinct slots of the pool; -1 is padding."),
    },
    {
        "output": tensor("bfloat16", "batch_size nheads head_dim", "0 for padding."),
        "new_state": tensor("bfloat16", _STATES, "The pool, with the listed slots updated."),
    },
    ["state_cache_size >= batch_size"],
)

FAMILIES = (
    Family(
        name="mamba_ssu_decode",
        op_type="mamba_ssu",
        description="With t = softplus(dt + dt_bias), S = exp(A * t) * S + (t * x) B^T, "
        "and the output is S C + D * x.",
        name_pattern="mamba_ssu_decode_h{nheads}_d{head_dim}_s{dstate}_ng{ngroups}",
        constants={"nheads": 64, "head_dim": 64, "dstate": 128, "ngroups": 4},
        signature=lambda constants: _SIGNATURE,
        cases=lambda constants: [
            {"batch_size": size, "state_cache_size": size + 3} for size in (1, 4, 16, 64, 256)
        ],
        kernels=[Kernel("torch", "Plain torch, in float32.", "reference:update_state")],
        hooks={"generate": "decaying_heads", "cost": "update_cost"},
        requirements=[multiple_of("nheads", "ngroups")],
    ),
)
