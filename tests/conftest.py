import os
import shutil
from pathlib import Path

import pytest

# Exactness is tested on the CPU. tests/test_gpu.py gives the GPUs back to the processes that it starts.
os.environ.setdefault("HIDDEN_CUDA_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

from openvocab import compat  # noqa: F401  # before a test imports its oracle from OpenMMLab


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["OPENVOCAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder with train.json (24 images) and val.json (9)."""
    from openvocab.data.shapes import draw_dataset

    folder = tmp_path_factory.mktemp("shapes")
    draw_dataset(folder, train_images=24, val_images=9)
    return folder


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    """A random v2-N with masks that finds many things."""
    from tests.builders import save_lively, yolo_config

    return save_lively(tmp_path_factory.mktemp("model") / "model.safetensors", yolo_config(masks=True))


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """A folder of the files that format version 1 wrote."""
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).parent / "stored/1.zip", folder)
    return folder


@pytest.fixture
def cli(capfd):
    """Runs a command, and gives its exit status, standard output and standard error."""
    from openvocab.cli import main

    def run(*arguments):
        capfd.readouterr()
        return main([str(each) for each in arguments]), *capfd.readouterr()

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must end in one message and status 2, and gives the message."""

    def run(*arguments):
        status, _, errors = cli(*arguments)
        assert status == 2, errors
        assert errors.count("openvocab: ") == 1
        assert "Traceback" not in errors
        return errors

    return run
