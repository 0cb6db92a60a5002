"""The checks of `benchmarks.gpu`, each in a process that sees the GPUs. Without a GPU they are skipped."""

import ctypes.util
import os
import subprocess
import sys

import pytest

from benchmarks.gpu import CHECKS
from tests.shared import ROOT


@pytest.fixture(scope="module")
def gpu_environment():
    """The environment as it was before conftest.py hid the GPUs."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ["HIDDEN_CUDA_DEVICES"]}
    if environment["CUDA_VISIBLE_DEVICES"] == "all":
        del environment["CUDA_VISIBLE_DEVICES"]
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    # Without a driver, PyTorch need not be imported to ask.
    if not ctypes.util.find_library("cuda") or subprocess.run(probe, env=environment).returncode:
        pytest.skip("There is no GPU.")
    return environment


@pytest.mark.parametrize("part", CHECKS)
def test_on_a_gpu(gpu_environment, part):
    subprocess.run([sys.executable, "-m", "benchmarks.gpu", part], cwd=ROOT, env=gpu_environment, check=True)
