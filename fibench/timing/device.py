"""The device's name and libraries, what a GPU can do at best, and what state it is in."""

import os
import platform
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import pynvml
import torch

from fibench.build.toolchain import cuda_architecture
from fibench.dataset.locks import locked
from fibench.schema import Conditions
from fibench.timing.driver import cu, queued_times, spin
from fibench.timing.nvml import find_device, query

_THROTTLES = {
    pynvml.nvmlClocksEventReasonSwPowerCap: "power_cap",
    pynvml.nvmlClocksEventReasonHwSlowdown: "hardware_slowdown",
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "temperature",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "temperature",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "power_brake",
}
# An empty kernel takes about three times as long.
_LAUNCH_MS = 0.0002
# L2 is never this many times faster than memory.
_L2_ADVANTAGE = 10
# Each is far shorter than a process's time slice, and together they span many.
_SPINS, _SPIN_MS = 400, 0.25
_LIBRARIES = {
    "triton": "triton",
    "flashinfer": "flashinfer-python",
    "tilelang": "tilelang",
    "fla-core": "fla-core",
}


def visible_gpu(device: str | None) -> str:
    """The value of CUDA_VISIBLE_DEVICES under which a process sees only this device."""
    if device == "cpu":
        return ""
    index = int((device or "").partition(":")[2] or 0)
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return str(index)
    return dict(enumerate(listed.split(","))).get(index, "").strip()


@cache
def hardware_name(device: torch.device) -> str:
    """The device as a trace's environment names it."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else processor()


def processor() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"CPU: {model[1] if model else platform.machine()}"


def library_versions(has_gpu: bool) -> dict[str, str]:
    versions = {"torch": str(torch.__version__)}
    if has_gpu:
        versions["cuda"] = str(torch.version.cuda)
    for name, package in _LIBRARIES.items():
        with suppress(PackageNotFoundError):
            versions[name] = version(package)
    return versions


class Gpu:
    """The one visible GPU or MIG instance. What NVML cannot say of it is None, never a guess."""

    def __init__(self) -> None:
        self.properties = torch.cuda.get_device_properties(0)
        self.architecture = cuda_architecture(self.properties.major, self.properties.minor)
        # Processes are an instance's own. Clocks and the memory bus are those of its whole GPU.
        self.uuid, self._instance, self._board = find_device(
            str(self.properties.uuid), visible_gpu("cuda:0")
        )
        self._max_mhz = self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM)
        memory_mhz = self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_MEM)
        # A GB10 refuses the memory clock, and says that its bus is 0 bits wide.
        bus_bits = self._ask(pynvml.nvmlDeviceGetMemoryBusWidth)
        self.bytes_per_ms: float | None = None
        if memory_mhz and bus_bits:
            self.bytes_per_ms = 2 * memory_mhz * 1e3 * bus_bits / 8

    def least_ms(self, flops: int, moved_bytes: int) -> float:
        """A time that no kernel can beat, whatever L2 already holds."""
        bounds, properties = [_LAUNCH_MS], self.properties
        if self._max_mhz:
            # The fastest tensor-core mode of each generation: FP8 or FP4, with sparsity.
            per_cycle = properties.multi_processor_count * (
                65_536 if properties.major >= 10 else 16_384
            )
            bounds.append(flops / (per_cycle * self._max_mhz * 1e3))
        if self.bytes_per_ms:
            from_memory = max(moved_bytes - properties.L2_cache_size, moved_bytes / _L2_ADVANTAGE)
            # Memory can be overclocked, and clocks are read with some error.
            bounds.append(0.8 * from_memory / self.bytes_per_ms)
        return max(bounds)

    def is_contended(self) -> bool:
        """Whether another process is at work on it, whose time slices lengthen some kernels."""
        times = queued_times(lambda: spin(_SPIN_MS), _SPINS)
        return sum(times) > 1.05 * min(times) * _SPINS

    def conditions(self, own_processes: int) -> Conditions:
        """The GPU's state now. Processes are only counted, as a container sees other ids."""
        mask = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        mhz = self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM)
        known: dict[str, Any] = {"sm_clock_mhz": mhz} if mhz else {}
        if mask is not None:
            causes = {cause for bit, cause in _THROTTLES.items() if mask & bit}
            is_slow = mhz and self._max_mhz and mhz < 0.8 * self._max_mhz
            if is_slow and mask & pynvml.nvmlClocksEventReasonGpuIdle:
                causes.add("idle")
            known["throttled_by"] = sorted(causes)
        if self._instance is not None:
            processes = query(pynvml.nvmlDeviceGetComputeRunningProcesses, self._instance)
            if processes is not None:
                known["other_processes"] = max(0, len(processes) - own_processes)
        return Conditions(**known)

    def _ask(self, function: Callable[..., int], *arguments: int) -> Any:
        return None if self._board is None else query(function, self._board, *arguments)


class L2Flusher:
    """Evicts everything from the L2 cache, by reading a buffer of twice its size."""

    def __init__(self) -> None:
        cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        # Summed by rows, so that the flush is a single kernel.
        self._l2_flush_buffer = torch.zeros(2 * cache_bytes // 4096, 1024, device="cuda")
        self._sums = self._l2_flush_buffer.sum(1)

    def flush(self) -> None:
        # Pinned lines would outlast the flush. GPUs that cannot pin any refuse this call.
        cu.cuCtxResetPersistingL2Cache()
        # Reading leaves clean lines. Writing would make the kernel pay for their write-back.
        torch.sum(self._l2_flush_buffer, 1, out=self._sums)


def exclusive(uuid: str, on_wait: Callable[[], None]) -> AbstractContextManager[None]:
    """Waits until no other fibench on this machine, of any user, is using the GPU."""
    return locked(Path(f"/tmp/fibench-{uuid}.lock"), on_wait)
