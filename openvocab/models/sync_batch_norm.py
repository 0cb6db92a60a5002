"""BatchNorm over the batches of all ranks. PyTorch's waits for the GPU in every layer, and does not run on a CPU."""

import torch
from torch import Tensor, distributed, nn
from torch.autograd.function import Function, FunctionCtx
from torch.nn import functional

from openvocab.transfer import sum_over_ranks


class SyncBatchNorm(nn.BatchNorm2d):
    """One collective in each direction, and no host synchronisation. Every rank's input must have the same shape."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        mean, variance = _statistics_of_all_ranks(x.detach())
        update_running_statistics(self, mean, variance, _values_per_channel(x))
        return _Normalise.apply(x, self.weight, self.bias, mean, variance, self.eps)


def synchronise_batch_norms(model: nn.Module) -> None:
    """Turn each ordinary BatchNorm layer into a `SyncBatchNorm`."""
    for norm in model.modules():
        if not isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm) or not type(norm).__module__.startswith("torch."):
            continue  # a subclass may do more than normalise
        if norm.affine and norm.track_running_stats and norm.momentum is not None:
            norm.__class__ = SyncBatchNorm  # in place, so that whatever refers to the layer or its tensors still does


@torch.no_grad()
def update_running_statistics(
    norm: nn.BatchNorm2d | nn.SyncBatchNorm, mean: Tensor, variance: Tensor, count: int
) -> None:
    """Move a layer's running statistics towards those of a batch. variance: biased, over `count` values."""
    assert norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None
    assert norm.momentum is not None
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * (count / max(1, count - 1)), norm.momentum)
    norm.num_batches_tracked += 1


class SumOverRanks(Function):
    """An all-reduce with a gradient. Call `SumOverRanks.apply(tensor)`."""

    @staticmethod
    def forward(context: FunctionCtx, tensor: Tensor) -> Tensor:
        return sum_over_ranks(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(context: FunctionCtx, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return sum_over_ranks(gradient.clone(memory_format=torch.contiguous_format))


def _values_per_channel(x: Tensor) -> int:
    return x.numel() // x.shape[1] * distributed.get_world_size()


def _statistics_of_all_ranks(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance, in float32."""
    # A sum of rows that are zero on the other ranks is a gather that every backend has.
    table = x.new_zeros((distributed.get_world_size(), 2, x.shape[1]), dtype=torch.float32)
    own = table[distributed.get_rank()]
    if torch.compiler.is_compiling():  # the compiler fuses the cast, and does not know the operator below
        own[1], own[0] = torch.var_mean(x.float(), (0, 2, 3), correction=0)
    else:  # with a momentum of 0, the running statistics only make the result float32
        torch.stack(torch.batch_norm_update_stats(x, own[0], own[1], 0.0), out=own)
    sum_over_ranks(table)
    between_ranks, mean = torch.var_mean(table[:, 0], 0, correction=0)
    return mean, table[:, 1].mean(0) + between_ranks


class _Normalise(Function):
    """y = weight · x̂ + bias, with a gradient that goes through the statistics of all ranks."""

    @staticmethod
    def forward(
        context: FunctionCtx, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
    ) -> Tensor:
        context.save_for_backward(x, weight, mean, variance + eps)
        return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(context: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        """dx = weight / σ · (dy − mean(dy) − x̂ · mean(dy · x̂)), with the means over all ranks."""
        x, weight, mean, variance = context.saved_tensors  # type: ignore[attr-defined]
        inverse_deviation = variance.rsqrt()
        _, weight_gradient, bias_gradient = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, None, None, mean, inverse_deviation, True, 0.0, [False, True, True]
        )
        sums = sum_over_ranks(torch.stack([weight_gradient, bias_gradient]))
        gain = weight * inverse_deviation
        slope, offset = sums * (gain / -_values_per_channel(x))
        through_statistics = torch.native_batch_norm(x, slope, offset, mean, variance, False, 0.0, 0.0)[0]
        return (
            through_statistics.addcmul_(gradient, gain[:, None, None]),
            weight_gradient,
            bias_gradient,
            None,
            None,
            None,
        )
