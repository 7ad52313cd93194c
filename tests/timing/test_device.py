"""GPUs whose driver answers only some questions, played by a scripted NVML."""

from contextlib import nullcontext
from types import SimpleNamespace

import pynvml
import pytest
import torch

from fibench.cli import doctor
from fibench.evaluation.judge import peaks
from fibench.schema import Conditions, Environment
from fibench.timing.device import Gpu, visible_gpu

SM, MEMORY = pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM
H100 = {
    ("Init",): None,
    ("SystemGetDriverVersion",): "580.1",
    ("DeviceGetCount",): 1,
    ("DeviceGetHandleByIndex", 0): "board",
    ("DeviceGetName", "board"): "H100",
    ("DeviceGetHandleByUUID", "GPU-aa"): "board",
    ("DeviceGetMaxClockInfo", "board", SM): 1980,
    ("DeviceGetMaxClockInfo", "board", MEMORY): 2619,
    ("DeviceGetMemoryBusWidth", "board"): 5120,
    ("DeviceGetClockInfo", "board", SM): 345,
    ("DeviceGetCurrentClocksEventReasons", "board"): pynvml.nvmlClocksEventReasonGpuIdle,
    ("DeviceGetComputeRunningProcesses", "board"): [1, 2, 3],
}
GB10 = H100 | {
    ("DeviceGetMaxClockInfo", "board", MEMORY): pynvml.NVMLError_NotSupported(),
    ("DeviceGetMemoryBusWidth", "board"): 0,
}
MIG = H100 | {
    ("DeviceGetHandleByUUID", "MIG-bb"): "instance",
    ("DeviceGetHandleByUUID", "MIG-GPU-aa/1/0"): "instance",
    ("DeviceGetDeviceHandleFromMigDeviceHandle", "instance"): "board",
    ("DeviceGetComputeRunningProcesses", "instance"): [1],
}
FLOPS, BYTES = 10**13, 10**10


@pytest.fixture
def scripted(monkeypatch):
    """Makes the `Gpu` whose NVML has these answers, and refuses every other question."""

    def make(answers, uuid="aa", visible="0", refusal=pynvml.NVMLError_NotSupported):
        def answer(*question):
            if isinstance(found := answers.get(question, refusal()), Exception):
                raise found
            return found

        for name, *_ in MIG:
            monkeypatch.setattr(pynvml, f"nvml{name}", lambda *a, name=name: answer(name, *a))
        properties = SimpleNamespace(
            uuid=uuid, major=9, minor=0, multi_processor_count=132, L2_cache_size=50 << 20
        )
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return Gpu()

    return make


def test_a_gpu_that_answers_everything(scripted):
    gpu = scripted(H100)
    assert (gpu.uuid, gpu.bytes_per_ms) == ("GPU-aa", pytest.approx(3.35e9, rel=0.01))
    assert gpu.least_ms(FLOPS, 0) == pytest.approx(2.335, rel=0.01)
    assert gpu.least_ms(0, BYTES) == pytest.approx(2.374, rel=0.01)
    assert gpu.conditions(1) == Conditions(
        sm_clock_mhz=345, throttled_by=["idle"], other_processes=2
    )
    assert doctor._driver().detail == "580.1: H100"


def test_a_gb10_is_bounded_by_its_arithmetic_alone(scripted):
    gpu = scripted(GB10)
    assert (gpu.bytes_per_ms, gpu.least_ms(0, BYTES)) == (None, gpu.least_ms(0, 0))
    assert gpu.least_ms(FLOPS, BYTES) == scripted(H100).least_ms(FLOPS, 0)


@pytest.mark.parametrize("refused", H100, ids=str)
@pytest.mark.parametrize("refusal", ["NotSupported", "NoPermission", "FunctionNotFound"])
def test_no_refusal_raises_a_bound_or_invents_a_reading(scripted, refused, refusal):
    whole = scripted(H100)
    works, readings = [(FLOPS, 0), (0, BYTES)], whole.conditions(1).to_dict()
    answers = {question: answer for question, answer in H100.items() if question != refused}
    gpu = scripted(answers, refusal=getattr(pynvml, f"NVMLError_{refusal}"))
    assert gpu.uuid == "GPU-aa"
    assert all(0 < gpu.least_ms(*work) <= whole.least_ms(*work) for work in works)
    assert all(value in (readings[name], []) for name, value in gpu.conditions(1).to_dict().items())
    assert (doctor._driver().state == "ok") == (refused != ("DeviceGetCount",))


def test_without_nvml_nothing_is_recorded(scripted):
    gpu = scripted({}, refusal=pynvml.NVMLError_LibraryNotFound)
    assert (gpu.conditions(1).to_dict(), gpu.least_ms(FLOPS, BYTES)) == ({}, gpu.least_ms(0, 0))


@pytest.mark.parametrize(
    ("uuid", "visible", "lock"),
    [
        ("bb", "0", "MIG-bb"),
        ("bb", "MIG-bb", "MIG-bb"),
        ("aa", "MIG-bb", "MIG-bb"),
        ("aa", "MIG-GPU-aa/1/0", "MIG-GPU-aa-1-0"),
    ],
)
def test_a_mig_instance_has_its_own_processes_and_its_gpus_clocks(scripted, uuid, visible, lock):
    gpu = scripted(MIG, uuid, visible)
    assert (gpu.uuid, gpu.bytes_per_ms) == (lock, pytest.approx(3.35e9, rel=0.01))
    assert gpu.conditions(1) == Conditions(
        sm_clock_mhz=345, throttled_by=["idle"], other_processes=0
    )


def test_devices_are_counted_within_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-aa, MIG-bb")
    names = [None, "cuda", "cuda:1", "cuda:2", "cpu"]
    assert [*map(visible_gpu, names)] == ["MIG-aa", "MIG-aa", "MIG-bb", "", ""]


@pytest.mark.parametrize(
    ("answers", "rate", "is_kept"), [(H100, 3e12, True), (MIG, 4e11, False), (GB10, 2e11, False)]
)
def test_a_bandwidth_is_kept_only_if_the_bus_confirms_it(
    scripted, monkeypatch, tmp_path, answers, rate, is_kept
):
    gpu = scripted(answers | {("DeviceGetCurrentClocksEventReasons", "board"): 0})
    environment = Environment(hardware="GPU", libs={"cuda": "13.0"})
    monkeypatch.setenv("FIBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(peaks, "_bandwidth", iter([rate, 1.01 * rate]).__next__)
    found = [peaks.MeasuredPeaks(gpu, environment).of("memory", nullcontext) for _ in range(2)]
    assert found == [rate, rate if is_kept else 1.01 * rate]
