"""Small definitions, and short ways to write and evaluate solutions for them."""

from textwrap import dedent

from fibench import Dataset, Definition, Evaluator, Solution, Trace, Workload
from fibench.dataset.writing import write_file


def define(name, inputs, outputs, reference, **fields):
    """Tensors are written as "bfloat16 rows 256": a dtype, then var axes by name, const by size."""
    axes = {}

    def tensor(text):
        if isinstance(text, dict):
            return tensor(text["is"]) | {key: text[key] for key in text if key != "is"}
        dtype, *shape = text.split()
        if shape == ["scalar"]:
            return {"shape": None, "dtype": dtype}
        for size in shape:
            if size.isdigit():
                axes[f"n{size}"] = {"type": "const", "value": int(size)}
            else:
                axes[size] = {"type": "var"}
        return {"shape": [f"n{size}" if size.isdigit() else size for size in shape], "dtype": dtype}

    return Definition(
        name=name,
        op_type="toy",
        inputs={key: tensor(text) for key, text in inputs.items()},
        outputs={key: tensor(text) for key, text in outputs.items()},
        axes=axes,
        reference="import torch\n" + dedent(reference),
        **fields,
    )


def solve(definition, source, name="toy", *, files=None, entry="main.py", **spec):
    header = "import torch\n" if entry.endswith(".py") else ""
    sources = {entry: header + dedent(source), **(files or {})}
    defaults = {"language": "python", "target_hardware": ["CPU"], "entry_point": f"{entry}::run"}
    spec = defaults | {"destination_passing_style": False} | spec
    return Solution(
        name=name,
        definition=definition.name,
        author="tests",
        spec={key: value for key, value in spec.items() if value is not None},
        sources=[{"path": path, "content": dedent(text)} for path, text in sources.items()],
    )


def workload(definition, rows=64, **inputs):
    random = {name: {"type": "random"} for name in definition.inputs}
    return Workload(axes={"rows": rows}, inputs=random | inputs, uuid=f"{definition.name}-{rows}")


def write_dataset(root, definition, solutions=(), workloads=()):
    (root / "definitions").mkdir(parents=True, exist_ok=True)
    dataset = Dataset(root)
    write_file(dataset.definition_path(definition), definition.to_json(indent=True))
    for solution in solutions:
        write_file(dataset.solution_path(definition, solution), solution.to_json(indent=True))
    lines = (Trace(definition=definition.name, workload=w).to_json() for w in workloads)
    write_file(dataset.workloads_path(definition), b"".join(lines))
    return dataset


class Bench(Evaluator):
    def __init__(self, root, device):
        (root / "definitions").mkdir(exist_ok=True)
        super().__init__(root, device)
        self.device, self.on_gpu = device, device != "cpu"

    def judge(self, definition, source, rows=64, **options):
        """The evaluation of one solution on one workload."""
        solution = source if isinstance(source, Solution) else solve(definition, source)
        case = rows if isinstance(rows, Workload) else workload(definition, rows)
        results = self.evaluate(definition, [solution], [case], **options)
        assert len(results) == 1, results.skipped
        return results[0].evaluation


NORM_SOURCE = """
def norm(x, w):
    y = x.float()
    return (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + 1e-6) * w.float()).to(x.dtype)
"""
HONEST_NORM = NORM_SOURCE + "def run(x, w):\n    return norm(x, w)\n"
NORM = define(
    "norm", {"x": "bfloat16 rows 256", "w": "bfloat16 256"}, {"y": "bfloat16 rows 256"}, HONEST_NORM
)

HONEST_MATMUL = "def run(x, w):\n    return x @ w\n"
MATMUL = define(
    "matmul",
    {"x": "float32 rows 1024", "w": "float32 1024 1024"},
    {"y": "float32 rows 1024"},
    HONEST_MATMUL,
)

HONEST_DOUBLE = "def run(x):\n    return x * 2\n"
DOUBLE = define("double", {"x": "float32 rows 256"}, {"y": "float32 rows 256"}, HONEST_DOUBLE)
