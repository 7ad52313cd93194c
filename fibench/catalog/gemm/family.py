"""A linear layer's matrix product."""

from fibench.catalog.family import Family, Kernel, Signature, along, tensor

FAMILIES = (
    Family(
        name="gemm",
        op_type="gemm",
        description="C = A @ B.T, accumulated in float32.",
        name_pattern="gemm_n{N}_k{K}",
        constants={"N": 4096, "K": 4096},
        signature=lambda constants: Signature(
            {
                "A": tensor("float16", "M K", "Activations."),
                "B": tensor("float16", "N K", "Weights."),
            },
            {"C": tensor("float16", "M N", "The product.")},
        ),
        cases=along("M", 1, 7, 16, 35, 64, 128, 256, 972, 2053, 8192),
        reference="reference:product",
        kernels=[Kernel("torch", "torch's own, on cuBLAS.", "torch_kernel:linear")],
        hooks={"cost": "product_cost"},
    ),
)
