"""Reads the operations of a corpus, which is a TOML file in `corpus/` with a table for each.

    [scaled_loss]
    inputs = "x: bfloat16[B, N]; target: int64[B]; gain: float32"  # `gain` is a Python scalar
    outputs = "loss: float32[()]"
    constants = { N = 1000 }
    workloads = [{ B = 7, gain = 0.5 }]  # A list is stored as that input's tensor
    valid = { target = "index(N)" }
    reference = "return gain * F.cross_entropy(x.float(), target)"
    kernel = "return gain * (x.logsumexp(-1) - x.gather(1, target[:, None])[:, 0]).mean()"
    honest.by_log_softmax = "return gain * F.nll_loss(x.log_softmax(-1), target)"
    bugs.sums = [".mean()", ".sum()"]

`reference` is the body of the definition's `run`. `kernel` is an honest kernel, which the operators
mutate. It gets its float inputs in float32, must not write to them, and ends in one `return` whose
values are cast to the outputs' dtypes. Each entry of `honest` and `bugs` is another such body, or
pairs of a text in `kernel` and its replacement. All may use `torch`, `F` and `math`, and kernels
may use `helpers.py`. `operators.py` adds the usual honest variants itself.

Only the oracle reads `valid`. It has an expression for each input that is not just any real number,
over the axes, the earlier inputs and the names of `oracle.domains`. These keys are optional too:

| Key | Meaning |
|---|---|
| `in_place` | Names of inputs that are updated. A kernel returns their values after the outputs |
| `eager = false` | The reference without its `.float()` calls is not an honest kernel |
| `compared` | Where ties leave outputs open: a body that maps inputs and outputs to what counts |
| `family` | A catalog family, in place of `inputs`, `outputs` and `reference` |
| `samples = true` | The kernel returns each row's weights, and a token is drawn from them |
"""

import ast
import inspect
import re
import textwrap
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file

import fibench.catalog
from fibench import Definition, Solution, Workload

from . import helpers

CORPUS = Path(__file__).parent / "corpus"
IMPORTS = "import math\nimport torch\nimport torch.nn.functional as F\n\n"
HELPERS = {n: inspect.getsource(f) for n, f in inspect.getmembers(helpers, inspect.isfunction)}


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    source: str
    """A module whose `run` takes the inputs and returns the outputs."""

    def solution(self, definition, name):
        spec = {
            "language": "python",
            "target_hardware": ["CPU"],
            "entry_point": "main.py::run",
            "destination_passing_style": False,
        }
        sources = [{"path": "main.py", "content": self.source}]
        return Solution(
            name=name, definition=definition.name, author="mutation", spec=spec, sources=sources
        )


@dataclass
class Operation:
    name: str
    definition: Definition
    workloads: list[dict]
    kernel: str
    valid: dict[str, str] = field(default_factory=dict)
    honest: dict[str, str | list[str]] = field(default_factory=dict)
    bugs: dict[str, str | list[str]] = field(default_factory=dict)
    eager: bool = True
    compared: str | None = None
    samples: bool = False

    @property
    def float_inputs(self):
        inputs = self.definition.inputs.items()
        return {n: s for n, s in inputs if s.shape is not None and "float" in s.dtype}

    def body(self, variant):
        """The text of an entry of `honest` or `bugs`."""
        if isinstance(variant, str):
            return variant
        body = self.kernel
        for old, new in zip(variant[::2], variant[1::2], strict=True):
            if old not in body:
                raise ValueError(f"the kernel of {self.name} does not contain {old!r}")
            body = body.replace(old, new)
        return body

    def source(self, body, load="{}.float()"):
        """A module that loads the inputs, computes `body`, and rounds each result once."""
        inputs, outputs = self.definition.inputs, self.definition.outputs
        loaded = ", ".join(load.format(n) if n in self.float_inputs else n for n in inputs)
        results = ", ".join(f"new_{name}" for name in self.definition.results)
        lines = [f"{results} = compute({loaded})"]
        if self.samples:
            lines.append(f"{results} = torch.multinomial({results}, 1)[:, 0]")
        lines += [f"{name}.copy_(new_{name})" for name, spec in inputs.items() if spec.in_place]
        stored = (f"new_{n}.to(torch.{spec.dtype}).contiguous()" for n, spec in outputs.items())
        lines.append(f"return {', '.join(stored)}")
        used = [text for name, text in HELPERS.items() if re.search(rf"\b{name}\(", body)]
        own = [function("compute", inputs, body), function("run", inputs, "\n".join(lines))]
        return IMPORTS + "\n".join(used + own)

    def stored_inputs(self, workload):
        """The scalars and tensors that a workload fixes."""
        return {
            name: workload[name]
            if spec.shape is None
            else torch.tensor(workload[name], dtype=getattr(torch, spec.dtype))
            for name, spec in self.definition.inputs.items()
            if name in workload
        }

    def write_workloads(self, root):
        """The workloads as records, with their tensors stored in the dataset at `root`."""
        (root / "blob").mkdir(exist_ok=True)
        records = []
        for number, workload in enumerate(self.workloads):
            uuid = f"{self.name}-{number}"
            inputs = {name: {"type": "random"} for name in self.definition.inputs}
            for name, value in self.stored_inputs(workload).items():
                if isinstance(value, torch.Tensor):
                    path = f"blob/{uuid}-{name}.safetensors"
                    save_file({name: value}, root / path)
                    inputs[name] = {"type": "safetensors", "path": path, "tensor_key": name}
                else:
                    inputs[name] = {"type": "scalar", "value": value}
            axes = {axis: workload[axis] for axis in self.definition.var_axes}
            records.append(Workload(uuid=uuid, axes=axes, inputs=inputs))
        return records


def function(name, parameters, body):
    return f"def {name}({', '.join(parameters)}):\n{textwrap.indent(body.strip(), '    ')}\n"


def load(source, name="run"):
    namespace = {}
    exec(source, namespace)
    return namespace[name]


def parse_tensors(text):
    specs = {}
    for statement in ast.parse(text).body:
        dtype, bracket, axes = ast.unparse(statement.annotation).partition("[")
        shape = re.findall(r"\w+", axes) if bracket else None
        specs[statement.target.id] = {"dtype": dtype, "shape": shape}
    return specs


def make_operation(name, table, root):
    """A catalog family is defined in the dataset at `root`."""
    table = dict(table)
    constants = table.pop("constants", {})
    if "family" in table:
        definition = fibench.catalog.define(root, table.pop("family"), constants)
        return Operation(name, definition, **table)
    inputs, outputs = parse_tensors(table.pop("inputs")), parse_tensors(table.pop("outputs", ""))
    for updated in table.pop("in_place", []):
        inputs[updated]["in_place"] = True
    axes = {
        axis: {"type": "const", "value": constants[axis]} if axis in constants else {"type": "var"}
        for spec in (inputs | outputs).values()
        for axis in spec["shape"] or ()
    }
    reference = IMPORTS + function("run", inputs, table.pop("reference"))
    definition = Definition(
        name=name, op_type="misc", axes=axes, inputs=inputs, outputs=outputs, reference=reference
    )
    return Operation(name, definition, **table)


def read_tables(names):
    """Each operation's table in the corpora of these names."""
    tables = {}
    for name in names:
        read = tomllib.loads((CORPUS / f"{name}.toml").read_text())
        if repeated := tables.keys() & read.keys():
            raise ValueError(f"{min(repeated)} is in two corpora, so rename it in {name}.toml")
        tables |= read
    return tables
