"""A third detector: each cell of a grid predicts an embedding, and the box that has its centre there."""

from copy import deepcopy

import torch
from mmengine.registry import MODELS
from torch import nn
from torch.nn import functional

from openvocab.inference.candidates import Candidates
from openvocab.models.base import FoldedDetector, OpenVocabularyDetector

STRIDE = 16


def run(network, images, text):
    """text: (B or 1, P, D). Gives (B, h, w, P) logits, and (B, h, w, 4) xyxy boxes."""
    outputs = network(images).float().permute(0, 2, 3, 1)
    logits = outputs[..., 4:] @ text[:, None].transpose(2, 3) - 4
    rows, columns = (torch.arange(side, device=images.device) for side in outputs.shape[1:3])
    centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2).repeat(1, 1, 2) + 0.5
    return logits, (centres + outputs[..., :4]) * STRIDE


@MODELS.register_module()
class GridDetector(OpenVocabularyDetector):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        blocks = (
            nn.Sequential(nn.Conv2d(each, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()) for each in (3, 32, 32, 32)
        )
        self.network = nn.Sequential(*blocks, nn.Conv2d(32, 4 + self.text_encoder.dim, 3, padding=1))

    def loss(self, batch):
        logits, boxes = run(self.network, batch.images(), self.learned.split(self.embeddings(batch)).classes)
        columns, rows = (batch.boxes.view(-1, 2, 2).mean(1) // STRIDE).long().T
        targets, count = torch.zeros_like(logits), max(1, len(rows))
        targets[batch.owners, rows, columns, batch.labels] = 1
        return {
            "loss_cls": functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / count,
            "loss_bbox": (boxes[batch.owners, rows, columns] - batch.boxes).abs().sum() / STRIDE / count,
        }

    def folded(self):
        return FoldedGrid(self)


class FoldedGrid(FoldedDetector):
    def __init__(self, model):
        super().__init__()
        self.network, self.split, self.dtype = deepcopy(model.network).eval(), model.learned.split, torch.float32

    def set_precision(self, dtype):
        self.dtype = dtype
        self.to(dtype)

    def fold(self, embeddings):
        return {"classes": self.split(embeddings).classes[None]}

    def forward(self, pixels, vocabulary, score_thr):
        images = pixels.permute(0, 3, 1, 2).to(self.dtype)[:, [2, 1, 0]] / 255
        logits, boxes = run(self.network, images, vocabulary["classes"])
        pictures, rows, columns, labels = places = (logits.sigmoid() > score_thr).nonzero().unbind(1)
        return Candidates(pictures, labels, logits[places].sigmoid(), boxes[pictures, rows, columns])
