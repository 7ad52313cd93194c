"""Gives a worker new input values, and checks what it made of them."""

import json
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch

from fibench.check.compare import Comparison
from fibench.check.tolerance import MeasuredRule
from fibench.evaluation.judge.comparison import Comparer
from fibench.evaluation.judge.deadline import DefinitionFault, ReferenceFault
from fibench.evaluation.judge.expected import ExpectedCache, ReferenceResult
from fibench.evaluation.judge.workers import WorkerHandle
from fibench.failures import Failure
from fibench.inputs.draw import Trial, Values
from fibench.inputs.styles import STYLES
from fibench.inputs.tensors import as_words, poison, same_bits
from fibench.schema import Correctness, Domain
from fibench.schema.definition import differentiable


class Verifier:
    """For one pass of one solution over one workload."""

    def __init__(self, worker: WorkerHandle, expected: ExpectedCache) -> None:
        assert worker.shared
        self._worker, self._expected, self._definition = worker, expected, expected.definition
        self._buffers = worker.shared.buffers(expected.definition, expected.axes)
        self._comparer = Comparer(expected)
        self.staged: Trial | None = None
        self.is_captured = self.overwrites_cotangent = False
        self.costs: list[tuple[int | None, int | None]] = []
        self._values: Values = {}
        self._last_result: ReferenceResult | None = None
        self._checked: list[Trial] = []
        self._comparisons: list[Comparison] = []
        self._errors: dict[str, dict[str, float]] = {}

    def stage(self, trial: Trial) -> None:
        """Puts a trial's values where the worker will load them from."""
        # The last values are let go first, since they may take much of the memory.
        self.staged, self._values = trial, {}
        self._values = self._expected.draw(trial)
        for name, staged in self._buffers.staged.items():
            as_words(staged).copy_(as_words(self._values[name]))
        for result in self._buffers.results.values():
            poison(result)
        if self._expected.reference.device.type == "cuda":
            torch.cuda.synchronize()

    def require_valid_inputs(self) -> None:
        """A solution is not to blame for inputs on which the reference fails too."""
        assert self.staged
        try:
            with self._worker.paused():
                self._expected.result(self.staged, self._values)
        except ReferenceFault as fault:
            if not fault.is_out_of_memory:
                raise

    def correctness(self) -> Correctness:
        rules = {name: _described(self._expected.rule(name)) for name in self._definition.results}
        # Errors on scaled inputs would not be comparable with other tools' figures.
        usual, job, domains = self._comparisons, self._expected.reference.job, self._found_domains()
        return Correctness(
            max_absolute_error=max((c.max_absolute_error for c in usual), default=0),
            max_relative_error=max((c.max_relative_error for c in usual), default=0),
            extra={
                "relative_l2_error": max((c.relative_l2_error for c in usual), default=0),
                "input_scales": [
                    trial.scale for trial in dict.fromkeys(self._checked) if not trial.style
                ],
                "stress_trials": [trial.name for trial in self._checked if trial.style],
                "rule": "hook" if self._expected.has_own_rule else rules,
                "trivial": self._expected.is_trivial,
                **({"family": job.family} if job.family and not job.family_misfit else {}),
                **({"domains": domains} if domains else {}),
                **({"errors": self._errors} if self._errors else {}),
            },
        )

    def verify(self, where: str, draws: int = 1) -> None:
        """Checks the call on the staged trial, and raises a Failure if it was wrong."""
        assert self.staged
        trial, values = self.staged, self._values
        expected, earlier = self._expected, self._last_result
        with nullcontext() if expected.is_cached(trial) else self._worker.paused():
            result = self._last_result = expected.result(trial, values)
        if not trial.style:
            self.costs.append((result.flops, result.moved_bytes))
        self._check_inputs(values)
        results = {name: tensor[:draws] for name, tensor in self._buffers.results.items()}
        comparisons = self._comparer.compare(result, trial, values, results)
        if any(c.fault for c in comparisons):
            with self._worker.paused():
                result, comparisons = self._comparer.reconsider(
                    result, trial, values, results, comparisons
                )
        if expected.constant_outputs is None:
            with expected.reference.deadline():
                expected.constant_outputs = self._comparer.constant_outputs(result, trial)
        self._checked.append(trial)
        fault = next((c.fault for c in comparisons if c.fault), None)
        if (trial.scale == 1 and not trial.style) or fault:
            self._comparisons += comparisons
            self._keep_worst(result, comparisons)
        if not fault:
            return
        wrong = next(c.name for c in comparisons if c.fault)
        if wrong in expected.gradients:
            source = wrong.removeprefix("grad_")
            state = "wrong" if results[wrong].any() else "missing or all zeros"
            fault = f"the gradient of the input {source} is {state}. {fault}"
            fault += self._advice_on_outputs()
        if trial.style:
            where += (
                f" on {STYLES[trial.style].description}{f' in {trial.only}' if trial.only else ''}"
            )
        elif trial.scale != 1:
            where += f", with its data scaled by {trial.scale:g}"
        reason, message = "mismatch", f"{fault}. This was {where}.{self._advice(trial)}"
        if earlier and earlier is not result and not expected.has_own_rule:
            stale = self._comparer.compare(earlier, self._checked[-2], values, results)
            if any(
                new.fault and not old.fault for new, old in zip(comparisons, stale, strict=True)
            ):
                reason = "stale_output"
                message = (
                    f"{where} gave the result of earlier inputs. Data changes in place after "
                    f"setup(), so no result may be kept by address or computed there. {fault}."
                )
        raise Failure(reason, message, self.correctness())

    def _check_inputs(self, values: Values) -> None:
        for name, live in self._buffers.live.items():
            if self._definition.inputs[name].in_place or same_bits(live, values[name]):
                continue
            if name not in self._expected.cotangents or self.is_captured:
                if name in self._expected.reference.changes:
                    raise DefinitionFault(
                        f"the definition is at fault: its reference writes to the input {name}, as "
                        f"this solution does, but {name} is not declared `in_place`"
                    )
                raise Failure(
                    "input_modified",
                    f"it changed its input {name}, which is not declared `in_place`",
                )
            # Replays follow each other with nothing put back.
            self.overwrites_cotangent = True

    def _found_domains(self) -> dict[str, Any]:
        """Those that the definition does not declare, as it would spell them."""
        found = self._expected.inputs.domains.items()
        return {
            name: domain.to_dict()
            for name, domain in found
            if isinstance(domain, Domain) and self._definition.inputs[name].domain is None
        }

    def _advice(self, trial: Trial) -> str:
        if trial.style:
            return " If no caller passes such values, give the definition's input a `domain`."
        found = [
            f"{name} from {json.dumps(domain)}" for name, domain in self._found_domains().items()
        ]
        return f" With no `domain` declared, fibench drew {', and '.join(found)}." if found else ""

    def _advice_on_outputs(self) -> str:
        outputs = differentiable(self._definition.outputs)
        targets = [name for name in outputs if name not in self._expected.gradients]
        if len(targets) < 2:
            return ""
        return (
            f". Gradients must flow through each of {', '.join(targets)}. If the solution detaches "
            'one or ignores its cotangent, the definition must give it `"differentiable": false`'
        )

    def _keep_worst(self, result: ReferenceResult, comparisons: list[Comparison]) -> None:
        for comparison in (c for c in comparisons if c.name in result.budgets):
            figures = (comparison.max_absolute_error, *result.budgets[comparison.name])
            worst = self._errors.setdefault(comparison.name, {})
            for key, figure in zip(("err", "budget", "scale"), figures, strict=True):
                worst[key] = max(figure, worst.get(key, 0))

    def least_cost(self) -> dict[str, int]:
        """The FLOPs and bytes that the `cost` hook gave for the lightest trial."""
        flops, moved = zip(*self.costs, strict=True)
        counts = {"flops": flops, "bytes": moved}
        return {key: min(found) for key, found in counts.items() if None not in found}


def _described(rule: Any) -> dict[str, Any]:
    return {"precision": rule.precision} if isinstance(rule, MeasuredRule) else asdict(rule)
