from fibench.catalog.hook_tools import Cost, Values, size_of


def norm_cost(inputs: Values) -> Cost:
    rows = inputs["hidden_states"]
    moved = size_of(inputs, *inputs) + rows.nbytes
    # A square, its sum, and two products for each element.
    return {
        "flops": (4 + ("residual" in inputs)) * rows.numel(),
        "bytes": moved if len(rows) else 0,
    }
