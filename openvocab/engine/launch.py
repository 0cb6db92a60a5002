"""Joining the other processes of a job, whichever launcher started it."""

import os
from datetime import timedelta

import torch
from mmengine.dist import init_dist

from openvocab.hardware import choose_device


def find_launcher() -> str:
    """As MMEngine names them. A Slurm allocation alone is no launcher: the tasks must come from srun."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return "pytorch"
    return "slurm" if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 else "none"


def join_job(launcher: str, timeout: int) -> None:
    """NCCL on GPUs, and gloo on CPUs. timeout: the seconds that a rank waits for the others."""
    on_gpu = choose_device().type == "cuda"
    if launcher == "none" or torch.distributed.is_initialized():
        return
    if on_gpu:
        if launcher == "slurm" and torch.cuda.device_count() == 1:
            os.environ["SLURM_LOCALID"] = "0"  # --gpus-per-task shows each task only its own
        init_dist(launcher, "nccl", timeout=timeout)
        return
    if launcher == "slurm":  # MMEngine's own set-up asks for a GPU
        os.environ |= {"RANK": os.environ["SLURM_PROCID"], "WORLD_SIZE": os.environ["SLURM_STEP_NUM_TASKS"]}
        os.environ.setdefault("MASTER_PORT", "29500")
    torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=timeout))


def leave_job() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
