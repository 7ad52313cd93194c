"""Records CUPTI's buffers for known launches, so that decoding can be tested with no GPU.

python -m tests.support.record_cupti tests/timing/cupti_h100.json
"""

import base64
import json
import sys
from pathlib import Path

import torch

from fibench.timing.cupti import Buffer, Recorder, read_activities
from fibench.timing.driver import checked, cu

STATIC_SHARED_BYTES = 1024
# The grid, the block, and the bytes of dynamic shared memory.
KERNELS = [((3, 5, 7), (8, 4, 2), 2048), ((70_000, 1, 1), (96, 1, 1), 0)]
MEMSET_BYTES, TO_DEVICE_BYTES, ON_DEVICE_BYTES, TO_HOST_BYTES = 4096, 1000, 65_536, 3000
KERNEL_MARKER, TRANSFER_MARKER = 7, (1 << 40) + 1
PTX = f"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry known_kernel() {{
    .shared .align 4 .b8 tile[{STATIC_SHARED_BYTES}];
    .reg .b32 thread;
    mov.u32 thread, %tid.x;
    st.volatile.shared.u32 [tile], thread;
    ret;
}}
"""


def record():
    """Two kernels under one marker, four transfers under another, and a kernel under none."""
    memory = torch.zeros(2, ON_DEVICE_BYTES, dtype=torch.uint8, device="cuda")
    host = torch.zeros(ON_DEVICE_BYTES, dtype=torch.uint8).pin_memory()
    first, second = (row.data_ptr() for row in memory)
    module = checked(cu.cuModuleLoadData(PTX.encode() + b"\0"))
    kernel = checked(cu.cuModuleGetFunction(module, b"known_kernel"))
    side, recorder = torch.cuda.Stream(), Recorder()

    def launch(grid, block, shared_bytes, stream=0):
        checked(cu.cuLaunchKernel(kernel, *grid, *block, shared_bytes, stream, 0, 0))

    launch(*KERNELS[0])
    torch.cuda.synchronize()
    began_ns = recorder.now_ns()
    with recorder.recording(with_markers=True) as buffers:
        with recorder.marked(KERNEL_MARKER):
            for geometry in KERNELS:
                launch(*geometry)
        with recorder.marked(TRANSFER_MARKER):
            checked(cu.cuMemsetD8Async(first, 1, MEMSET_BYTES, 0))
            checked(cu.cuMemcpyHtoDAsync(first, host.data_ptr(), TO_DEVICE_BYTES, 0))
            checked(cu.cuMemcpyDtoDAsync(second, first, ON_DEVICE_BYTES, 0))
            checked(cu.cuMemcpyDtoHAsync(host.data_ptr(), second, TO_HOST_BYTES, 0))
        torch.cuda.synchronize()
        launch(*KERNELS[0], side.cuda_stream)
        torch.cuda.synchronize()
    ended_ns = recorder.now_ns()
    # Names are read from the library's memory when they are first needed.
    read_activities(buffers)
    registers = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS
    return {
        "hardware": torch.cuda.get_device_name(),
        "cuda": torch.version.cuda,
        "span_ns": [began_ns, ended_ns],
        "registers": checked(cu.cuFuncGetAttribute(registers, kernel)),
        "buffers": [_stored(buffer) for buffer in buffers if buffer.offsets],
    }


def buffers_of(recording):
    return [
        Buffer(base64.b64decode(one["data"]), one["offsets"], dict(one["names"]))
        for one in recording["buffers"]
    ]


def _stored(buffer):
    # No record is this long.
    data = base64.b64encode(buffer.data[: max(buffer.offsets) + 512]).decode()
    return {"data": data, "offsets": buffer.offsets, "names": [*buffer.names.items()]}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(record()) + "\n")
