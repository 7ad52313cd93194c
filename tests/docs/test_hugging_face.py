"""The whole loop on a pretrained model, which the first run downloads."""

import os
import subprocess
import sys

from tests.support.manual import ROOT


def test_a_kernel_wins_on_a_models_own_workloads_and_keeps_its_logits():
    options = ["--tokens", "4", "--rounds", "1", "--workloads", "2"]
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/hugging_face.py", *options],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        text=True,
    )
    # 30 layers, each with a key and a value projection, for 4 tokens.
    assert "gemm_n192_k576_float32: 240 calls, 2 of 2 results pass" in output
    assert "rmsnorm_h576_float32 batch_size=1: rms_norm, as it is the fastest" in output
    assert "the same token at 4 of 4 steps\nthe logits match" in output
