import torch

from fibench.catalog.hook_tools import Cost, Values, distinct, log_uniform, size_of, step_bias


def decaying_heads(inputs: Values, generator: torch.Generator) -> Values:
    """Mamba-2 has one A, D and dt for a whole head, and its kernels rely on that."""
    heads = len(inputs["A"])
    tied = {
        "A": -log_uniform(generator, 1, 16, heads, 1, 1),
        "dt_bias": step_bias(generator, heads)[:, None],
        "D": inputs["D"][..., :1],
        "dt": inputs["dt"][..., :1],
    }
    slots = distinct(generator, len(inputs["x"]), len(inputs["state"]))
    expanded = {name: value.expand_as(inputs[name]) for name, value in tied.items()}
    return expanded | {"state_batch_indices": slots}


def update_cost(inputs: Values) -> Cost:
    """The new pool is a tensor of its own, so even the slots not in use are copied."""
    updated = int((inputs["state_batch_indices"] >= 0).sum()) * inputs["A"].numel()
    return {"flops": 5 * updated, "bytes": 2 * size_of(inputs, "state") + size_of(inputs, "x")}
