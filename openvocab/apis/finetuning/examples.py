"""Example boxes as a prompt: the `prompts` mode on a tiny dataset, without a work folder, logs or validation."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from openvocab.apis.conversion import BUILDING
from openvocab.apis.finetuning.recipe import LEARNED_LR, NO_AUGMENTATION
from openvocab.data.dataset import RegionTextDataset
from openvocab.data.table import AnnotationTable, Faults
from openvocab.errors import UserError
from openvocab.files import PathLike
from openvocab.hardware import autocast, choose_device, choose_dtype
from openvocab.loading.batch import collate
from openvocab.loading.order import BatchPlan
from openvocab.loading.samples import Augmentation, TrainingSamples
from openvocab.media.images import write_image
from openvocab.models.building import with_learned
from openvocab.models.loading import load_model
from openvocab.text.matching import match_prompts

_STEPS, _BATCH_SIZE = 50, 2
# Unmarked things count as background. A few steps along the gradient learn what the examples share with them, where
# Adam's many learn to tell them apart.
_FEW_STEPS, _STEP_LENGTH = 8, 0.4


def learn_from_examples(
    model: PathLike,
    name: str,
    examples: Sequence[tuple[np.ndarray, np.ndarray]],
    size: int,
    device: str | None,
    exhaustive: bool = True,
    on_progress: Callable[[float], None] = lambda share: None,
) -> list[float]:
    """Train the learned part of one prompt, and give it.

    model: any MODEL but an export.
    name: the prompt.
    examples: BGR images, each with its (N, 4) xyxy boxes.
    size: the input's long side.
    device: by default a GPU if there is one.
    exhaustive: whether every such thing in the images has a box. If not, the others are to be found.
    on_progress: is told the share of the steps that is done.
    """
    chosen = choose_device(device)
    with BUILDING:
        saved = load_model(model)
        detector = replace(saved, config=with_learned(saved.config, [name])).build()
    detector.to(chosen, memory_format=torch.channels_last)
    detector.train_only(["learned."])
    (table,), steps = detector.learned.parameters(), _STEPS if exhaustive else _FEW_STEPS
    optimizer = torch.optim.Adam([table], 2 * LEARNED_LR) if exhaustive else torch.optim.SGD([table], _STEP_LENGTH)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, _STEPS)
    dtype = choose_dtype("auto", chosen)
    if dtype == torch.float16:  # it would need a gradient scaler
        dtype = torch.float32
    augmentation = Augmentation(**NO_AUGMENTATION)
    if detector.finetuning.augment_when_frozen:
        augmentation = Augmentation(mosaic=False, scale=0.4, translate=0.1, hsv=(0.01, 0.3, 0.3))
    with tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        dataset, resize = _as_dataset(name, examples, Path(folder)), detector.settings.resize
        samples = TrainingSamples([dataset], size, augmentation, vocabulary_size=None, resize=resize)
        detector.train().prepare_training(samples.vocabulary.prompts, chosen)
        batches = BatchPlan(len(samples), _BATCH_SIZE, _BATCH_SIZE, 1, 0).batches(0, 0, 0, steps)
        for step, keys in zip(range(steps), batches, strict=False):
            with autocast(chosen, dtype):
                losses = detector(detector.to_device(collate([samples[key] for key in keys], None)))
            optimizer.zero_grad()
            torch.stack(list(losses.values())).sum().backward()
            if not exhaustive and table.grad is not None:
                table.grad = torch.nn.functional.normalize(table.grad, dim=1)
            optimizer.step()
            schedule.step()
            on_progress((step + 1) / steps)
    rows = detector.learned.rows()
    return rows[match_prompts([name], rows, detector.text_encoder.embed)[name]]


def _as_dataset(name: str, examples: Sequence[tuple[np.ndarray, np.ndarray]], folder: Path) -> RegionTextDataset:
    if not examples or any(boxes.size and (boxes.shape[-1] != 4 or boxes.ndim > 2) for _, boxes in examples):
        raise UserError("Give at least one example: an image, and boxes as [x1, y1, x2, y2] in its pixels.")
    files = [f"{index}.bmp" for index in range(len(examples))]
    for file, (image, _) in zip(files, examples, strict=True):
        write_image(folder / file, image)
    heights, widths = zip(*(image.shape[:2] for image, _ in examples), strict=True)
    corners = np.concatenate([boxes.reshape(-1, 2, 2) for _, boxes in examples])
    if not (corners[:, 1] > corners[:, 0]).all():
        raise UserError("An example box is empty. Boxes are [x1, y1, x2, y2], and not a corner and a size.")
    regions = {
        "image": np.repeat(range(len(examples)), [boxes.size // 4 for _, boxes in examples]),
        "label": np.zeros(len(corners)),
        "box": np.diff(corners, axis=1, prepend=0),
    }
    images = {"file": files, "width": widths, "height": heights}
    table = AnnotationTable.build("The set of examples", "detection", {"name": [name]}, images, regions, Faults())
    return RegionTextDataset(table, [folder])
