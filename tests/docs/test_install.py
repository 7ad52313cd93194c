"""The built package works outside the checkout."""

import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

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


def test_the_oldest_safetensors_that_is_allowed_knows_fp4():
    """0.5.3 refuses a whole file that holds an F4 tensor, and 0.6.1 is the next release."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = {one.name: one.specifier for one in map(Requirement, project["dependencies"])}
    assert "0.5.3" not in required["safetensors"]


def test_nothing_that_is_installed_replaces_torchs_cupti():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "cupti" not in str([project["dependencies"], project["optional-dependencies"]])
