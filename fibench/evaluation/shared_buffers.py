"""The only memory that the judge and a worker share.

It is allocated outside torch's allocator, which would share a whole segment, and with it
whatever expected outputs lay nearby.
"""

import ctypes
import fcntl
import math
import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from fibench.inputs.tensors import torch_dtype
from fibench.schema import Definition, TensorSpec
from fibench.schema.definition import bytes_of, shape_of
from fibench.timing.driver import checked, cu

_ALIGNMENT = 1024
Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class SharedBuffers:
    """The tensors of one workload in the shared memory."""

    live: Tensors
    """The inputs that the solution is called with."""
    staged: Tensors
    """Where the judge puts the next values. They go live between two timed calls."""
    results: Tensors
    """Copies of the outputs, with a leading dimension of draws."""


def shared_file() -> int:
    """The shared memory of a CPU. It is sealed, or a worker could shrink it under the judge."""
    file = os.memfd_create("fibench", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return file


def bytes_needed(definition: Definition, axes: Mapping[str, int]) -> int:
    inputs = sum(_padded(spec, axes) for spec in _tensor_inputs(definition).values())
    draws = definition.draws or 1
    return 2 * inputs + sum(_padded(spec, axes, draws) for spec in definition.results.values())


class SharedMemory:
    def __init__(self, size: int, file: int, *, on_gpu: bool, handle: str | None = None) -> None:
        """The judge makes it, and the worker opens it with the judge's `handle`."""
        self.size = max(size, _ALIGNMENT)
        self.handle = handle or ""
        self._pointer = 0
        if not on_gpu:
            if handle is None:
                os.ftruncate(file, self.size)
            self._memory = mmap.mmap(file, self.size)
        elif handle is None:
            self._pointer = int(checked(cu.cuMemAlloc(self.size)))
            # The driver may hand back memory that held expected outputs.
            checked(cu.cuMemsetD8(self._pointer, 0, self.size))
            shared = checked(cu.cuIpcGetMemHandle(self._pointer))
            self.handle = ctypes.string_at(shared.getPtr(), 64).hex()
            checked(cu.cuCtxSynchronize())
        else:
            shared = cu.CUipcMemHandle()
            ctypes.memmove(shared.getPtr(), bytes.fromhex(handle), 64)
            flags = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            self._pointer = int(checked(cu.cuIpcOpenMemHandle(shared, flags)))

    def buffers(self, definition: Definition, axes: Mapping[str, int]) -> SharedBuffers:
        inputs, draws = _tensor_inputs(definition), definition.draws or 1
        groups: list[Tensors] = []
        offset = 0
        for specs, leading in ((inputs, ()), (inputs, ()), (definition.results, (draws,))):
            groups.append({})
            for name, spec in specs.items():
                groups[-1][name] = self._tensor(offset, (*leading, *shape_of(spec, axes)), spec)
                offset += _padded(spec, axes, math.prod(leading))
        return SharedBuffers(*groups)

    def free(self) -> None:
        """For the judge, once the worker has ended."""
        if self._pointer:
            checked(cu.cuMemFree(self._pointer))
            self._pointer = 0

    def _tensor(self, offset: int, shape: tuple[int, ...], spec: TensorSpec) -> torch.Tensor:
        """Each tensor gets a storage of its own, as it would from `torch.empty`."""
        dtype = torch_dtype(spec.dtype)
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return torch.empty(shape, dtype=dtype, device="cuda" if self._pointer else "cpu")
        if self._pointer:
            data = (self._pointer + offset, False)
            interface = {"shape": (size,), "typestr": "|u1", "data": data, "version": 2}
            raw = torch.as_tensor(
                SimpleNamespace(__cuda_array_interface__=interface), device="cuda"
            )
        else:
            raw = torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=offset)
        return raw.view(dtype).view(shape).detach()


def updated_indices(definition: Definition) -> list[str]:
    """In-place inputs that a kernel may use as addresses. They are put back before every call."""
    inputs = definition.inputs.items()
    return [name for name, spec in inputs if spec.in_place and spec.dtype in ("int32", "int64")]


def _tensor_inputs(definition: Definition) -> dict[str, TensorSpec]:
    return {name: spec for name, spec in definition.inputs.items() if spec.shape is not None}


def _padded(spec: TensorSpec, axes: Mapping[str, int], copies: int = 1) -> int:
    return -(-bytes_of(spec, axes) * copies // _ALIGNMENT) * _ALIGNMENT
