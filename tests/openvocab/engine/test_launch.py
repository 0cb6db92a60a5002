"""How a process finds its device and the other ranks, and waits for them."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import mmengine.device
import pytest
import torch

from openvocab.engine import jobs, launch
from openvocab.errors import UserError
from openvocab.files import read_json
from tests.builders import write_config
from tests.shared import ROOT

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_PROCID": "1", "SLURM_LOCALID": "1"}


@pytest.fixture
def join(monkeypatch):
    """Joins a job on a node with pretended GPUs, and returns what PyTorch was told. Nothing connects."""

    def run(variables, gpus, **options):
        told = {}
        monkeypatch.setattr(mmengine.device.utils, "DEVICE", "mps")
        with (
            patch.dict(os.environ, variables),
            patch.multiple(
                torch.cuda,
                is_available=lambda: gpus > 0,
                device_count=lambda: gpus,
                get_device_capability=lambda device: (9, 0),
                get_arch_list=lambda: ["sm_90"],
                set_device=lambda device: told.update(gpu=device.index),
            ),
            patch("torch.distributed.init_process_group", lambda backend, timeout: told.update(backend=backend)),
        ):
            launch.join_job(launch.find_launcher(), **options)
            address = {name: os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT")}
            return address | told | {"mmengine": mmengine.device.get_device()}

    return run


@pytest.mark.parametrize(
    ("variables", "gpus", "backend", "expected"),
    [
        (TORCHRUN, 2, None, ("nccl", 1, "cuda")),
        (TORCHRUN, 1, "gloo", ("gloo", 0, "cuda")),
        (TORCHRUN, 0, "nccl", ("gloo", None, "cpu")),
        (SRUN, 2, None, ("nccl", 1, "cuda")),
        (SRUN, 1, None, ("nccl", 0, "cuda")),  # --gpus-per-task
    ],
)
def test_a_rank_gets_its_backend_and_gpu(join, variables, gpus, backend, expected):
    told = join(variables, gpus, backend=backend)
    assert (told["backend"], told.get("gpu"), told["mmengine"]) == expected


@pytest.mark.parametrize(
    ("variables", "gpus", "backend", "message"),
    [
        (TORCHRUN | {"LOCAL_RANK": ""}, 2, None, "LOCAL_RANK is not"),
        (TORCHRUN | {"MASTER_PORT": ""}, 0, None, "MASTER_PORT is not"),
        (TORCHRUN, 1, None, "backend=gloo"),
        (TORCHRUN, 2, "ncl", "nccl or gloo"),
        (SRUN | {"SLURM_STEP_NUM_NODES": "2"}, 2, None, "Set MASTER_ADDR"),
    ],
)
def test_a_faulty_launch_is_explained(join, variables, gpus, backend, message):
    with pytest.raises(UserError, match=message):
        join(variables, gpus, backend=backend)


def test_slurm_jobs_and_steps_have_ports_of_their_own(join):
    def port(job, step, **more):
        return join(SRUN | {"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)} | more, 0)["MASTER_PORT"]

    assert len({port(job, step) for job in range(4_000_000, 4_000_020) for step in range(3)}) == 60
    assert port(7, 0) == port(7, 0, SLURM_PROCID="0")
    assert port(7, 0, MASTER_PORT="12345") == "12345"


def test_slurm_names_the_first_node(join, tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\n[ "$*" = "show hostnames n[3-4]" ] && printf "n3\\nn4\\n"\n')
    (tmp_path / "scontrol").chmod(0o755)
    nodes = {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "n[3-4]", "PATH": str(tmp_path)}
    assert join(SRUN | nodes, 0)["MASTER_ADDR"] == "n3"


def test_mmengine_takes_our_device(join, monkeypatch, tmp_path, shapes):
    assert join({}, 2, device="cuda:1")["gpu"] == 1
    assert join({}, 2, device="cpu")["mmengine"] == "cpu"
    monkeypatch.setattr(mmengine.device.utils, "DEVICE", "mps")  # as on a Mac
    assert jobs.build_runner(jobs.read_config(write_config(tmp_path, shapes)), tmp_path).detector.device.type == "cpu"


def test_finetune_runs_on_the_named_device(cli, refused, monkeypatch, tmp_path, shapes, model_file):
    arguments = ["finetune", model_file, shapes, "--work-dir", tmp_path, "--epochs", 1, "--size", 64, "--device"]
    assert "no device cuda:1" in refused(*arguments, "cuda:1")
    for module in ("engine.launch", "apis.finetuning.job", "hardware"):  # any step that chose for itself would fail
        monkeypatch.setattr(f"openvocab.{module}.choose_device", torch.device)
    assert cli(*arguments, "cpu", "--mode", "prompts")[0] == 0


def test_ranks_wait_for_embedding_and_scoring_beyond_the_timeout(tmp_path, shapes):
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = TORCHRUN | {"MASTER_PORT": str(server.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, Path(__file__).with_name("slow_rank.py"), write_config(tmp_path, shapes), tmp_path]
    environment = os.environ | job | {"PYTHONPATH": str(ROOT)}
    ranks = [subprocess.Popen(command, env=environment | {"RANK": str(rank)}) for rank in range(2)]
    assert [rank.wait(timeout=400) for rank in ranks] == [0, 0]
    assert "AP" in read_json(tmp_path / "metrics.json")
