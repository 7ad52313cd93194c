"""Measures a trial's limits, by running the reference again with its values rounded otherwise."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fibench.check.dispatch import OperationMode
from fibench.check.rounding import Jitter, RoundingMode
from fibench.check.selection import SelectionRecorder
from fibench.check.tolerance import UNITS, measured_rule
from fibench.evaluation.judge.deadline import ReferenceFault
from fibench.evaluation.judge.expected import ExpectedCache, ReferenceResult
from fibench.inputs.domains import bounds_of
from fibench.inputs.draw import Values

# What each probe rounds, and how (see `Jitter`). The first ones explain most honest kernels.
_FIRST = (
    *(("inputs", "narrow"), ("operations", "narrow"), ("operations", "common")),
    *(("inputs", "wide"), ("operations", "wide"), ("inputs", "wide"), ("inputs", "narrow")),
    ("inputs", "narrow"),
)
_NARROW = (("inputs", "narrow"), ("operations", "narrow"))
_WIDE = (("inputs", "wide"), ("operations", "wide"))
# The last ones are for the few elements that every earlier probe happened to leave in place.
PROBES = (*_FIRST, *(_WIDE + _NARROW) * 10, *_WIDE * 50)
NARROW_PROBES = len(_FIRST) + 40
FEW_PROBES = len(_FIRST)
_SELECTION_PROBES = 32


class Prober:
    """For one trial. A probe on which the reference fails allows nothing."""

    def __init__(self, expected: ExpectedCache, result: ReferenceResult, values: Values) -> None:
        self._expected, self._result, self._values = expected, result, values
        self._reference, tolerance = expected.reference, expected.reference.job.settings.tolerance
        rules = [measured_rule(expected.definition, name, tolerance) for name in result.outputs]
        self._rule = max(rules, key=lambda rule: UNITS[rule.precision])
        self._declared_unit = UNITS[tolerance.precision] if tolerance.precision else 0

    def probe(self) -> None:
        """Takes the next of `PROBES`."""
        result = self._result
        target, kind = PROBES[result.probes]
        jitter = Jitter(kind, result.probes, self._reference.device)
        result.probes += 1
        mode = None
        if target == "operations":
            mode = RoundingMode(jitter, self._rule.precision, self._rule.quantised)
        with suppress(ReferenceFault), self._reference.deadline():
            # A fused attention would hide its products.
            with sdpa_kernel(SDPBackend.MATH) if mode else nullcontext():
                probed = self._run(None if mode else jitter, mode)
            for name, value in probed.items():
                result.noise(name).add(
                    self._expected.as_tensor(name, value), is_wide=kind == "wide"
                )
            if mode:
                result.overflows |= mode.overflows
                result.leaves_fp8 |= mode.leaves_fp8

    def selection_verdict(self, name: str, actual: torch.Tensor) -> bool | None:
        """Whether `actual` selects the right values. None if the output is not a selection."""
        expected = self._result.outputs[name].tensor
        with suppress(ReferenceFault), self._reference.deadline():
            self._run(None, recorder := SelectionRecorder())
            for place, selection in enumerate(recorder.selections):
                if selection.gave(expected):
                    slacks = self._slacks(selection.keys, place - len(recorder.selections))
                    return any(selection.accepts(actual, expected, slack) for slack in slacks)
        return None

    def _slacks(self, keys: torch.Tensor, place: int) -> Iterator[torch.Tensor]:
        """Ever wider bounds on how far rounding moves each key of one selection."""
        yield (slack := torch.zeros_like(keys, dtype=torch.float64))
        # Keys that are an input's own values, or their sizes, are the same for every kernel.
        inputs = [
            v for v in self._values.values() if isinstance(v, torch.Tensor) and v.itemsize > 1
        ]
        sizes = keys.flatten().double().abs().sort().values
        if any(
            sizes.equal(value.flatten().double().abs().sort().values)
            for value in inputs
            if value.numel() == keys.numel()
        ):
            return
        for number in range(_SELECTION_PROBES):
            jitter, recorder = Jitter("wide", number, keys.device), SelectionRecorder()
            with (
                RoundingMode(jitter, self._rule.precision, self._rule.quantised)
                if number % 2
                else nullcontext()
            ):
                self._run(None if number % 2 else jitter, recorder)
            moved = recorder.selections[place].keys
            yield (slack := slack.maximum((moved.double() - keys).abs().nan_to_num(0, 0)))

    def _run(self, jitter: Jitter | None, mode: OperationMode | None) -> Values:
        values = self._values
        if jitter:
            values = {name: self._jittered(name, jitter) for name in values}
        values, definition = self._reference.own_copy(values), self._expected.definition
        with mode or nullcontext():
            outputs = self._reference.run(values)
        everything = values | dict(zip(definition.outputs, outputs, strict=True))
        return {name: everything[name] for name in definition.results}

    def _jittered(self, name: str, jitter: Jitter) -> Any:
        value = self._values[name]
        moved = jitter.of_input(value, self._declared_unit)
        bounds = bounds_of(self._expected.inputs.domains.get(name))
        if moved is not value and bounds.min is not None:
            moved = moved.where(moved > bounds.min, value)
        if moved is not value and bounds.max is not None:
            moved = moved.where(moved < bounds.max, value)
        return moved
