import torch

from fibench.catalog.hook_tools import Cost, Values, integers, log_uniform, size_of


def valid_angles(inputs: Values, fresh: set[str], generator: torch.Generator) -> Values:
    rows, width = inputs["cos_sin_cache"].shape
    drawn = {"positions": integers(generator, 0, rows - 1, len(inputs["positions"]))}
    if "cos_sin_cache" in fresh:
        # Models differ in their base, so a kernel must read the table.
        base = log_uniform(generator, 1e4, 1e7)
        frequencies = base ** (torch.arange(0, width, 2, device=base.device) / -width)
        angles = torch.arange(rows, device=base.device).float().outer(frequencies)
        drawn["cos_sin_cache"] = torch.cat([angles.cos(), angles.sin()], dim=1)
    return drawn


def rotation_cost(inputs: Values) -> Cost:
    heads = inputs["q"].shape[:2].numel() + inputs["k"].shape[:2].numel()
    moved = 2 * size_of(inputs, "q", "k") + size_of(inputs, "positions")
    return {"flops": 3 * heads * inputs["cos_sin_cache"].shape[1], "bytes": moved}
