"""Draws a workload's inputs. The same seed and trial always give the same values."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fibench.dataset.workload_check import open_blob
from fibench.inputs.domains import integers_in, into_domain, takes_indices
from fibench.inputs.styles import STYLES, Style
from fibench.inputs.tensors import FP4, copyable, pack_fp4, torch_dtype
from fibench.schema import DTYPES, BlobInput, Definition, Domain, ScalarInput, TensorSpec, Workload
from fibench.schema.definition import shape_of
from fibench.schema.record import digest

Values = dict[str, Any]
Generate = Callable[[dict[str, int], Values, set[str], torch.Generator], Values]

_INTEGER_RANGES = {torch.bool: (0, 2), torch.int8: (-128, 128), torch.uint8: (0, 256)}
_CHUNK = 1 << 26


class Trial(NamedTuple):
    """One set of input values."""

    name: str
    scale: float = 1
    base: "Trial | None" = None
    """If given, only the data inputs are new, and `setup()` is not called again."""
    as_stored: bool = False
    """Data from blobs is used unchanged."""
    style: str | None = None
    """The key in `STYLES` of its random floats, if they are not plainly normal."""
    only: str | None = None
    """If given, just this input has that style."""

    @property
    def size(self) -> float:
        """Roughly how much larger its values are than usual, for limits that are not measured."""
        return 4 if self.style else self.scale


class Inputs:
    """Draws one workload's inputs. `given` has the scalars and the tensors that it stores."""

    def __init__(
        self,
        definition: Definition,
        workload: Workload,
        root: Path,
        seed: int,
        device: torch.device,
        generate: Generate | None = None,
    ) -> None:
        self._definition, self._workload, self._seed = definition, workload, seed
        self._device, self._generate = device, generate
        self._axes, self._roles = definition.axis_values(workload), definition.roles(workload)
        self._generator = torch.Generator(device)
        self._kept: dict[Trial, Values] = {}
        self.given: Values = {}
        self.domains = {n: spec.domain for n, spec in definition.inputs.items() if spec.domain}
        """The declared ones, to which the judge adds those that it finds."""
        self._reseed("scalars")
        for name, spec in definition.inputs.items():
            source, dtype = workload.inputs.get(name), torch_dtype(spec.dtype)
            if isinstance(source, BlobInput):
                stored = open_blob(root / source.path, "pt").get_tensor(source.tensor_key)
                value = stored.view(dtype)
                self.given[name] = value.item() if spec.shape is None else value.to(device)
            elif isinstance(source, ScalarInput):
                self.given[name] = source.value
                if spec.shape is not None:
                    self.given[name] = torch.tensor(source.value).to(device, dtype)
            elif spec.shape is None:
                self.given[name] = self._random(name, spec).item() if source else None
        self.scalars = {n: v for n, v in self.given.items() if not isinstance(v, torch.Tensor)}

    @property
    def can_change(self) -> bool:
        data = (name for name, role in self._roles.items() if role == "data")
        return any(name not in self.given or self._can_vary(name) for name in data)

    def draw(self, trial: Trial) -> Values:
        """The values in argument order. Some are shared between trials, so none may be changed."""
        if trial.base and trial.base not in self._kept:
            self.draw(trial.base)
        kept = self._kept[trial.base] if trial.base else {}
        if not trial.base:
            self._kept = {}
        self._reseed(trial.name)
        values, fresh = {}, set()
        for name, spec in self._definition.inputs.items():
            is_data = self._roles[name] == "data"
            if name in kept:
                values[name] = kept[name]
            elif name not in self.given:
                scale = trial.scale if is_data else 1
                values[name] = self._random(name, spec, scale, self._style_of(name, trial))
                fresh.add(name)
            elif is_data and not trial.as_stored and self._can_vary(name):
                values[name] = self._varied(self.given[name])
                fresh.add(name)
            else:
                values[name] = self.given[name]
        if self._generate:
            valid = self._generate(dict(self._axes), dict(values), set(fresh), self._generator)
            values |= {name: _like(valid[name], values[name], name) for name in fresh & set(valid)}
        if not trial.base:
            self._kept[trial] = {n: v for n, v in values.items() if self._roles[n] != "data"}
        return values

    def _style_of(self, name: str, trial: Trial) -> Style | None:
        if not trial.style or trial.only not in (None, name):
            return None
        style, specs = STYLES[trial.style], self._definition.inputs.items()
        floats = [n for n, spec in specs if DTYPES[spec.dtype].is_float and n not in self.given]
        data = [n for n in floats if self._roles[n] == "data"]
        styled = floats if style.with_weights or trial.only or not data else data
        if name not in styled:
            return None
        if style.opposes and styled.index(name) >= len(styled) // 2:
            return style._replace(apply=lambda x, generator: -style.apply(x, generator))
        return style

    def size_of(self, name: str) -> int:
        return math.prod(shape_of(self._definition.inputs[name], self._axes))

    def _likely_indices(self) -> Domain | None:
        """Valid for any axis of a float input. It serves where no reference is run to find out."""
        specs = [spec for spec in self._definition.inputs.values() if DTYPES[spec.dtype].is_float]
        sizes = [size for spec in specs for size in shape_of(spec, self._axes) if size > 1]
        return Domain(min=0, max=min(sizes) - 1) if sizes and not self._generate else None

    def _reseed(self, purpose: str) -> None:
        hashed = digest([self._seed, self._workload.uuid, purpose])
        self._generator.manual_seed(int(hashed[:15], 16))

    def _random(
        self, name: str, spec: TensorSpec, scale: float = 1, style: Style | None = None
    ) -> torch.Tensor:
        shape, dtype = shape_of(spec, self._axes), torch_dtype(spec.dtype)
        generator, device = self._generator, self._device
        if dtype == FP4:
            pairs = torch.randn((*shape, 2), generator=generator, device=device)
            return pack_fp4(pairs.clamp(-2, 2))
        tensor = torch.empty(shape, dtype=dtype, device=device)
        source = self._workload.inputs.get(name)
        if source and source.type == "random_ue8m0":
            return tensor.uniform_(0.001, 1, generator=generator).log2_().ceil_().exp2_()
        domain = self.domains.get(name)
        if dtype.is_floating_point and (style or domain):
            normal = torch.randn(shape, generator=generator, device=device).mul_(scale)
            normal = style.apply(normal, generator) if style else normal
            # Its square must fit in float16, and the value itself in FP8.
            if dtype == torch.float16 or dtype.itemsize == 1:
                normal = normal.clamp(-200, 200) if style else normal
            if domain:
                normal = into_domain(normal, domain, dtype, is_stress=bool(style))
            return tensor.copy_(normal)
        if takes_indices(spec) and not domain:
            domain = self._likely_indices()
        if domain:
            return integers_in(domain, tensor, self._axes, generator)
        if not dtype.is_floating_point:
            return tensor.random_(*_INTEGER_RANGES.get(dtype, (-1024, 1024)), generator=generator)
        if dtype.itemsize > 1 and (device.type == "cuda" or dtype.itemsize > 2):
            return tensor.normal_(0, scale, generator=generator)
        # FP8 has no generator, and a CPU's 16-bit one is coarse; chunks bound the extra memory.
        for part in tensor.view(-1).split(_CHUNK):
            normal = torch.randn(part.shape, generator=generator, device=device)
            part.copy_(normal.clamp_(-2, 2) if dtype.itemsize == 1 else normal.mul_(scale))
        return tensor

    def _can_vary(self, name: str) -> bool:
        stored = self.given[name]
        if not isinstance(stored, torch.Tensor):
            return False
        # Shuffling could break a constraint, such as that offsets end at the total.
        is_free = not any(name in constraint for constraint in self._definition.constraints)
        return _can_jitter(stored) or (is_free and stored.dim() > 0 and len(stored) > 1)

    def _varied(self, stored: torch.Tensor) -> torch.Tensor:
        """Scales each float by 0.75 to 1, and shuffles the rows of any other tensor."""
        if not _can_jitter(stored):
            order = torch.randperm(len(stored), generator=self._generator, device=self._device)
            return copyable(stored)[order].view(stored.dtype)
        wide = torch.float64 if stored.dtype == torch.float64 else torch.float32
        factors = torch.empty_like(stored, dtype=wide).uniform_(0.75, 1, generator=self._generator)
        return factors.mul_(stored.to(wide)).to(stored.dtype)


def _can_jitter(value: torch.Tensor) -> bool:
    return value.is_floating_point() and value.dtype != FP4


def _like(value: torch.Tensor, default: torch.Tensor, name: str) -> torch.Tensor:
    if value.shape != default.shape:
        raise ValueError(f"generate() gave {name} the shape {value.shape}, not {default.shape}")
    return value.to(default).contiguous()
