"""A built solution, and how it is called."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fibench.build import native, python
from fibench.dataset.packing import write_sources
from fibench.failures import Failure
from fibench.inputs.tensors import torch_dtype
from fibench.schema import Definition, Solution
from fibench.schema.definition import shape_of


class Kernel:
    """Calls a solution the same way, whatever its language and its calling style."""

    def __init__(
        self, solution: Solution, definition: Definition, folder: Path, architecture: str | None
    ) -> None:
        self._definition = definition
        self._output_names = list(definition.outputs)
        self._setup: Callable[..., Any] | None = None
        sources = folder / "sources"
        write_sources(solution, sources)
        if solution.spec.is_compiled:
            self._run = native.load(solution, sources, folder / "build", architecture)
        else:
            self._run, self._setup = python.load(solution, sources)
        self.takes_outputs = solution.spec.destination_passing_style
        inputs, outputs = len(definition.inputs), len(definition.outputs)
        if "destination_passing_style" not in solution.spec.model_fields_set:
            # The format's default is true, but older solutions leave it out and return values.
            looks = native.looks_returning if solution.spec.is_compiled else python.looks_returning
            self.takes_outputs = not looks(solution, self._run, inputs, outputs)
        if not solution.spec.is_compiled:
            names = [*definition.inputs, *(definition.outputs if self.takes_outputs else ())]
            _check_signature(self._run, names, has_state=self._setup is not None)
            if self._setup:
                _check_signature(self._setup, names, has_state=False)

    def setup(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> dict[str, Any]:
        """`outputs` is empty unless `takes_outputs`."""
        state = self._setup(*inputs, *outputs) if self._setup else None
        if state is not None and not isinstance(state, dict):
            raise TypeError(f"setup() must return a dict or None, not {type(state).__name__}")
        return state or {}

    def run(
        self, inputs: Sequence[Any], outputs: Sequence[Any], state: dict[str, Any]
    ) -> list[Any]:
        returned = self._run(*inputs, *outputs, **state)
        return list(outputs) if self.takes_outputs else as_list(returned, self._output_names)

    def new_outputs(self, axes: dict[str, int], device: torch.device) -> list[torch.Tensor]:
        """Empty tensors for `setup` and `run`, or none for a solution that returns its own."""
        return [
            torch.empty(shape_of(spec, axes), dtype=torch_dtype(spec.dtype), device=device)
            for spec in (self._definition.outputs.values() if self.takes_outputs else ())
        ]

    def once(self, axes: dict[str, int], device: torch.device, inputs: list[Any]) -> list[Any]:
        """`setup()` and `run()`, with new outputs."""
        outputs = self.new_outputs(axes, device)
        return self.run(inputs, outputs, self.setup(inputs, outputs))


def as_list(returned: Any, names: list[str]) -> list[Any]:
    """One value, a sequence in output order, or a dict by name."""
    if isinstance(returned, dict):
        return [returned[name] for name in names if name in returned]
    if isinstance(returned, tuple | list):
        return list(returned)
    return [] if returned is None else [returned]


def _check_signature(function: Callable[..., Any], names: list[str], *, has_state: bool) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:
        return  # A builtin, such as torch.matmul.
    try:
        (signature.bind_partial if has_state else signature.bind)(*names)
    except TypeError as error:
        raise Failure(
            "bad_signature",
            f"{getattr(function, '__name__', 'run')}{signature} cannot be called with "
            f"({', '.join(names)}): {error}. Is `destination_passing_style` set as it should be?",
        ) from None
