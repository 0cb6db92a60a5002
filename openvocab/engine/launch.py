"""Joining the other processes of a job, whichever launcher started it, and waiting for them."""

import os
import subprocess
from datetime import timedelta
from functools import cache
from typing import cast

import torch
from torch import distributed

from openvocab.errors import UserError
from openvocab.hardware import choose_device, use_device

_LONGEST_WORK = timedelta(days=7)
_SLURM_PORTS = range(15000, 29000)  # below torchrun's default, and below those that Linux hands out
_PORTS_BETWEEN_STEPS = 1009  # so that a job's second step does not get the port of the next job


def find_launcher() -> str:
    """The launcher that started this process, as MMEngine names them.

    A Slurm allocation alone is no launcher: the tasks must come from srun.
    """
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return "pytorch"
    return "slurm" if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 else "none"


def choose_launcher(named: str | None) -> str:
    """The launcher that started this process. named: what `--launcher` says, which must agree."""
    found = find_launcher()
    if named == "pytorch" and found != named:
        raise UserError("The launcher is pytorch, but RANK and WORLD_SIZE are not set. Start the job with torchrun.")
    if named == "slurm" and "SLURM_PROCID" not in os.environ:
        raise UserError("The launcher is slurm, but SLURM_PROCID is not set. Start the job with srun.")
    if named not in (None, "none", "pytorch", "slurm"):
        raise UserError(f"The launcher is {named}. Use pytorch for torchrun, or slurm for srun.")
    return found


def join_job(launcher: str, timeout: int = 1800, backend: str | None = None, device: str | None = None) -> torch.device:
    """Choose this process's device, for MMEngine too, and connect to the other ranks. Returns the device.

    launcher: from `find_launcher`.
    timeout: the seconds that a rank waits for the others in a collective, except in `long_wait_group`.
    backend: "nccl", the default on GPUs, or "gloo", which lets several ranks share a GPU. CPUs always use gloo.
    device: by default a GPU if there is one. A launcher decides which GPU.
    """
    chosen = choose_device(device)
    if launcher == "none" or distributed.is_initialized():
        use_device(chosen)
    else:
        if backend not in (None, "nccl", "gloo"):
            raise UserError(f"env_cfg.dist_cfg.backend is {backend!r}. Use nccl or gloo.")
        backend = (backend or "nccl") if chosen.type == "cuda" else "gloo"
        if launcher == "slurm":
            os.environ.update(_slurm_variables())
        if chosen.type == "cuda":
            chosen = choose_device(f"cuda:{_own_gpu(backend)}")
        for name in ("MASTER_ADDR", "MASTER_PORT"):
            _required_variable(name)
        use_device(chosen)
        distributed.init_process_group(backend, timeout=timedelta(seconds=timeout))
    long_wait_group()  # all ranks must make it together
    return chosen


def _required_variable(name: str) -> str:
    if not os.environ.get(name):
        raise UserError(
            f"RANK and WORLD_SIZE are set, but {name} is not. Start the job with torchrun or srun, or set {name}. "
            "For a single process, unset RANK."
        )
    return os.environ[name]


def _own_gpu(backend: str) -> int:
    local_rank, gpus = int(_required_variable("LOCAL_RANK")), torch.cuda.device_count()
    if local_rank >= gpus and backend == "nccl":
        raise UserError(
            f"This node has more processes than GPUs ({gpus}), and NCCL needs a GPU for each. Start fewer, or let "
            "them share with --cfg-options env_cfg.dist_cfg.backend=gloo."
        )
    return local_rank % gpus


def _slurm_variables() -> dict[str, str]:
    """What torchrun would have set. Each job and step has its own port, since several may share a node."""
    slurm = os.environ
    number = int(slurm.get("SLURM_JOB_ID", 0)) + _PORTS_BETWEEN_STEPS * int(slurm.get("SLURM_STEP_ID", 0))
    sees_one_gpu = torch.cuda.device_count() == 1  # --gpus-per-task shows each task only its own
    return {
        "RANK": slurm["SLURM_PROCID"],
        "WORLD_SIZE": slurm["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": "0" if sees_one_gpu else slurm.get("SLURM_LOCALID", "0"),
        "MASTER_ADDR": slurm.get("MASTER_ADDR") or _first_slurm_node(),
        "MASTER_PORT": slurm.get("MASTER_PORT") or str(_SLURM_PORTS[number % len(_SLURM_PORTS)]),
    }


def _first_slurm_node() -> str:
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        return "127.0.0.1"
    try:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (KeyError, IndexError, OSError, subprocess.CalledProcessError) as error:
        raise UserError("`scontrol` did not name the job's first node. Set MASTER_ADDR to its name.") from error


def long_wait_group() -> distributed.ProcessGroup | None:
    """All ranks, for collectives that follow one rank's long work. None if there is only one process.

    It uses gloo, so NCCL's watchdog does not see the wait, and a rank that dies still ends it at once.
    """
    return _long_wait_group_of(distributed.group.WORLD) if distributed.is_initialized() else None


@cache
def _long_wait_group_of(world: distributed.ProcessGroup) -> distributed.ProcessGroup:
    return cast(distributed.ProcessGroup, distributed.new_group(backend="gloo", timeout=_LONGEST_WORK))


def wait_for_ranks() -> None:
    """A barrier that the collective timeout does not limit. Call it after work that takes some ranks longer."""
    if distributed.is_initialized():
        distributed.barrier(long_wait_group())


def leave_job() -> None:
    """Disconnect from the other ranks."""
    if distributed.is_initialized():
        _long_wait_group_of.cache_clear()
        distributed.destroy_process_group()
