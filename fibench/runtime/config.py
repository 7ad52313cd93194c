"""What a user can change about tracing and applying. The names are FlashInfer-Bench's."""

from collections.abc import Mapping
from typing import Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator


class ApplyConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    on_miss_policy: Literal["nearest", "fallback_only", "use_def_best"] = "nearest"
    time: Literal["kernel_gpu_ms", "kernel_ms", "latency_ms", "e2e_ms"] | None = None
    baseline: str | None = None
    """The solution, or the author, whose times stand for the original function's."""
    margin: float = Field(default=0.03, ge=0)
    """A solution that is ahead of the original function by no more than this has tied."""
    trust_versions: bool = False
    """A tensor whose version counter has not moved is taken to be unchanged, unread."""
    allow_loose: bool = False
    """A pass under a looser tolerance than the definition's counts too."""
    max_atol: float | None = Field(default=None, gt=0)
    max_rtol: float | None = Field(default=None, gt=0)
    aot_ratio: float = Field(default=0, ge=0, le=1)


class TracingConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    input_dump_policy: (
        Literal["dump_structure", "dump_none", "dump_int", "dump_all"] | list[str]
    ) = "dump_structure"
    input_dump_policy_kwargs: dict[str, object] = Field(default_factory=dict, max_length=0)
    filter_policy: Literal[
        "keep_first_k_by_axes", "attention", "keep_all", "keep_first", "keep_first_k", "keep_none"
    ] = "keep_first_k_by_axes"
    filter_policy_kwargs: dict[Literal["k"], PositiveInt] = Field(default_factory=dict)
    max_workloads: PositiveInt = 64
    max_bytes: PositiveInt = 256 << 20
    """Both budgets are for each definition, in each process."""
    create_definitions: bool = True

    @model_validator(mode="after")
    def _has_k(self) -> Self:
        if self.filter_policy == "keep_first_k" and not self.filter_policy_kwargs:
            raise ValueError('keep_first_k needs filter_policy_kwargs={"k": ...}')
        return self


Config = TypeVar("Config", ApplyConfig, TracingConfig)


class Registry(BaseModel, Generic[Config]):
    """A configuration for each definition. Without a default, the others are left alone."""

    model_config = ConfigDict(extra="forbid")

    default: Config | None = None
    per_definition: dict[str, Config] = Field(default_factory=dict)

    def get(self, def_name: str) -> Config | None:
        return self.per_definition.get(def_name, self.default)

    def register(self, def_name: str, config: Config, *, override: bool = False) -> Self:
        return self.register_many({def_name: config}, override=override)

    def register_many(self, configs: Mapping[str, Config], *, override: bool = False) -> Self:
        if not override and (taken := self.per_definition.keys() & configs.keys()):
            raise ValueError(f"{min(taken)!r} is registered already; pass override=True")
        self.per_definition.update(configs)
        return self

    @classmethod
    def of(cls, given: "Config | Mapping[str, Config] | Registry[Config] | None") -> Self:
        if given is None:
            return cls.model_validate({"default": {}})
        if isinstance(given, Registry):
            return cls(default=given.default, per_definition=given.per_definition)
        return cls(per_definition=dict(given)) if isinstance(given, Mapping) else cls(default=given)


class ApplyConfigRegistry(Registry[ApplyConfig]):
    pass


class TracingConfigRegistry(Registry[TracingConfig]):
    pass
