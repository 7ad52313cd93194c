import torch

from fibench.catalog.hook_tools import (
    Cost,
    Values,
    distinct,
    log_uniform,
    random_offsets,
    size_of,
    step_bias,
)


def stable_recurrence(inputs: Values, generator: torch.Generator) -> Values:
    """Keys longer than 1 make the state explode, and fast decays would hide it from the check."""
    heads = len(inputs["A_log"])
    drawn = {name: torch.nn.functional.normalize(inputs[name].float(), dim=-1) for name in "qk"}
    drawn["A_log"] = log_uniform(generator, 0.25, 16, heads).log()
    drawn["dt_bias"] = step_bias(generator, heads)
    if "cu_seqlens" in inputs:
        drawn["cu_seqlens"] = random_offsets(generator, len(inputs["v"]), len(inputs["state"]))
    if "initial_state" in inputs:
        slots = distinct(generator, len(inputs["v"]), len(inputs["initial_state"]))
        drawn["initial_state_indices"] = slots
    return drawn


def recurrence_cost(inputs: Values) -> Cost:
    v, key_size = inputs["v"], inputs["k"].shape[-1]
    if "initial_state" in inputs:
        # The slots in use are read once, and written after each token.
        states = len(v) * (1 + v.shape[1]) * inputs["initial_state"][:1].nbytes
    else:
        states = 2 * inputs["state"].nbytes
    # Three products with the state for each token: S k, the correction, and S q.
    moved = size_of(inputs, "q", "k", "v", "a", "b") + v.nbytes + states
    return {"flops": 6 * v.numel() * key_size, "bytes": moved}
