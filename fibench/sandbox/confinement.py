"""Confines the calling process. This must happen before it starts any thread."""

import contextlib
import ctypes
import os
import re
import resource
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import py_landlock as landlock
from py_landlock import AccessFs
from py_landlock.abi import get_supported_fs, get_supported_net, get_supported_scope
from py_landlock.prctl import set_no_new_privs

from fibench.sandbox import seccomp
from fibench.sandbox.paths import project_folders, readable_paths
from fibench.sandbox.policy import Policy

WRITABLE = ("tmp", "home")
"""The parts of a scratch folder that the process may write to."""
INPUTS = "inputs"
"""The part of a scratch folder where the owner puts files for the process to read."""
_MAX_PROCESSES = 32_768
_READ = AccessFs.READ_FILE | AccessFs.EXECUTE
_DEVICE = AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.IOCTL_DEV
_OWN = ~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK)
_CAPABILITY_VERSION_3 = 0x20080522
_CAP_DAC_OVERRIDE, _CAP_PERFMON = 1, 38


def landlock_version() -> int:
    try:
        version = int(landlock.get_abi_version())
    except landlock.LandlockError:
        return 0
    # Version 1 forbids every rename between folders, which breaks compile caches.
    return version if version > 1 else 0


def is_confined() -> bool:
    """Whether a solution on this machine is kept from the user's files and from the network."""
    return bool(landlock_version()) and seccomp.is_available()


def confinement_gap() -> str | None:
    """What this machine cannot defend, in plain words."""
    if not landlock_version():
        return (
            "this kernel has no usable Landlock (Linux 5.19 or later), so solutions can read and "
            "write your files"
        )
    if not seccomp.is_available():
        return (
            "libseccomp is not installed, so solutions can use sockets and change the modes of "
            "your files; install it, for example with `apt-get install libseccomp2`"
        )
    if landlock_version() < 6:
        return "before Linux 6.12, a solution can send signals to your other processes"
    return None


def confine(scratch: Path, policy: Policy, *, under_tool: bool) -> list[int]:
    """Returns the descriptors on which the supervisor is to answer calls."""
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_NPROC: _MAX_PROCESSES,
        resource.RLIMIT_FSIZE: policy.disk_bytes,
        resource.RLIMIT_DATA: policy.memory_bytes,
    }
    for kind, limit in limits.items():
        assert limit is not None
        present = resource.getrlimit(kind)[1]
        lowest = limit if present == resource.RLIM_INFINITY else min(limit, present)
        resource.setrlimit(kind, (lowest, lowest))
    with contextlib.suppress(OSError):
        # If memory runs out, the kernel is to kill this process and not the judge.
        Path("/proc/self/oom_score_adj").write_text("1000")
    # root could lift the limits or load modules. It keeps only the capability to pass file
    # permissions, without which it might not read its own Python.
    kept = [_CAP_DAC_OVERRIDE] if os.geteuid() == 0 else []
    kept += [_CAP_PERFMON] if policy.with_counters and _guards_counters() else []
    # Without this, root would have all its capabilities again after an exec.
    set_no_new_privs()
    has_seccomp = seccomp.is_available()
    if landlock_version():
        _restrict(_grants(scratch, policy, under_tool=under_tool))
    _keep_capabilities(kept)
    return seccomp.restrict_calls(may_accept=under_tool) if has_seccomp else []


def _guards_counters() -> bool:
    parameters = Path("/proc/driver/nvidia/params")
    return parameters.exists() and "RmProfilingAdminOnly: 1" in parameters.read_text()


def _keep_capabilities(kept: Sequence[int]) -> None:
    """Of those that it has: asking for another would fail, and so drop none."""
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    # Effective, permitted and inheritable, for the low 32 capabilities and then the high.
    sets = (ctypes.c_uint32 * 6)()
    libc.capget(header, sets)
    high, low = divmod(sum(1 << number for number in kept) & (sets[4] << 32 | sets[1]), 1 << 32)
    libc.capset(header, (ctypes.c_uint32 * 6)(low, low, 0, high, high, 0))


def _grants(scratch: Path, policy: Policy, *, under_tool: bool) -> Iterator[tuple[Path, AccessFs]]:
    yield from ((scratch / name, _OWN) for name in WRITABLE)
    # Raw disks are in /dev, so devices are granted one by one.
    devices = [Path("/dev", name) for name in ("null", "zero", "full", "random", "urandom")]
    if policy.with_gpu:
        devices += [*Path("/dev").glob("nvidia*"), Path("/dev/dxg")]
    yield from ((device, _DEVICE) for device in devices)
    # CUDA names its threads through /proc.
    yield Path("/proc/self"), AccessFs.WRITE_FILE | AccessFs.TRUNCATE
    readable = [scratch / INPUTS, Path("/proc/self"), *readable_paths(policy)]
    if under_tool:
        # A tool has loaded some of its libraries into this process, and will load others.
        loaded = re.findall(r" (/\S+)/\S+\.so$", Path("/proc/self/maps").read_text(), re.MULTILINE)
        readable += [library for folder in {*loaded} for library in Path(folder).glob("*.so*")]
    yield from ((path, _READ | AccessFs.READ_DIR if path.is_dir() else _READ) for path in readable)
    # Python lists a folder to find the modules in it.
    listed = (*project_folders(), *map(Path, policy.allow_read))
    yield from ((folder, AccessFs.READ_DIR) for folder in listed)


def _restrict(grants: Iterable[tuple[Path, AccessFs]]) -> None:
    """No rule grants TCP, or signals to other processes, so both are refused."""
    version = landlock.get_abi_version()
    known = get_supported_fs(version)
    ruleset = landlock.create_ruleset(
        landlock.RulesetAttr(known, get_supported_net(version), get_supported_scope(version))
    )
    for path, access in grants:
        try:
            file = os.open(path, os.O_PATH)
        except OSError:
            continue  # This machine does not have it.
        # Pipes and the like take no rules, and so stay out of reach.
        with contextlib.suppress(landlock.LandlockError):
            landlock.add_rule(ruleset, landlock.PathBeneathAttr(access & known, file))
        if str(path).startswith("/proc/"):
            # A rule in /proc lasts only while its file is held open.
            os.set_inheritable(file, True)
        else:
            os.close(file)
    landlock.restrict_self(ruleset, None)
    os.close(ruleset)
