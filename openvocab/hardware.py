"""Choosing a device and a precision by what the machine can do."""

import torch

from openvocab.errors import UserError

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Give the named device, or the GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise UserError(f"{name!r} is not a device. Use cpu, cuda or cuda:N.") from error
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise UserError(f"There is no device {device}: PyTorch sees {torch.cuda.device_count()} GPUs.")
        check_kernels(torch.cuda.get_device_capability(device), torch.cuda.get_arch_list())
    return device


def use_device(device: torch.device) -> None:
    """Make MMEngine train on `device`. Left alone it picks its own, which on a Mac is MPS while ours is the CPU."""
    from mmengine.device import utils  # slow to import, and prediction has no need of it

    utils.DEVICE = device.type
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def check_kernels(capability: tuple[int, int], architectures: list[str]) -> None:
    """Refuse a GPU that is older than every architecture that this PyTorch was built for."""
    built = [int(name[3:].rstrip("af")) for name in architectures if name.startswith("sm_")]
    needed = capability[0] * 10 + capability[1]
    if built and needed < min(built):
        raise UserError(
            f"PyTorch {torch.__version__} has no kernels for this GPU (sm_{needed}). "
            "For a V100, run: pip install torch==2.10.0 torchvision==0.25.0"
        )


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Give the type that a precision's name stands for.

    precision: fp32, fp16, bf16, or auto for the fastest that `device` runs natively. Emulated bf16 is very slow.
    """
    if precision in DTYPES:
        return DTYPES[precision]
    if precision != "auto":
        raise UserError(f"{precision!r} is not a precision. Use auto, fp32, fp16 or bf16.")
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Give the context in which `device` computes in mixed precision. For float32 it turns autocast off.

    Casts of weights are not cached, since a CUDA graph that is captured inside would keep stale ones.
    """
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)
