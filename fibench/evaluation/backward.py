"""Presents the backward pass as a definition of its own, which is checked and timed like any."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from fibench.errors import FibenchError
from fibench.failures import Failure
from fibench.inputs.draw import Generate, Inputs, Trial, Values
from fibench.schema import Definition, TensorSpec, Workload
from fibench.schema.definition import differentiable

Forward = Callable[[list[Any]], list[Any]]


def gradient_names(forward: Definition) -> list[str]:
    return [f"grad_{name}" for name in differentiable(forward.inputs)]


def cotangents_of(forward: Definition) -> dict[str, TensorSpec]:
    return {
        f"cotangent of {name}": forward.outputs[name].model_copy(update={"role": "data"})
        for name in differentiable(forward.outputs)
    }


def backward_of(forward: Definition) -> Definition:
    """The outputs are checked again, since a kernel may take another path under autograd."""
    sources, targets = differentiable(forward.inputs), differentiable(forward.outputs)
    obstacles = {
        "it updates an input in place": any(spec.in_place for spec in forward.inputs.values()),
        "its outputs are random": forward.draws,
        "it has no differentiable input": not sources,
        "it has no differentiable output": not targets,
        "an output is named like a gradient": forward.outputs.keys() & gradient_names(forward),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise FibenchError(f"{forward.name} has no backward pass to check: {obstacle}")
    inputs = forward.inputs | cotangents_of(forward)
    gradients = {f"grad_{name}": forward.inputs[name] for name in sources}
    return forward.model_copy(update={"inputs": inputs, "outputs": gradients | forward.outputs})


class BackwardInputs(Inputs):
    """The forward pass's inputs, then cotangents. In a trial with a base, only those are new."""

    def __init__(
        self,
        forward: Definition,
        workload: Workload,
        root: Path,
        seed: int,
        device: torch.device,
        generate: Generate | None = None,
    ) -> None:
        super().__init__(forward, workload, root, seed, device, generate)
        alone = forward.model_copy(update={"inputs": cotangents_of(forward)})
        self._cotangents = Inputs(alone, workload, root, seed, device)

    def draw(self, trial: Trial) -> Values:
        cotangents = self._cotangents.draw(
            trial._replace(name=f"cotangents of {trial.name}", base=None)
        )
        return super().draw(trial.base or trial) | cotangents


class RecordedForward:
    """The forward pass with autograd on. Has the methods of a `Kernel` of `definition`."""

    takes_outputs = False

    def __init__(self, definition: Definition, forward: Forward) -> None:
        self._definition, self._forward = definition, forward
        self._sources = differentiable(definition.inputs)
        # Otherwise a compiled backward pass overwrites what it saved, and cannot be replayed.
        import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]

    def setup(self, inputs: Sequence[Any], outputs: Sequence[Any] = ()) -> dict[str, Any]:
        return {}

    def run(
        self, inputs: Sequence[Any], outputs: Sequence[Any], state: dict[str, Any]
    ) -> list[Any]:
        return self.record(inputs)[1]

    def record(self, inputs: Sequence[Any]) -> tuple[list[torch.Tensor], list[Any]]:
        """The inputs that need a gradient, and the outputs."""
        # `data` has a version counter of its own, which staging new cotangents does not advance.
        given = {
            name: value.data if isinstance(value, torch.Tensor) else value
            for name, value in zip(self._definition.inputs, inputs, strict=False)
        }
        leaves = [given[name].requires_grad_() for name in self._sources]
        with torch.enable_grad():
            results = self._forward(list(given.values()))
        if len(results) != len(self._definition.outputs):
            raise Failure("wrong_shape", f"it gave {len(results)} outputs when autograd was on")
        return leaves, results


class Backward:
    """Has the methods of a `Kernel` of `backward_of(definition)`.

    Its `setup()` is the forward pass. Its `run()` is the backward pass, which uses that up.
    """

    takes_outputs = False

    def __init__(self, definition: Definition, forward: Forward) -> None:
        self._definition, self._forward = definition, RecordedForward(definition, forward)
        self._targets = differentiable(definition.outputs)
        self.cotangents = list(cotangents_of(definition))
        self._zeros: dict[int, torch.Tensor] = {}
        # The engine's own threads would escape timeouts, and add their waking to each call.
        torch.autograd.set_multithreading_enabled(False)

    def setup(
        self, inputs: Sequence[Any], outputs: Sequence[Any] = (), *, is_kept: bool = False
    ) -> dict[str, Any]:
        """If `is_kept`, what the forward pass saved outlives `run()`."""
        leaves, results = self._forward.record(inputs)
        found: dict[int, torch.Tensor] = {}
        ends = [get_gradient_edge(leaf).node for leaf in leaves]
        for index, end in enumerate(ends):
            end.register_prehook(partial(_intercept, found, index))
        # Holding `ends` keeps their hooks for a reentrant checkpoint, which reaches them later.
        kept = {"ends": ends, "zeros": self._zeros, "is_kept": is_kept}
        return kept | {"leaves": leaves, "results": results, "found": found}

    def run(
        self, inputs: Sequence[Any], outputs: Sequence[Any], state: dict[str, Any]
    ) -> list[Any]:
        leaves, results, found = state["leaves"], state["results"], state["found"]
        by_name = dict(zip(self._definition.outputs, results, strict=True))
        cotangents = inputs[len(self._definition.inputs) :]
        reached = [
            (by_name[name], cotangent)
            for name, cotangent in zip(self._targets, cotangents, strict=True)
            if getattr(by_name[name], "requires_grad", False)
        ]
        if reached:
            roots, seeds = zip(*reached, strict=True)
            # A reentrant checkpoint refuses `torch.autograd.grad`.
            torch.autograd.backward(roots, seeds, retain_graph=state["is_kept"])
        for index, leaf in enumerate(leaves):
            if index not in found and index not in self._zeros:
                self._zeros[index] = torch.zeros_like(leaf)
        return [*(found.pop(i, self._zeros.get(i)) for i in range(len(leaves))), *results]

    def step(self, inputs: Sequence[Any]) -> list[Any]:
        return self.run(inputs, (), self.setup(inputs))


def _intercept(
    found: dict[int, torch.Tensor], index: int, gradients: tuple[torch.Tensor | None]
) -> tuple[None]:
    """Takes a gradient on its way to `.grad`, where a copy might be made and be timed."""
    if (gradient := gradients[0]) is not None:
        found[index] = found[index] + gradient if index in found else gradient
    return (None,)


def peak_memory(call: Callable[[], object]) -> int:
    """The most that torch held on the GPU during a call, beyond what it held before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
