"""An implementation of a definition, with its sources embedded."""

import re
from functools import cached_property
from pathlib import PurePosixPath
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from fibench.errors import did_you_mean
from fibench.schema.record import LAYOUT_2025, AnyCase, HandWritten, Name, RelativePath, digest

Language = Literal["python", "triton", "tilelang", "cpp", "cuda"]
BASELINE_AUTHOR = "baseline"


class Source(HandWritten):
    path: RelativePath
    content: str


class Spec(HandWritten):
    foreign_keys: ClassVar = {
        "build_commands": f"{LAYOUT_2025}; flags now go in `compile_flags`",
        "build_steps": f"{LAYOUT_2025}; flags now go in `compile_flags`",
        "languages": "this is SOL-ExecBench's dialect; fibench takes one `language`",
    }

    language: Annotated[Language, AnyCase]
    target_hardware: list[str] = Field(min_length=1)
    entry_point: str
    dependencies: list[str] = Field(default_factory=list)
    destination_passing_style: bool = True
    binding: Annotated[Literal["tvm-ffi", "torch"] | None, AnyCase] = None
    compile_flags: list[str] = Field(default_factory=list)
    """For nvcc in a `cuda` solution, and for the C++ compiler in a `cpp` one."""

    @field_validator("entry_point")
    @classmethod
    def _names_file_and_symbol(cls, entry_point: str) -> str:
        parts = entry_point.split("::")
        if len(parts) != 2 or not all(parts):
            raise ValueError(f"{entry_point!r} must look like 'main.py::run'")
        return entry_point

    @property
    def entry_path(self) -> PurePosixPath:
        return PurePosixPath(self.entry_point.split("::")[0])

    @property
    def entry_symbol(self) -> str:
        return self.entry_point.split("::")[1]

    @property
    def is_compiled(self) -> bool:
        return self.language in ("cpp", "cuda")


class Solution(HandWritten):
    name: Name
    definition: Name
    author: Name
    description: str | None = None
    spec: Spec
    sources: list[Source] = Field(min_length=1, max_length=1000)

    @model_validator(mode="after")
    def _paths_agree(self) -> Self:
        paths = [PurePosixPath(source.path) for source in self.sources]
        folders = {folder for path in paths for folder in path.parents}
        for path in paths:
            if paths.count(path) > 1 or path in folders:
                raise ValueError(f"the source path {str(path)!r} is used twice")
        if self.spec.entry_path not in paths:
            entry = str(self.spec.entry_path)
            hint = did_you_mean(entry, map(str, paths))
            raise ValueError(f"the entry point's file {entry!r} is not among the sources{hint}")
        return self

    def __repr__(self) -> str:
        return f"<Solution {self.name} by {self.author}: {self.definition} in {self.spec.language}>"

    @property
    def entry_source(self) -> Source:
        return next(s for s in self.sources if PurePosixPath(s.path) == self.spec.entry_path)

    def imports(self, package: str) -> bool:
        """A hint for what to load ahead of time. It never decides a verdict."""
        return any(imports(source.content, package) for source in self.sources)

    @cached_property
    def hash(self) -> str:
        """A hash of what is built and how it is called, without the name or the author."""
        spec = self.spec
        stated = "destination_passing_style" in spec.model_fields_set
        return digest(
            [
                self.definition,
                [spec.language, spec.entry_point, spec.binding, spec.dependencies],
                [spec.compile_flags, spec.destination_passing_style if stated else None],
                sorted((source.path, source.content) for source in self.sources),
            ]
        )


def imports(code: str, package: str) -> bool:
    # Staying within a line keeps a file of blank lines from taking quadratic time.
    pattern = rf"^[ \t]*(from|import)[ \t]+([\w.]+[ \t]*,[ \t]*)*{package}\b"
    return bool(re.search(pattern, code, re.MULTILINE))
