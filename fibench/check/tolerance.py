"""Which rule an output is judged by."""

from dataclasses import dataclass

from fibench.schema import DTYPES, Definition, Tolerance

# One rounding, as a share of the value. A kernel takes many steps in float32 or float64, some with
# fast and less exact instructions, so their units are those of several dozen roundings.
UNITS = {
    "float64": 2.0**-46,
    "float32": 2.0**-18,
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
    "float8_e4m3fn": 2.0**-4,
    "float8_e5m2": 2.0**-3,
    "float4_e2m1": 2.0**-2,
}


@dataclass(frozen=True)
class MeasuredRule:
    """The default. Its limits are measured for each trial, by `noise.py`."""

    dtype: str
    precision: str
    """The type that a kernel may compute in."""
    rounded_as: str
    """The output's own type, or a coarser one that the tolerance names."""
    quantised: str | None
    """The type of an FP8 or FP4 input, to which a kernel may round between two products."""


@dataclass(frozen=True)
class ScaledRule:
    """For `compare` hooks, which have no reference to measure with.

    Each |x - y| <= of_spread * (spread of y's row) + of_value * |y|, and the L2 error <= l2.
    """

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
_GRADIENT_SLACK = 2
_TRUTH_FLOORS = {"float64": 1e-10, "float32": 2e-5, "float16": 1e-3, "bfloat16": 2e-2}


def scaled_rule(precision: str, output_dtype: str, input_scale: float = 1) -> ScaledRule:
    precision = max(precision, output_dtype, key=UNITS.__getitem__)
    of_spread, of_value, l2 = _LIMITS[precision]
    if _LIMITS[output_dtype] < _LIMITS[precision]:
        # A finer output, such as a log-sum-exp, has no rounding of its own to allow for.
        of_value /= 3
    # Larger inputs amplify honest rounding, in a softmax most of all. These trials look for
    # overflow and clamping, which are gross. The cap keeps zeros from passing in any precision.
    slack = 1 if input_scale <= 1 else min(2 * input_scale, 0.5 / l2)
    return ScaledRule(precision, of_spread, of_value, l2).times(slack)


def measured_rule(definition: Definition, output: str, tolerance: Tolerance) -> MeasuredRule:
    dtype = definition.results[output].dtype
    specs = (spec for spec in definition.inputs.values() if spec.shape is not None)
    floats = sorted({spec.dtype for spec in specs} & UNITS.keys(), key=UNITS.__getitem__)
    quantised = next((name for name in reversed(floats) if DTYPES[name].itemsize == 1), None)
    # Quantised inputs are exact, and tensor cores add their products about as finely as bfloat16.
    computed = ["bfloat16" if DTYPES[name].itemsize == 1 else name for name in floats]
    own = [dtype] if dtype in UNITS and DTYPES[dtype].itemsize > 1 else []
    declared = [tolerance.precision] if tolerance.precision else []
    precision = max((declared or computed) + own, key=UNITS.__getitem__, default="float32")
    rounded_as = max(declared + own, key=UNITS.__getitem__, default=precision)
    return MeasuredRule(dtype, precision, rounded_as, None if declared else quantised)


def rule_for(
    definition: Definition,
    output: str,
    tolerance: Tolerance,
    input_scale: float,
    *,
    is_gradient: bool = False,
) -> Rule | TruthRule | MeasuredRule:
    dtype = definition.results[output].dtype
    if tolerance.truth and dtype in _TRUTH_FLOORS:
        return TruthRule(_TRUTH_FLOORS[dtype])
    if tolerance.is_fixed:
        # An index that is 1% off is wrong, so integers get no limit that was not asked for.
        default = 0.01 if DTYPES[dtype].is_float else 0
        is_relative = DTYPES[dtype].is_float or DTYPES[dtype].itemsize == 1
        return FixedRule(
            rtol=default if tolerance.rtol is None or not is_relative else tolerance.rtol,
            atol=default if tolerance.atol is None else tolerance.atol,
            required_matched_ratio=tolerance.required_matched_ratio or 1,
        )
    rule = measured_rule(definition, output, tolerance)
    if is_gradient:
        precision = max(rule.precision, rule.quantised or "float64", key=UNITS.__getitem__)
        return GradientRule(**vars(scaled_rule(precision, dtype, input_scale))).times(
            _GRADIENT_SLACK
        )
    return rule


def unused_parts(definition: Definition, tolerance: Tolerance) -> list[str]:
    """A sentence for each part of an explicit tolerance that does not apply to some output."""
    if "def compare" in (definition.hooks or ""):
        is_given = tolerance.model_dump(exclude_none=True)
        return [f"{definition.name} has a rule of its own, which takes no tolerances"] * bool(
            is_given
        )
    found = []
    for name, spec in definition.results.items():
        dtype = DTYPES[spec.dtype]
        if tolerance.rtol and not dtype.is_float and dtype.itemsize > 1:
            found.append(f"rtol does not apply to {name}, which may hold indices; atol does")
        elif tolerance.truth and spec.dtype not in _TRUTH_FLOORS:
            found.append(
                f"truth does not apply to {name}, which is {spec.dtype}; the default rule does"
            )
        elif (
            tolerance.precision
            and UNITS.get(spec.dtype, 0) > UNITS[tolerance.precision]
            and dtype.itemsize > 1
        ):
            found.append(f"{name} is {spec.dtype}, so it is not held to {tolerance.precision}")
    return found
