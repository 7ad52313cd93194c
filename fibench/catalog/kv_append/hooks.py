import torch

from fibench.catalog.hook_tools import Cost, Values, distinct, size_of


def distinct_slots(inputs: Values, generator: torch.Generator) -> Values:
    pool = inputs["k_cache"].shape[:2].numel()
    return {"slots": distinct(generator, len(inputs["slots"]), pool)}


def append_cost(inputs: Values) -> Cost:
    return {"flops": 0, "bytes": 2 * size_of(inputs, "k", "v")}
