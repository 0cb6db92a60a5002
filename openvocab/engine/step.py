"""An optimizer step: each batch's forward and backward pass, and the update. Nothing here waits for the GPU."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import NamedTuple, cast

import torch
from mmengine.dist import get_dist_info
from mmengine.model import is_model_wrapper
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from openvocab.engine.launch import long_wait_group
from openvocab.engine.optimizer import MixedPrecisionOptimWrapper
from openvocab.loading.batch import Batch
from openvocab.models.base import OpenVocabularyDetector
from openvocab.models.cuda_graphs import GraphedFunction
from openvocab.transfer import sum_over_ranks, upload


class StepResult(NamedTuple):
    """What a step did. Its tensors are on the device.

    losses: this rank's share of each; their sum over the ranks is the step's.
    grad_norm: before clipping. If it is not finite, the step has changed nothing.
    skipped: a message for each image that could not be read.
    """

    losses: dict[str, Tensor]
    grad_norm: Tensor
    skipped: list[str]


class TrainStep:
    """Takes optimizer steps, one batch in memory at a time.

    model: the detector, or DDP around it.
    accumulation: this rank's number of batches in a step.
    """

    def __init__(self, model: nn.Module, wrapper: MixedPrecisionOptimWrapper, accumulation: int) -> None:
        self.model, self.wrapper, self.accumulation = model, wrapper, accumulation
        self.detector = cast(OpenVocabularyDetector, model.module if is_model_wrapper(model) else model)
        self.rank, self.world_size = get_dist_info()
        # Gradients are averaged over the ranks, and added over the batches.
        self.scale = self.world_size if self.detector.sums_over_batch else 1 / accumulation
        norms = [each for each in model.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
        self._statistics = [
            each for norm in norms for each in (norm.running_mean, norm.running_var) if each is not None
        ]

    def __call__(self, batches: Iterable[Batch], seed: int) -> StepResult:
        """Take one step.

        batches: this rank's, on the host.
        seed: for dropout, the same on every rank.
        """
        if self.detector.normalises_by_step:
            batches = self._with_step_counts(list(batches))
        earlier_statistics = torch.cat(self._statistics) if self._statistics else None
        totals: dict[str, Tensor] = {}
        skipped: list[str] = []
        for index, batch in enumerate(batches):
            torch.manual_seed(hash((seed, index * self.world_size + self.rank)))
            losses = self._add_gradient(batch, is_last=index == self.accumulation - 1)
            totals = {name: totals.get(name, 0) + loss for name, loss in losses.items()}
            skipped += batch.skipped
        grad_norm = self._update()
        if earlier_statistics is not None:  # the forward pass of a step that was skipped has reached them
            statistics = torch.cat(self._statistics)
            statistics = statistics.where(grad_norm.isfinite() & statistics.isfinite(), earlier_statistics)
            torch._foreach_copy_(self._statistics, statistics.split([len(each) for each in self._statistics]))
        return StepResult(totals, grad_norm, skipped)

    def close(self) -> None:
        """Free what must not outlive the process group."""

    def _with_step_counts(self, batches: list[Batch]) -> list[Batch]:
        totals = upload(torch.stack([batch.box_counts() for batch in batches]).sum(0), self.detector.device)
        means = sum_over_ranks(totals).clamp(min=1) / (len(batches) * self.world_size)
        return [batch._replace(step_counts=means) for batch in batches]

    def _add_gradient(self, batch: Batch, is_last: bool) -> dict[str, Tensor]:
        model = self.model
        with model.no_sync() if isinstance(model, DistributedDataParallel) and not is_last else nullcontext():
            return self._forward_and_backward(self.detector.to_device(batch))

    def _forward_and_backward(self, batch: Batch) -> dict[str, Tensor]:
        with self.wrapper.autocast():
            losses = self.model(batch)
        values = torch.stack(list(losses.values())) * self.scale
        self.wrapper.backward(values.sum())
        return dict(zip(losses, values.detach() / self.world_size, strict=True))

    def _update(self) -> Tensor:
        grad_norm = self.wrapper.step()
        self.wrapper.zero_grad()
        return grad_norm


class GraphedTrainStep(TrainStep):
    """Replays a CUDA graph for each batch's forward and backward pass. `model` is the detector itself, without DDP.

    NCCL requires that all ranks capture and replay together, since SyncBN's collectives are in the graphs. So the
    ranks agree on each batch's shapes, through a gloo group in which no one waits for a GPU.
    """

    def __init__(self, model: nn.Module, wrapper: MixedPrecisionOptimWrapper, accumulation: int) -> None:
        super().__init__(model, wrapper, accumulation)
        self._graphs = GraphedFunction(self._forward_and_backward, self.detector.device)
        self._host_group = long_wait_group() if self.world_size > 1 else None

    def close(self) -> None:
        self._graphs.close()

    def _add_gradient(self, batch: Batch, is_last: bool) -> dict[str, Tensor]:
        shape = *batch.tile_boxes.shape[:2], batch.prompt_ids.shape[1]
        if batch.ignore_mask is None:
            batch = batch._replace(ignore_mask=torch.zeros(shape, dtype=torch.bool))
        own = torch.tensor([len(batch.padded.boxes), batch.padded.by_image.shape[1], *shape])
        extremes = torch.stack([own, -own])
        if self._host_group:
            torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, self._host_group)
        largest, smallest = extremes.abs().tolist()
        batch = self.detector.to_device(batch.pad(*largest[:2])).fixed_shapes()
        if largest[2:] != smallest[2:]:  # the numbers of tiles or of prompts differ, which is rare
            return self._graphs.run_eagerly(batch)
        return self._graphs(batch, (batch.pixels.shape, shape))  # a new shape may make `compile` run again

    def _update(self) -> Tensor:
        if self.world_size > 1:
            gradients = [each.grad for each in self.detector.parameters() if each.grad is not None]
            means = sum_over_ranks(torch._utils._flatten_dense_tensors(gradients)) / self.world_size
            torch._foreach_copy_(gradients, torch._utils._unflatten_dense_tensors(means, gradients))
        grad_norm = self.wrapper.step()
        self.wrapper.zero_grad(set_to_none=False)  # the graphs add to these very tensors
        return grad_norm
