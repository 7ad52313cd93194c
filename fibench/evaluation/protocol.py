"""What the caller, the judge and a worker send each other."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from fibench.schema import BlobInput, Definition, Evaluation, Settings, Solution, Trace, Workload

Mode = Literal["kernel_gpu_ms", "kernel_ms", "latency_ms", "e2e_ms"]
Pass = Literal["forward", "autograd", "backward"]
"""The second is the forward pass with autograd on."""
Milliseconds = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]
Text = Annotated[str, Field(max_length=20_000)]


class Job(BaseModel):
    """Solutions to evaluate on workloads, with all that the judge needs to do so."""

    model_config = ConfigDict(defer_build=True)

    root: Path
    definition: Definition
    """With its family's rules filled in."""
    definition_hash: str
    """Of the definition as it is stored."""
    solutions: list[Solution]
    workloads: list[Workload]
    workload_hashes: dict[str, str]
    settings: Settings
    seed: int
    done: set[tuple[str, str]] = Field(default_factory=set)
    """Solution names and workload uuids that need no evaluating."""

    def pending(self, solution: Solution) -> list[Workload]:
        return [w for w in self.workloads if (solution.name, w.uuid) not in self.done]

    def recorded_settings(self) -> dict[str, object]:
        settings = self.settings.model_dump(mode="json", exclude_none=True)
        return settings | {"rules_hash": self.definition.hash}


@dataclass(frozen=True)
class Skip:
    """Evaluations that were not run. They leave no trace, as they say nothing of a solution."""

    solution: str | None
    workloads: list[str]
    cause: str
    is_fault: bool = False
    """The dataset or the reference is broken, or the GPU is busy. Nothing is lacking."""
    is_out_of_memory: bool = False
    """The workload is too large to check on this device."""


class Reply(BaseModel):
    """A worker's answer. A solution shares its process, so none of it is taken on trust."""

    model_config = ConfigDict(defer_build=True, extra="forbid", strict=True)

    token: str
    failure: Text | None = None
    message: Text = ""
    is_fatal: bool = False
    """The worker cannot be used again."""
    times: list[Milliseconds] = Field(default_factory=list)
    busy: list[Milliseconds] = Field(default_factory=list)
    untimed_ms: Milliseconds = 0
    """Spent on the forward passes that came before eager samples of a backward pass."""
    clock: Literal["host", "cuda_events", "cupti"] = "host"
    kernels: list[Text] = Field(default_factory=list, max_length=64)
    capture_error: Annotated[str, Field(pattern=r"^\w{1,80}$")] | None = None
    calls: int = Field(default=1, ge=1, le=20)
    peak_bytes: int = Field(default=0, ge=0)


def blob_paths(workloads: Iterable[Workload]) -> set[str]:
    sources = (source for workload in workloads for source in workload.inputs.values())
    return {source.path for source in sources if isinstance(source, BlobInput)}


def updated_indices(definition: Definition) -> list[str]:
    """In-place inputs that a kernel may use as addresses. They are put back before every call."""
    inputs = definition.inputs.items()
    return [name for name, spec in inputs if spec.in_place and spec.dtype in ("int32", "int64")]


def build_validators() -> None:
    """In the fork server, so that no child spends its first moments on them."""
    for model in (Job, Reply, Trace, Evaluation, Definition, Solution, Workload):
        model.model_rebuild(force=True)
