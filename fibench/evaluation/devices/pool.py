"""Which devices are starting, idle, busy or retired. Any thread may take an idle one."""

import math
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from fibench.errors import FibenchError
from fibench.evaluation.devices.local import JudgeHandle
from fibench.evaluation.messages import Fault, JudgeOptions, JudgeStarted
from fibench.schema import Environment

POLL_S = 0.1
_START_TIMEOUT_S = 300
# How long the first device has to say what the hardware is, before a later one may.
_PRECEDENCE_S = 15
_DISCOVERY_S = 5
# In a row. One fault may be bad luck, such as the kernel ending the judge to free memory.
_MOST_FAILURES = 2


class NoDevice(FibenchError):
    """Every device is retired. It says nothing of the work that was asked for."""


@dataclass(eq=False)
class DeviceState:
    judge: JudgeHandle
    state: Literal["stopped", "starting", "idle", "busy", "retired"] = "stopped"
    environment: Environment | None = None
    failures: int = 0
    fault: str = ""


@dataclass(frozen=True)
class Device:
    name: str
    has_started: bool
    is_retired: bool

    @property
    def is_healthy(self) -> bool:
        return self.has_started and not self.is_retired


class DevicePool:
    def __init__(
        self,
        discover: Callable[[], list[JudgeHandle]],
        options: JudgeOptions,
        on_notice: Callable[[str], None],
    ) -> None:
        """`discover` gives the same objects each time, and those of any nodes that have joined."""
        self._discover, self._on_notice = discover, on_notice
        self._options = options
        self._devices: dict[JudgeHandle, DeviceState] = {}
        self._changed = threading.Condition()
        self._handshakes: list[threading.Thread] = []
        self._environment: Environment | None = None
        self._discovered_at = -math.inf
        self._is_closed = False
        self._noticed: set[str] = set()
        self._notices: list[str] = []

    def start(self, *, with_triton: bool = True) -> None:
        """Starts every judge that is not running. If all are retired, each gets another chance."""
        with self._changed:
            self._options.with_triton = with_triton
            if time.monotonic() > self._discovered_at + _DISCOVERY_S:
                self._devices = {
                    s: self._devices.get(s) or DeviceState(s) for s in self._discover()
                }
                self._discovered_at = time.monotonic()
            if not self._live():
                self._environment = None
                self._devices = {judge: DeviceState(judge) for judge in self._devices}
            self._start_stopped()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for device in self._devices.values():
                if device.state == "idle":
                    self._stop(device)
            self._changed.notify_all()
        for thread in self._handshakes:
            thread.join()

    def devices(self) -> list[Device]:
        with self._changed:
            return [
                Device(m.judge.name, m.environment is not None, m.state == "retired")
                for m in self._devices.values()
            ]

    def count(self, but: Collection[DeviceState] = ()) -> int:
        with self._changed:
            return sum(device not in but for device in self._live())

    def environment(self) -> Environment:
        """The first device's environment. Other devices are used only if theirs is the same."""
        patient_until = time.monotonic() + _PRECEDENCE_S
        with self._changed:
            while self._environment is None:
                live = self._require_live()
                eligible = live if time.monotonic() > patient_until else live[:1]
                self._environment = next((m.environment for m in eligible if m.environment), None)
                if self._environment is None:
                    self._changed.wait(POLL_S)
            self._retire_unfit()
            environment = self._environment
        self.flush_notices()
        return environment

    def acquire(
        self, first: int, avoiding: Collection[DeviceState], should_stop: Callable[[], bool]
    ) -> DeviceState | None:
        """Waits for an idle device, from `first` on. The avoided serve only if no other is left."""
        while not should_stop():
            with self._changed:
                self._retire_unfit()
                live = self._require_live()
                live = live[first:] + live[:first]
                for device in [m for m in live if m not in avoiding] or live:
                    if device.state == "idle":
                        device.state = "busy"
                        return device
                self._changed.wait(POLL_S)
        return None

    def release(self, device: DeviceState, *, is_ready: bool, restart: bool) -> None:
        """Returns a device. Its judge is stopped unless `is_ready`: it faulted, or is mid-job."""
        with self._changed:
            device.state = "idle"
            if is_ready:
                device.failures = 0
            if not is_ready or self._is_closed:
                self._stop(device)
            self._retire_unfit()
            if restart:
                self._start_stopped()
            self._changed.notify_all()

    def record_failure(self, device: DeviceState, fault: str) -> None:
        """Counts a fault against a device, once another has done the same work without one."""
        with self._changed:
            device.failures, device.fault = device.failures + 1, fault
            self._retire_unfit()

    def flush_notices(self) -> None:
        """Notices are given on a caller's thread, and never while the lock is held."""
        with self._changed:
            notices, self._notices = self._notices, []
        for notice in notices:
            self._on_notice(notice)

    def _live(self) -> list[DeviceState]:
        return [device for device in self._devices.values() if device.state != "retired"]

    def _require_live(self) -> list[DeviceState]:
        if self._is_closed:
            raise NoDevice("the evaluator is closed")
        self._start_stopped()
        if live := self._live():
            return live
        faults = [device.fault for device in self._devices.values()]
        raise NoDevice("\n".join(dict.fromkeys(faults)) or "no device is left")

    def _retire_unfit(self) -> None:
        for device in self._live():
            if device.state not in ("idle", "stopped"):
                continue
            if device.failures >= _MOST_FAILURES:
                self._retire(device, f"it fails at work that others can do: {device.fault}")
            elif self._environment and device.environment not in (None, self._environment):
                assert device.environment
                self._retire(device, _difference(device.environment, self._environment))

    def _start_stopped(self) -> None:
        for device in self._devices.values():
            if device.state == "stopped" and not self._is_closed:
                try:
                    device.judge.start(self._options)
                except (FibenchError, OSError) as error:
                    self._retire(device, str(error))
                    continue
                device.state = "starting"
                thread = threading.Thread(target=self._handshake, args=[device], daemon=True)
                self._handshakes = [thread, *filter(threading.Thread.is_alive, self._handshakes)]
                thread.start()

    def _handshake(self, device: DeviceState) -> None:
        deadline, first = time.monotonic() + _START_TIMEOUT_S, None
        while not first and not self._is_closed and time.monotonic() < deadline:
            first = device.judge.receive(POLL_S)
        first = first or Fault(cause=f"its judge did not start in {_START_TIMEOUT_S} s")
        with self._changed:
            if self._is_closed:
                self._stop(device)
            elif isinstance(first, Fault):
                self._retire(device, first.cause)
            elif isinstance(first, JudgeStarted):
                device.environment, device.state = first.environment, "idle"
                if first.confinement_gap:
                    self._notice_once(first.confinement_gap)
            self._changed.notify_all()

    def _stop(self, device: DeviceState) -> None:
        device.judge.stop()
        device.state = "stopped"

    def _retire(self, device: DeviceState, fault: str) -> None:
        device.judge.close()
        device.state, device.fault = "retired", fault
        if self._live():
            self._notice_once(f"{device.judge.name} is retired: {fault}")

    def _notice_once(self, notice: str) -> None:
        if notice not in self._noticed:
            self._noticed.add(notice)
            self._notices.append(notice)


def _difference(own: Environment, chosen: Environment) -> str:
    has, others = own.hardware, chosen.hardware
    if has == others:
        has, others = str(own.libs), str(chosen.libs)
    return f"it has {has} where the first device has {others}, and their times cannot be pooled"
