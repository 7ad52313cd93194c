"""Chooses a workload's stress trials: untimed calls on values that expose ordinary bugs."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from fibench.check.strictness import strictness
from fibench.evaluation.judge.deadline import ReferenceFault
from fibench.evaluation.judge.expected import ExpectedCache, ReferenceResult
from fibench.inputs.draw import Trial
from fibench.inputs.styles import STYLES
from fibench.schema import DTYPES, Definition, Tolerance

# With several inputs, the first kinds are given to one input at a time, since their products would
# be beyond any real values. The second kinds need several inputs.
_ALONE = ("wide", "outliers")
_TOGETHER = ("related", "opposed", "broad")
_MOST_ALONE = 6
# Ties and zeros would put gradients on their kinks.
_FOR_GRADIENTS = ("mean_up", "one_sign")
_FEW_WORKLOADS = 3
_BUDGET_S = 0.1
# Once that is spent, a workload gets this many trials if its reference takes under `_QUICK_S`.
_ROTATING, _QUICK_S = 2, 0.002


@dataclass
class StressPlan:
    """Chooses the stress trials of one pass of one solution, workload by workload.

    The first workload gets all of them, and so does each in a job of few. The others share a
    budget of time, and always get those that the solution has failed before.
    """

    failed: list[Trial] = field(default_factory=list)
    budget_s: float = _BUDGET_S
    taken: int = 0

    def trials(self, expected: ExpectedCache, first: Trial) -> Iterator[Trial]:
        """The reference has been run on each, and is finite there."""
        job, candidates = expected.reference.job, _candidates(expected)
        is_whole = (
            not self.taken or len(job.workloads) <= _FEW_WORKLOADS or job.settings.num_trials > 1
        )
        if is_whole and expected.unused_inputs is None:
            expected.unused_inputs = _unused_inputs(expected, first)
        # Each workload goes on from where the last one stopped.
        offset = 0 if is_whole else self.taken % max(len(candidates), 1)
        rotated = [t for t in candidates[offset:] + candidates[:offset] if t not in self.failed]
        least = len(self.failed) + (_ROTATING if expected.timer.quickest_s < _QUICK_S else 0)
        for index, trial in enumerate([*self.failed, *rotated]):
            if not is_whole and index >= least and self.budget_s <= 0:
                break
            start = time.monotonic()
            # A workload with no elements shows nothing, so it does not count as the first.
            self.taken += all(expected.axes.values())
            if _is_usable(expected, trial, first):
                yield trial
            self.budget_s -= 0 if is_whole else time.monotonic() - start

    def record_failure(self, trial: Trial) -> None:
        if trial not in self.failed:
            self.failed.append(trial)


def _drawn_floats(expected: ExpectedCache) -> list[str]:
    return [
        name
        for name, spec in expected.reference.job.definition.inputs.items()
        if name not in expected.inputs.given
        and DTYPES[spec.dtype].is_float
        and spec.dtype != "float4_e2m1"
    ]


def _candidates(expected: ExpectedCache) -> list[Trial]:
    definition, tolerance = expected.definition, expected.reference.job.settings.tolerance
    floats, (small, large) = _drawn_floats(expected), definition.input_scales
    # A hook or the float64 rule cannot fall back on measured limits.
    if not floats or expected.has_own_rule or tolerance.truth or small == large:
        return []
    # A tolerance that is looser than measured limits was chosen for values of the usual size.
    is_loose = tolerance.is_fixed and strictness(definition, tolerance, Tolerance())[0]
    least, most = Definition.model_fields["input_scales"].default
    sizes = {
        "usual": True,
        "small": small <= least,
        "large": large >= most and not is_loose,
    }
    styles = [name for name, style in STYLES.items() if sizes[style.size]]
    if expected.gradients:
        return [Trial(name, style=name) for name in styles if name in _FOR_GRADIENTS]
    if any(definition.inputs[name].dtype == "float16" for name in floats) and "tiny" in styles:
        # Their squares would be below the range of float16.
        styles.remove("tiny")
    if len(floats) == 1:
        return [Trial(name, style=name) for name in styles if name not in _TOGETHER]
    alone = [(name, only) for name in _ALONE if name in styles for only in floats[:_MOST_ALONE]]
    return [
        *(Trial(name, style=name) for name in styles if name not in _ALONE),
        *(Trial(f"{name} in {only}", style=name, only=only) for name, only in alone),
    ]


def _is_usable(expected: ExpectedCache, trial: Trial, first: Trial) -> bool:
    """Whether the reference runs on it, and is as finite as on the usual values."""
    if trial not in expected.usable_trials:
        expected.usable_trials[trial] = False
        with suppress(ReferenceFault):
            expected.usable_trials[trial] = all(
                output.is_finite
                or _finite(output.tensor).equal(
                    _finite(_result(expected, first).outputs[name].tensor)
                )
                for name, output in _result(expected, trial).outputs.items()
            )
    return expected.usable_trials[trial]


def _unused_inputs(expected: ExpectedCache, first: Trial) -> list[str]:
    """The drawn inputs whose values, even large ones, never move an output beyond its limits."""
    if expected.gradients or expected.has_own_rule:
        return []
    reference, values = expected.reference, expected.draw(first)
    drawn = [name for name in values if name not in expected.inputs.given and values[name].numel()]
    usual, unused = _result(expected, first), set(drawn if len(values) > 1 else ())
    for style in (None, "wide", "mean_up"):
        for name in sorted(unused):
            with suppress(ReferenceFault):
                other = expected.draw(Trial(f"another {style}", style=style, only=name))[name]
                with reference.deadline():
                    trial = Trial(f"another {name}", style="wide")
                    moved = expected.compute(trial, values | {name: other}).outputs
                    if not any(
                        output.compare(moved[key].tensor, usual.noise(key), explain=False).fault
                        for key, output in usual.outputs.items()
                    ):
                        continue
            unused.remove(name)
    return sorted(unused)


def _result(expected: ExpectedCache, trial: Trial) -> ReferenceResult:
    return expected.result(trial, {} if expected.is_cached(trial) else expected.draw(trial))


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double().isfinite()
