"""What a definition's reference and hooks say of one workload. Judge only."""

import statistics
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from fibench.check.cancelling import allow_for, allow_for_vanishing, draws_needed, has_vanished
from fibench.check.compare import Comparison, Expected, Size
from fibench.check.kinks import PROBES, Doubt, Nudging
from fibench.check.rule import EXACT, GradientRule, Rule, TruthRule, rule_for
from fibench.evaluation.gradients import (
    BackwardInputs,
    cotangents_of,
    peak_memory,
)
from fibench.evaluation.guard import ReferenceFault, guarded
from fibench.evaluation.reference import Reference
from fibench.inputs.draw import Inputs, Trial, Values
from fibench.inputs.tensors import same_bits, torch_dtype
from fibench.schema import Measurement, Tolerance, Workload
from fibench.schema.definition import bytes_of, shape_of
from fibench.timing.stopping import StoppingRule
from fibench.timing.timers import Between, Call, Samples

# Events are as good as CUPTI for a reference slower than this, so its checking runs are samples.
_SLOW_MS = 1.0
_BUDGET_TRIALS = 10

Budgets = dict[str, tuple[float, float]]
"""Under the float64 rule: each output's error in the reference as written, and its scale."""


@dataclass(frozen=True)
class Answer:
    outputs: dict[str, Expected]
    flops: int | None
    moved_bytes: int | None
    budgets: Budgets
    owed: set[str]
    """Gradients that have not vanished, for which no tolerance lets zeros pass."""


class Case:
    """One workload, with what is known so far of its answers and the reference's time."""

    def __init__(self, reference: Reference, workload: Workload, backward: "Case | None") -> None:
        self.workload, self.backward = workload, backward
        self.definition, self.gradients = reference.definition, reference.gradients
        self.cotangents = list(cotangents_of(reference.job.definition)) if self.gradients else []
        self.axes = self.definition.axis_values(workload)
        self.has_own_rule = "compare" in reference.hooks
        self.is_trivial: bool | None = None
        self._reference, self._job = reference, reference.job
        self._answers: dict[Trial, Answer] = {}
        self._budgets: dict[float, list[Budgets]] = {}
        self._sizes: dict[Trial, dict[str, Size]] = {}
        self._inputs: Inputs | None = None
        self._run_times: list[float] = []
        self._clock = "host"
        self._peak: dict[str, float] = {}
        self._measured: tuple[dict[str, float], dict[str, Measurement]] | None = None

    @property
    def inputs(self) -> Inputs:
        if self._inputs is None:
            job, reference = self._job, self._reference
            generate = reference.hooks.get("generate")
            with self._guarded("loading the inputs"):
                self._inputs = (BackwardInputs if self.gradients else Inputs)(
                    job.definition, self.workload, job.root, job.seed, reference.device, generate
                )
        return self._inputs

    @property
    def is_timed(self) -> bool:
        return self._measured is not None

    def release(self, *, for_good: bool) -> None:
        """Inputs can be drawn again, so only answers are kept between solutions."""
        self._inputs = None
        if self.backward:
            self.backward.release(for_good=for_good)
        if for_good:
            self._reference.allowance.bytes += len(self._answers) * self._answer_bytes()
            self._answers.clear()

    def draw(self, trial: Trial) -> Values:
        inputs = self.inputs
        with self._guarded("drawing the inputs"):
            return inputs.draw(trial)

    def knows(self, trial: Trial) -> bool:
        return trial in self._answers

    def learn(self, trial: Trial) -> bool:
        """Works an answer out before it is due, if it can be kept. Returns whether it did."""
        if self.is_timed or self.knows(trial) or not self._has_room():
            return False
        self.answer(trial, self.draw(trial))
        return True

    def _has_room(self) -> bool:
        return self._answer_bytes() <= self._reference.allowance.bytes

    def answer(self, trial: Trial, values: Values) -> Answer:
        if trial in self._answers:
            return self._answers[trial]
        with self._guarded(f"the reference{self._advice_on_integers()}"):
            answer = self._compute(trial, values)
            if self.is_trivial is None:
                self.is_trivial = self._constant_passes(answer, trial)
        if self._has_room():
            self._reference.allowance.bytes -= self._answer_bytes()
            self._answers[trial] = answer
        return answer

    def _advice_on_integers(self) -> str:
        given, specs = self.inputs.given, self.definition.inputs.items()
        names = [n for n, spec in specs if n not in given and spec.dtype in ("int32", "int64")]
        if not names or "generate" in self._reference.hooks:
            return ""
        return f", on random integers for {', '.join(names)} for want of a `generate` hook,"

    def compare(
        self, answer: Answer, trial: Trial, values: Values, results: dict[str, torch.Tensor]
    ) -> list[Comparison]:
        """`results` have a leading dimension of draws."""
        single = {name: tensor[0] for name, tensor in results.items()}
        hook, forward = self._reference.hooks.get("compare"), self._job.definition
        with self._guarded("the comparison"):
            if not hook:
                return [self._compare(answer, trial, name, single[name]) for name in single]
            # The hook must not see values that the worker can still change.
            copies = {n: (results if forward.draws else single)[n].clone() for n in forward.results}
            expected = {name: answer.outputs[name].tensor for name in forward.results}
            fault = hook({name: values[name] for name in forward.inputs}, copies, expected)
            if not isinstance(fault, str | None):
                raise TypeError(f"compare() must return a message or None, not {fault!r}")
            if forward.draws:
                return [Comparison(fault=fault)]
            errors = {name: self._compare(answer, trial, name, single[name]) for name in single}
            return [replace(e, fault=fault) if n in copies else e for n, e in errors.items()]

    def with_worst_budgets(self, answer: Answer, scale: float) -> Answer:
        """The float64 rule's limits are the worst of many trials. Most passes need only one's."""
        if scale not in self._budgets:
            trials = [Trial(f"budget {index}", scale) for index in range(1, _BUDGET_TRIALS)]
            self._budgets[scale] = [self._budgets_of(trial) for trial in trials]
        every = [answer.budgets, *self._budgets[scale]]
        worst = {
            name: (max(one[name][0] for one in every), max(one[name][1] for one in every))
            for name in answer.budgets
        }
        return replace(answer, budgets=worst)

    def _budgets_of(self, trial: Trial) -> Budgets:
        values = self.draw(trial)
        with self._guarded("the reference"):
            return self._compute(trial, values).budgets

    def excuse_cancelling(
        self,
        answer: Answer,
        trial: Trial,
        results: dict[str, torch.Tensor],
        comparisons: list[Comparison],
    ) -> list[Comparison]:
        """Judges a gradient of few rows again, against the sizes that other draws give it."""
        found = {c.name: c for c in comparisons}
        for name in self._faulty_gradients(comparisons):
            expected, shape = answer.outputs[name], self.definition.outputs[name].shape or ()
            can_grow = any(self.definition.axes[axis].type == "var" for axis in shape)
            for index in range(draws_needed(expected) if can_grow else 0):
                base = trial.base and Trial(f"base of sizes {index}")
                size = self._gradient_sizes(Trial(f"sizes {index}", trial.scale, base))[name]
                with self._guarded("the comparison"):
                    if allow_for(expected, size):
                        found[name] = self._compare(answer, trial, name, results[name][0])
                if not found[name].fault:
                    break
        return list(found.values())

    def _gradient_sizes(self, trial: Trial) -> dict[str, Size]:
        if trial not in self._sizes:
            values = self._own_copy(self.draw(trial))
            with self._guarded("the reference"):
                gradients = zip(self.gradients, self._reference.run(values), strict=False)
                self._sizes[trial] = {n: self._expected(n, value).size for n, value in gradients}
        return self._sizes[trial]

    def _faulty_gradients(self, comparisons: list[Comparison]) -> dict[str, GradientRule]:
        """Those under the default rule, which alone makes allowances."""
        faulty = (c.name for c in comparisons if c.fault and c.name in self.gradients)
        return {name: rule for name in faulty if isinstance(rule := self.rule(name), GradientRule)}

    def excuse_kinks(
        self,
        answer: Answer,
        trial: Trial,
        values: Values,
        results: dict[str, torch.Tensor],
        comparisons: list[Comparison],
    ) -> list[Comparison]:
        """Clears each gradient that is off only where rounding can carry a value across a kink."""
        rules, cleared = self._faulty_gradients(comparisons), set()
        # A reference that cannot be probed excuses nothing.
        with suppress(ReferenceFault), self._guarded("the reference"):
            for name, doubt in self._doubts(answer, values, rules).items():
                rest = doubt.discounted(results[name][0], rules[name].l2)
                is_given = bool(results[name].any())
                if is_given and not self._compare(answer, trial, name, rest, explain=False).fault:
                    cleared.add(name)
        return [replace(c, fault=None) if c.name in cleared else c for c in comparisons]

    def _doubts(
        self, answer: Answer, values: Values, rules: dict[str, GradientRule]
    ) -> dict[str, Doubt]:
        doubts = {name: Doubt(answer.outputs[name].tensor) for name in rules}
        for probe in range(PROBES if rules else 0):
            nudging = Nudging(min(rule.l2 for rule in rules.values()), probe)
            probed = self._reference.nudged(self._own_copy(values), nudging)
            if not nudging.kinks:
                return {}
            for name, doubt in doubts.items():
                doubt.add(probed[name])
        return doubts

    def rule(self, name: str, scale: float = 1) -> Rule | TruthRule:
        tolerance, is_gradient = self._job.settings.tolerance, name in self.gradients
        if tolerance.truth and self.has_own_rule:
            tolerance = Tolerance()
        return rule_for(self.definition, name, tolerance, scale, is_gradient=is_gradient)

    def measure(self, trial: Trial) -> tuple[dict[str, float], dict[str, Measurement]]:
        """The reference's fields of `Performance`, and how its times were measured."""
        if self._measured is None:
            reference, settings = self._reference, self._job.settings
            rule = StoppingRule(0.03, settings.budget_ms, settings.iterations)
            # The first run pays for loading kernels and growing the allocator's pool.
            times, clock = self._run_times[1:], self._clock
            pace = statistics.median(times)
            if pace < _SLOW_MS or rule.iterations:
                drawn = self.draw(trial)
                values = self._own_copy(drawn)

                def restore(_: int) -> None:
                    for name in reference.changes:
                        values[name].copy_(drawn[name])

                samples = self._sample(lambda: reference.run(values), rule, pace, restore)
                if min(samples.times) > 0:
                    times, clock = samples.times, samples.clock
            found = {"reference_latency_ms": rule.summarise(times, clock)}
            if self.gradients:
                with self._guarded("the reference"):
                    backward = reference.backward_alone(self.draw(trial))
                samples = self._sample(backward, rule, pace, _nothing)
                found["reference_backward_ms"] = rule.summarise(samples.times, samples.clock)
            fields = {name: time for name, (time, _) in found.items()} | self._peak
            self._measured = fields, {name: how for name, (_, how) in found.items()}
        return self._measured

    def _sample(self, call: Call, rule: StoppingRule, pace: float, between: Between) -> Samples:
        clocks, count = self._reference.clocks, 1 + rule.first_count(pace)
        with self._guarded("the reference"):
            if pace < _SLOW_MS or rule.iterations:
                return clocks.cold(call, count, between).after(1)
            return clocks.events(call, count, between, cold=True).after(1)

    def _compute(self, trial: Trial, values: Values) -> Answer:
        reference, definition = self._reference, self.definition
        cost = reference.hooks.get("cost")
        counts = cost(dict(self.axes), dict(values)) if cost else {}
        # The first run is on copies, to learn which inputs the reference writes to.
        tensors = [name for name, value in values.items() if isinstance(value, torch.Tensor)]
        unknown = [] if self._run_times else tensors
        own = self._own_copy(values, *unknown)
        outputs: list[Any] = []

        def run() -> None:
            samples = reference.clocks.events(
                lambda: outputs.extend(reference.run(own)), 1, _nothing, cold=True
            )
            self._run_times += samples.times
            self._clock = samples.clock

        if self._job.settings.backward and reference.device.type == "cuda":
            self._peak = {"reference_peak_memory_bytes": peak_memory(run)}
        else:
            run()
        results = own | dict(zip(definition.outputs, outputs, strict=True))
        reference.changes |= {n for n in unknown if not same_bits(own[n], values[n])}
        expected = {name: self._expected(name, results[name]) for name in definition.results}
        budgets = {}
        if not self.has_own_rule and (truth := reference.truth(values)):
            for name in (name for name in expected if isinstance(self.rule(name), TruthRule)):
                exact = torch.as_tensor(truth[name], dtype=torch.float64, device=reference.device)
                rounded, expected[name] = expected[name], Expected(name, exact.detach())
                error = expected[name].compare(rounded.tensor, EXACT, explain=False)
                budget, scale = error.max_absolute_error, max(1, expected[name].peak)
                if budget > scale / 2:
                    raise ValueError(
                        f"its {name} is {budget:.3g} off its own result in float64, whose scale is "
                        f"{scale:.3g}, so that is no truth to judge by"
                    )
                budgets[name] = (budget, scale)
        gradients = [expected[name] for name in self.gradients]
        allow_for_vanishing(gradients, trial.scale)
        flops, moved = (int(counts[key]) if key in counts else None for key in ("flops", "bytes"))
        return Answer(expected, flops, moved, budgets, self._owed(gradients))

    def _owed(self, gradients: list[Expected]) -> set[str]:
        return {
            gradient.name
            for gradient in gradients
            if not has_vanished(gradient, gradients)
            and gradient.peak
            >= torch.finfo(torch_dtype(self.definition.outputs[gradient.name].dtype)).tiny
        }

    def _expected(self, name: str, value: Any) -> Expected:
        spec = self.definition.results[name]
        tensor = torch.as_tensor(
            value, dtype=torch_dtype(spec.dtype), device=self._reference.device
        )
        if tensor.shape != (shape := shape_of(spec, self.axes)):
            raise ValueError(f"its {name} has the shape {list(tensor.shape)}, not {list(shape)}")
        # It may be a buffer that the reference uses again.
        return Expected(name, tensor.detach().clone(memory_format=torch.contiguous_format))

    def _own_copy(self, values: Values, *also: str) -> Values:
        return values | {name: values[name].clone() for name in {*self._reference.changes, *also}}

    def _compare(
        self, answer: Answer, trial: Trial, name: str, actual: torch.Tensor, *, explain: bool = True
    ) -> Comparison:
        rule = self.rule(name, trial.scale)
        if isinstance(rule, TruthRule):
            rule = rule.given(*answer.budgets[name])
        expected = answer.outputs[name]
        comparison = expected.compare(actual, rule, explain=explain)
        if name in answer.owed and not comparison.fault and not actual.any():
            fault = f"{name}: the reference's reaches {expected.peak:.3g}"
            return replace(comparison, fault=fault)
        return comparison

    def _constant_passes(self, answer: Answer, trial: Trial) -> bool:
        """Whether every output could be one repeated value. One value alone proves nothing."""
        filled = [output for output in answer.outputs.values() if output.tensor.numel()]
        if self.has_own_rule or (filled and all(o.tensor.numel() == 1 for o in filled)):
            return False
        return all(
            any(
                self._compare(answer, trial, output.name, constant, explain=False).fault is None
                for constant in output.constants()
            )
            for output in filled
        )

    def _answer_bytes(self) -> int:
        size = sum(bytes_of(spec, self.axes) for spec in self.definition.results.values())
        return size * (4 if self._job.settings.tolerance.truth else 1)

    def _guarded(self, what: str) -> Any:
        return guarded(what, self._job.settings.timeout)


def _nothing(index: int) -> None:
    pass
