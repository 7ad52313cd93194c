"""FlashInfer-Bench's verdicts on the same kernels, reached in this process on the CPU.

The CPU is used whatever the device, because on a GPU one index out of range would spoil the
process for all later kernels. Each kernel is "rejected", "passed" or "not run".
"""

import contextlib
import io
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from .operations import load

TRIALS = 3
TOLERANCE = 0.01


def outcome(passes):
    """`passes` has an entry for each workload, which is None if it could not be run."""
    return "rejected" if False in passes else "not run" if None in passes else "passed"


def random_input(shape, dtype):
    if dtype.is_floating_point:
        normal = torch.randn(shape)
        return (normal.clamp(-2, 2) if dtype.itemsize == 1 else normal).to(dtype)
    bounds = {torch.bool: (0, 2), torch.int8: (-128, 128)}.get(dtype, (-1024, 1024))
    return torch.randint(*bounds, shape).to(dtype)


def copies(inputs):
    return [value.clone() if isinstance(value, torch.Tensor) else value for value in inputs]


def returned(run, inputs):
    results = run(*copies(inputs))
    return () if results is None else results if isinstance(results, tuple) else (results,)


def matches(actual, expected):
    error = (actual.float() - expected.float()).abs()
    is_off = (error > TOLERANCE) & (error > TOLERANCE * (expected.float().abs() + 1e-8))
    return bool(actual.float().isfinite().all() and not is_off.any())


def by_default_rule(operation, kernels):
    """Its default rule, restated: three normal inputs, and `atol` and `rtol` of 0.01.

    Samplers and MoE have other rules there. It does not check inputs that are updated in place.
    """
    definition = operation.definition
    if definition.op_type in ("sampling", "moe") or not definition.outputs:
        return ["not run"] * len(kernels)
    reference = load(definition.reference)

    def trial(workload):
        axes, stored = definition.const_axes | workload, operation.stored_inputs(workload)
        inputs = [
            stored[name]
            if name in stored
            else random_input([axes[axis] for axis in spec.shape], getattr(torch, spec.dtype))
            for name, spec in definition.inputs.items()
        ]
        try:
            return inputs, returned(reference, inputs)
        except Exception:
            return None

    def passes(run, inputs, expected):
        try:
            return all(map(matches, returned(run, inputs), expected))
        except Exception:
            return False

    trials = [trial(workload) for workload in operation.workloads for _ in range(TRIALS)]
    runs = (load(kernel.source) for kernel in kernels)
    return [outcome([drawn and passes(run, *drawn) for drawn in trials]) for run in runs]


def by_package(operation, kernels, workloads, root):
    """Its own evaluators, with their default settings. Only their waits for a GPU are left out."""
    if operation.samples:
        # It draws 500,000 tokens for each verdict, which takes too long on a CPU.
        return ["not run"] * len(kernels)
    # It imports FlashInfer only for a timer, which is never called here.
    sys.modules.setdefault("flashinfer.testing", mock.Mock())
    from flashinfer_bench.bench.config import BenchmarkConfig
    from flashinfer_bench.bench.evaluators import resolve_evaluator
    from flashinfer_bench.data import Definition, Workload

    definition = Definition.model_validate_json(operation.definition.to_json())
    settings = BenchmarkConfig.default(profile_baseline=False).resolve_eval_config(definition)
    evaluator = resolve_evaluator(definition)

    def baseline(workload):
        theirs = Workload.model_validate_json(workload.to_json())
        try:
            return evaluator.build_baseline(definition, theirs, settings, "cpu", root)
        except Exception:
            return None

    def passes(run, expected):
        # Its runner hands each solution a copy of the inputs too.
        inputs = [copies(trial) for trial in expected.inputs]
        try:
            _, failure = evaluator.check_correctness(
                definition, run, inputs, expected.outputs, settings, None, "cpu"
            )
        except Exception:
            # It catches what a kernel raises, so this is its own fault, as with FP8 outputs.
            return None
        return failure is None

    def runnable(kernel):
        run = load(kernel.source)
        run.metadata = SimpleNamespace(destination_passing_style=False)
        return run

    with mock.patch("torch.cuda.synchronize"), contextlib.redirect_stderr(io.StringIO()):
        baselines = [baseline(workload) for workload in workloads]
        runs = map(runnable, kernels)
        return [outcome([b and passes(run, b) for b in baselines]) for run in runs]
