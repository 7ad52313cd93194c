"""Compiles a Triton solution on a spare core, by calling it with no GPU behind it.

Triton compiles a kernel when it is first launched. Launching on the real GPU would disturb the
solution being timed, and let noise choose autotuned configurations. So the solution is called on
CPU tensors that claim to be on the GPU, with launches that only compile. This fills its cache
and decides nothing: what it misses is compiled when the solution is evaluated.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Seconds of the solution's own torch operations after which precompiling is not worth it.
_TORCH_BUDGET = 2.0


class TooSlow(BaseException):
    pass


class FakeCudaMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._spent = 0.0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__.__name__ in ("is_cuda", "device"):
            return func.__self__.__name__ == "is_cuda" or torch.device("cuda", 0)
        if name in ("cuda", "pin_memory"):
            return args[0]
        if func is torch.device:
            return func(*args, **kwargs or {})
        if self._spent > _TORCH_BUDGET:
            raise TooSlow
        start = time.thread_time()
        result = func(*map(_on_cpu, args), **{k: _on_cpu(v) for k, v in (kwargs or {}).items()})
        self._spent += time.thread_time() - start
        return result


def fake_gpu(properties: dict[str, Any]) -> None:
    """Makes torch.cuda describe the real GPU, and Triton compile for it without launching."""
    from triton.backends.nvidia.driver import CudaDriver
    from triton.runtime import JITFunction, driver

    torch.set_num_threads(1)
    capability = (properties["major"], properties["minor"])
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "synchronize": None,
        "device": nullcontext(),
        "stream": nullcontext(),
        "current_stream": SimpleNamespace(cuda_stream=0, synchronize=_always(None)),
        "get_device_capability": capability,
        "get_device_name": properties["name"],
        "get_device_properties": SimpleNamespace(**properties),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    fake_driver = driver._active or CudaDriver()
    fake_driver.get_current_device = fake_driver.get_current_stream = _always(0)
    fake_driver.get_device_capability = _always(capability)
    fake_driver.get_benchmarker = _always(_try_once)
    driver.set_active(fake_driver)
    launch = JITFunction.run

    def compile_only(self: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = launch(self, *args, **kwargs | {"warmup": True})
        fake_driver.launcher_cls(kernel.src, kernel.metadata)
        return kernel

    JITFunction.run = compile_only


def _try_once(call: Callable[[], object], **_: Any) -> list[float]:
    """Stands in for the autotuner's benchmark, so that each configuration is compiled."""
    call()
    return [1.0, 1.0, 1.0]


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def _on_cpu(value: Any) -> Any:
    is_cuda = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return "cpu" if is_cuda else value
