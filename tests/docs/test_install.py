"""The built package works outside the checkout."""

import os
import subprocess
import sys
import tomllib

import pytest
import torch
from packaging.requirements import Requirement
from safetensors.torch import save_file

from fibench.dataset.workload_check import open_blob
from fibench.inputs.tensors import FP4, same_bits
from tests.support.manual import ROOT


def test_wheel_can_lay_out_a_dataset_and_evaluate_it(tmp_path):
    site = tmp_path / "site"
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", site, ROOT]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def fibench(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        command = [site / "bin/fibench", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    fibench("init", ".")
    (tmp_path / "where.py").write_text("import fibench\ndef run(x, w): raise OSError(fibench)")
    assert "1/1" in fibench("eval", "--definition", "rmsnorm_h4096", "--workload", "batch_size=1")
    with pytest.raises(subprocess.CalledProcessError) as failed:
        fibench(
            "eval",
            "--definition",
            "rmsnorm_h4096",
            "--solution",
            "where.py",
            "--workload",
            "batch_size=1",
        )
    assert str(site / "fibench") in failed.value.output


def test_the_oldest_safetensors_that_is_allowed_knows_fp4(tmp_path):
    """0.5.3 refuses a whole file that holds an F4 tensor, and 0.6.1 is the next release."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = {one.name: one.specifier for one in map(Requirement, project["dependencies"])}
    assert "0.5.3" not in required["safetensors"]
    packed = torch.arange(8, dtype=torch.uint8).view(2, 4).view(FP4)
    save_file({"x": packed}, tmp_path / "fp4.safetensors")
    assert same_bits(open_blob(tmp_path / "fp4.safetensors", "pt").get_tensor("x"), packed)


def test_nothing_that_is_installed_replaces_torchs_cupti():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "cupti" not in str([project["dependencies"], project["optional-dependencies"]])
