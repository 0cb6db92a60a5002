"""For two ranks: each way to take a step with SyncBN, beside one process with the whole batch."""

from contextlib import nullcontext
from copy import deepcopy

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from openvocab.engine.optimizer import MixedPrecisionOptimWrapper
from openvocab.engine.step import GraphedTrainStep, TrainStep
from openvocab.models.sync_batch_norm import synchronise_batch_norms
from tests.builders import lively, make_batch, random_image, yolo_config
from tests.rehearsal import Rehearsal

STEPS = 3


def batch_of(images, step):
    """Image 0 has so many more boxes than image 1 that their size classes differ."""
    boxes = [
        [at, image, 2 * n, n, 30 + n, 40 + step] for at, image in enumerate(images) for n in range(12 - 10 * image)
    ]
    return make_batch(np.stack([random_image(64, 64, image + 2 * step) for image in images]), boxes, 2)


def gradient_and_statistics(model):
    gradient = torch.cat([each.grad.flatten() for each in model.parameters()])
    return gradient.cpu(), torch.cat([each.flatten().float() for each in model.buffers()]).cpu()


def prepared(model, device="cpu"):
    model = deepcopy(model).to(device).train()
    model.prepare_training(["cat", "dog"], model.device)
    return model


class SumOfSquares(torch.nn.Module):
    """In place of the loss, whose normaliser is each rank's own."""

    def __init__(self, criterion):
        super().__init__()
        self.criterion = criterion

    def forward(self, predictions, batch):
        unused = 0 * sum(self.criterion(predictions, batch).values())
        return {"loss": predictions.logits.square().sum() + predictions.bins.square().sum() + unused}


def last_step(model, kind, images, gpu=None):
    """The gradient and BatchNorm's statistics in the last of some steps that leave the weights alone."""
    detector, seen = getattr(model, "module", model), []
    optimizer = torch.optim.SGD(detector.parameters(), 0, fused=True)
    step = kind(model, MixedPrecisionOptimWrapper(optimizer, "fp32"), 1)
    for index in range(STEPS - 1):
        with gpu.counting() if gpu else nullcontext([]) as waits:
            step([batch_of(images, index)], 0)
    assert waits == []
    optimizer.register_step_pre_hook(lambda *_: seen.append(gradient_and_statistics(detector)))
    step([batch_of(images, STEPS - 1)], 0)
    step.close()
    return seen[0]


def check(what, found, expected):
    for own, wanted in zip(found, expected, strict=True):
        assert (own - wanted).norm() < 2e-3 * wanted.norm(), (what, (own - wanted).norm(), wanted.norm())


model = lively(yolo_config())
model.criterion = SumOfSquares(model.criterion)
gradient, statistics = last_step(prepared(model), TrainStep, [0, 1])

torch.distributed.init_process_group("gloo")
own = [torch.distributed.get_rank()]
synchronise_batch_norms(model)
check("DDP", last_step(DistributedDataParallel(prepared(model)), TrainStep, own), (gradient, statistics))

compiled = prepared(model)
for part in (compiled.backbone.stem, compiled.bbox_head):
    part.compile(backend="aot_eager")
check("compile", last_step(DistributedDataParallel(compiled), TrainStep, own), (gradient, statistics))

with Rehearsal() as gpu:
    check("graphs", last_step(prepared(model, gpu.device), GraphedTrainStep, own, gpu), (gradient, statistics))
assert gpu.replays == STEPS - 1
torch.distributed.destroy_process_group()
