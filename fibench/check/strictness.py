"""Whether one tolerance is looser or stricter than another."""

from fibench.check.tolerance import UNITS, FixedRule, MeasuredRule, Rule, TruthRule, rule_for
from fibench.schema import Definition, TensorSpec, Tolerance


def strictness(
    definition: Definition | None, used: Tolerance, standard: Tolerance
) -> tuple[bool, bool]:
    """Whether `used` may pass what `standard` fails, and whether it may fail what that passes.

    Both can be true. A definition that is not known is taken to be in float32.
    """
    if used == standard:
        return False, False
    definition = definition or Definition(
        name="unknown",
        op_type="unknown",
        axes={},
        inputs={},
        outputs={"y": TensorSpec(shape=[], dtype="float32")},
        reference="def run(): pass",
    )
    pairs = [
        (rule_for(definition, name, used, 1), rule_for(definition, name, standard, 1))
        for name in definition.results
    ]
    return (
        not all(_is_within(own, other) for own, other in pairs),
        not all(_is_within(other, own) for own, other in pairs),
    )


def _is_within(
    rule: Rule | TruthRule | MeasuredRule, other: Rule | TruthRule | MeasuredRule
) -> bool:
    """Whether an output that passes `rule` passes `other` too.

    Fixed limits do not follow an output's size, so against the other kinds it is taken to be 1.
    """
    match rule, other:
        case MeasuredRule(), MeasuredRule():
            return all(
                UNITS[getattr(rule, n)] <= UNITS[getattr(other, n)]
                for n in ("precision", "rounded_as")
            )
        case FixedRule(), FixedRule():
            has_ratio = rule.required_matched_ratio >= other.required_matched_ratio
            return has_ratio and rule.rtol <= other.rtol and rule.atol <= other.atol
        case FixedRule(), MeasuredRule():
            unit = UNITS[other.precision] if other.dtype in UNITS else 0
            is_tight = rule.rtol <= 4 * unit and rule.atol <= 3 * unit
            return is_tight and rule.required_matched_ratio == 1
        case MeasuredRule(), FixedRule():
            return min(other.rtol, other.atol) >= 16 * UNITS[rule.precision]
        case FixedRule(), TruthRule():
            return _is_within(rule, FixedRule(other.floor, other.floor, 1))
        case TruthRule(), FixedRule():
            return other.atol >= rule.floor
    # The reference's own error is the tightest limit that an honest kernel can be held to.
    return isinstance(rule, TruthRule)
