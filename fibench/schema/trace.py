"""One line of a JSONL file: a workload, and optionally a solution's result on it."""

from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, model_validator

from fibench.schema.record import LAYOUT_2025, Name, Record, SpeltNonFinite
from fibench.schema.roofline import Roofline
from fibench.schema.units import duration, factor
from fibench.schema.workload import Workload

TIMES = ("kernel_ms", "kernel_gpu_ms", "latency_ms", "reference_latency_ms", "e2e_ms")


class Status(StrEnum):
    """FlashInfer-Bench refuses any other status, so finer causes go in `Evaluation.reason`."""

    PASSED = "PASSED"
    INCORRECT_SHAPE = "INCORRECT_SHAPE"
    INCORRECT_DTYPE = "INCORRECT_DTYPE"
    INCORRECT_NUMERICAL = "INCORRECT_NUMERICAL"
    RUNTIME_ERROR = "RUNTIME_ERROR"
    COMPILE_ERROR = "COMPILE_ERROR"
    TIMEOUT = "TIMEOUT"


class Environment(Record):
    hardware: Name
    libs: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _name_old_layout(cls, data: Any) -> Any:
        if isinstance(data, dict) and "device" in data and "hardware" not in data:
            raise ValueError(f"{LAYOUT_2025}, in which `hardware` was called `device`")
        return data


class Correctness(Record):
    max_relative_error: Annotated[float, SpeltNonFinite] = 0
    max_absolute_error: Annotated[float, SpeltNonFinite] = 0
    extra: dict[str, Any] | None = None


class Measurement(Record):
    """How one of the times was measured, and its spread. Times are milliseconds per call."""

    clock: str
    """`cupti`, `cuda_events` or `host`. Times from different clocks are never pooled."""
    samples: int
    calls_per_sample: int
    stable: bool
    low: float
    high: float
    """`low` to `high` is the 95% interval of the estimate, within this one run."""
    q05: float
    q20: float | None = None
    q25: float
    median: float
    q75: float
    q80: float | None = None
    q95: float


class Conditions(Record):
    """The state of the GPU while it was timed. What the driver does not report is absent."""

    sm_clock_mhz: int | None = None
    throttled_by: list[str] | None = None
    other_processes: int | None = None


class Performance(Record):
    latency_ms: NonNegativeFloat = 0
    reference_latency_ms: NonNegativeFloat = 0
    speedup_factor: NonNegativeFloat = 0
    kernel_ms: NonNegativeFloat | None = None
    kernel_ms_status: str | None = None
    kernel_gpu_ms: NonNegativeFloat | None = None
    kernel_gpu_ms_status: str | None = None
    e2e_ms: NonNegativeFloat | None = None
    measurements: dict[str, Measurement] | None = None
    """Keyed by the names in `TIMES`."""
    kernels: list[str] | None = None
    """The GPU kernels that `run()` launched."""
    library_only: bool | None = None
    """The solution's language has kernels of its own, yet it launched none of them."""
    conditions: Conditions | None = None
    flops: int | None = None
    bytes: int | None = None
    """The least arithmetic and memory traffic that the workload needs, by the `cost` hook."""
    roofline: Roofline | None = None
    peak_memory_bytes: int | None = None
    reference_peak_memory_bytes: int | None = None
    """The most GPU memory that torch held for the pass, beyond its inputs. With `backward` only."""
    autograd: "Performance | None" = None
    """The forward pass's kernel times with autograd on, which include what it saves."""
    backward: "Performance | None" = None
    """Its kernel times are of the backward pass alone, and its others include the forward pass."""
    reference_backward_ms: NonNegativeFloat | None = None
    """Within `backward`: the reference's backward pass alone."""

    def __repr__(self) -> str:
        return f"<Performance: {self.summary}>"

    @property
    def summary(self) -> str:
        parts = []
        for name in ("kernel_ms", "kernel_gpu_ms", "latency_ms"):
            if ms := getattr(self, name):
                measurement = (self.measurements or {}).get(name)
                flag = " (noisy)" if measurement and not measurement.stable else ""
                parts.append(f"{name.removesuffix('_ms')} {duration(ms)}{flag}")
        return ", ".join([*parts, f"{factor(self.speedup_factor)} the reference"])


class Provenance(Record):
    """What a result depends on, besides its environment."""

    fibench: str
    definition_hash: str
    solution_hash: str
    imports: dict[str, str] | None = None
    """A digest of each package that the solution imported, besides those in `Environment.libs`."""
    workload_hash: str
    seed: int
    settings: dict[str, Any]
    confined: bool
    reference_matmul_precision: str


class Evaluation(Record):
    status: Status
    environment: Environment
    timestamp: Name
    log: str = ""
    correctness: Correctness | None = None
    performance: Performance | None = None
    forward: Performance | None = None
    """The times of a forward pass that was right, where the backward pass then failed."""
    reason: str | None = None
    """A short code for the cause of a failure, such as `out_of_memory`."""
    message: str | None = None
    warnings: list[str] | None = None
    provenance: Provenance | None = None

    @model_validator(mode="after")
    def _parts_fit_status(self) -> Self:
        passed = self.status is Status.PASSED
        compared = passed or self.status is Status.INCORRECT_NUMERICAL
        for part, expected in (("correctness", compared), ("performance", passed)):
            if (getattr(self, part) is not None) != expected:
                raise ValueError(f"{self.status} {'needs' if expected else 'takes no'} {part}")
        return self

    def __repr__(self) -> str:
        return f"<Evaluation: {self.summary}>"

    @property
    def summary(self) -> str:
        detail = self.performance.summary if self.performance else self.reason
        return f"{self.status} on {self.environment.hardware}{f', {detail}' if detail else ''}"


class Trace(Record):
    definition: Name
    workload: Workload
    solution: Name | None = None
    evaluation: Evaluation | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_other_formats(cls, data: Any) -> Any:
        if isinstance(data, dict):
            if "axes" in data and "workload" not in data:
                raise ValueError("a bare workload, as SOL-ExecBench writes; wrap it in a trace")
            if data.get("solution") == "" and data.get("evaluation") == {}:
                raise ValueError(f"{LAYOUT_2025}; `solution` and `evaluation` are now null")
        return data

    @model_validator(mode="after")
    def _result_is_whole(self) -> Self:
        if (self.solution is None) != (self.evaluation is None):
            raise ValueError("`solution` and `evaluation` go together")
        return self

    def __repr__(self) -> str:
        outcome = f": {self.evaluation.summary}" if self.evaluation else ""
        return f"<Trace {self.solution or self.definition} at {self.workload.label}{outcome}>"
