"""The main job: submit a solution, evaluate it, and read the traces."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import fibench

DEFINITION = "rmsnorm_h4096"
SOLUTIONS = {
    "mine": "torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-5)",
    # Off by too little for a fixed tolerance to notice on inputs of the usual size.
    "wrong_epsilon": "torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-3)",
}


def command(*arguments, expect=0):
    print("\n$ fibench", *arguments, flush=True)
    if subprocess.call([sys.executable, "-m", "fibench", *arguments]) != expect:
        sys.exit("The demo did not go as it should; try `fibench doctor`.")


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    os.environ.pop("FIB_DATASET_PATH", None)
    command("init", ".")
    for name, expression in SOLUTIONS.items():
        Path(f"{name}.py").write_text(
            f"import torch\ndef run(x, weight):\n    return {expression}\n"
        )
        command("submit", f"{name}.py", "--definition", DEFINITION)
    workloads = [f"batch_size={rows}" for rows in (1, 16, 170)]
    command("eval", "--definition", DEFINITION, "--workload", *workloads, expect=1)

    print('\n>>> fibench.load_traces(".")')
    columns = ["solution", "batch_size", "status", "kernel_ms", "speedup_factor"]
    print(fibench.load_traces(".")[columns].to_string())
