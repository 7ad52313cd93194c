"""What `apply` adds to a call, in fibench and in FlashInfer-Bench, on one dataset in one process.

    python benchmarks/dispatch.py [--device cuda]

FlashInfer-Bench is measured if it can be imported. The solutions do next to nothing, and the time
of calling them directly is taken off. Each figure is the best of many interleaved rounds.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path
from statistics import median

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import fibench
from fibench import Workload
from fibench.catalog.families import resolve
from fibench.catalog.records import make_definition
from fibench.inputs.tensors import torch_dtype
from fibench.schema.definition import shape_of
from tests.support.toys import define, solve
from tests.support.verdicts import won_by

ROUNDS, CALLS = 60, 200
CASES = {
    "rmsnorm": {"batch_size": 16},
    "gqa_paged_decode": {"batch_size": 1, "num_pages": 9, "len_indptr": 2, "num_kv_indices": 8},
}
SCALE = 0.125
SCALED = define(
    "scaled",
    {"x": "float32 rows 8", "w": "float32 8"},
    {"y": "float32 rows 8"},
    "def run(x, w):\n    return x * w\n",
)


def prepare(root, family, device):
    """A definition's name, a solution that only allocates, and its arguments."""
    axes = CASES[family]
    definition = make_definition(*resolve(family, {}))
    scalars = {n: {"type": "scalar", "value": SCALE} for n in {"sm_scale"} & {*definition.inputs}}
    case = Workload(axes=axes, inputs=scalars, uuid=family)
    sizes = definition.axis_values(case)
    arguments = [
        SCALE
        if spec.shape is None
        else torch.zeros(shape_of(spec, sizes), dtype=torch_dtype(spec.dtype), device=device)
        for spec in definition.inputs.values()
    ]
    names = list(definition.inputs)
    outputs = ", ".join(f"{names[0]}.clone()" for _ in definition.outputs)
    # The first results are new tensors, as a real kernel's are. Later calls allocate nothing.
    source = f"""
    spare, warm_ups = None, 20
    def run({", ".join(names)}):
        global spare, warm_ups
        if not warm_ups:
            return spare
        warm_ups -= 1
        spare = {outputs}
        return {outputs}
    """
    won_by(root, definition, solve(definition, source, family), [case], device)
    scope = {}
    exec(solve(definition, source).entry_source.content, scope)
    return definition.name, scope["run"], arguments


def never(*arguments):
    raise AssertionError("no solution was applied")


def added_us(subjects):
    """Each subject is a function, the same without dispatch, and their arguments."""
    best = {}
    for _ in range(ROUNDS):
        for label, (*functions, arguments) in subjects.items():
            for index, function in enumerate(functions):
                scope = {"function": function, "arguments": arguments}
                seconds = timeit.timeit("function(*arguments)", globals=scope, number=CALLS)
                best[label, index] = min(seconds, best.get((label, index), seconds))
    return {label: (best[label, 0] - best[label, 1]) / CALLS * 1e6 for label in subjects}


def main(root, device):
    os.environ["FIBENCH_CACHE"] = os.environ["FIB_CACHE_PATH"] = str(root / "cache")
    cases = {family: prepare(root, family, device) for family in CASES}
    # First, since FlashInfer-Bench patches torch for good.
    others = list(other_paths(root / "others", device))
    tools, subjects = {"fibench": fibench}, {}
    if importlib.util.find_spec("flashinfer_bench"):
        tools["FlashInfer-Bench"] = importlib.import_module("flashinfer_bench")
    for tool, module in tools.items():
        module.enable_apply(str(root))
        for family, (name, direct, arguments) in cases.items():
            subjects[family, tool] = (module.apply(name)(never), direct, arguments)
    added = added_us(subjects)
    print(f"| Call, on {device} | {' | '.join(tools)} | Ratio |")
    for family, (_, _, arguments) in cases.items():
        figures = [added[family, tool] for tool in tools]
        cells = [*(f"{us:.2f} µs" for us in figures), f"{figures[-1] / figures[0]:.1f}x"]
        print(f"| {family}, {len(arguments)} arguments | {' | '.join(cells)} |")
    for label, us in others:
        print(f"| {label} | {us:.2f} µs |")


def other_paths(root, device):
    """What fibench adds where no solution is simply called."""
    name, direct, arguments = prepare(root, "rmsnorm", device)
    decorated, linear = fibench.apply(name)(direct), torch.nn.functional.linear
    yield from added_us({"Decorated, with nothing enabled": (decorated, direct, arguments)}).items()
    with fibench.enable_tracing(root):
        yield from added_us({"Traced": (decorated, direct, arguments)}).items()
    tiny = [torch.zeros(1, 8, device=device) for _ in range(2)]
    with fibench.enable_apply(root):
        label = "`linear`, adapted and left to torch"
        yield from added_us({label: (torch.nn.functional.linear, linear, tiny)}).items()
    pair, plain = (tiny[0], tiny[0][0].clone()), lambda x, w: x.clone()
    stateless = "def run(x, w): return x.clone()"
    with_setup = "def setup(x, w): return {}\n" + stateless
    cases = {
        "A solution on a library other than torch or Triton": ("import numpy\n" + stateless, False),
        "A solution with `setup()`": (with_setup, False),
        "The same, with `trust_versions`": (with_setup, True),
    }
    for number, (label, (source, trust)) in enumerate(cases.items()):
        dataset = won_by(root / str(number), SCALED, source, [1, 2, 999], device)
        with fibench.enable_apply(dataset, fibench.ApplyConfig(trust_versions=trust)):
            yield from added_us({label: (fibench.apply(SCALED.name)(never), plain, pair)}).items()
    with fibench.enable_apply(won_by(root / "plain", SCALED, stateless, [1, 2, 999], device)):
        applied, seconds = fibench.apply(SCALED.name)(never), []
        taller = (torch.zeros(2, 8, device=device), pair[1])
        turns = [lambda f=function: (f(*pair), f(*taller)) for function in (applied, plain)]
        yield "Two shapes in turn, each", added_us({"": (*turns, ())})[""] / 2
        for rows in range(3, 200):
            call = partial(applied, torch.zeros(rows, 8, device=device), pair[1])
            seconds.append(timeit.timeit(call, number=1))
    yield "The first call of a shape, in all (median)", median(seconds) * 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().device)
