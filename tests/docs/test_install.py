"""The built package works outside the checkout."""

import os
import subprocess
import sys

import pytest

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
