"""The system calls that a solution may make. This closes what Landlock does not cover."""

import ctypes
import errno
import os
import socket
import struct
from functools import cache

_ALLOWED = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close
    close_range creat dup dup2 dup3 fcntl flock fsync fdatasync ftruncate fadvise64 readahead
    sendfile splice copy_file_range pipe pipe2 stat fstat lstat newfstatat statx statfs fstatfs
    access faccessat faccessat2 readlink readlinkat getdents getdents64 getcwd chdir fchdir umask
    mkdir mkdirat mknod mknodat rmdir rename renameat renameat2 link linkat symlink symlinkat
    unlink unlinkat
    brk mmap munmap mremap mprotect madvise msync mincore mlock munlock memfd_create membarrier
    mbind get_mempolicy set_mempolicy
    clone clone3 fork vfork execve exit exit_group wait4 waitid pidfd_open setsid setpgid prctl
    arch_prctl set_tid_address set_robust_list rseq futex restart_syscall
    kill tkill tgkill rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigpending
    rt_sigtimedwait sigaltstack signalfd4 pause alarm setitimer getitimer
    timer_create timer_settime timer_gettime timer_delete timerfd_create timerfd_settime
    timerfd_gettime nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait
    eventfd eventfd2 sched_yield sched_getaffinity sched_setaffinity sched_getparam
    sched_getscheduler sched_get_priority_max sched_get_priority_min getpriority getcpu
    getpid getppid gettid getpgid getpgrp getsid getuid geteuid getresuid getgid getegid
    getresgid getgroups getrlimit setrlimit getrusage getrandom uname sysinfo capget capset
    bind listen shutdown getsockname getpeername getsockopt setsockopt
    sendto sendmsg recvfrom recvmsg
"""
# Only the supervisor can tell whose file these are about. See attributes.py.
SUPERVISED = ("chmod", "fchmod", "fchmodat", "utimensat")
# cp, sed and install try to copy a file's access control list, and fail on a plain refusal.
_EXTENDED_ATTRIBUTES = [
    f"{form}{verb}xattr" for form in ("", "l", "f") for verb in ("list", "get", "set", "remove")
]
# The second byte of an ioctl names its driver: NVIDIA's two, WSL's, and terminals and pipes.
_IOCTL_TYPES = (*range(8), ord("F"), ord("G"), ord("T"))
# glibc falls back to an older call only if a newer one seems not to exist.
_NEWER_CALLS = range(424, 512)
_SET_MODE_FILTER, _SPEC_ALLOW, _NEW_LISTENER = 1, 4, 8


@cache
def is_available() -> bool:
    try:
        return bool(_program(may_accept=False, is_supervised=True))
    except (RuntimeError, OSError):
        return False


@cache
def number_of(call: str) -> int:
    """Negative if this architecture has no such call."""
    import pyseccomp

    return int(pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, call))


def restrict_calls(*, may_accept: bool) -> list[int]:
    """Installs the filter. Returns the descriptor for the supervisor to listen on, if any.

    `may_accept` is for NVIDIA's tools, which connect to a socket in the process that they watch.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    # Without _SPEC_ALLOW, older kernels turn on a mitigation that would slow the solution down.
    # Some container runtimes take no flags, or hold the only listener that a process can have.
    for flags in (_SPEC_ALLOW | _NEW_LISTENER, 0):
        code = ctypes.create_string_buffer(_program(may_accept=may_accept, is_supervised=flags > 0))
        header = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
        if (listener := libc.syscall(number_of("seccomp"), _SET_MODE_FILTER, flags, header)) >= 0:
            return [listener] if flags else []
    raise OSError(ctypes.get_errno(), "the seccomp filter cannot be installed")


@cache
def _program(*, may_accept: bool, is_supervised: bool) -> bytes:
    """The filter as BPF. The fork server compiles it once, for all its children."""
    # It raises a RuntimeError where libseccomp is not installed.
    from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, NOTIFY, Arg, SyscallFilter

    rules = SyscallFilter(ERRNO(errno.EPERM))
    allowed = {*map(number_of, _ALLOWED.split() + ["accept", "accept4"] * may_accept)}
    for number in allowed:
        rules.add_rule(ALLOW, number)
    for number in {*_NEWER_CALLS} - allowed:
        rules.add_rule(ERRNO(errno.ENOSYS), number)
    for call in SUPERVISED if is_supervised else ():
        rules.add_rule(NOTIFY, call)
    # CUDA does not start without a Unix socket. Nothing can be connected, and these two kinds,
    # unlike datagrams, send nothing without a connection.
    for call in ("socket", "socketpair"):
        for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
            rules.add_rule(ALLOW, call, Arg(0, EQ, socket.AF_UNIX), Arg(1, MASKED_EQ, 0xF, kind))
    # Before Linux 6.2, Landlock lets a file be truncated by opening it for reading.
    for call, flags in (("open", 1), ("openat", 2)):
        for mask, value in ((os.O_TRUNC, 0), (os.O_ACCMODE, 1), (os.O_ACCMODE, 2)):
            rules.add_rule(ALLOW, call, Arg(flags, MASKED_EQ, mask, value))
    for kind_of_ioctl in _IOCTL_TYPES:
        rules.add_rule(ALLOW, "ioctl", Arg(1, MASKED_EQ, 0xFF00, kind_of_ioctl << 8))
    # These may change only the calling process.
    rules.add_rule(ALLOW, "prlimit64", Arg(0, EQ, 0))
    rules.add_rule(ALLOW, "setpriority", Arg(0, EQ, os.PRIO_PROCESS), Arg(1, EQ, 0))
    # Callers do without these, as on a simpler file system. fallocate could fill the disk faster
    # than the supervisor looks.
    for call in ("fallocate", *_EXTENDED_ATTRIBUTES):
        rules.add_rule(ERRNO(errno.EOPNOTSUPP), call)
    with open(os.memfd_create("filter"), "rb") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
