"""EdaDet's Table 4 at a small scale: only the classifier is trained, on a frozen public DETR that has seen all boxes.

The backbone, the proposals and CLIP's features are computed once and kept in memory, about 6 MB an image.
"""

import argparse
from typing import NamedTuple

import numpy as np
import torch
from mmengine.registry import MODELS
from torch.nn import functional
from torchvision.ops import box_convert
from tqdm import tqdm

from edadet.classifier import Classes
from edadet.dense_clip import ClipFeatures
from edadet.folding import fuse_resnet_norms
from edadet.matching import assign
from edadet.proposals import Proposals
from openvocab.data.classes import base_and_novel
from openvocab.data.dataset import open_dataset
from openvocab.data.results import Results
from openvocab.engine.jobs import read_config
from openvocab.evaluation.metrics import score
from openvocab.evaluation.protocols import PROTOCOLS
from openvocab.hardware import autocast, choose_dtype
from openvocab.inference.letterbox import Letterbox
from openvocab.loading.regions import usable_regions
from openvocab.models.loading import load_model

ROWS = ["row1_text_classifier", "row2_decoupled", "row3_ensembled", "row411_all_bins", "row412_top49", "row413_top144"]
ROWS += ["row414_with_clip", "../coco/edadet", "row43_conv2", "row44_conv3"]
SCORE_THR = 1e-3
DTYPE = choose_dtype("auto", torch.device("cpu"))


class ImageFeatures(NamedTuple):
    """What the frozen networks give for one image.

    matched, labels: the proposal and the class of each base object.
    """

    letterbox: Letterbox
    proposals: Proposals
    clip: ClipFeatures
    matched: torch.Tensor
    labels: torch.Tensor


@torch.no_grad()
def extract_features(dataset, proposer, clip, size):
    table, usable = dataset.table, usable_regions(dataset.table)
    for row in tqdm(range(len(table)), disable=None):
        image, span = dataset.read_image(row), table.region_slice(row)
        letterbox = Letterbox.fit(image, size, square=False)
        pixels = torch.from_numpy(letterbox.apply(image)).flip(2)[None].permute(0, 3, 1, 2) / 255
        found = proposer(pixels)
        boxes = letterbox.to_canvas(table.boxes[span][usable[span]].reshape(-1, 2, 2).cumsum(1)) / (
            letterbox.canvas * 2
        )
        targets = box_convert(torch.from_numpy(boxes).float(), "xyxy", "cxcywh")
        matched = assign(proposer.criterion.matcher.costs(found.objectness[0], found.boxes[0], targets, size))
        stages = [functional.avg_pool2d(found.stages[0], 2).to(DTYPE), found.stages[1].to(DTYPE)]
        labels = torch.from_numpy(table.labels[span][usable[span]]).long()[matched >= 0]
        yield ImageFeatures(
            letterbox, found._replace(stages=stages, auxiliary=[]), clip(pixels), matched[matched >= 0], labels
        )


def log_map(classifier, features, text):
    with autocast(torch.device("cpu"), DTYPE):
        semantics = classifier.semantics(None, features.proposals, lambda _: features.clip)
    classes = Classes(text[None] / classifier.temperature, torch.zeros(1, len(text)), None)
    return classifier.log_map(semantics.views, classes), sum(semantics.losses.values())


def train(classifier, images, text, epochs):
    images = [each for each in images if len(each.labels)]
    groups = [
        {"params": [each], "lr": 1e-4 if name.startswith("layers") else 1e-3}
        for name, each in classifier.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, epochs * len(images))
    for at in torch.cat([torch.randperm(len(images)) for _ in range(epochs)]):
        features = images[at]
        maps, alignment = log_map(classifier.train(), features, text)
        boxes, owners = features.proposals.corners()[0, features.matched], torch.zeros_like(features.matched)
        losses = classifier.cross_entropy(maps, boxes, owners, features.matched, features.labels)
        optimizer.zero_grad()
        (2 * losses.mean() + alignment).backward()
        torch.nn.utils.clip_grad_norm_(classifier.parameters(), 0.1)
        optimizer.step()
        schedule.step()


@torch.no_grad()
def evaluate(name, classifier, images, text, table):
    parts = []
    for row, features in enumerate(images):
        boxes, objectness = features.proposals.corners(), features.proposals.objectness.sigmoid()
        maps = log_map(classifier.eval(), features, text)[0]
        scores = classifier.detection_scores(maps, boxes, objectness, torch.tensor(SCORE_THR))[0].numpy()
        chosen, labels = np.nonzero(scores > SCORE_THR)
        scores = scores[chosen, labels]
        letterbox = features.letterbox
        corners = letterbox.to_original(boxes[0].numpy()[chosen] * (letterbox.canvas * 2)).reshape(-1, 2, 2)
        parts.append(
            Results(np.full(len(scores), row), labels, scores, np.diff(corners, axis=1, prepend=0).reshape(-1, 4))
        )
    metrics = score(table, Results.join(parts), PROTOCOLS["ov-coco"], ("bbox",)).metrics
    print(f"{name}: base AP50 {metrics['AP50_base']:.3f}, novel AP50 {metrics['AP50_novel']:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("train", "train_images", "val", "val_images"):
        parser.add_argument(argument)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    training = open_dataset(options.train, options.train_images, classes="base")
    validation = open_dataset(options.val, options.val_images, classes="base+novel")
    proposer, clip = load_model("edadet-zero").build().proposer, MODELS.build({"type": "OpenClipDense"})
    for frozen in (proposer.backbone, clip):
        fuse_resnet_norms(frozen)
        frozen.to(DTYPE, memory_format=torch.channels_last)
    training_features, validation_features = (
        list(extract_features(each, proposer, clip, options.size)) for each in (training, validation)
    )
    assert [validation.table.names[at] for at in base_and_novel(validation.table)[0]] == training.table.names

    for row in ROWS:
        model = read_config(f"configs/edadet/ablations/{row}.py").model
        text = torch.from_numpy(MODELS.build(model.text_encoder).embed(validation.table.names))
        torch.manual_seed(0)
        parts = {"proposer": proposer, "text_width": text.shape[1]}
        classifier = MODELS.build(parts | model.classifier)
        train(classifier, training_features, text[base_and_novel(validation.table)[0]], options.epochs)
        evaluate(row, classifier, validation_features, text, validation.table)
    untrained = MODELS.build(parts | {"type": "DenseClassifier", "clip_weight": 1})
    evaluate("CLIP's map alone", untrained, validation_features, text, validation.table)
