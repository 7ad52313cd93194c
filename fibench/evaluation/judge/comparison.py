"""Compares a solution's outputs with the reference's, by the definition's hook or by the rule."""

import time
from contextlib import suppress
from dataclasses import replace

import torch

from fibench.check.compare import Comparison, Size
from fibench.check.gradients import KINK_PROBES, KinkBounds, Perturbation, allow_for, draws_needed
from fibench.check.tolerance import EXACT, GradientRule, MeasuredRule, TruthRule
from fibench.evaluation.judge.deadline import ReferenceFault
from fibench.evaluation.judge.expected import Budgets, ExpectedCache, ReferenceResult
from fibench.evaluation.judge.probes import FEW_PROBES, NARROW_PROBES, PROBES, Prober
from fibench.inputs.draw import Trial, Values
from fibench.inputs.styles import STYLES

_BUDGET_TRIALS = 10
_PROBES_BEFORE_FLOOR = 2
# After this long on one trial, a slow reference is given only the first few probes.
_PROBING_S = 20
_USUAL = Trial("usual values")
_FLOAT32_STEPS = 2.0**-20


class Comparer:
    def __init__(self, expected: ExpectedCache) -> None:
        self._expected, self._reference = expected, expected.reference

    def reconsider(
        self,
        result: ReferenceResult,
        trial: Trial,
        values: Values,
        results: dict[str, torch.Tensor],
        comparisons: list[Comparison],
    ) -> tuple[ReferenceResult, list[Comparison]]:
        """Judges outputs that are off again, under limits that take more runs of the reference."""
        if any(c.fault for c in comparisons if c.name in result.budgets):
            result = self._with_worst_budgets(result, trial.scale)
            comparisons = self.compare(result, trial, values, results)
        if any(c.fault for c in comparisons if c.name in self._expected.gradients):
            comparisons = self._allow_cancelling(result, trial, results, comparisons)
            comparisons = self._allow_kinks(result, trial, values, results, comparisons)
        if self._measurable(trial, comparisons):
            comparisons = self._allow_noise(result, trial, values, results, comparisons)
        return result, comparisons

    def _measurable(self, trial: Trial, comparisons: list[Comparison]) -> list[str]:
        """The outputs that are off, and that measured limits may still clear."""
        expected = self._expected
        hooked = self._reference.job.definition.results if expected.has_own_rule else ()
        # Other rules are made for normal values, so on a stress trial it is enough to meet either.
        return [
            c.name
            for c in comparisons
            if c.fault and c.name and c.name not in hooked
            if trial.style or isinstance(expected.rule(c.name), MeasuredRule)
        ]

    def _allow_noise(
        self,
        result: ReferenceResult,
        trial: Trial,
        values: Values,
        results: dict[str, torch.Tensor],
        comparisons: list[Comparison],
    ) -> list[Comparison]:
        """Takes probes until every output is within its limits, or more of them would not help."""
        prober, found = Prober(self._expected, result, values), {c.name: c for c in comparisons}
        pending = self._measurable(trial, comparisons)
        for name in [n for n in pending if result.rules[n].dtype in ("int16", "int32", "int64")]:
            if (is_right := prober.selection_verdict(name, results[name][0])) is not None:
                pending.remove(name)
                explained = result.outputs[name].compare(results[name][0], EXACT)
                found[name] = replace(explained, fault=None) if is_right else explained
        give_up_at = time.monotonic() + _PROBING_S
        if pending and not result.probes:
            prober.probe()
        while pending:
            if result.probes >= _PROBES_BEFORE_FLOOR:
                self._raise_floors(result, trial)
            if trial.style and result.leaves_fp8:
                return [replace(comparison, fault=None) for comparison in comparisons]
            actual = {name: results[name][0] for name in pending}
            if trial.style and result.overflows:
                actual = {
                    n: _without_overflow(t, result.outputs[n].tensor) for n, t in actual.items()
                }
            if trial.scale > 1:
                actual = {n: self._where_in_range(result, n, t) for n, t in actual.items()}
            is_last = result.probes >= _probes_due([found[n] for n in pending], give_up_at)
            with self._reference.deadline("the comparison"):
                found |= {n: _by_noise(result, n, actual[n], explain=is_last) for n in pending}
            pending = [name for name in pending if found[name].fault]
            if is_last:
                break
            if pending:
                prober.probe()
        return list(found.values())

    def _where_in_range(
        self, result: ReferenceResult, name: str, actual: torch.Tensor
    ) -> torch.Tensor:
        """Where large values make the reference itself overflow, it is nothing to judge by."""
        output = result.outputs[name]
        if output.is_finite or actual.itemsize == 1:
            return actual
        usual = self._expected.result(_USUAL, self._expected.draw(_USUAL)).outputs[name]
        if not usual.is_finite:
            return actual
        return actual.where(output.tensor.isfinite(), output.tensor)

    def _raise_floors(self, result: ReferenceResult, trial: Trial) -> None:
        """An error that rounding causes on the usual values is no fault on others.

        A kernel may round a sum such as 1 + tanh(x) that the reference hides, and that rounding
        stays when the output itself shrinks.
        """
        if result.has_floors or (trial.style is None and trial.scale == 1):
            return
        result.has_floors = True
        values = self._expected.draw(_USUAL)
        usual = self._expected.result(_USUAL, values)
        while usual.probes < 2:
            Prober(self._expected, usual, values).probe()
        is_small = trial.scale < 1 or bool(trial.style and STYLES[trial.style].size == "small")
        for name in result.outputs:
            noise, output = result.noise(name), usual.outputs[name]
            mean = usual.noise(name).mean
            if is_small:
                # On small values, only the rounding of float32 stays as large as it was.
                floor = min(4 * mean, _FLOAT32_STEPS * output.rms)
            else:
                floor = mean * (1.5 if output.tensor.itemsize == 2 else 0.5)
            noise.floor = max(noise.floor, floor)

    def compare(
        self,
        result: ReferenceResult,
        trial: Trial,
        values: Values,
        results: dict[str, torch.Tensor],
    ) -> list[Comparison]:
        """`results` have a leading dimension of draws."""
        single = {name: tensor[0] for name, tensor in results.items()}
        hook, forward = self._reference.hooks.get("compare"), self._reference.job.definition
        with self._reference.deadline("the comparison"):
            if not hook:
                return [self._compare(result, trial, name, single[name]) for name in single]
            # The hook must not see values that the worker can still change.
            copies = {n: (results if forward.draws else single)[n].clone() for n in forward.results}
            expected = {name: result.outputs[name].tensor for name in forward.results}
            fault = hook({name: values[name] for name in forward.inputs}, copies, expected)
            if not isinstance(fault, str | None):
                raise TypeError(f"compare() must return a message or None, not {fault!r}")
            if forward.draws:
                return [Comparison(fault=fault)]
            errors = {name: self._compare(result, trial, name, single[name]) for name in single}
            return [replace(e, fault=fault) if n in copies else e for n, e in errors.items()]

    def _with_worst_budgets(self, result: ReferenceResult, scale: float) -> ReferenceResult:
        """The float64 rule's limits are the worst of many trials. Most passes need only one's."""
        if scale not in self._expected.other_budgets:
            trials = [Trial(f"budget {index}", scale) for index in range(1, _BUDGET_TRIALS)]
            self._expected.other_budgets[scale] = [self._budgets_of(trial) for trial in trials]
        every = [result.budgets, *self._expected.other_budgets[scale]]
        worst = {
            name: (max(one[name][0] for one in every), max(one[name][1] for one in every))
            for name in result.budgets
        }
        return replace(result, budgets=worst)

    def _budgets_of(self, trial: Trial) -> Budgets:
        values = self._expected.draw(trial)
        with self._reference.deadline():
            return self._expected.compute(trial, values).budgets

    def _allow_cancelling(
        self,
        result: ReferenceResult,
        trial: Trial,
        results: dict[str, torch.Tensor],
        comparisons: list[Comparison],
    ) -> list[Comparison]:
        """Judges a gradient of few rows again, against the sizes that other draws give it."""
        found = {c.name: c for c in comparisons}
        for name in self._faulty_gradients(comparisons):
            expected, shape = (
                result.outputs[name],
                self._expected.definition.outputs[name].shape or (),
            )
            can_grow = any(self._expected.definition.axes[axis].type == "var" for axis in shape)
            for index in range(draws_needed(expected) if can_grow else 0):
                base = trial.base and Trial(f"base of sizes {index}")
                size = self._gradient_sizes(Trial(f"sizes {index}", trial.scale, base))[name]
                with self._reference.deadline("the comparison"):
                    if allow_for(expected, size):
                        found[name] = self._compare(result, trial, name, results[name][0])
                if not found[name].fault:
                    break
        return list(found.values())

    def _gradient_sizes(self, trial: Trial) -> dict[str, Size]:
        if trial not in self._expected.gradient_sizes:
            values = self._reference.own_copy(self._expected.draw(trial))
            with self._reference.deadline():
                gradients = zip(self._expected.gradients, self._reference.run(values), strict=False)
                self._expected.gradient_sizes[trial] = {
                    n: self._expected.as_expected(n, value).size for n, value in gradients
                }
        return self._expected.gradient_sizes[trial]

    def _faulty_gradients(self, comparisons: list[Comparison]) -> dict[str, GradientRule]:
        """Those under the default rule, which alone makes allowances."""
        faulty = (c.name for c in comparisons if c.fault and c.name in self._expected.gradients)
        return {
            name: rule
            for name in faulty
            if isinstance(rule := self._expected.rule(name), GradientRule)
        }

    def _allow_kinks(
        self,
        result: ReferenceResult,
        trial: Trial,
        values: Values,
        results: dict[str, torch.Tensor],
        comparisons: list[Comparison],
    ) -> list[Comparison]:
        """Clears each gradient that is off only where rounding can carry a value across a kink."""
        rules, cleared = self._faulty_gradients(comparisons), set()
        # A reference that cannot be probed allows nothing.
        with suppress(ReferenceFault), self._reference.deadline():
            for name, bounds in self._kink_bounds(result, values, rules).items():
                rest = bounds.discounted(results[name][0], rules[name].l2)
                is_given = bool(results[name].any())
                if is_given and not self._compare(result, trial, name, rest, explain=False).fault:
                    cleared.add(name)
        return [replace(c, fault=None) if c.name in cleared else c for c in comparisons]

    def _kink_bounds(
        self, result: ReferenceResult, values: Values, rules: dict[str, GradientRule]
    ) -> dict[str, KinkBounds]:
        by_name = {name: KinkBounds(result.outputs[name].tensor) for name in rules}
        for probe in range(KINK_PROBES if rules else 0):
            perturbation = Perturbation(min(rule.l2 for rule in rules.values()), probe)
            probed = self._reference.perturbed(self._reference.own_copy(values), perturbation)
            if not perturbation.kinks:
                return {}
            for name, bounds in by_name.items():
                bounds.add(probed[name])
        return by_name

    def _compare(
        self,
        result: ReferenceResult,
        trial: Trial,
        name: str,
        actual: torch.Tensor,
        *,
        explain: bool = True,
    ) -> Comparison:
        rule = self._expected.rule(name, trial.size)
        if isinstance(rule, MeasuredRule):
            return _by_noise(result, name, actual, explain=False)
        if isinstance(rule, TruthRule):
            rule = rule.given(*result.budgets[name])
        expected = result.outputs[name]
        comparison = expected.compare(actual, rule, explain=explain)
        if name in result.nonzero_gradients and not comparison.fault and not actual.any():
            fault = f"{name}: the reference's reaches {expected.peak:.3g}"
            return replace(comparison, fault=fault)
        return comparison

    def constant_outputs(self, result: ReferenceResult, trial: Trial) -> list[str]:
        """The outputs for which one repeated value would pass. One value alone proves nothing."""
        filled = [output for output in result.outputs.values() if output.tensor.numel()]
        if self._expected.has_own_rule or all(output.tensor.numel() == 1 for output in filled):
            return []
        return [
            output.name
            for output in filled
            if any(
                self._compare(result, trial, output.name, constant, explain=False).fault is None
                for constant in output.constants()
            )
        ]


def _probes_due(faults: list[Comparison], give_up_at: float) -> int:
    if any(fault.is_far_off for fault in faults) or time.monotonic() > give_up_at:
        return FEW_PROBES
    # Wide probes raise only the limits of single elements.
    return NARROW_PROBES if any(fault.is_off_overall for fault in faults) else len(PROBES)


def _without_overflow(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Overflow leaves infinities, NaN and zeros, which any kernel in that precision may give."""
    if not actual.is_floating_point() or actual.itemsize == 1:
        return actual
    return actual.where(actual.isfinite() & (actual != 0), expected)


def _by_noise(
    result: ReferenceResult, name: str, actual: torch.Tensor, *, explain: bool
) -> Comparison:
    return result.outputs[name].compare(
        actual, result.noise(name).adapted_to(actual), explain=explain
    )
