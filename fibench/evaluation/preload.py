"""The evaluator's fork server, which imports torch and Triton ahead and never starts CUDA."""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import threading
import time
from importlib import import_module
from importlib.util import find_spec

from fibench.build.cache import cache_root
from fibench.sandbox import forkserver
from fibench.sandbox.supervisor import die_with_parent, prepare_confinement

_AWAKE_S = 5


def serve(server: socket.socket) -> None:
    # Importing torch makes many objects and almost no garbage.
    gc.disable()
    # Triton waits for its compilers, which fails if the caller ignored this signal.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # The caller is still planning, and has yet to say whether Triton is needed.
    import_module("numpy")
    import_module("fibench.evaluation.messages").build_validators()
    judge, files = forkserver.next_request(server)
    has_gpu = judge.options["device"] != "cpu" and os.path.exists("/dev/nvidiactl")
    with_triton = has_gpu and judge.options["with_triton"] and bool(find_spec("triton"))
    if has_gpu:
        _wake_driver()
    _preload(with_triton=with_triton)
    forkserver.fork(server, judge, files)
    if with_triton:
        # Only workers need this, so it can overlap the judge's start.
        _load_triton_driver()
        gc.freeze()
    forkserver.serve(server)


def _wake_driver() -> None:
    """The first process to open an idle GPU waits 0.2 s. This one does so during the imports."""
    if os.fork() == 0:
        try:
            os.closerange(0, os.sysconf("SC_OPEN_MAX"))
            die_with_parent()
            ctypes.CDLL("libcuda.so.1").cuInit(0)
            time.sleep(_AWAKE_S)
        finally:
            os._exit(0)


def _preload(*, with_triton: bool) -> None:
    warming = None
    if with_triton:
        os.environ["TRITON_CACHE_DIR"] = str(cache_root() / "triton")
        import_module("triton")
        warming = threading.Thread(target=_hash_triton)
        warming.start()
    import_module("fibench.evaluation.judge.main")
    import_module("fibench.evaluation.worker.main")
    prepare_confinement()
    if warming:
        warming.join()
    # Frozen objects are never scanned, so the children go on sharing their pages.
    gc.freeze()


def _hash_triton() -> None:
    """Each process would spend 0.6 s hashing Triton's library; here it overlaps torch's import."""
    with contextlib.suppress(Exception):
        import_module("triton.runtime.cache").triton_key()


def _load_triton_driver() -> None:
    """Each solution would compile the driver's shim into its own cache. It does not start CUDA."""
    with contextlib.suppress(Exception):
        nvidia = import_module("triton.backends.nvidia.driver")
        import_module("triton.runtime").driver.set_active(nvidia.CudaDriver())
        import_module("triton.backends.nvidia.compiler").get_ptxas_version(90)
        # The first launch of any kernel imports this.
        import_module("triton.experimental.gluon")
