"""How far an output may be from the reference's."""

import ast
from dataclasses import dataclass, replace
from functools import lru_cache

from fibench.schema import DTYPES, Definition, Tolerance


@dataclass(frozen=True)
class ScaledRule:
    """Each |x - y| <= of_spread * (spread of y's row) + of_value * |y|, and the L2 error <= l2."""

    precision: str
    of_spread: float
    of_value: float
    l2: float

    def times(self, slack: float) -> "ScaledRule":
        limits = (self.of_spread, self.of_value, self.l2)
        return type(self)(self.precision, *(limit * slack for limit in limits))


class GradientRule(ScaledRule):
    """A row's spread counts as at least half the widest row's.

    Terms of a gradient cancel, as in a softmax's, and leave the rounding of their own size behind.
    """


@dataclass(frozen=True)
class FixedRule:
    """FlashInfer-Bench's: an element is off only if it is beyond both `atol` and `rtol`."""

    rtol: float
    atol: float
    required_matched_ratio: float


@dataclass(frozen=True)
class TruthRule:
    """Against the reference in float64, twice the error of the reference as it is written."""

    floor: float

    def given(self, budget: float, scale: float) -> FixedRule:
        # Without the cap, a reference that has lost all its digits would let zeros pass.
        limit = max(min(2 * budget, scale / 4), self.floor * scale)
        return FixedRule(rtol=0, atol=limit, required_matched_ratio=1)


Rule = ScaledRule | FixedRule
EXACT = FixedRule(rtol=0, atol=0, required_matched_ratio=1)

# From finest to coarsest: of_spread, of_value and l2. Honest bf16 kernels reach a third of
# these, and a step down in precision exceeds them. float32 allows TF32, which is as fine as fp16.
_LIMITS = {
    "float64": (1e-9, 1e-9, 1e-10),
    "float32": (1 / 100, 1 / 200, 1.5e-3),
    "float16": (1 / 100, 1 / 200, 1.5e-3),
    "bfloat16": (1 / 16, 1 / 32, 1e-2),
    "float8_e4m3fn": (0.4, 0.25, 0.08),
    "float8_e5m2": (0.8, 0.5, 0.16),
    "float4_e2m1": (1.5, 1.0, 0.3),
}
_BY_COARSENESS = list(_LIMITS)
# TF32 truncates, so each product adds a bias of 7e-4. Attention in bf16 is off by 3e-3.
_CHAINED_TF32_L2 = 2.4e-3
_GRADIENT_SLACK = 2
_TRUTH_FLOORS = {"float64": 1e-10, "float32": 2e-5, "float16": 1e-3, "bfloat16": 2e-2}
_PRODUCTS = dict.fromkeys(("matmul", "mm", "bmm", "addmm", "einsum", "linear", "_scaled_mm"), 1)
_PRODUCTS["scaled_dot_product_attention"] = 2


def scaled_rule(precision: str, output_dtype: str, input_scale: float = 1) -> ScaledRule:
    precision = max(precision, output_dtype, key=_BY_COARSENESS.index)
    of_spread, of_value, l2 = _LIMITS[precision]
    if _LIMITS[output_dtype] < _LIMITS[precision]:
        # A finer output, such as a log-sum-exp, has no rounding of its own to allow for.
        of_value /= 3
    # Larger inputs amplify honest rounding, in a softmax most of all. These trials look for
    # overflow and clamping, which are gross. The cap keeps zeros from passing in any precision.
    slack = 1 if input_scale <= 1 else min(2 * input_scale, 0.5 / l2)
    return ScaledRule(precision, of_spread, of_value, l2).times(slack)


def rule_for(
    definition: Definition,
    output: str,
    tolerance: Tolerance,
    input_scale: float,
    *,
    is_gradient: bool = False,
) -> Rule | TruthRule:
    dtype = definition.results[output].dtype
    if not DTYPES[dtype].is_float:
        return EXACT
    if tolerance.truth and dtype in _TRUTH_FLOORS:
        return TruthRule(_TRUTH_FLOORS[dtype])
    if tolerance.is_fixed:
        return FixedRule(
            rtol=0.01 if tolerance.rtol is None else tolerance.rtol,
            atol=0.01 if tolerance.atol is None else tolerance.atol,
            required_matched_ratio=tolerance.required_matched_ratio or 1,
        )
    floats = [
        spec.dtype
        for spec in definition.inputs.values()
        if spec.shape is not None and DTYPES[spec.dtype].is_float
    ]
    coarsest = max(floats, key=_BY_COARSENESS.index, default=dtype)
    if DTYPES[coarsest].itemsize == 1 and not _chains_products(definition.reference):
        # Quantised inputs are exact. Only what one product feeds to the next is quantised again.
        coarsest = "bfloat16"
    rule = scaled_rule(tolerance.precision or coarsest, dtype, input_scale)
    if is_gradient:
        return GradientRule(**vars(rule)).times(_GRADIENT_SLACK)
    if rule.precision == "float32" and _chains_products(definition.reference):
        return replace(rule, l2=max(rule.l2, _CHAINED_TF32_L2))
    return rule


@lru_cache(maxsize=16)
def _chains_products(reference: str) -> bool:
    """Whether the source multiplies matrices in more than one place."""
    places = [
        isinstance(node, ast.MatMult) or _PRODUCTS.get(getattr(node, "attr", ""), 0)
        for node in ast.walk(ast.parse(reference))
    ]
    return sum(places) > 1
