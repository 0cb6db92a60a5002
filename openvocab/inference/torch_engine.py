"""The folded detector in PyTorch, on a CPU or a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor

from openvocab.hardware import choose_dtype
from openvocab.inference.candidates import Candidates
from openvocab.inference.engine import Engine
from openvocab.inference.info import ModelInfo
from openvocab.models.base import OpenVocabularyDetector
from openvocab.text.encoders import weights_digest


def _is_shared(name: str) -> bool:
    return (
        not name.startswith(("learned.", "text_encoder.")) and "extensions." not in name and "num_batches" not in name
    )


def describe(model: OpenVocabularyDetector, classes: Sequence[str] = (), prompts: Sequence[str] = ()) -> ModelInfo:
    return ModelInfo(
        settings=model.settings,
        masks=model.predicts_masks,
        classes=list(classes),
        prompts=[[prompt] for prompt in prompts],
        identity=weights_digest(value for name, value in model.state_dict().items() if _is_shared(name)),
        text_identity=model.text_encoder.identity,
        learned=model.learned.rows(),
        learned_width=model.learned.width,
    )


class TorchEngine(Engine):
    """Runs a folded copy of `model`, on the device that `model` is on."""

    def __init__(self, model: OpenVocabularyDetector, precision: str = "fp32", info: ModelInfo | None = None) -> None:
        self.device = model.learned.zeros.device
        self.info, self.text_encoder = info or describe(model), model.text_encoder
        self.network = model.folded()
        self.batch_size = 8 if self.device.type == "cuda" else 1
        self.set_precision(precision)

    def set_precision(self, precision: str) -> None:
        # In inference fp16 is as fast as bf16, and has three more bits.
        precision = "fp16" if self.device.type == "cuda" and precision == "auto" else precision
        self.network.set_precision(choose_dtype(precision, self.device))

    def encode(self, prompts: Sequence[str]) -> np.ndarray:
        return self.text_encoder.embed(prompts)

    @torch.inference_mode()
    def fold(self, embeddings: np.ndarray) -> Any:
        return self.network.fold(self.from_numpy(embeddings))

    @torch.inference_mode()
    def run(self, pixels: np.ndarray, vocabulary: Any, score_thr: float) -> Candidates:
        return self.network(self.from_numpy(pixels), vocabulary, torch.tensor(float(score_thr)))

    @torch.inference_mode()
    def class_map(self, pixels: np.ndarray, vocabulary: Any) -> np.ndarray:
        return self.to_numpy(self.network.class_map(self.from_numpy(pixels), vocabulary))

    def suppress(self, boxes: Tensor, scores: Tensor, labels: Tensor, iou: float) -> Tensor:
        if self.device.type == "cpu":
            return torch.from_numpy(super().suppress(boxes.numpy(), scores.numpy(), labels.numpy(), iou))
        # Classes are kept apart by shifting their boxes, which float32 would round.
        ranks = torch.arange(len(scores), 0, -1, device=self.device, dtype=torch.float64)
        return torchvision.ops.batched_nms(boxes.double() - boxes.min(), ranks, labels, iou)

    def from_numpy(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return (array.float() if array.is_floating_point() else array).cpu().numpy()
