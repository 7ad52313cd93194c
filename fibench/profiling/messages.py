"""What a profiling session and its target process send each other."""

from pathlib import Path
from typing import Any, Literal

from fibench.sandbox.channel import Message
from fibench.schema import Definition, Environment, Solution, Workload

MARKER = "fibench_marker_"
"""With a workload's place in its job, it labels that workload's launches for every tool."""
Action = Literal["trace", "count", "check"]
"""The calls that suit CUPTI, Nsight Compute and Compute Sanitizer."""


class Start(Message):
    device: str | None


class Started(Message):
    environment: Environment
    gpu_uuid: str | None


class Load(Message):
    solution: Solution
    definition: Definition
    folder: Path


class Run(Message):
    action: Action
    workload: Workload
    root: Path
    place: int


class Launches(Message):
    """Under a tool it is empty, since the tool writes a report of its own."""

    calls: int = 0
    launches: tuple[dict[str, Any], ...] = ()
