from fibench.catalog.hook_tools import Cost, Values, size_of


def product_cost(inputs: Values) -> Cost:
    rows, depth = inputs["A"].shape
    products = rows * inputs["B"].numel()
    written = products // max(depth, 1) * inputs["A"].itemsize
    return {"flops": 2 * products, "bytes": size_of(inputs, "A", "B") + written if rows else 0}
