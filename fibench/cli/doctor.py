"""Whether this machine is fit to evaluate on, and how to mend what is not."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import pynvml

from fibench.build import toolchain
from fibench.build.cache import cache_root
from fibench.dataset.packing import single_file_solution
from fibench.errors import FibenchError
from fibench.evaluation.evaluator import evaluate
from fibench.profiling.session import find_tool
from fibench.sandbox.confinement import confinement_gap, landlock_version
from fibench.schema import Definition, Evaluation, Workload
from fibench.timing.nvml import query

_PROBE = "def run(x):\n    return x + x\n"


@dataclass(frozen=True)
class Finding:
    subject: str
    state: Literal["ok", "limited", "broken"]
    """`limited` rules out some solutions or times; `broken` keeps evaluations from running."""
    detail: str
    remedy: str | None = None


def examine() -> list[Finding]:
    driver = _driver()
    has_gpu = driver.state == "ok"
    return [driver, _cache(), _confinement(), *_tools(has_gpu), *_trial_run(has_gpu)]


def _driver() -> Finding:
    query(pynvml.nvmlInit)
    if not (count := query(pynvml.nvmlDeviceGetCount)):
        remedy = "install NVIDIA's driver; in a container, start it with --gpus all"
        return Finding("driver", "limited", "no GPU, so only the CPU is a device", remedy)
    handles = [query(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    names = [handle and query(pynvml.nvmlDeviceGetName, handle) for handle in handles]
    version = query(pynvml.nvmlSystemGetDriverVersion) or "unknown version"
    return Finding("driver", "ok", f"{version}: {', '.join(name or 'a GPU' for name in names)}")


def _cache() -> Finding:
    root, remedy = cache_root(), "set FIBENCH_CACHE to a writable folder with room"
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        return Finding("cache", "broken", f"cannot write to {root}: {error.strerror}", remedy)
    free = shutil.disk_usage(root).free / 2**30
    detail = f"{root}, with {free:.1f} GiB free"
    return (
        Finding("cache", "ok", detail) if free > 1 else Finding("cache", "limited", detail, remedy)
    )


def _confinement() -> Finding:
    if gap := confinement_gap():
        remedy = "use libseccomp and Linux 6.12 or later with landlock in its lsm= list"
        return Finding("confinement", "limited", gap, remedy)
    return Finding("confinement", "ok", f"Landlock version {landlock_version()}, and seccomp")


def _tools(has_gpu: bool) -> Iterator[Finding]:
    toolkit = "install the CUDA toolkit, or set CUDA_HOME"
    cxx, ninja = toolchain.cpp_compiler(), find_spec("ninja") or shutil.which("ninja")
    tools: dict[str, tuple[object, str, str]] = {
        "c++": (cxx, "C++, CUDA and Triton solutions", "install g++, or set CXX"),
        "nvcc": (toolchain.cuda_home(), "CUDA solutions", toolkit),
        "ninja": (ninja, "C++ and CUDA solutions", "pip install ninja"),
        "triton": (find_spec("triton"), "Triton solutions", "pip install triton"),
        "tvm-ffi": (find_spec("tvm_ffi"), "tvm-ffi solutions", "pip install apache-tvm-ffi"),
    }
    if has_gpu:
        tools["ncu"] = (find_tool("ncu"), "`fibench profile --ncu`", toolkit)
        tools["sanitizer"] = (find_tool("compute-sanitizer"), "`fibench sanitize`", toolkit)
    for name, (found, users, remedy) in tools.items():
        if found:
            yield Finding(name, "ok", str(getattr(found, "origin", found)))
        else:
            yield Finding(name, "limited", f"missing, so {users} cannot run", remedy)


def _trial_run(has_gpu: bool) -> Iterator[Finding]:
    """The surest check of torch, CUPTI and the worker is a real evaluation."""
    try:
        evaluation = _evaluate_probe()
    except (FibenchError, OSError) as error:
        yield Finding(
            "evaluation", "broken", str(error), "mend the faults above, or reinstall torch"
        )
        return
    hardware, libs = evaluation.environment.hardware, evaluation.environment.libs
    if has_gpu and "cuda" not in libs:
        remedy = "install a build of torch for this driver's CUDA, and check CUDA_VISIBLE_DEVICES"
        yield Finding("torch", "broken", f"{libs['torch']} cannot use the GPU", remedy)
    if not evaluation.performance:
        yield Finding("evaluation", "broken", str(evaluation.message), "reinstall torch")
        return
    yield Finding("evaluation", "ok", f"a trial passed on {hardware}, with torch {libs['torch']}")
    if evaluation.performance.kernel_gpu_ms_status == "ok":
        yield Finding("cupti", "ok", "cold times and profiles come from torch's CUPTI library")
    elif "cuda" in libs:
        detail = (
            "unavailable, so `fibench profile` cannot run, and cold times are a few µs too long"
        )
        remedy = "run under no other profiler"
        yield Finding("cupti", "limited", detail, remedy)


def _evaluate_probe() -> Evaluation:
    vector = {"shape": ["n"], "dtype": "float32"}
    definition = Definition.model_validate(
        {"name": "probe", "op_type": "probe", "axes": {"n": {"type": "var"}}, "reference": _PROBE}
        | {"inputs": {"x": vector}, "outputs": {"y": vector}}
    )
    solution = single_file_solution(_PROBE, {}, name="probe", definition="probe", author="fibench")
    workload = Workload(axes={"n": 1024}, inputs={}, uuid="probe")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "definitions").mkdir()
        results = evaluate(definition, [solution], [workload], dataset=folder, save=False)
    if not results or not results[0].evaluation:
        raise FibenchError(results.skipped[0].cause)
    return results[0].evaluation
