"""Which devices are starting, idle, busy or retired. Any thread may borrow an idle one."""

import math
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from fibench.errors import FibenchError
from fibench.evaluation.fleet.station import Station
from fibench.sandbox.channel import Message
from fibench.schema import Environment

POLL_S = 0.1
_START_TIMEOUT_S = 300
# How long the first device has to say what the hardware is, before a later one may.
_PRECEDENCE_S = 15
_DISCOVERY_S = 5
# In a row. One fault may be bad luck, such as the kernel ending the judge to free memory.
_MOST_STRIKES = 2


class NoDevice(FibenchError):
    """Every device is retired. It says nothing of the work that was asked for."""


@dataclass(eq=False)
class Member:
    station: Station
    state: Literal["stopped", "starting", "idle", "busy", "retired"] = "stopped"
    environment: Environment | None = None
    strikes: int = 0
    fault: str = ""


@dataclass(frozen=True)
class Device:
    name: str
    has_started: bool
    is_retired: bool

    @property
    def is_healthy(self) -> bool:
        return self.has_started and not self.is_retired


class Roster:
    def __init__(
        self,
        discover: Callable[[], list[Station]],
        options: Message,
        on_notice: Callable[[str], None],
    ) -> None:
        """`discover` gives the same objects each time, and those of any nodes that have joined."""
        self._discover, self._on_notice = discover, on_notice
        self._options: Message = options | {"with_triton": True}
        self._members: dict[Station, Member] = {}
        self._changed = threading.Condition()
        self._greeters: list[threading.Thread] = []
        self._environment: Environment | None = None
        self._discovered_at = -math.inf
        self._is_closed = False
        self._said: set[str] = set()
        self._unsaid: list[str] = []

    def start(self, *, with_triton: bool = True) -> None:
        """Starts every judge that is not running. If all are retired, each gets another chance."""
        with self._changed:
            self._options["with_triton"] = with_triton
            if time.monotonic() > self._discovered_at + _DISCOVERY_S:
                self._members = {s: self._members.get(s) or Member(s) for s in self._discover()}
                self._discovered_at = time.monotonic()
            if not self._live():
                self._environment = None
                self._members = {station: Member(station) for station in self._members}
            self._start_stopped()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for member in self._members.values():
                if member.state == "idle":
                    self._stop(member)
            self._changed.notify_all()
        for greeter in self._greeters:
            greeter.join()

    def devices(self) -> list[Device]:
        with self._changed:
            return [
                Device(m.station.name, m.environment is not None, m.state == "retired")
                for m in self._members.values()
            ]

    def count(self, but: Collection[Member] = ()) -> int:
        with self._changed:
            return sum(member not in but for member in self._live())

    def environment(self) -> Environment:
        """That of the first device. Others are used only if theirs is the same."""
        patient_until = time.monotonic() + _PRECEDENCE_S
        with self._changed:
            while self._environment is None:
                live = self._require_live()
                eligible = live if time.monotonic() > patient_until else live[:1]
                self._environment = next((m.environment for m in eligible if m.environment), None)
                if self._environment is None:
                    self._changed.wait(POLL_S)
            self._review()
            environment = self._environment
        self.tell()
        return environment

    def borrow(
        self, first: int, avoiding: Collection[Member], should_stop: Callable[[], bool]
    ) -> Member | None:
        """Waits for an idle device, from `first` on. The avoided serve only if no other is left."""
        while not should_stop():
            with self._changed:
                self._review()
                live = self._require_live()
                live = live[first:] + live[:first]
                for member in [m for m in live if m not in avoiding] or live:
                    if member.state == "idle":
                        member.state = "busy"
                        return member
                self._changed.wait(POLL_S)
        return None

    def give_back(self, member: Member, *, is_ready: bool, restart: bool) -> None:
        """A judge that is not ready has faulted, or is in the middle of a job."""
        with self._changed:
            member.state = "idle"
            if is_ready:
                member.strikes = 0
            if not is_ready or self._is_closed:
                self._stop(member)
            self._review()
            if restart:
                self._start_stopped()
            self._changed.notify_all()

    def strike(self, member: Member, fault: str) -> None:
        """For a fault in work that another device then did without one."""
        with self._changed:
            member.strikes, member.fault = member.strikes + 1, fault
            self._review()

    def tell(self) -> None:
        """Notices are given on a caller's thread, and never while the lock is held."""
        with self._changed:
            notices, self._unsaid = self._unsaid, []
        for notice in notices:
            self._on_notice(notice)

    def _live(self) -> list[Member]:
        return [member for member in self._members.values() if member.state != "retired"]

    def _require_live(self) -> list[Member]:
        if self._is_closed:
            raise NoDevice("the evaluator is closed")
        self._start_stopped()
        if live := self._live():
            return live
        faults = [member.fault for member in self._members.values()]
        raise NoDevice("\n".join(dict.fromkeys(faults)) or "no device is left")

    def _review(self) -> None:
        for member in self._live():
            if member.state not in ("idle", "stopped"):
                continue
            if member.strikes >= _MOST_STRIKES:
                self._retire(member, f"it fails at work that others can do: {member.fault}")
            elif self._environment and member.environment not in (None, self._environment):
                assert member.environment
                self._retire(member, _difference(member.environment, self._environment))

    def _start_stopped(self) -> None:
        for member in self._members.values():
            if member.state == "stopped" and not self._is_closed:
                try:
                    member.station.start(dict(self._options))
                except (FibenchError, OSError) as error:
                    self._retire(member, str(error))
                    continue
                member.state = "starting"
                greeter = threading.Thread(target=self._greet, args=[member], daemon=True)
                self._greeters = [greeter, *filter(threading.Thread.is_alive, self._greeters)]
                greeter.start()

    def _greet(self, member: Member) -> None:
        deadline, greeting = time.monotonic() + _START_TIMEOUT_S, None
        while not greeting and not self._is_closed and time.monotonic() < deadline:
            greeting = member.station.receive(POLL_S)
        greeting = greeting or {"fault": f"its judge did not start in {_START_TIMEOUT_S} s"}
        with self._changed:
            if self._is_closed:
                self._stop(member)
            elif "fault" in greeting:
                self._retire(member, greeting["fault"])
            else:
                member.environment = Environment.model_validate(greeting["environment"])
                member.state = "idle"
                if greeting["gap"]:
                    self._say_once(greeting["gap"])
            self._changed.notify_all()

    def _stop(self, member: Member) -> None:
        member.station.stop()
        member.state = "stopped"

    def _retire(self, member: Member, fault: str) -> None:
        member.station.release()
        member.state, member.fault = "retired", fault
        if self._live():
            self._say_once(f"{member.station.name} is retired: {fault}")

    def _say_once(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            self._unsaid.append(notice)


def _difference(own: Environment, chosen: Environment) -> str:
    has, others = own.hardware, chosen.hardware
    if has == others:
        has, others = str(own.libs), str(chosen.libs)
    return f"it has {has} where the first device has {others}, and their times cannot be pooled"
