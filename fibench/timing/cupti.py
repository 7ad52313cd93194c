"""What ran on the GPU, and when, from the CUPTI library that torch has loaded.

`Recorder` calls the library and returns its raw buffers. The `read_` functions decode them, and
need no GPU. New versions of cupti_activity.h only append fields to the records that are read here.
"""

import ctypes
import mmap
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import POINTER, byref, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

_LIBRARY = "libcupti.so.{major}"
_MEMCPY, _MEMSET, _DRIVER, _RUNTIME, _KERNEL, _MARKER = 1, 2, 4, 5, 10, 39
_GPU_KINDS = (_MEMCPY, _MEMSET, _KERNEL)
# A marker reaches a launch by way of the API call that made it, so those are recorded too.
_MARKER_KINDS = (_MARKER, _DRIVER, _RUNTIME)
# CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM2. torch's profiler uses the other two.
_OWN_MARKERS = 5
_DIRECTIONS = "UNKNOWN HTOD DTOH HTOA ATOH ATOA ATOD DTOA DTOD HTOH PTOP"

_KIND = struct.Struct("I")
_KERNEL_TIMES = struct.Struct("16x QQ 16x I 52x Q")  # start, end, streamId, name
_TRANSFER_TIMES = struct.Struct("16x QQ 8x I")  # start, end, streamId
# registersPerThread, grid, block, static and dynamic shared memory, local memory, correlationId
_KERNEL_DETAILS = struct.Struct("6x H 44x 3i 3i 2i I 4x I")
_TRANSFER_DETAILS = struct.Struct("4x B 3x Q 28x I")  # copyKind, bytes, correlationId
_MARKER_DETAILS = struct.Struct("4x I Q I")  # externalKind, externalId, correlationId

_ZEROED_OUT_BUFFER, _FORCED_FLUSH = 5, 1
# Pages cost nothing until they are written. A buffer that filled would interrupt the timed calls.
_BUFFER_BYTES = 128 << 20
_Requested = ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_Completed = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)


class Buffer(NamedTuple):
    """Activity records as CUPTI wrote them."""

    data: bytes | mmap.mmap
    offsets: Sequence[int]
    """Where each record starts."""
    names: Mapping[int, str]
    """The kernel name at each address that a record points to."""


class Activity(NamedTuple):
    start_ns: int
    end_ns: int
    stream: int
    kernel: str | None
    """None for a copy or a memset."""


def read_activities(buffers: Iterable[Buffer]) -> list[Activity]:
    """The kernels, copies and memsets in order of start, with only what timing needs."""
    found = [
        _activity(kind, buffer, offset)
        for kind, buffer, offset in _records(buffers)
        if kind in _GPU_KINDS
    ]
    return sorted(found, key=lambda activity: activity.start_ns)


def read_launches(buffers: Iterable[Buffer]) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """For each kernel, copy and memset: its correlation id, its start, and fields of `Launch`."""
    for kind, buffer, offset in _records(buffers):
        if kind not in _GPU_KINDS:
            continue
        start, end, _, kernel = _activity(kind, buffer, offset)
        if kind == _KERNEL:
            details = _KERNEL_DETAILS.unpack_from(buffer.data, offset)
            registers, *sizes, static, dynamic, local, correlation = details
            fields = {
                "symbol": kernel,
                "grid": tuple(sizes[:3]),
                "block": tuple(sizes[3:]),
                "registers_per_thread": registers,
                "shared_memory_bytes": static + dynamic,
                "local_memory_bytes": local,
            }
        else:
            direction, size, correlation = _TRANSFER_DETAILS.unpack_from(buffer.data, offset)
            symbol = "memset" if kind == _MEMSET else f"memcpy {_DIRECTIONS.split()[direction]}"
            fields = {"symbol": symbol, "copied_bytes": size}
        yield correlation, start, fields | {"duration_ns": end - start}


def read_markers(buffers: Iterable[Buffer]) -> dict[int, int]:
    """The marker that was set during each API call, by the call's correlation id."""
    found = (
        _MARKER_DETAILS.unpack_from(buffer.data, offset)
        for kind, buffer, offset in _records(buffers)
        if kind == _MARKER
    )
    return {correlation: marker for owner, marker, correlation in found if owner == _OWN_MARKERS}


def _records(buffers: Iterable[Buffer]) -> Iterator[tuple[int, Buffer, int]]:
    for buffer in buffers:
        for offset in buffer.offsets:
            yield _KIND.unpack_from(buffer.data, offset)[0], buffer, offset


def _activity(kind: int, buffer: Buffer, offset: int) -> Activity:
    if kind == _KERNEL:
        start, end, stream, name = _KERNEL_TIMES.unpack_from(buffer.data, offset)
        return Activity(start, end, stream, buffer.names[name])
    start, end, stream = _TRANSFER_TIMES.unpack_from(buffer.data, offset)
    return Activity(start, end, stream, None)


class _Names(dict[int, str]):
    """Reads each name from CUPTI's memory once."""

    def __missing__(self, address: int) -> str:
        self[address] = ctypes.string_at(address).decode(errors="replace") if address else "?"
        return self[address]


class Recorder:
    """Records GPU activity, once per process. It raises if CUPTI is missing or cannot attach."""

    def __init__(self) -> None:
        # torch is linked to this library, so the loader returns the copy that is already in use.
        self._cupti = ctypes.CDLL(_LIBRARY.format(major=str(torch.version.cuda).partition(".")[0]))
        self._allocated: dict[int, mmap.mmap] = {}
        self._completed: list[tuple[int, int]] = []
        # CUPTI keeps only their addresses.
        self._callbacks = (_Requested(self._on_request), _Completed(self._on_completion))
        size, is_zeroed = byref(c_size_t(1)), byref(c_uint8(1))
        self._call("ActivitySetAttribute", _ZEROED_OUT_BUFFER, size, is_zeroed)
        self._call("ActivityRegisterCallbacks", *self._callbacks)

    @contextmanager
    def recording(self, *, with_markers: bool = False) -> Iterator[list[Buffer]]:
        """The list is filled when the block ends, which must be with the GPU idle."""
        buffers: list[Buffer] = []
        kinds = _GPU_KINDS + _MARKER_KINDS * with_markers
        for kind in kinds:
            self._call("ActivityEnable", kind)
        try:
            yield buffers
        finally:
            for kind in kinds:
                self._call("ActivityDisable", kind)
            self._call("ActivityFlushAll", _FORCED_FLUSH)
            while self._completed:
                buffers.append(self._take(*self._completed.pop()))

    @contextmanager
    def marked(self, marker: int) -> Iterator[None]:
        """Tags the API calls that this thread makes in the block."""
        self._call("ActivityPushExternalCorrelationId", _OWN_MARKERS, c_uint64(marker))
        try:
            yield
        finally:
            self._call("ActivityPopExternalCorrelationId", _OWN_MARKERS, byref(c_uint64()))

    def now_ns(self) -> int:
        """The time on the clock that the records use."""
        self._call("GetTimestamp", byref(now := c_uint64()))
        return now.value

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._cupti, f"cupti{name}")(*arguments):
            raise RuntimeError(f"cupti{name} failed with CUPTI error {status}")

    def _on_request(self, address: Any, size: Any, most_records: Any) -> None:
        data = mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE)
        # The first write to a huge page would clear 2 MB.
        data.madvise(mmap.MADV_NOHUGEPAGE)
        address[0], size[0] = ctypes.addressof(c_uint8.from_buffer(data)), _BUFFER_BYTES
        most_records[0] = 0
        self._allocated[address[0]] = data

    def _on_completion(self, context: int, stream: int, address: int, size: int, used: int) -> None:
        self._completed.append((address, used))

    def _take(self, address: int, used: int) -> Buffer:
        # Only the library knows how long its version's records are.
        offsets, record = [], c_void_p()
        arguments = (c_void_p(address), c_size_t(used), byref(record))
        while not self._cupti.cuptiActivityGetNextRecord(*arguments) and record.value:
            offsets.append(record.value - address)
        return Buffer(self._allocated.pop(address), offsets, _Names())
