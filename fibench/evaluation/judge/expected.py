"""One workload's inputs and expected outputs, which are kept for all the solutions of a job."""

from dataclasses import dataclass
from typing import Any

import torch

from fibench.check.compare import Expected, Size
from fibench.check.gradients import allow_for_vanishing, has_vanished
from fibench.check.tolerance import EXACT, Rule, TruthRule, rule_for
from fibench.evaluation.backward import BackwardInputs, cotangents_of
from fibench.evaluation.judge.reference import Reference
from fibench.evaluation.judge.reference_timer import ReferenceTimer
from fibench.inputs.draw import Inputs, Trial, Values
from fibench.inputs.tensors import same_bits, torch_dtype
from fibench.schema import Tolerance, Workload
from fibench.schema.definition import bytes_of, shape_of

Budgets = dict[str, tuple[float, float]]
"""Under the float64 rule: each output's error in the reference as written, and its scale."""


@dataclass(frozen=True)
class ReferenceResult:
    outputs: dict[str, Expected]
    flops: int | None
    moved_bytes: int | None
    budgets: Budgets
    nonzero_gradients: set[str]
    """Gradients that have not vanished, for which no tolerance lets zeros pass."""


@dataclass
class MemoryBudget:
    """The memory that is left for keeping expected outputs."""

    bytes: int


class ExpectedCache:
    """Runs the reference once a trial, however many solutions there are, as memory allows."""

    def __init__(self, reference: Reference, workload: Workload, budget: MemoryBudget) -> None:
        self.reference, self.workload, self._budget = reference, workload, budget
        self.definition, self.gradients = reference.definition, reference.gradients
        self.cotangents = list(cotangents_of(reference.job.definition)) if self.gradients else []
        self.axes = self.definition.axis_values(workload)
        self.has_own_rule = "compare" in reference.hooks
        self.timer = ReferenceTimer(reference)
        self.is_trivial: bool | None = None
        """Whether a constant would pass. It is found with the first comparison."""
        self.other_budgets: dict[float, list[Budgets]] = {}
        self.gradient_sizes: dict[Trial, dict[str, Size]] = {}
        """These two come from further draws, which are made only for a solution that is off."""
        self._results: dict[Trial, ReferenceResult] = {}
        self._inputs: Inputs | None = None

    @property
    def inputs(self) -> Inputs:
        if self._inputs is None:
            job, reference = self.reference.job, self.reference
            generate = reference.hooks.get("generate")
            with reference.deadline("loading the inputs"):
                self._inputs = (BackwardInputs if self.gradients else Inputs)(
                    job.definition, self.workload, job.root, job.seed, reference.device, generate
                )
        return self._inputs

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
        with self.reference.deadline(f"the reference{self._advice_on_integers()}"):
            result = self.compute(trial, values)
        if self._result_bytes() <= self._budget.bytes:
            self._budget.bytes -= self._result_bytes()
            self._results[trial] = result
        return result

    def rule(self, name: str, scale: float = 1) -> Rule | TruthRule:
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
        outputs = self.timer.run(own)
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
        allow_for_vanishing(gradients, trial.scale)
        flops, moved = (int(counts[key]) if key in counts else None for key in ("flops", "bytes"))
        return ReferenceResult(expected, flops, moved, budgets, self._nonzero(gradients))

    def _nonzero(self, gradients: list[Expected]) -> set[str]:
        return {
            gradient.name
            for gradient in gradients
            if not has_vanished(gradient, gradients)
            and gradient.peak
            >= torch.finfo(torch_dtype(self.definition.outputs[gradient.name].dtype)).tiny
        }

    def as_expected(self, name: str, value: Any) -> Expected:
        spec = self.definition.results[name]
        tensor = torch.as_tensor(value, dtype=torch_dtype(spec.dtype), device=self.reference.device)
        if tensor.shape != (shape := shape_of(spec, self.axes)):
            raise ValueError(f"its {name} has the shape {list(tensor.shape)}, not {list(shape)}")
        # It may be a buffer that the reference uses again.
        return Expected(name, tensor.detach().clone(memory_format=torch.contiguous_format))

    def _advice_on_integers(self) -> str:
        given, specs = self.inputs.given, self.definition.inputs.items()
        names = [n for n, spec in specs if n not in given and spec.dtype in ("int32", "int64")]
        if not names or "generate" in self.reference.hooks:
            return ""
        return f", on random integers for {', '.join(names)} for want of a `generate` hook,"

    def _result_bytes(self) -> int:
        size = sum(bytes_of(spec, self.axes) for spec in self.definition.results.values())
        return size * (4 if self.reference.job.settings.tolerance.truth else 1)
