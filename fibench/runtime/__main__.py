"""`python -m fibench.runtime PROGRAM.py ...` runs a program as the FIB_ variables ask."""

import multiprocessing
import runpy
import sys
from pathlib import Path

if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
    sys.exit("usage: python -m fibench.runtime (PROGRAM.py | -m MODULE) [ARGUMENT ...]")

from fibench.runtime.api import apply
from fibench.runtime.session import active

if not active.is_on:
    sys.exit("set FIB_ENABLE_TRACING=1 or FIB_ENABLE_APPLY=1, and FIB_DATASET_PATH")
# A spawned process unpickles its parent's configuration. This makes it import the API, which
# reads the FIB_ variables there too.
vars(multiprocessing.current_process())["_config"]["fibench"] = apply
if sys.argv[1] == "-m" and sys.argv[2:]:
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).absolute().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
