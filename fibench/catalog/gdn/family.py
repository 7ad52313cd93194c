"""The gated delta rule of linear attention, with the key dimension last in its state."""

from collections.abc import Iterator
from dataclasses import replace

from fibench.catalog.family import (
    Case,
    Constants,
    Family,
    Kernel,
    Signature,
    multiple_of,
    scalar,
    table,
    tensor,
)
from fibench.catalog.traffic import offsets, skewed_lengths
from fibench.schema import TensorSpec

_STATE = "num_v_heads head_size head_size"
_SCALE = {"scale": scalar("float32", "Multiplies the output; 0 means head_size ** -0.5.")}
_RULE = (
    "For each token, S = g * S, then S += sigmoid(b) * (v - S k) k^T, and the output is "
    "scale * S q. The decay g is exp(-exp(A_log) * softplus(a + dt_bias))."
)


def _signature(
    constants: Constants,
    tokens: str,
    before_gates: dict[str, TensorSpec],
    after_gates: dict[str, TensorSpec],
    state_output: dict[str, TensorSpec],
    *constraints: str,
) -> Signature:
    inputs = {
        "q": tensor("bfloat16", f"{tokens} num_q_heads head_size", "Queries, of length 1."),
        "k": tensor("bfloat16", f"{tokens} num_k_heads head_size", "Keys, of length 1."),
        "v": tensor("bfloat16", f"{tokens} num_v_heads head_size", "Values."),
        **before_gates,
        "A_log": tensor("float32", "num_v_heads", "The logarithm of each head's rate of decay."),
        "a": tensor("bfloat16", f"{tokens} num_v_heads", "Each token's step, before softplus."),
        "dt_bias": tensor("float32", "num_v_heads", "Added to a."),
        "b": tensor("bfloat16", f"{tokens} num_v_heads", "The write strength, before sigmoid."),
        **after_gates,
    }
    outputs = {"output": tensor("bfloat16", f"{tokens} num_v_heads head_size", "What is read.")}
    derived = {"num_k_heads": constants["num_q_heads"]}
    return Signature(inputs, outputs | state_output, list(constraints), derived)


def _decode(constants: Constants) -> Signature:
    state = tensor("float32", f"batch_size {_STATE}", "S, as [value, key].")
    signature = _signature(
        constants, "batch_size seq_len", {"state": state}, _SCALE, {"new_state": state}
    )
    return replace(signature, derived_axes={**signature.derived_axes, "seq_len": 1})


def _multi_token(constants: Constants) -> Signature:
    pool = f"pool_size {_STATE}"
    states = {
        "initial_state": tensor("float32", pool, "A pool of S, as [value, key]."),
        "initial_state_indices": table("batch_size", "Slots of the pool."),
    }
    each_token = f"pool_size seq_len {_STATE}"
    history = tensor("float32", each_token, "Takes S after each token.", in_place=True)
    return _signature(
        constants,
        "batch_size seq_len",
        states,
        _SCALE | {"intermediate_states_buffer": history},
        {"final_state": tensor("float32", pool, "The pool, unchanged: no draft is accepted yet.")},
        "pool_size >= batch_size",
    )


def _prefill(constants: Constants) -> Signature:
    states = f"num_seqs {_STATE}"
    starts = table("len_cu_seqlens", "Where each sequence starts.", "int64")
    return _signature(
        constants,
        "total_seq_len",
        {"state": tensor("float32", states, "S before each sequence, as [value, key].")},
        {"cu_seqlens": starts} | _SCALE,
        {"new_state": tensor("float32", states, "S after each sequence; 0 after an empty one.")},
        "len_cu_seqlens == num_seqs + 1",
        "total_seq_len == cu_seqlens[-1].item()",
    )


def _scale(constants: Constants) -> Case:
    return {"scale": constants["head_size"] ** -0.5}


def _multi_token_cases(constants: Constants) -> Iterator[Case]:
    for batch_size, drafts in ((1, 2), (4, 4), (16, 3), (64, 4)):
        sizes = {"batch_size": batch_size, "seq_len": drafts, "pool_size": batch_size + 3}
        yield sizes | _scale(constants)


def _prefill_cases(constants: Constants) -> Iterator[Case]:
    for count, tokens in ((1, 6), (3, 200), (1, 2048), (16, 4096), (48, 8192)):
        starts = offsets(skewed_lengths(count, tokens))
        yield {"total_seq_len": tokens, "num_seqs": count, "cu_seqlens": starts} | _scale(constants)


_TOKENS = {"tokens": "reference:prepare"}
_STEPS = Kernel("torch", "Plain torch, a token at a time.", "reference:decode", steps=_TOKENS)
_DRAFTS = _STEPS._replace(run="reference:verify_drafts")
_CHUNKS = Kernel(
    "torch",
    "Plain torch, a chunk of every sequence at a time.",
    "reference:prefill",
    "plan_chunks",
    _TOKENS,
)
_SIZES = "qk{num_q_heads}_v{num_v_heads}_d{head_size}_k_last"

_DECODE = Family(
    name="gdn_decode",
    op_type="gdn",
    description=f"The gated delta rule for one new token a sequence. {_RULE}",
    name_pattern=f"gdn_decode_{_SIZES}",
    constants={"num_q_heads": 4, "num_v_heads": 8, "head_size": 128},
    signature=_decode,
    cases=lambda constants: [{"batch_size": n} | _scale(constants) for n in (1, 4, 16, 64, 256)],
    kernels=[_STEPS],
    hooks={"generate": "stable_recurrence", "cost": "recurrence_cost"},
    requirements=[multiple_of("num_v_heads", "num_q_heads")],
)
FAMILIES = (
    _DECODE,
    replace(
        _DECODE,
        name="gdn_mtp",
        description=f"The gated delta rule for a few draft tokens a sequence. {_RULE}",
        name_pattern=f"gdn_mtp_{_SIZES}",
        signature=_multi_token,
        cases=_multi_token_cases,
        kernels=[_DRAFTS],
    ),
    replace(
        _DECODE,
        name="gdn_prefill",
        description=f"The gated delta rule over sequences laid end to end. {_RULE}",
        name_pattern=f"gdn_prefill_{_SIZES}",
        signature=_prefill,
        cases=_prefill_cases,
        kernels=[_CHUNKS],
    ),
)
