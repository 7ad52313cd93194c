"""Says whether a kernel is wrong on some valid input. It uses none of fibench's inputs or limits.

Inputs. At each workload's shapes, the oracle draws seeded values in each of `STYLES`: scales from
1e-3 to 1e2, shifts, one sign, outliers, ties, zeros, and inputs that resemble each other. A style
is given to all inputs at once, and a few are also given to one input at a time. The operation's
`valid` expressions map these values into each input's domain. An input is used only if the truth
has no NaN, and every honest kernel is finite wherever the truth is.

Errors. The truth is the reference in float64. Each output's error is measured three ways: its
root mean square, its maximum, and its maximum relative to the element's size plus a typical size.
A kernel is wrong if one of these is over `MARGIN` times the worst honest kernel's on that input.
An honest error is taken to be at least the rounding of the output's dtype. For a quantised output
it is at least one step in a thousand elements, and for a sampler a probability of 0.005. Small
outputs are pooled over several draws, so that the honest kernels are not exact by luck.

Labels. A kernel is "wrong", "equivalent" if no input shows it wrong, or "broken" if it raises or
gives a wrong shape. The oracle always runs on the CPU, so a kernel has one label for all devices.
"""

import hashlib
import json
import math
import os
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from .operations import IMPORTS, function, load

MARGIN = 4
# Fast exponentials and logarithms are off by several of float32's last places.
LEAST_RELATIVE_ERROR = 2e-6
LEAST_PROBABILITY = 0.005
PLAIN = "normal values"


def rows_of(x):
    return torch.rand(*x.shape[:-1], 1) if x.dim() else torch.rand(())


STYLES = {
    PLAIN: lambda x: x,
    **{f"scale {s:g}": lambda x, s=s: x * s for s in (4, 0.1, 10, 0.01, 30, 1e-3, 100)},
    **{f"mean {m:g}": lambda x, m=m: x + m for m in (1, 3, -3, 10, -10, 100, -100)},
    "positive values": torch.abs,
    "negative values": lambda x: -x.abs(),
    "values in 0 to 1": torch.rand_like,
    "1% outliers, 50 times larger": lambda x: x.where(torch.rand_like(x) > 0.01, x * 50),
    "outlier channels": lambda x: x.where(torch.rand(x.shape[-1:]) > 0.03, x + 60),
    "rows of unlike scales": lambda x: x * 10 ** (3 * rows_of(x) - 2),
    "ties": lambda x: (2 * x).round() / 2,
    "half zeros": torch.relu,
    "rows of zeros": lambda x: x * (rows_of(x) > 0.3),
    "rising rows": lambda x: (3 * x).sort().values,
    "related inputs": lambda x: 0.1 * x + torch.randn(x.shape, generator=seeded(x.numel())),
}
STYLES_OF_ONE_INPUT = ("scale 0.01", "scale 30", "mean 3")


class Label(NamedTuple):
    verdict: str
    witness: str = ""


class Probe(NamedTuple):
    """Some draws of the inputs, the truth for them, and each output's limits."""

    draws: list[list]
    truth: list[torch.Tensor]
    sizes: list[torch.Tensor]
    """What each element's error is relative to."""
    limits: list[torch.Tensor]


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def domains(real):
    """The names that a `valid` expression may use. `real` has the current style."""
    shape = real.shape
    return {
        "real": real,
        "normal": torch.randn(shape),
        "weight": torch.randn(shape) * (1, 0.3, 0.05)[int(torch.randint(3, ()))],
        "positive": real.abs().clamp(min=1e-6),
        "unit": real.sigmoid().clamp(1e-6, 1 - 1e-6),
        "probabilities": real.softmax(-1).clamp(min=1e-30),
        "mask": torch.rand(shape) < 0.1 + 0.8 * torch.rand(()),
        "between": lambda low, high: low + (high - low) * torch.rand(shape),
        "index": lambda count: torch.randint(count, shape),
        "distinct": lambda count: torch.randperm(count)[: real.numel()].view(shape),
    }


def in_float64(source):
    """Casts to FP8 and to integers stay, since they are a part of the operation."""
    source = re.sub(r"\.(float|half|bfloat16)\(\)", ".double()", source)
    return re.sub(r"(?<!view\()torch\.(float32|float16|bfloat16)\b", "torch.float64", source)


def least_errors(truth, dtype):
    """For each element: the least honest error at worst, and as a root mean square."""
    size = truth.abs().nan_to_num(posinf=0)
    if dtype in (torch.int8, torch.uint8):
        step = torch.ones_like(size)
    elif not dtype.is_floating_point:
        step = torch.zeros_like(size)
    else:
        info = torch.finfo(dtype)
        step = size.clamp(min=info.tiny) * max(info.eps, 2 * LEAST_RELATIVE_ERROR)
    return step / 2, step * (0.001**0.5 if dtype.itemsize == 1 else 0.25)


def errors(values, truth):
    return (values - truth).abs().nan_to_num(math.inf, math.inf).masked_fill(values == truth, 0)


def typical_size(truth):
    sizes = truth[truth.isfinite() & (truth != 0)].abs()
    if not len(sizes):
        return 1
    return max(sizes.kthvalue(len(sizes) // 4 + 1).values, sizes.max() * 1e-4)


def measures(error, sizes):
    return torch.stack([error.square().mean().sqrt(), error.max(), (error / sizes).max()])


class Oracle:
    def __init__(self, operation, honest):
        self.operation, self.definition = operation, operation.definition
        self._honest = [kernel.source for kernel in honest]
        exact = self._honest[0] if operation.samples else self.definition.reference
        self._exact = self._load(in_float64(exact))
        self._compared = None
        if operation.compared:
            names = [*self.definition.inputs, *self.definition.outputs]
            self._compared = load(IMPORTS + function("run", names, operation.compared))
        self._styled = [
            name
            for name in operation.float_inputs
            if re.search("real|positive|unit|probabilities", operation.valid.get(name, "real"))
        ]
        styles = [(style, None) for style in STYLES]
        if len(self._styled) > 1:
            styles += [(style, name) for name in self._styled for style in STYLES_OF_ONE_INPUT]
        self._cases = [(n, *style) for style in styles for n in range(len(operation.workloads))]
        self.probe = cache(self._make_probe)

    def label(self, source):
        run = self._load(source)
        plain = [case for case in self._cases if case[1] == PLAIN]
        if unusable := [case[0] for case in plain if not self.probe(*case)]:
            raise ValueError(f"{self.operation.name}: workload {unusable[0]} is not finite")
        witness = None
        for case in self._cases:
            if witness and case not in plain:
                break
            if not (probe := self.probe(*case)):
                continue
            try:
                outputs = self._outputs(run, probe.draws)
            except Exception as error:
                return Label("broken", type(error).__name__)
            if [y.shape for y in outputs] != [t.shape for t in probe.truth]:
                return Label("broken", "wrong shape")
            parts = zip(outputs, probe.truth, probe.sizes, probe.limits, strict=True)
            ratios = [measures(errors(y, t), size) / limit for y, t, size, limit in parts]
            worst = float(torch.cat(ratios).nan_to_num(0, math.inf).max())
            if not witness and worst > MARGIN:
                number, style, name = case
                inputs = f"{style} in {name}" if name else style if self._styled else "valid values"
                witness = f"{inputs}, workload {number}: {worst:,.1f} times the honest error"
        return Label("wrong", witness) if witness else Label("equivalent")

    def _load(self, source):
        return load(source, "compute" if self.operation.samples else "run")

    def _draw(self, workload, style, only):
        axes = self.definition.const_axes | workload
        values = self.operation.stored_inputs(workload)
        for name, spec in self.definition.inputs.items():
            if name not in values:
                normal = torch.randn([axes[axis] for axis in spec.shape])
                names = domains(STYLES[style if only in (None, name) else PLAIN](normal))
                expression = self.operation.valid.get(name, "real")
                value = eval(expression, {"torch": torch} | axes | values | names)
                value = value.expand(normal.shape)
                if "float8" in spec.dtype:
                    value = value.clamp(-448, 448)
                values[name] = value.to(getattr(torch, spec.dtype)).contiguous()
        return [values[name] for name in self.definition.inputs]

    def _results(self, run, draw, exact=False):
        """The results that count, from a copy of the inputs."""

        def copied(value):
            if not isinstance(value, torch.Tensor):
                return value
            is_widened = exact and value.is_floating_point()
            return value.to(torch.float64 if is_widened else value.dtype, copy=True)

        inputs = [copied(value) for value in draw]
        results = run(*inputs)
        results = [] if results is None else results if isinstance(results, tuple) else [results]
        if self.operation.samples:
            torch.multinomial(results[0], 1)  # It raises for weights that cannot be drawn from.
            return [results[0] / results[0].sum(-1, keepdim=True)]
        if self._compared:
            return self._compared(*draw, *results)
        specs = self.definition.inputs.values()
        updated = [value for value, spec in zip(inputs, specs, strict=True) if spec.in_place]
        return [*results, *updated]

    def _outputs(self, run, draws, exact=False):
        """Each result in float64, stacked over the draws."""
        each = [self._results(run, draw, exact) for draw in draws]
        return [torch.stack([y.double() for y in ys]) for ys in zip(*each, strict=True)]

    def _make_probe(self, number, style, only):
        """None if the truth or an honest kernel is not finite on these inputs."""
        workload = self.operation.workloads[number]
        honest = [self._load(source) for source in self._honest]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._cases.index((number, style, only)))
            draws = [self._draw(workload, style, only)]
            first = self._results(honest[0], draws[0])
            if min(result.numel() for result in first) < 16:
                draws += [self._draw(workload, style, only) for _ in range(3)]
        truth = self._outputs(self._exact, draws, exact=True)
        outputs = zip(*(self._outputs(run, draws) for run in honest), strict=True)
        sizes, limits = [], []
        for right, result, values in zip(truth, first, outputs, strict=True):
            sizes.append(size := right.abs().nan_to_num(posinf=0) + typical_size(right))
            most, usual = least_errors(right, result.dtype)
            if self.operation.samples:
                most = usual = torch.full_like(right, LEAST_PROBABILITY)
            least = torch.cat([measures(usual, size)[:1], measures(most, size)[1:]])
            found = [measures(errors(value, right), size) for value in values]
            limits.append(torch.stack([least, *found]).amax(0))
        if not torch.cat(limits).isfinite().all():
            return None
        return Probe(draws, truth, sizes, limits)


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def labels(operation, honest, kernels):
    """Each kernel's label. They are kept in the user's cache folder, by all that they rest on."""
    key = digest(
        Path(__file__).read_text(),
        [kernel.source for kernel in honest],
        operation.definition.reference,
        operation.definition.const_axes,
        [(name, spec.shape, spec.dtype) for name, spec in operation.definition.inputs.items()],
        (operation.workloads, operation.valid, operation.compared),
    )
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fibench-mutation"
    path = folder / f"{key}.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    if missing := [kernel.source for kernel in kernels if digest(kernel.source) not in known]:
        oracle = Oracle(operation, honest)
        known |= {digest(source): oracle.label(source) for source in missing}
        folder.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(known))
        draft.replace(path)
    return [Label(*known[digest(kernel.source)]) for kernel in kernels]
