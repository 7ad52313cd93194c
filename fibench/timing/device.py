"""What a GPU can do at best, and what state it is in."""

import fcntl
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import pairwise
from pathlib import Path

import pynvml
import torch

from fibench.build.toolchain import cuda_architecture
from fibench.schema import Conditions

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
    if device == "cpu":
        return ""
    index = int((device or "").partition(":")[2] or 0)
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return str(index)
    return dict(enumerate(listed.split(","))).get(index, "")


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
    """The one visible GPU."""

    def __init__(self) -> None:
        self.properties = torch.cuda.get_device_properties(0)
        self.uuid = f"GPU-{self.properties.uuid}"
        major = self.properties.major
        self.architecture = cuda_architecture(major, self.properties.minor)
        pynvml.nvmlInit()
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(self.uuid)
        self._max_mhz = pynvml.nvmlDeviceGetMaxClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
        memory_mhz = pynvml.nvmlDeviceGetMaxClockInfo(self._handle, pynvml.NVML_CLOCK_MEM)
        bus_bytes = pynvml.nvmlDeviceGetMemoryBusWidth(self._handle) / 8
        self.bytes_per_ms = 2 * memory_mhz * 1e3 * bus_bytes
        # The fastest tensor-core mode of each generation: FP8 or FP4, with sparsity.
        per_cycle = 65_536 if major >= 10 else 16_384
        self.flops_per_ms = per_cycle * self.properties.multi_processor_count * self._max_mhz * 1e3

    def least_ms(self, flops: int, moved_bytes: int) -> float:
        """A time that no kernel can beat, whatever L2 already holds."""
        from_memory = max(moved_bytes - self.properties.L2_cache_size, moved_bytes / _L2_ADVANTAGE)
        # Memory can be overclocked, and clocks are read with some error.
        return max(_LAUNCH_MS, flops / self.flops_per_ms, 0.8 * from_memory / self.bytes_per_ms)

    def is_contended(self) -> bool:
        """Whether another process is at work on it: its turns stretch a row of equal kernels."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_SPINS + 1)]
        for event in events:
            torch.cuda._sleep(int(_SPIN_MS * self._max_mhz * 1e3))
            event.record()
        events[-1].synchronize()
        times = [start.elapsed_time(end) for start, end in pairwise(events)]
        return bool(sum(times) > 1.05 * min(times) * _SPINS)

    def conditions(self, own_processes: int) -> Conditions:
        """Processes are counted, not named, since a container sees other ids than NVML does."""
        mask = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
        mhz = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
        causes = {cause for bit, cause in _THROTTLES.items() if mask & bit}
        if mask & pynvml.nvmlClocksEventReasonGpuIdle and mhz < 0.8 * self._max_mhz:
            causes.add("idle")
        processes = len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle))
        return Conditions(
            sm_clock_mhz=mhz,
            throttled_by=sorted(causes),
            other_processes=max(0, processes - own_processes),
        )


@contextmanager
def exclusive(uuid: str, on_wait: Callable[[], None]) -> Iterator[None]:
    """Waits until no other fibench on this machine, of any user, is using the GPU."""
    path = f"/tmp/fibench-{uuid}.lock"
    try:
        # Linux refuses O_CREAT on another user's file in /tmp.
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT)
        os.fchmod(file, 0o444)
    try:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
    finally:
        os.close(file)
