"""Times the reference on one workload."""

import statistics
from typing import Any

from fibench.evaluation.backward import peak_memory
from fibench.evaluation.judge.reference import Reference
from fibench.inputs.draw import Values
from fibench.schema import Measurement
from fibench.timing.stopping import StoppingRule
from fibench.timing.timers import Between, Call, Samples

# Events are as good as CUPTI for a reference slower than this, so its checking runs are samples.
_SLOW_MS = 1.0


class ReferenceTimer:
    def __init__(self, reference: Reference) -> None:
        self._reference, self._settings = reference, reference.job.settings
        self._runs: list[Samples] = []
        self.fields: dict[str, float] = {}
        """The reference's fields of `Performance`."""
        self.measurements: dict[str, Measurement] = {}
        """Empty until `measure` has been called."""

    @property
    def has_run(self) -> bool:
        return bool(self._runs)

    @property
    def quickest_s(self) -> float:
        return min(run.times[0] for run in self._runs) / 1e3

    def run(self, values: Values) -> list[Any]:
        """The reference's outputs. The run's time is kept as a sample."""
        reference, outputs = self._reference, list[Any]()

        def run() -> None:
            self._runs.append(
                reference.clocks.events(
                    lambda: outputs.extend(reference.run(values)), 1, _nothing, cold=True
                )
            )

        if self._settings.backward and reference.device.type == "cuda":
            self.fields["reference_peak_memory_bytes"] = peak_memory(run)
        else:
            run()
        return outputs

    def measure(self, drawn: Values) -> None:
        reference = self._reference
        rule = StoppingRule(0.03, self._settings.budget_ms, self._settings.iterations)
        # The first run pays for loading kernels and growing the allocator's pool.
        times, clock = [run.times[0] for run in self._runs[1:]], self._runs[-1].clock
        estimated_ms = statistics.median(times)
        if estimated_ms < _SLOW_MS or rule.iterations:
            values = reference.own_copy(drawn)

            def restore(_: int) -> None:
                for name in reference.changes:
                    values[name].copy_(drawn[name])

            samples = self._sample(lambda: reference.run(values), rule, estimated_ms, restore)
            if min(samples.times) > 0:
                times, clock = samples.times, samples.clock
        found = {"reference_latency_ms": rule.summarise(times, clock)}
        if reference.gradients:
            with reference.deadline():
                backward = reference.backward_alone(drawn)
            samples = self._sample(backward, rule, estimated_ms, _nothing)
            found["reference_backward_ms"] = rule.summarise(samples.times, samples.clock)
        for name, (milliseconds, measurement) in found.items():
            self.fields[name], self.measurements[name] = milliseconds, measurement

    def _sample(
        self, call: Call, rule: StoppingRule, estimated_ms: float, between: Between
    ) -> Samples:
        clocks, count = self._reference.clocks, 1 + rule.first_count(estimated_ms)
        with self._reference.deadline():
            if estimated_ms < _SLOW_MS or rule.iterations:
                return clocks.cold(call, count, between).after(1)
            return clocks.events(call, count, between, cold=True).after(1)


def _nothing(index: int) -> None:
    pass
