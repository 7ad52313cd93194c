"""A definition's reference and hooks, loaded for one job."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from fibench.build.kernel import as_list
from fibench.check.gradients import Perturbation
from fibench.evaluation.backward import (
    Backward,
    Forward,
    backward_of,
    gradient_names,
)
from fibench.evaluation.judge.deadline import reference_deadline
from fibench.evaluation.messages import Job
from fibench.evaluation.source import execute
from fibench.inputs.draw import Values
from fibench.timing.timers import HostClocks


class Reference:
    def __init__(
        self, job: Job, device: torch.device, clocks: HostClocks, *, is_backward: bool = False
    ) -> None:
        self.job, self.device, self.clocks = job, device, clocks
        forward = job.definition
        self.definition = backward_of(forward) if is_backward else forward
        self.gradients = gradient_names(forward) if is_backward else []
        # The last job's reference may have changed these.
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)
        torch.set_float32_matmul_precision("highest")
        with self.deadline():
            self._run = self._load(in_float64=False)
            self._run_wide = self._load(in_float64=True) if job.settings.tolerance.truth else None
            self.hooks = execute(forward.hooks or "", f"<{forward.name} hooks>")
        if is_backward:
            # It counts the work of the forward pass.
            self.hooks.pop("cost", None)
        self.changes = {name for name, spec in forward.inputs.items() if spec.in_place}
        """Inputs that the reference is known to write to."""
        self.is_inspected = self.is_random = False
        self.float_domains: dict[str, Any] = {}
        """These three are set by `inspection.py`."""

    def deadline(self, what: str = "the reference") -> AbstractContextManager[None]:
        return reference_deadline(what, self.job.settings.timeout)

    def own_copy(self, values: Values, *also: str) -> Values:
        """The values, with copies of those that the reference writes to and of those named."""
        return values | {name: values[name].clone() for name in {*self.changes, *also}}

    def run(self, values: Values) -> list[Any]:
        return self._call(self._run, values)

    def truth(self, values: Values) -> Values | None:
        """The inputs and outputs after a run in float64, if the rule asks for one."""
        if not self._run_wide:
            return None
        wide = {name: _widened(value) for name, value in values.items()}
        torch.set_default_dtype(torch.float64)
        try:
            outputs = self._call(self._run_wide, wide)
        finally:
            torch.set_default_dtype(torch.float32)
        return wide | dict(zip(self.definition.outputs, outputs, strict=True))

    def backward_alone(self, values: Values) -> Callable[[], object]:
        backward, inputs = Backward(self.job.definition, self._run), list(values.values())
        return partial(backward.run, inputs, (), backward.setup(inputs, is_kept=True))

    def perturbed(self, values: Values, perturbation: Perturbation) -> Values:
        def run(inputs: list[Any]) -> list[Any]:
            with perturbation:
                return self._run(inputs)

        return dict(zip(self.definition.outputs, self._call(run, values), strict=True))

    def _call(self, run: Forward, values: Values) -> list[Any]:
        inputs = list(values.values())
        if not self.gradients:
            return run(inputs)
        results = Backward(self.job.definition, run).step(inputs)
        if not any(getattr(result, "requires_grad", False) for result in results):
            raise ValueError("autograd finds no path from its inputs to its outputs")
        return results

    def _load(self, *, in_float64: bool) -> Forward:
        forward = self.job.definition
        name, with_grad = f"<{forward.name} reference>", bool(self.gradients)
        run = execute(forward.reference, name, with_grad=with_grad, in_float64=in_float64)["run"]
        names, due = list(forward.inputs), list(forward.outputs)
        # A few public references list their parameters in another order than `inputs`.
        by_name = set(inspect.signature(run).parameters) == set(names)

        def call(inputs: list[Any]) -> list[Any]:
            returned = run(**dict(zip(names, inputs, strict=True))) if by_name else run(*inputs)
            outputs = as_list(returned, due) if due else []
            if len(outputs) != len(due):
                raise ValueError(f"it returns {len(outputs)} outputs, not {len(due)}")
            return outputs

        return call


def _widened(value: Any) -> Any:
    """A copy, in float64 unless it is quantised or no float."""
    if not isinstance(value, torch.Tensor):
        return value
    is_widened = value.is_floating_point() and value.itemsize > 1
    return value.to(torch.float64, copy=True) if is_widened else value.clone()
