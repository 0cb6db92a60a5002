"""From images and captions to boxes of phrases: a teacher proposes, and CLIP filters."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision
from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from PIL import Image
from torch import Tensor
from torch.nn import functional

from openvocab.apis.labelling.teachers import Teacher, as_xywh
from openvocab.errors import UserError
from openvocab.hardware import autocast, choose_dtype
from openvocab.media.detections import ImageDetections
from openvocab.text.encoders import ClipTextEncoder
from openvocab.text.phrases import Phrase, noun_phrases
from openvocab.text.towers import load_clip

CLIP = "ViT-B-32-quickgelu", "openai"
_NMS_IOU = 0.5
_CROPS_PER_BATCH = 64


def _clip_input(images: Sequence[np.ndarray], size: int, device: torch.device) -> Tensor:
    """BGR images, each stretched to a square and normalised as CLIP's inputs are."""
    squares = [np.asarray(Image.fromarray(each).resize((size, size), Image.Resampling.BICUBIC)) for each in images]
    pixels = torch.from_numpy(np.stack(squares)).to(device).flip(3) / 255
    normalised = (pixels - pixels.new_tensor(OPENAI_DATASET_MEAN)) / pixels.new_tensor(OPENAI_DATASET_STD)
    return normalised.permute(0, 3, 1, 2)


class Caption(NamedTuple):
    """A caption and its noun phrases."""

    text: str
    phrases: list[Phrase]


class Example(NamedTuple):
    """An image to label.

    image: (H, W, 3) uint8 BGR.
    counts: of what happened to it at each stage. The labeller adds to them.
    """

    image: np.ndarray
    captions: list[Caption]
    counts: Counter[str]


class Labeller:
    """Has a teacher propose boxes for each caption's phrases, and keeps those that CLIP agrees with.

    region_thr: the least geometric mean of a box's confidence and its crop's similarity to the phrase.
    image_thr: the least geometric mean of an image's similarity to its caption and its regions' mean score.
    """

    def __init__(
        self, teacher: Teacher, device: torch.device, region_thr: float | None, image_thr: float | None
    ) -> None:
        self.teacher, self.device, self.dtype = teacher, device, choose_dtype("auto", device)
        self.region_thr = teacher.region_thr if region_thr is None else region_thr
        self.image_thr = teacher.image_thr if image_thr is None else image_thr
        self.visual, self.text = load_clip(*CLIP).visual.to(device), ClipTextEncoder(*CLIP)
        self.tokenizer = self.text.loaded_tower().to(device).tokenizer

    def parse(self, texts: Sequence[str], counts: Counter[str]) -> list[Caption]:
        """The captions that can be labelled."""
        captions = []
        for text in texts:
            counts["captions"] += 1
            try:
                self.tokenizer([text], ["{}"])
            except UserError:
                counts["captions too long for CLIP"] += 1
                continue
            phrases = noun_phrases(text)
            readable = [phrase for phrase in phrases if self.teacher.can_read(phrase.text)]
            if len(readable) < len(phrases):
                counts["phrases too long for the teacher"] += len(phrases) - len(readable)
            if readable:
                captions.append(Caption(text, readable))
            elif not phrases:
                counts["captions without a noun" if text.strip() else "empty captions"] += 1
        return captions

    def __call__(self, examples: Sequence[Example]) -> list[list[dict[str, Any]]]:
        """For each image, its kept captions with their regions. The teacher and CLIP see an image or a crop once."""
        phrases = [
            list(dict.fromkeys(p.text for caption in each.captions for p in caption.phrases)) for each in examples
        ]
        proposed = self.teacher.detect([each.image for each in examples], phrases)
        return [self._filter(*parts) for parts in zip(examples, phrases, proposed, strict=True)]

    def similarities(
        self, image: np.ndarray, phrases: list[str], found: ImageDetections
    ) -> tuple[np.ndarray, np.ndarray]:
        """The image's CLIP embedding, and the similarity of each box's crop to its phrase."""
        corners = np.concatenate([np.floor(found.boxes[:, :2]), np.ceil(found.boxes[:, 2:])], 1).astype(int)
        distinct, rows = np.unique(corners, axis=0, return_inverse=True)
        embeddings = self._embed_images([image, *(image[y1:y2, x1:x2] for x1, y1, x2, y2 in distinct)])
        return embeddings[0], (embeddings[1:][rows] * self.text.embed(phrases)[found.labels]).sum(1).clip(0)

    @torch.inference_mode()
    def _embed_images(self, images: list[np.ndarray]) -> np.ndarray:
        with autocast(self.device, self.dtype):
            starts = range(0, len(images), _CROPS_PER_BATCH)
            parts = [self.visual(_clip_input(images[at : at + _CROPS_PER_BATCH], 224, self.device)) for at in starts]
        return functional.normalize(torch.cat(parts).float()).cpu().numpy()

    def _filter(self, example: Example, phrases: list[str], found: ImageDetections) -> list[dict[str, Any]]:
        image, captions, counts = example
        solid = (found.boxes[:, 2:] - found.boxes[:, :2] >= 1).all(1)
        found = ImageDetections(found.boxes[solid], found.scores[solid], found.labels[solid])
        counts["boxes from the teacher"] += len(found.boxes)
        if not len(found.boxes):
            counts["captions without a box"] += len(captions)
            return []
        whole, similarities = self.similarities(image, phrases, found)
        scores = np.sqrt(found.scores * similarities)
        kept = torchvision.ops.batched_nms(
            *map(torch.from_numpy, (found.boxes, scores, found.labels)), _NMS_IOU
        ).numpy()
        counts["boxes after NMS"] += len(kept)
        kept = kept[scores[kept] > self.region_thr]
        counts["boxes over the threshold"] += len(kept)

        records = []
        for caption, embedding in zip(captions, self.text.encode([each.text for each in captions]), strict=True):
            spans = {phrase.text: [phrase.start, phrase.end] for phrase in reversed(caption.phrases)}
            own = [at for at in kept if phrases[found.labels[at]] in spans]
            score = float(np.sqrt(max(0, whole @ embedding) * scores[own].mean())) if own else 0
            if score <= self.image_thr:
                counts["captions unlike their image" if own else "captions without a box"] += 1
                continue
            regions = [
                {
                    "bbox": as_xywh(found.boxes[at]),
                    "tokens_positive": [spans[phrases[found.labels[at]]]],
                    "score": round(float(scores[at]), 4),
                    "confidence": round(float(found.scores[at]), 4),
                }
                for at in own
            ]
            counts.update({"captions kept": 1, "boxes kept": len(regions)})
            records.append({"caption": caption.text, "score": round(score, 4), "regions": regions})
        return records
