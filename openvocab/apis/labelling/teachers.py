"""The detectors that propose boxes for phrases."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert

from openvocab.apis.opening import open_backend
from openvocab.downloads import fetching
from openvocab.hardware import autocast, choose_dtype
from openvocab.inference.predictor import Predictor
from openvocab.media.detections import ImageDetections
from openvocab.text.cache import EmbeddingCache
from openvocab.text.vocabulary import Vocabulary

OWL_VIT = "google/owlvit-base-patch32"


def clip_input(images: Sequence[np.ndarray], size: int, device: torch.device) -> Tensor:
    """BGR images, each stretched to a square and normalised as CLIP's inputs are."""
    squares = [np.asarray(Image.fromarray(each).resize((size, size), Image.Resampling.BICUBIC)) for each in images]
    pixels = torch.from_numpy(np.stack(squares)).to(device).flip(3) / 255
    normalised = (pixels - pixels.new_tensor(OPENAI_DATASET_MEAN)) / pixels.new_tensor(OPENAI_DATASET_STD)
    return normalised.permute(0, 3, 1, 2)


class Teacher(Protocol):
    """Proposes boxes for phrases. Its thresholds are the defaults of `Labeller`."""

    region_thr: float
    image_thr: float

    def detect(self, images: Sequence[np.ndarray], phrases: Sequence[list[str]]) -> list[ImageDetections]:
        """Give each BGR image's boxes for its own phrases, which the labels index."""


class ModelTeacher(Teacher):
    """Any MODEL as the teacher. The thresholds are the paper's."""

    region_thr, image_thr = 0.3, 0.3

    def __init__(self, model: str, device: torch.device) -> None:
        self.predictor = Predictor(open_backend(model, str(device)), score_thr=0.1)

    def detect(self, images: Sequence[np.ndarray], phrases: Sequence[list[str]]) -> list[ImageDetections]:
        found: list[ImageDetections] = []
        for image, own in zip(images, phrases, strict=True):
            self.predictor.set_vocabulary(Vocabulary.of(own))
            found += self.predictor.detect([self.predictor.prepare(image)])
        return found


class OwlVitTeacher(Teacher):
    """OWL-ViT as the teacher. Its confidences are low, so its thresholds are too; see docs/labelling.md."""

    region_thr, image_thr = 0.19, 0.23
    score_thr = 0.08

    def __init__(self, device: torch.device) -> None:
        from transformers import AutoTokenizer, OwlViTForObjectDetection

        with fetching(f"{OWL_VIT} from the Hugging Face hub"):
            self.tokenizer = AutoTokenizer.from_pretrained(OWL_VIT)
            self.model = OwlViTForObjectDetection.from_pretrained(OWL_VIT).eval().to(device)
        self.device, self.dtype, self.cache = device, choose_dtype("auto", device), EmbeddingCache(OWL_VIT)

    def _encode(self, phrases: list[str]) -> np.ndarray:
        """A phrase that is too long for it gets zeros, and so no box."""
        limit = self.model.config.text_config.max_position_embeddings
        tokens = self.tokenizer(phrases, padding=True, truncation=True, max_length=limit + 1, return_tensors="pt")
        fits = tokens.attention_mask.sum(1, keepdim=True) <= limit
        states = self.model.owlvit.text_model(tokens.input_ids[:, :limit].to(self.device)).pooler_output
        return (self.model.owlvit.text_projection(states).cpu() * fits).numpy()

    @torch.inference_mode()
    def detect(self, images: Sequence[np.ndarray], phrases: Sequence[list[str]]) -> list[ImageDetections]:
        model, found = self.model, []
        inputs = clip_input(images, model.config.vision_config.image_size, self.device)
        with autocast(self.device, self.dtype):
            maps = model.image_embedder(inputs)[0].float()
        tokens = maps.flatten(1, 2)
        all_boxes = box_convert(model.box_predictor(tokens, maps), "cxcywh", "xyxy").clamp(0, 1)
        for image, own, own_tokens, boxes in zip(images, phrases, tokens, all_boxes, strict=True):
            queries = torch.from_numpy(self.cache.embed(own, self._encode)).to(self.device)
            scores = model.class_predictor(own_tokens[None], queries[None])[0][0].sigmoid() * queries.any(1)
            places, labels = (scores > self.score_thr).nonzero().T
            pixels = boxes[places].cpu().numpy() * np.array(image.shape[1::-1] * 2, np.float32)
            found.append(ImageDetections(pixels, scores[places, labels].cpu().numpy(), labels.cpu().numpy()))
        return found
