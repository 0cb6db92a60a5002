"""Moving tensors between the host, a GPU and the other ranks, without making the host wait."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Start to copy a tensor to `device`. Only a copy from pinned memory overlaps with the GPU's work."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """All-reduce a tensor in place, on its own device. In a job of one process it stays as it is."""
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(tensor)
    return tensor


class HostCopy:
    """Starts to copy a tensor to the host. `read` waits for that copy alone, and not for work queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._done = tensor.to("cpu", non_blocking=True), None
        if tensor.device.type != "cpu":
            self._done = torch.Event(tensor.device)
            self._done.record(torch.accelerator.current_stream(tensor.device))

    def read(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy
