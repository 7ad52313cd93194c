"""Compares a solution's outputs with the reference's, by the definition's hook or by the rule."""

from contextlib import suppress
from dataclasses import replace

import torch

from fibench.check.compare import Comparison, Size
from fibench.check.gradients import PROBES, KinkBounds, Perturbation, allow_for, draws_needed
from fibench.check.tolerance import GradientRule, TruthRule
from fibench.evaluation.judge.deadline import ReferenceFault
from fibench.evaluation.judge.expected import Budgets, ExpectedCache, ReferenceResult
from fibench.inputs.draw import Trial, Values

_BUDGET_TRIALS = 10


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
        return result, comparisons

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
        for probe in range(PROBES if rules else 0):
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
        rule = self._expected.rule(name, trial.scale)
        if isinstance(rule, TruthRule):
            rule = rule.given(*result.budgets[name])
        expected = result.outputs[name]
        comparison = expected.compare(actual, rule, explain=explain)
        if name in result.nonzero_gradients and not comparison.fault and not actual.any():
            fault = f"{name}: the reference's reaches {expected.peak:.3g}"
            return replace(comparison, fault=fault)
        return comparison

    def constant_passes(self, result: ReferenceResult, trial: Trial) -> bool:
        """Whether every output could be one repeated value. One value alone proves nothing."""
        filled = [output for output in result.outputs.values() if output.tensor.numel()]
        if self._expected.has_own_rule or (filled and all(o.tensor.numel() == 1 for o in filled)):
            return False
        return all(
            any(
                self._compare(result, trial, output.name, constant, explain=False).fault is None
                for constant in output.constants()
            )
            for output in filled
        )
