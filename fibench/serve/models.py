"""The bodies of requests and replies. FlashInfer-Bench's fields come first in each."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fibench.evaluation.messages import Skip
from fibench.schema import Solution, Trace
from fibench.schema.record import HandWritten, Name

MAX_WAIT_S = 3600
_MAX_VALUES = 30_000
_MAX_DEPTH = 32
_LONGEST_KEY_OR_PATH = 255
Names = Annotated[list[Name], Field(max_length=10_000)]
State = Literal["pending", "running", "completed", "failed"]


class Submission(HandWritten):
    # FastAPI's wrapper of a deferred model warns at the first request.
    model_config = ConfigDict(defer_build=False)

    solution: Solution
    workload_uuids: Names | None = None
    workloads: Names | None = Field(None, description="As `fibench eval --workload` takes them.")
    settings: dict[str, Any] = Field(default_factory=dict, description="Such as `timeout`.")
    seed: int | None = Field(None, ge=0, lt=1 << 63)
    save: bool = True

    @model_validator(mode="before")
    @classmethod
    def _limit_size(cls, body: Any) -> Any:
        """Validating a very wide or deep body would hold up every client for minutes."""
        level, count = [body], 0
        for _ in range(_MAX_DEPTH):
            lists = [value for value in level if isinstance(value, list)]
            objects = [value for value in level if isinstance(value, dict)]
            count += sum(map(len, (*lists, *objects)))
            if count > _MAX_VALUES:
                raise ValueError(f"a submission holds at most {_MAX_VALUES:,} values")
            names = (name for one in objects for name in (*one, str(one.get("path"))))
            if any(len(name) > _LONGEST_KEY_OR_PATH for name in names):
                raise ValueError(f"a key or a path has at most {_LONGEST_KEY_OR_PATH} characters")
            level = [item for group in (*lists, *map(dict.values, objects)) for item in group]
        if level:
            raise ValueError(f"a submission is nested at most {_MAX_DEPTH} deep")
        return body


class Receipt(BaseModel):
    task_id: str
    normalized_solution_name: str
    will_be_saved: bool = Field(
        description="Not with a seed, most settings, or the author baseline."
    )


class TaskView(BaseModel):
    task_id: str
    status: State
    definition: str
    solution: str
    traces: list[Trace] | None
    error: str | None
    skipped: list[Skip]
    total: int = Field(description="How many workloads were asked for.")


class TaskIds(BaseModel):
    task_ids: Names
    timeout: float = Field(0, allow_inf_nan=False)


class DefinitionInfo(BaseModel):
    name: str
    description: str | None


class WorkerInfo(BaseModel):
    device: str
    healthy: bool


class Health(BaseModel):
    status: Literal["ok", "unavailable"]
    workers: list[WorkerInfo]
    queue_size: int


class HTTPError(Exception):
    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status
