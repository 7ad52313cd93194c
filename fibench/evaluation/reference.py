"""A definition's reference and hooks, and what they say of one workload. Judge only."""

import inspect
import linecache
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fibench.build.kernel import as_list
from fibench.check.compare import Comparison, Expected
from fibench.check.rule import rule_for
from fibench.evaluation.guard import guarded
from fibench.evaluation.protocol import Job
from fibench.inputs.draw import Inputs, Trial, Values
from fibench.inputs.tensors import same_bits, torch_dtype
from fibench.schema import Measurement, Workload
from fibench.schema.definition import bytes_of, shape_of
from fibench.timing.clocks import HostClocks
from fibench.timing.stopping import StoppingRule

# Events are as good as CUPTI for a reference slower than this, so its checking runs are samples.
_SLOW_MS = 1.0


@dataclass(frozen=True)
class Answer:
    outputs: dict[str, Expected]
    flops: int | None
    moved_bytes: int | None


class Reference:
    """Runs the reference once per trial, however many solutions there are, as memory allows."""

    def __init__(
        self, job: Job, device: torch.device, clocks: HostClocks, cache_bytes: int
    ) -> None:
        self.job, self.device, self.clocks, self.cache_bytes = job, device, clocks, cache_bytes
        definition = job.definition
        # The last job's reference may have changed these.
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)
        torch.set_float32_matmul_precision("highest")
        with guarded("the reference", job.settings.timeout):
            self._run = _execute(definition.reference, f"<{definition.name} reference>")["run"]
            self.hooks = _execute(definition.hooks or "", f"<{definition.name} hooks>")
        # A few public references list their parameters in another order than `inputs`.
        self._by_name = set(inspect.signature(self._run).parameters) == set(definition.inputs)
        self.changes = {name for name, spec in definition.inputs.items() if spec.in_place}
        """Inputs that the reference is known to write to."""

    def run(self, values: Values) -> Any:
        return self._run(**values) if self._by_name else self._run(*values.values())


class Case:
    """One workload, with what is known so far of its answers and the reference's time."""

    def __init__(self, reference: Reference, workload: Workload) -> None:
        self.workload = workload
        self.definition = reference.job.definition
        self.axes = self.definition.axis_values(workload)
        self.has_own_rule = "compare" in reference.hooks
        self.is_trivial: bool | None = None
        self._reference, self._job = reference, reference.job
        self._answers: dict[Trial, Answer] = {}
        self._inputs: Inputs | None = None
        self._run_times: list[float] = []
        self._clock = "host"
        self._time: tuple[float, Measurement] | None = None

    @property
    def inputs(self) -> Inputs:
        if self._inputs is None:
            job, reference = self._job, self._reference
            generate = reference.hooks.get("generate")
            with self._guarded("loading the inputs"):
                self._inputs = Inputs(
                    self.definition, self.workload, job.root, job.seed, reference.device, generate
                )
        return self._inputs

    @property
    def is_timed(self) -> bool:
        return self._time is not None

    def release(self, *, for_good: bool) -> None:
        """Inputs can be drawn again, so only answers are kept between solutions."""
        self._inputs = None
        if for_good:
            self._reference.cache_bytes += len(self._answers) * self._answer_bytes()
            self._answers.clear()

    def draw(self, trial: Trial) -> Values:
        inputs = self.inputs
        with self._guarded("drawing the inputs"):
            return inputs.draw(trial)

    def knows(self, trial: Trial) -> bool:
        return trial in self._answers

    def has_room(self) -> bool:
        return self._answer_bytes() <= self._reference.cache_bytes

    def answer(self, trial: Trial, values: Values) -> Answer:
        if trial in self._answers:
            return self._answers[trial]
        with self._guarded("the reference"):
            answer = self._compute(trial, values)
            if self.is_trivial is None:
                self.is_trivial = self._constant_passes(answer, trial)
        if self.has_room():
            self._reference.cache_bytes -= self._answer_bytes()
            self._answers[trial] = answer
        return answer

    def compare(
        self, answer: Answer, trial: Trial, values: Values, results: dict[str, torch.Tensor]
    ) -> list[Comparison]:
        """`results` have a leading dimension of draws."""
        single = {name: tensor[0] for name, tensor in results.items()}
        hook = self._reference.hooks.get("compare")
        with self._guarded("the comparison"):
            if not hook:
                return [self._compare(answer, trial, name, single[name]) for name in single]
            # The hook must not see values that the worker can still change.
            copies = {
                n: t.clone() for n, t in (results if self.definition.draws else single).items()
            }
            expected = {name: output.tensor for name, output in answer.outputs.items()}
            fault = hook(dict(values), copies, expected)
            if not isinstance(fault, str | None):
                raise TypeError(f"compare() must return a message or None, not {fault!r}")
            if self.definition.draws:
                return [Comparison(fault=fault)]
            errors = [self._compare(answer, trial, name, single[name]) for name in single]
            return [replace(error, fault=fault) for error in errors]

    def time(self, trial: Trial) -> tuple[float, Measurement]:
        if self._time is None:
            rule = StoppingRule(0.03, self._job.settings.budget_ms, self._job.settings.iterations)
            # The first run pays for loading kernels and growing the allocator's pool.
            times, clock = self._run_times[1:], self._clock
            pace = statistics.median(times)
            if pace < _SLOW_MS or rule.iterations:
                drawn, self._reference.clocks.pace_ms = self.draw(trial), pace
                values = self._own_copy(drawn)

                def restore(_: int) -> None:
                    for name in self._reference.changes:
                        values[name].copy_(drawn[name])

                with self._guarded("the reference"):
                    samples = self._reference.clocks.cold(
                        lambda: self._reference.run(values), 1 + rule.first_count(pace), restore
                    )
                if min(samples.times) > 0:
                    times, clock = samples.times[1:], samples.clock
            self._time = rule.summarise(times, clock)
        return self._time

    def _compute(self, trial: Trial, values: Values) -> Answer:
        reference, definition = self._reference, self.definition
        cost = reference.hooks.get("cost")
        counts = cost(dict(self.axes), dict(values)) if cost else {}
        # The first run is on copies, to learn which inputs the reference writes to.
        tensors = [name for name, value in values.items() if isinstance(value, torch.Tensor)]
        unknown = [] if self._run_times else tensors
        own = self._own_copy(values, *unknown)
        returned: list[Any] = []
        samples = reference.clocks.events(
            lambda: returned.append(reference.run(own)), 1, _nothing, cold=True
        )
        self._run_times += samples.times
        self._clock = samples.clock
        outputs = as_list(returned[0], list(definition.outputs)) if definition.outputs else []
        if len(outputs) != len(definition.outputs):
            raise ValueError(f"it returns {len(outputs)} outputs, not {len(definition.outputs)}")
        results = own | dict(zip(definition.outputs, outputs, strict=True))
        reference.changes |= {n for n in unknown if not same_bits(own[n], values[n])}
        return Answer(
            {name: self._expected(name, results[name]) for name in definition.results},
            *(int(counts[key]) if key in counts else None for key in ("flops", "bytes")),
        )

    def _expected(self, name: str, value: Any) -> Expected:
        spec = self.definition.results[name]
        tensor = torch.as_tensor(
            value, dtype=torch_dtype(spec.dtype), device=self._reference.device
        )
        if tensor.shape != (shape := shape_of(spec, self.axes)):
            raise ValueError(f"its {name} has the shape {list(tensor.shape)}, not {list(shape)}")
        # It may be a buffer that the reference uses again.
        return Expected(name, tensor.clone(memory_format=torch.contiguous_format))

    def _own_copy(self, values: Values, *also: str) -> Values:
        return values | {name: values[name].clone() for name in {*self._reference.changes, *also}}

    def _compare(
        self, answer: Answer, trial: Trial, name: str, actual: torch.Tensor, *, explain: bool = True
    ) -> Comparison:
        rule = rule_for(self.definition, name, self._job.settings.tolerance, trial.scale)
        return answer.outputs[name].compare(actual, rule, explain=explain)

    def _constant_passes(self, answer: Answer, trial: Trial) -> bool:
        """Whether every output could be one repeated value. One value alone proves nothing."""
        filled = [output for output in answer.outputs.values() if output.tensor.numel()]
        if self.has_own_rule or (filled and all(o.tensor.numel() == 1 for o in filled)):
            return False
        return all(
            any(
                self._compare(answer, trial, output.name, constant, explain=False).fault is None
                for constant in output.constants()
            )
            for output in filled
        )

    def _answer_bytes(self) -> int:
        return sum(bytes_of(spec, self.axes) for spec in self.definition.results.values())

    def _guarded(self, what: str) -> Any:
        return guarded(what, self._job.settings.timeout)


def _execute(source: str, name: str) -> dict[str, Callable[..., Any]]:
    # Tracebacks and Triton both look source up by file name.
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope: dict[str, Any] = {"__name__": "definition"}
    exec(compile(source, name, "exec"), scope)
    return scope


def _nothing(index: int) -> None:
    pass
