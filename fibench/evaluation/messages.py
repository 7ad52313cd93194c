"""What the caller, the judge and a worker send each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from fibench.sandbox.channel import Message, Text
from fibench.schema import Definition, Environment, Evaluation, Settings, Solution, Trace, Workload

CHECKS_VERSION = 2
"""It goes up when the judge's checks change enough that earlier verdicts are to be taken again."""
Mode = Literal["kernel_gpu_ms", "kernel_ms", "latency_ms", "e2e_ms"]
Pass = Literal["forward", "autograd", "backward"]
"""The second is the forward pass with autograd on."""
Milliseconds = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]

# From the caller to a judge.


class JudgeOptions(Message):
    allow_read: list[str] = Field(default_factory=list)
    hidden: list[str] = Field(default_factory=list)
    must_confine: bool = False
    with_triton: bool = True
    """Whether the fork server is to import Triton ahead."""
    device: str | None = None
    judges: int = 1
    """How many share the host's cores and memory, this one included."""
    scratch: str | None = None
    """A folder to remove when the judge ends."""


class Job(Message):
    """Solutions to evaluate on workloads, with all that the judge needs to do so."""

    root: Path
    definition: Definition
    """With its family's rules filled in."""
    definition_hash: str
    """Of the definition as it is stored."""
    family: str | None = None
    own_definition: Definition | None = None
    """These two are set if `definition` took its rules from a catalog family."""
    family_misfit: str | None = None
    """Why the judge has set those rules aside, if it has."""
    rules_hash: str = ""
    """Of `definition` as it was planned."""
    solutions: list[Solution]
    workloads: list[Workload]
    workload_hashes: dict[str, str]
    settings: Settings
    seed: int
    done: set[tuple[str, str]] = Field(default_factory=set)
    """Solution names and workload uuids that need no evaluating."""
    is_last: bool = False
    """No job is expected after it, so the judge starts no worker ahead for one."""

    def pending(self, solution: Solution) -> list[Workload]:
        return [w for w in self.workloads if (solution.name, w.uuid) not in self.done]

    def recorded_settings(self) -> dict[str, object]:
        settings = self.settings.model_dump(mode="json", exclude_none=True)
        return settings | {"rules_hash": self.rules_hash, "checks_version": CHECKS_VERSION}


# From a judge to the caller.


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


class JudgeStarted(Message):
    environment: Environment
    confinement_gap: str | None


class Result(Message):
    outcome: Trace | Skip


class Notice(Message):
    text: str


class JobDone(Message):
    pass


class Fault(Message):
    """The judge cannot go on."""

    cause: str
    is_lost: bool = False
    """Its machine has gone, so the job is not to blame."""


JudgeReply = JudgeStarted | Result | Notice | JobDone | Fault

# From the judge to a worker.


class Assign(Message):
    """Names the solution. None of its code runs yet, so this can overlap another's timing."""

    solution: Solution
    definition: Definition
    folder: Path
    libraries: list[str]
    """Those to import ahead."""


class Load(Message):
    """Builds and imports the solution, and opens the shared memory."""

    architecture: str | None
    shared_bytes: int
    shared_handle: str


class Precompile(Message):
    """Fills the solution's cache of builds, in a worker that has no GPU and is then discarded."""

    architecture: str | None
    properties: dict[str, Any]
    workloads: list[Workload]
    root: Path
    backward: bool


class Prepare(Message):
    """Begins one pass over one workload."""

    axes: dict[str, int]
    scalars: dict[str, Any]
    """Infinities and NaN are spelt as text."""
    pass_: Pass


class Call(Message):
    """Loads the staged inputs, and calls `setup()` once and `run()` `draws` times."""

    draws: int


class CallRepeatedly(Message):
    """Calls `run()` many times on the same inputs, and keeps the outputs least like the first."""

    budget_s: float


class CheckBounds(Message):
    """Calls the solution once on tensors that show a write just outside them."""


class Capture(Message):
    """Captures `run()` in a CUDA graph."""


class RepeatGraph(Message):
    """Puts as many copies of the captured call in one graph as suit a call of this length."""

    estimated_ms: float


class Sample(Message):
    mode: Mode
    count: int
    warmup: int


class SampleChecked(Message):
    """Samples, but loads the staged inputs just before one call and keeps that call's outputs."""

    mode: Mode
    calls_before: int
    calls_after: int
    is_paired: bool = False
    """The later calls follow the same copying, so they differ only in having seen the values."""


class RunPass(Message):
    """One eager pass under autograd, which the judge times by its own clock."""

    is_backward: bool


class MeasureMemory(Message):
    pass


Request = (
    Assign
    | Load
    | Precompile
    | Prepare
    | Call
    | CallRepeatedly
    | CheckBounds
    | Capture
    | RepeatGraph
    | Sample
    | SampleChecked
    | RunPass
    | MeasureMemory
)

# From a worker to the judge. A solution shares its process, so none of these is taken on trust.


class WorkerStarted(Message):
    pid: int
    cupti_status: str


class Imported(Message):
    """It comes before the reply, for each package that the solution imports."""

    name: Text


class Times(Message):
    times: list[Milliseconds]
    busy: list[Milliseconds]
    """How much of each time the GPU was at work, or zeros if the clock cannot tell."""
    clock: Literal["host", "cuda_events", "cupti"]
    kernels: list[Text] = Field(default_factory=list, max_length=64)
    untimed_ms: Milliseconds = 0
    """Spent on the forward passes that came before eager samples of a backward pass."""


class Repeats(Message):
    differ: bool
    """Whether any call's outputs were not exactly those of the first."""


class Captured(Message):
    error: Annotated[str, Field(pattern=r"^\w{1,80}$")] | None
    """The name of the exception that prevented it, if any."""


class Repeated(Message):
    calls: int = Field(ge=1, le=20)


class PeakMemory(Message):
    bytes: int = Field(ge=0)


def build_validators() -> None:
    """For the fork server, so that no child spends its first moments on them."""
    records: list[type[BaseModel]] = [Trace, Evaluation, Definition, Solution, Workload]
    for model in records + Message.__subclasses__():
        model.model_rebuild(force=True)
