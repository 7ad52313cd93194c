"""Questions to the driver through NVML, which answers only some of them on some GPUs."""

from collections.abc import Callable
from typing import Any

import pynvml


def query(function: Callable[..., Any], *arguments: Any) -> Any:
    """The answer, or None if this GPU, driver or user cannot have one."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def find_device(uuid: str, visible: str) -> tuple[str, Any, Any]:
    """NVML's name for a CUDA device, its handle, and the handle of the whole GPU that holds it.

    CUDA's `uuid` lacks the prefix that tells a GPU from a MIG instance, and may be that of the
    instance's parent. `visible` is the device's entry in CUDA_VISIBLE_DEVICES.
    """
    query(pynvml.nvmlInit)
    listed = [visible] if visible.startswith("MIG-") else []
    for name in (*listed, f"GPU-{uuid}", f"MIG-{uuid}"):
        if (handle := query(pynvml.nvmlDeviceGetHandleByUUID, name)) is not None:
            parent = query(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle)
            # The name is also a lock file's, and an instance's older form is MIG-GPU-.../1/0.
            return name.replace("/", "-"), handle, handle if parent is None else parent
    return f"GPU-{uuid}", None, None
