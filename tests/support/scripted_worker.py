"""A worker and a GPU that follow a script, so that the judge's GPU logic runs on a CPU.

The judge's own code is real: it draws inputs, runs the reference, and checks outputs and times.
"""

import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch

from fibench.evaluation import messages
from fibench.evaluation.judge.context import JobContext, SolutionContext
from fibench.evaluation.judge.expected import ExpectedCache, MemoryBudget
from fibench.evaluation.judge.reference import Reference
from fibench.evaluation.judge.roofline import RooflineModel
from fibench.evaluation.judge.solution import evaluate_solution
from fibench.evaluation.shared_buffers import SharedMemory, shared_file
from fibench.failures import Failure
from fibench.sandbox.channel import Done
from fibench.sandbox.process import Log
from fibench.schema import Conditions, Environment, Settings
from fibench.timing.timers import HostClocks
from tests.support.toys import DOUBLE, HONEST_DOUBLE, solve, workload

TIMES = {"kernel_gpu_ms": 0.012, "kernel_ms": 0.01, "latency_ms": 0.014, "e2e_ms": 0.05}


@dataclass
class Script:
    """How a solution for DOUBLE, and the GPU under it, behave."""

    times: dict = field(default_factory=dict)
    """Replaces some of TIMES."""
    real_ms: float = 0
    """How long each warm sample really takes."""
    slowdowns: list = field(default_factory=list)
    """How many times slower than usual each next checked call is."""
    factor: float = 2
    """What an eager call multiplies by."""
    replay: str = "right"
    """Or "stale", "wrong", or a reason for the capture to fail with."""
    capture_error: str | None = None
    throttles: list = field(default_factory=list)
    """The causes at each next observation."""
    is_contended: bool = False
    least_ms: float = 0.001
    requests: list = field(default_factory=list)
    workers: int = 0


class ScriptedWorker:
    cupti_status, is_usable, paused = "ok", True, nullcontext

    def __init__(self, script):
        script.workers += 1
        self._script, self._is_captured, self.log = script, False, Log()
        self.shared = SharedMemory(1 << 20, shared_file(), on_gpu=False)

    def allow(self, seconds):
        pass

    def ask(self, request, reply):
        script = self._script
        script.requests.append(request)
        match request:
            case messages.Prepare(axes=axes):
                self._buffers, self._is_captured = self.shared.buffers(DOUBLE, axes), False
            case messages.Call():
                self._call(is_replayed=False)
                return self._times("e2e_ms", 1)
            case messages.CallRepeatedly():
                return messages.Repeats(differ=False)
            case messages.Capture():
                if script.replay not in ("right", "stale", "wrong"):
                    raise Failure(script.replay, "the capture failed")
                self._is_captured = not script.capture_error
                return messages.Captured(error=script.capture_error)
            case messages.RepeatGraph():
                return messages.Repeated(calls=20)
            case messages.Sample(mode=mode, count=count):
                time.sleep(script.real_ms * count / 1e3)
                return self._times(mode, count)
            case messages.SampleChecked(mode=mode, calls_after=count):
                self._call(is_replayed=self._is_captured and mode.startswith("kernel"))
                return self._times(mode, 1 + count, script.slowdowns and script.slowdowns.pop(0))
        assert reply is Done
        return Done()

    def _call(self, *, is_replayed):
        live, replay = self._buffers.live["x"], self._script.replay if is_replayed else "right"
        before = live.clone()
        live.copy_(self._buffers.staged["x"])
        outputs = {"right": live, "stale": before, "wrong": -live}
        self._buffers.results["y"][0] = outputs[replay] * self._script.factor

    def _times(self, mode, count, slowdown=None):
        times = [(TIMES | self._script.times)[mode]] * count
        times[0] *= slowdown or 1
        return messages.Times(times=times, busy=times, clock="cupti", kernels=["double"])


class ScriptedGpu:
    def __init__(self, script):
        self._script = script

    def least_ms(self, flops, moved_bytes):
        return self._script.least_ms

    def is_contended(self):
        return self._script.is_contended

    def conditions(self, own_processes):
        causes = self._script.throttles.pop(0) if self._script.throttles else []
        others = int(self._script.is_contended)
        return Conditions(sm_clock_mhz=1980, throttled_by=causes, other_processes=others)


class ScriptedContext(SolutionContext):
    script = None

    def loaded_worker(self):
        self._worker = self._worker or ScriptedWorker(self.script)
        return self._worker


def judge(script, rows=(8,), definition=DOUBLE):
    """The outcome on each workload: an evaluation, or a skip."""
    cases, solution = [workload(DOUBLE, n) for n in rows], solve(DOUBLE, HONEST_DOUBLE)
    job = messages.Job(
        root=Path(),
        definition=definition,
        definition_hash="",
        solutions=[solution],
        workloads=cases,
        workload_hashes={case.uuid: "" for case in cases},
        settings=Settings(),
        seed=0,
    )
    reference, budget = Reference(job, torch.device("cpu"), HostClocks()), MemoryBudget(1 << 30)
    expected = {case.uuid: [ExpectedCache(reference, case, budget)] for case in cases}
    idle = {name: lambda *_, **__: None for name in ("retire", "reap", "settle", "advance")}
    pool, environment = SimpleNamespace(size=0, **idle), Environment(hardware="scripted")
    roofline, gpu = RooflineModel(None, environment), ScriptedGpu(script)
    context = ScriptedContext(
        JobContext(job, environment, gpu, pool, pool, roofline, expected, 0), solution, 0
    )
    context.script = script
    outcomes = evaluate_solution(context, is_last=True)
    return [getattr(outcome, "evaluation", outcome) for outcome in outcomes]
