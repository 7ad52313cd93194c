"""The datasets that both tools are given."""

import shutil
import sys
from pathlib import Path

from fibench import Dataset, Solution, Workload
from fibench.schema import BlobInput

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import toys

HERE = Path(__file__).parent
BUNDLED = Dataset(HERE.parent)
DECODE = "gqa_paged_decode_h32_kv8_d128_ps1"
MLA = "mla_paged_prefill_causal_h16_ckv512_kpe64_ps1"
RMSNORM = "rmsnorm_h4096"
RMSNORM_WORKLOADS = [
    Workload(
        axes={"batch_size": rows},
        inputs={"hidden_states": {"type": "random"}, "weight": {"type": "random"}},
        uuid=f"rows-{rows}",
    )
    for rows in (1, 7, 16, 64, 170, 1024, 8804, 14418)
]


def solution(definition, file, variant=0):
    source = (HERE / "solutions" / file).read_text().replace("VARIANT = 0", f"VARIANT = {variant}")
    return Solution(
        name=f"{Path(file).stem}_{variant}",
        definition=definition,
        author="benchmarks",
        spec={
            "language": "triton" if "triton" in source else "python",
            "target_hardware": ["NVIDIA H100"],
            "entry_point": "main.py::run",
            "destination_passing_style": False,
        },
        sources=[{"path": "main.py", "content": f"{source}\n# Variant {variant}\n"}],
    )


def rmsnorm_solutions(variants):
    return [solution(RMSNORM, "rmsnorm.py", variant) for variant in variants]


def write_dataset(root, definition, solutions, workloads, blobs_from=None):
    """Adds to the dataset at `root`, copying the workloads' blobs from another."""
    dataset = toys.write_dataset(root, definition, solutions, workloads)
    for source in (source for workload in workloads for source in workload.inputs.values()):
        if isinstance(source, BlobInput):
            (root / source.path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(blobs_from.root / source.path, root / source.path)
    return dataset
