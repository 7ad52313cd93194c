"""One concrete case of a definition: its axis values, and where each input comes from."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from fibench.schema.record import LAYOUT_2025, Name, Record, RelativePath, SpeltNonFinite

SWEEP_SUFFIX = ".sweep.jsonl"
"""Ends the name of the file in which a sweep files its workloads."""
SWEEP_KEY = "sweep"
"""The extra key of a generated workload, which says what a sweep made it from."""


class RandomInput(Record):
    type: Literal["random", "random_ue8m0"]


class ScalarInput(Record):
    type: Literal["scalar"]
    value: Annotated[int | float | bool, SpeltNonFinite]


class BlobInput(Record):
    type: Literal["safetensors"]
    path: RelativePath
    tensor_key: Name


def _any_case(source: Any) -> Any:
    kind = source.get("type") if isinstance(source, dict) else None
    return (
        source | {"type": kind.lower()} if isinstance(kind, str) and not kind.islower() else source
    )


class Workload(Record):
    axes: dict[str, NonNegativeInt]
    inputs: dict[
        str,
        Annotated[
            RandomInput | ScalarInput | BlobInput,
            Field(discriminator="type"),
            BeforeValidator(_any_case),
        ],
    ]
    uuid: Name

    @model_validator(mode="before")
    @classmethod
    def _name_old_layout(cls, data: Any) -> Any:
        if isinstance(data, dict) and "axes" in data and "uuid" not in data:
            raise ValueError(f"there is no `uuid`: add one, unless {LAYOUT_2025}")
        return data

    def __repr__(self) -> str:
        return f"<Workload {self.uuid[:8]}{f': {self.label}' if self.axes else ''}>"

    @property
    def blob_paths(self) -> set[str]:
        return {source.path for source in self.inputs.values() if isinstance(source, BlobInput)}

    @property
    def label(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.axes.items()) or self.uuid[:8]


class CallCount(Record):
    """A line under calls/: how many of a program's calls a workload stands for."""

    format: Literal[1]
    definition: Name
    uuid: Name
    calls: Annotated[PositiveInt, Field(lt=1 << 63)]
    id: Name
    """Names a running total. Of the lines with one key, only the greatest counts."""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.definition, self.uuid, self.id
