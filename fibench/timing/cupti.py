"""What ran on the GPU, and when, from the CUPTI library that torch has loaded.

cupti-python would spend 40 µs or more on each record. Only five fields are needed, and they have
kept their places through every version of cupti_activity.h.
"""

import ctypes
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_size_t, c_uint8, c_uint32, c_void_p
from typing import Any, NamedTuple

import torch

_LIBRARY = "libcupti.so.{major}"
_MEMCPY, _MEMSET, _CONCURRENT_KERNEL = 1, 2, 10
_KINDS = (_MEMCPY, _MEMSET, _CONCURRENT_KERNEL)
_KIND = struct.Struct("I")
# The start, the end, the stream, and the address of a kernel's name.
_KERNEL = struct.Struct("16x QQ 16x I 52x Q")
_TRANSFER = struct.Struct("16x QQ 8x I")
_ZEROED_OUT_BUFFER, _FORCED_FLUSH = 5, 1
# Pages cost nothing until they are written. A buffer that filled would interrupt the timed calls.
_BUFFER_BYTES = 128 << 20
_Requested = ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_Completed = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)


class Activity(NamedTuple):
    start_ns: int
    end_ns: int
    stream: int
    kernel: str | None
    """None for a copy or a memset."""


class Recorder:
    """One per process. It raises on creation if CUPTI is missing or cannot attach."""

    def __init__(self) -> None:
        self._cupti = ctypes.CDLL(_LIBRARY.format(major=str(torch.version.cuda).partition(".")[0]))
        self._lent: dict[int, mmap.mmap] = {}
        self._filled: list[tuple[int, int]] = []
        # CUPTI keeps only their addresses.
        self._callbacks = (_Requested(self._lend), _Completed(self._take_back))
        self._call("SetAttribute", _ZEROED_OUT_BUFFER, byref(c_size_t(1)), byref(c_uint8(1)))
        self._call("RegisterCallbacks", *self._callbacks)

    @contextmanager
    def recording(self) -> Iterator[list[Activity]]:
        """The list is filled, in order of start, when the block ends with the GPU idle."""
        activities: list[Activity] = []
        for kind in _KINDS:
            self._call("Enable", kind)
        try:
            yield activities
        finally:
            for kind in _KINDS:
                self._call("Disable", kind)
            self._call("FlushAll", _FORCED_FLUSH)
            while self._filled:
                activities += self._read(*self._filled.pop())
            activities.sort(key=lambda activity: activity.start_ns)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._cupti, f"cuptiActivity{name}")(*arguments):
            raise RuntimeError(f"cuptiActivity{name} failed with CUPTI error {status}")

    def _lend(self, address: Any, size: Any, most_records: Any) -> None:
        buffer = mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE)
        # The first write to a huge page would clear 2 MB.
        buffer.madvise(mmap.MADV_NOHUGEPAGE)
        address[0], size[0] = ctypes.addressof(c_uint8.from_buffer(buffer)), _BUFFER_BYTES
        most_records[0] = 0
        self._lent[address[0]] = buffer

    def _take_back(self, context: int, stream: int, address: int, size: int, used: int) -> None:
        self._filled.append((address, used))

    def _read(self, address: int, used: int) -> Iterator[Activity]:
        buffer, record = self._lent.pop(address), c_void_p()
        arguments = (c_void_p(address), c_size_t(used), byref(record))
        while not self._cupti.cuptiActivityGetNextRecord(*arguments) and record.value:
            offset = record.value - address
            (kind,) = _KIND.unpack_from(buffer, offset)
            if kind == _CONCURRENT_KERNEL:
                start, end, stream, name = _KERNEL.unpack_from(buffer, offset)
                text = ctypes.string_at(name).decode(errors="replace") if name else "?"
                yield Activity(start, end, stream, text)
            elif kind in _KINDS:
                start, end, stream = _TRANSFER.unpack_from(buffer, offset)
                yield Activity(start, end, stream, None)
