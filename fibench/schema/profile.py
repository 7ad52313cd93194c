"""One line of a file in profiles/: the GPU launches of a solution's `run()` on one workload."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from fibench.schema.record import Name, Record
from fibench.schema.trace import Environment
from fibench.schema.workload import Workload

FOLDER = "profiles"
Count = Annotated[int, Field(ge=0, lt=2**63)]
Extent = tuple[Count, Count, Count]
Share = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Counters(Record):
    """From Nsight Compute. A utilisation is a fraction of that unit's peak."""

    ncu_duration_ns: Count | None = None
    dram_bytes: Count | None = None
    dram_utilisation: Share | None = None
    l2_utilisation: Share | None = None
    sm_utilisation: Share | None = None
    tensor_utilisation: Share | None = None
    occupancy: Share | None = None


class Launch(Record):
    """A kernel, a copy or a memset. Only a kernel has a grid."""

    name: str
    symbol: str
    """The mangled name."""
    family: Name
    duration_ns: Count
    grid: Extent | None = None
    block: Extent | None = None
    registers_per_thread: Count | None = None
    shared_memory_bytes: Count | None = None
    """For each block, static and dynamic."""
    local_memory_bytes: Count | None = None
    """For each thread. It includes spilled registers."""
    copied_bytes: Count | None = None
    counters: Counters | None = None


class Profile(Record):
    format: Literal[1]
    definition: Name
    solution: Name
    workload: Workload
    environment: Environment
    timestamp: Name
    definition_hash: str
    solution_hash: str
    op_type: Name
    dtype: str | None
    axes: dict[str, NonNegativeInt]
    """Includes the constant axes, so that a profile can be read without its definition."""
    output_elements: NonNegativeInt
    calls: Count
    """How many calls each duration is the median of."""
    launches: list[Launch]

    def __repr__(self) -> str:
        return f"<Profile {self.solution} at {self.workload.label}: {len(self.launches)} launches>"
