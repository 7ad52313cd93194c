"""One workload's inputs and expected outputs, which are kept for all the solutions of a job."""

from dataclasses import dataclass, field
from typing import Any

import torch

from fibench.check.compare import Expected, Size
from fibench.check.gradients import allow_for_vanishing, has_vanished
from fibench.check.noise import Noise
from fibench.check.tolerance import EXACT, MeasuredRule, Rule, TruthRule, measured_rule, rule_for
from fibench.evaluation.backward import BackwardInputs, cotangents_of
from fibench.evaluation.judge.inspection import Inspector
from fibench.evaluation.judge.reference import Reference
from fibench.evaluation.judge.reference_timer import ReferenceTimer
from fibench.inputs.draw import Inputs, Trial, Values
from fibench.inputs.tensors import same_bits, torch_dtype
from fibench.schema import Tolerance, Workload
from fibench.schema.definition import bytes_of, shape_of

Budgets = dict[str, tuple[float, float]]
"""Under the float64 rule: each output's error in the reference as written, and its scale."""


@dataclass
class ReferenceResult:
    outputs: dict[str, Expected]
    rules: dict[str, MeasuredRule]
    flops: int | None
    moved_bytes: int | None
    budgets: Budgets
    nonzero_gradients: set[str]
    """Gradients that have not vanished, for which no tolerance lets zeros pass."""
    probes: int = 0
    """How many have been added to each output's `noise`."""
    overflows: bool = False
    leaves_fp8: bool = False
    """These two are set once a probe has found them. See `RoundingMode`."""
    has_floors: bool = False
    _noise: dict[str, Noise] = field(default_factory=dict)

    def noise(self, name: str) -> Noise:
        if name not in self._noise:
            self._noise[name] = Noise(self.outputs[name], self.rules[name])
        return self._noise[name]


@dataclass
class MemoryBudget:
    """The memory that is left for keeping expected outputs."""

    bytes: int


class ExpectedCache:
    """Runs the reference once a trial, however many solutions there are, as memory allows."""

    def __init__(
        self,
        reference: Reference,
        workload: Workload,
        budget: MemoryBudget,
        forward: "ExpectedCache | None" = None,
    ) -> None:
        """A backward pass takes the domains of its inputs from its `forward` pass."""
        self.forward = forward
        self.reference, self.workload, self._budget = reference, workload, budget
        self.definition, self.gradients = reference.definition, reference.gradients
        self.cotangents = list(cotangents_of(reference.job.definition)) if self.gradients else []
        self.axes = self.definition.axis_values(workload)
        self.has_own_rule = "compare" in reference.hooks
        self.timer = ReferenceTimer(reference)
        self.constant_outputs: list[str] | None = None
        """Those for which a constant would pass. They are found with the first comparison."""
        self.usable_trials: dict[Trial, bool] = {}
        self.unused_inputs: list[str] | None = None
        """These two are set by `stress.py`."""
        self.other_budgets: dict[float, list[Budgets]] = {}
        self.gradient_sizes: dict[Trial, dict[str, Size]] = {}
        """These two come from further draws, which are made only for a solution that is off."""
        self._results: dict[Trial, ReferenceResult] = {}
        self._inputs: Inputs | None = None
        self._domains: dict[str, Any] | None = None

    @property
    def inputs(self) -> Inputs:
        if self._inputs is None:
            job, reference = self.reference.job, self.reference
            generate = reference.hooks.get("generate")
            with reference.deadline("loading the inputs"):
                inputs = (BackwardInputs if self.gradients else Inputs)(
                    job.definition, self.workload, job.root, job.seed, reference.device, generate
                )
            if self.forward:
                self._domains = self.forward.inputs.domains
            elif self._domains is None:
                Inspector(reference, inputs, self.axes).inspect()
                self._domains = inputs.domains
            self._inputs, inputs.domains = inputs, self._domains
        return self._inputs

    @property
    def is_trivial(self) -> bool:
        """Whether constants would pass for all of its outputs."""
        sizes = (bytes_of(spec, self.axes) for spec in self.definition.results.values())
        return len(self.constant_outputs or ()) == sum(map(bool, sizes))

    @property
    def is_timed(self) -> bool:
        return bool(self.timer.measurements)

    def release(self, *, for_good: bool) -> None:
        """Inputs can be drawn again, so only expected outputs are kept between solutions."""
        self._inputs = None
        if for_good:
            self._budget.bytes += len(self._results) * self._result_bytes()
            self._results.clear()

    def draw(self, trial: Trial) -> Values:
        inputs = self.inputs
        with self.reference.deadline("drawing the inputs"):
            return inputs.draw(trial)

    def is_cached(self, trial: Trial) -> bool:
        return trial in self._results

    def precompute(self, trial: Trial) -> bool:
        """Runs the reference before its result is due, if that can be kept. Says whether it did."""
        if self.is_timed or self.is_cached(trial) or self._result_bytes() > self._budget.bytes:
            return False
        self.result(trial, self.draw(trial))
        return True

    def result(self, trial: Trial, values: Values) -> ReferenceResult:
        if trial in self._results:
            return self._results[trial]
        with self.reference.deadline():
            result = self.compute(trial, values)
        if self._result_bytes() <= self._budget.bytes:
            self._budget.bytes -= self._result_bytes()
            self._results[trial] = result
        return result

    def rule(self, name: str, scale: float = 1) -> Rule | TruthRule | MeasuredRule:
        tolerance, is_gradient = self.reference.job.settings.tolerance, name in self.gradients
        if tolerance.truth and self.has_own_rule:
            tolerance = Tolerance()
        return rule_for(self.definition, name, tolerance, scale, is_gradient=is_gradient)

    def compute(self, trial: Trial, values: Values) -> ReferenceResult:
        reference, definition = self.reference, self.definition
        cost = reference.hooks.get("cost")
        counts = cost(dict(self.axes), dict(values)) if cost else {}
        # The first run is on copies, to learn which inputs the reference writes to.
        tensors = [name for name, value in values.items() if isinstance(value, torch.Tensor)]
        unknown = [] if self.timer.has_run else tensors
        own = self.reference.own_copy(values, *unknown)
        # The reference's time may depend on the values, so only normal ones give samples.
        outputs = reference.run(own) if trial.style else self.timer.run(own)
        results = own | dict(zip(definition.outputs, outputs, strict=True))
        reference.changes |= {n for n in unknown if not same_bits(own[n], values[n])}
        expected = {name: self.as_expected(name, results[name]) for name in definition.results}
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
        allow_for_vanishing(gradients, trial.size)
        flops, moved = (int(counts[key]) if key in counts else None for key in ("flops", "bytes"))
        tolerance = reference.job.settings.tolerance
        rules = {name: measured_rule(definition, name, tolerance) for name in expected}
        return ReferenceResult(expected, rules, flops, moved, budgets, self._nonzero(gradients))

    def _nonzero(self, gradients: list[Expected]) -> set[str]:
        return {
            gradient.name
            for gradient in gradients
            if not has_vanished(gradient, gradients)
            and gradient.peak
            >= torch.finfo(torch_dtype(self.definition.outputs[gradient.name].dtype)).tiny
        }

    def as_tensor(self, name: str, value: Any) -> torch.Tensor:
        spec = self.definition.results[name]
        tensor = torch.as_tensor(value, dtype=torch_dtype(spec.dtype), device=self.reference.device)
        if tensor.shape != (shape := shape_of(spec, self.axes)):
            raise ValueError(f"its {name} has the shape {list(tensor.shape)}, not {list(shape)}")
        return tensor.detach()

    def as_expected(self, name: str, value: Any) -> Expected:
        # It may be a buffer that the reference uses again.
        return Expected(
            name, self.as_tensor(name, value).clone(memory_format=torch.contiguous_format)
        )

    def _result_bytes(self) -> int:
        size = sum(bytes_of(spec, self.axes) for spec in self.definition.results.values())
        # Each output may come with its noise, or with its truth in float64.
        return size * (4 if self.reference.job.settings.tolerance.truth else 2)
