"""Calls one solution in place of a function, for one shape of call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fibench.build.kernel import as_list
from fibench.inputs.tensors import torch_dtype
from fibench.runtime.apply.loader import LoadedKernel
from fibench.runtime.definitions import BoundCall
from fibench.runtime.signature import DECLINED, needs_gradients
from fibench.schema.definition import shape_of

# What the evaluator's tensors had at least, and what a vector load needs.
_ALIGNMENT = 16
# A solution that graphs itself warms up first, by custom three times, and then reuses its outputs.
_OBSERVED_CALLS = 5

WithState = Callable[[Sequence[Any], Sequence[Tensor]], list[Any]]


class Launcher:
    """Calls a solution. `run` takes the arguments, and must be called with `lock` held.

    The first calls observe how the solution returns its outputs. Later ones take the shortest
    path that is safe for it.
    """

    def __init__(
        self,
        kernel: LoadedKernel,
        solution: str,
        bound: BoundCall,
        with_state: WithState | None,
        *,
        is_capturable: bool,
    ) -> None:
        definition, call = bound.entry.with_rules, bound.call
        self.definition, self.solution = definition.name, solution
        self.can_retry = not any(spec.in_place for spec in definition.inputs.values())
        self._kernel, self._call, self._with_state = kernel, call, with_state
        self._input_count, self._names = len(definition.inputs), list(definition.outputs)
        sizes = definition.with_constants(call.axes)
        self._outputs = [
            (shape_of(spec, sizes), torch_dtype(spec.dtype)) for spec in definition.outputs.values()
        ]
        tensors = [index for index, value in enumerate(bound.values) if isinstance(value, Tensor)]
        self._aligned = tensors if kernel.needs_alignment else []
        self._is_on_gpu = call.device.type == "cuda"
        # A replay runs no Python, so nothing could notice that a state has gone stale.
        self._is_capturable = is_capturable and not kernel.has_setup
        # A first call may compile or tune, and so synchronise.
        self._avoids_capture = self._is_on_gpu
        self._may_be_elsewhere = self._is_on_gpu and torch.cuda.device_count() > 1
        self._needs_gradients, self._returns_plainly = needs_gradients(bound.values), False
        self._calls, self._keeps_outputs, self.lock = 0, False, kernel.lock
        self._path: Callable[..., Any] = self._observed
        self.run: Callable[..., Any] = self._guarded

    def _guarded(self, *values: Any) -> Any:
        if self._may_be_elsewhere and torch._C._cuda_getDevice() != self._call.device.index:
            with torch.cuda.device(self._call.device):
                return self._guarded(*values)
        if self._avoids_capture and torch.cuda.is_current_stream_capturing():
            return DECLINED
        for index in self._aligned:
            if values[index].data_ptr() % _ALIGNMENT:
                return DECLINED
        return self._path(*values)

    def _observed(self, *values: Any) -> Any:
        results = self._results(values[: self._input_count], ())
        # A solution may return a buffer of its own, which its next call would overwrite.
        storages = [StorageWeakRef(r.untyped_storage()) for r in results if torch.is_tensor(r)]
        is_dense = all(r.is_contiguous() for r in results if torch.is_tensor(r))
        results = _copies(results)
        self._keeps_outputs = not is_dense or not all(one.expired() for one in storages)
        self._avoids_capture = self._is_on_gpu and not self._is_capturable
        self._calls += 1
        # Outputs that are made here for each call cannot be reused by the solution.
        if self._keeps_outputs or self._kernel.takes_outputs or self._calls >= _OBSERVED_CALLS:
            self._choose_path()
        return self._deliver(results, values[self._input_count :])

    def _choose_path(self) -> None:
        is_shared = self._keeps_outputs or self._kernel.has_setup
        if is_shared or self._needs_gradients or self._call.has_outputs:
            self._path = self._general
        elif self._kernel.takes_outputs and len(self._outputs) == 1:
            self._path = self._into_new_output
        else:
            self._path = self._kernel.entry if self._returns_plainly else self._general
        if not (self._avoids_capture or self._may_be_elsewhere or self._aligned):
            self.run = self._path

    def _into_new_output(self, *inputs: Any) -> Tensor:
        ((shape, dtype),) = self._outputs
        self._kernel.entry(
            *inputs, output := torch.empty(*shape or [()], dtype=dtype, device=self._call.device)
        )
        return output

    def _general(self, *values: Any) -> Any:
        inputs, given = values[: self._input_count], values[self._input_count :]
        # An output that is also an input was never evaluated, so that gets a buffer between.
        if given and self._kernel.takes_outputs and not _overlap(inputs, given):
            self._results(inputs, given)
            return None
        results = self._results(inputs, ())
        return self._deliver(_copies(results) if self._keeps_outputs else results, given)

    def _results(self, inputs: Sequence[Any], given: Sequence[Tensor]) -> list[Any]:
        kernel, device = self._kernel, self._call.device
        outputs = list(given)
        if kernel.takes_outputs and not given:
            outputs = [torch.empty(s, dtype=dtype, device=device) for s, dtype in self._outputs]
        if self._with_state:
            return self._with_state(inputs, outputs)
        if kernel.has_setup or kernel.takes_outputs:
            return kernel.run(inputs, outputs, kernel.setup(inputs, outputs))
        returned = kernel.entry(*inputs)
        self._returns_plainly = type(returned) is (Tensor if len(self._names) == 1 else tuple)
        return as_list(returned, self._names)

    def _deliver(self, results: list[Any], given: Sequence[Tensor]) -> Any:
        if self._needs_gradients:
            results = [*map(self._with_own_cotangent, results)]
        if not self._call.has_outputs:
            return results[0] if len(results) == 1 else tuple(results) or None
        for output, result in zip(given, results, strict=True):
            output.copy_(result)
        return None

    def _with_own_cotangent(self, result: Any) -> Any:
        """Gives the backward pass a dense, unshared cotangent, as it had when it was evaluated."""

        def prepare(cotangent: Tensor | None) -> Tensor | None:
            if cotangent is None:
                return None
            # One that was timed from a graph does not overwrite them.
            return cotangent.contiguous() if self._is_capturable else _copies([cotangent])[0]

        if isinstance(result, Tensor) and result.requires_grad:
            (result := result.view_as(result)).register_hook(prepare)
        return result


def _copies(results: list[Any]) -> list[Any]:
    return [
        result.clone(memory_format=torch.contiguous_format)
        if isinstance(result, Tensor)
        else result
        for result in results
    ]


def _overlap(inputs: Sequence[Any], outputs: Sequence[Tensor]) -> bool:
    written = {output.untyped_storage().data_ptr() for output in outputs}
    return any(isinstance(v, Tensor) and v.untyped_storage().data_ptr() in written for v in inputs)
