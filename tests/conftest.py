import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

SHARED = Path(__file__).parents[2] / "shared"
HAS_GPU = bool(shutil.which("nvidia-smi")) and not subprocess.call(
    ["nvidia-smi", "-L"], stdout=subprocess.DEVNULL
)


def pytest_ignore_collect(collection_path):
    """By default pytest skips any folder named `build`, but ours holds tests."""
    return False if collection_path == Path(__file__).with_name("build") else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def shared():
    """Public data and seed results, which lie beside the checkout where they exist."""
    if not SHARED.is_dir():
        pytest.skip("needs the shared data folder")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("FIB_DATASET_PATH", raising=False)
        yield


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit code, stdout and stderr."""
    from fibench.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def bench(request, tmp_path_factory):
    """An open evaluator on each device, over an empty dataset."""
    from tests.support.toys import Bench

    with Bench(tmp_path_factory.mktemp("dataset"), request.param) as opened:
        yield opened
