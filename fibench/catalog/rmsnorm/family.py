"""RMSNorm, alone and after adding a residual."""

from dataclasses import replace

from fibench.catalog.family import Family, Kernel, Signature, along, tensor

_ROWS = "batch_size hidden_size"
_HIDDEN_STATES = {"hidden_states": tensor("bfloat16", _ROWS, "A row for each token.")}
_RESIDUAL = {"residual": tensor("bfloat16", _ROWS, "Added first, and left unchanged.")}
_WEIGHT = {"weight": tensor("bfloat16", "hidden_size", "Multiplies each normalised row.")}
_OUTPUTS = {"output": tensor("bfloat16", _ROWS, "The normalised rows.")}

_RMSNORM = Family(
    name="rmsnorm",
    op_type="rmsnorm",
    description="Divides each row by its root mean square, with an epsilon of {eps}.",
    name_pattern="rmsnorm_h{hidden_size}",
    constants={"hidden_size": 4096, "eps": 1e-5},
    signature=lambda constants: Signature(_HIDDEN_STATES | _WEIGHT, _OUTPUTS),
    cases=along("batch_size", 1, 7, 15, 16, 34, 63, 64, 79, 170, 8804, 10827, 11832, 14418, 14509),
    reference="reference:normalise",
    kernels=[
        Kernel("torch", "torch's own fused kernel.", "torch_kernel:rms_norm"),
        Kernel("triton", "One program a row.", "triton_kernel:rms_norm"),
    ],
    hooks={"cost": "norm_cost"},
)
_FUSED_ADD = replace(
    _RMSNORM,
    name="fused_add_rmsnorm",
    description="Adds a residual, then applies RMSNorm with an epsilon of {eps}.",
    name_pattern="fused_add_rmsnorm_h{hidden_size}",
    signature=lambda constants: Signature(_HIDDEN_STATES | _RESIDUAL | _WEIGHT, _OUTPUTS),
)
FAMILIES = (_RMSNORM, _FUSED_ADD)
