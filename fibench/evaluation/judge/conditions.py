"""Whether anything disturbed the GPU while one solution was being timed."""

import math
import time

from fibench.evaluation.judge.workers import WorkerPool
from fibench.schema import Conditions
from fibench.timing.device import Gpu

# Clocks change more slowly than this, and NVML waits while any process makes a context.
_OBSERVATION_S = 0.25
_COOLING_S = 0.5


class GpuMonitor:
    """On a CPU, it observes nothing."""

    def __init__(self, gpu: Gpu | None, pool: WorkerPool) -> None:
        self.gpu, self._pool = gpu, pool
        self.conditions: Conditions | None = None
        self.has_cooled, self._observed_at = False, -math.inf

    def observe(self) -> None:
        """To be called while the GPU is hot from timing."""
        if self.gpu and (now := time.monotonic()) > self._observed_at + _OBSERVATION_S:
            self.conditions = self.gpu.conditions(own_processes=2 + self._pool.size)
            self._observed_at = now

    @property
    def throttles(self) -> list[str]:
        """Empty if there is only the power cap, which is the steady state of a busy GPU."""
        causes = (self.conditions and self.conditions.throttled_by) or []
        return causes if set(causes) - {"power_cap"} else []

    def cool_down(self) -> None:
        self.has_cooled, self._observed_at = True, -math.inf
        time.sleep(0 if "idle" in self.throttles else _COOLING_S)

    def is_shared(self) -> bool:
        """Whether another process is at work on it. The solution's own must have been killed."""
        assert self.gpu
        self._pool.settle()
        others = self.gpu.conditions(own_processes=1 + self._pool.size).other_processes
        return others != 0 and self.gpu.is_contended()

    def warnings(self) -> list[str]:
        causes = [f"the GPU was throttled ({', '.join(self.throttles)})"] if self.throttles else []
        if self.conditions and self.conditions.other_processes:
            causes.append("another process was using the GPU")
        return [f"{cause}, so its times may be too long" for cause in causes]
