"""The folded detector in PyTorch, on a CPU or a GPU."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from openvocab.errors import UserError
from openvocab.hardware import choose_dtype
from openvocab.inference.backend import Backend, Features, FoldedVocabulary
from openvocab.inference.candidates import Candidates, Selection, suppress_on_host
from openvocab.inference.info import ModelInfo
from openvocab.inference.masks import MaskInputs
from openvocab.models.base import OpenVocabularyDetector
from openvocab.models.device_detection import DeviceDetection, TooManyCandidates
from openvocab.models.device_masks import decode_masks_on_device
from openvocab.models.feature_cache import shared_cache
from openvocab.text.encoders import weights_digest
from openvocab.text.tokenizer import Tokenizer
from openvocab.transfer import upload

if TYPE_CHECKING:
    from supervision import CompactMask


def describe(
    model: OpenVocabularyDetector,
    classes: Sequence[str] = (),
    prompts: Sequence[str] = (),
    class_thresholds: Mapping[str, float] | None = None,
) -> ModelInfo:
    """Gather what prediction needs to know about a model.

    classes, prompts: the names that it looks for by default, and a prompt for each.
    class_thresholds: the default score thresholds of some of those names.
    """
    return ModelInfo(
        settings=model.settings,
        masks=model.predicts_masks,
        classes=list(classes),
        prompts=[[prompt] for prompt in prompts],
        identity=weights_digest(model.shared_weights()),
        text_identity=model.text_encoder.identity,
        learned=model.learned.rows(),
        learned_width=model.learned.width,
        stored_embeddings={prompt: row.tolist() for prompt, row in model.text_encoder.stored_embeddings().items()},
        class_thresholds=dict(class_thresholds or {}),
    )


class TorchBackend(Backend):
    """Runs a folded copy of `model`, on the device that `model` is on.

    Threads take turns at the network, whose modules may keep state during a pass.

    cuda_graphs: whether a GPU replays the network and NMS as a CUDA graph for each shape of a batch.
    proposals: whether to run the model's `folded_proposals`.
    """

    def __init__(
        self,
        model: OpenVocabularyDetector,
        precision: str = "fp32",
        info: ModelInfo | None = None,
        cuda_graphs: bool = False,
        proposals: bool = False,
    ) -> None:
        self.device, self.cuda_graphs = model.device, cuda_graphs
        self.info, self.text_encoder = info or describe(model), model.text_encoder
        self.network = model.folded_proposals() if proposals else model.folded()
        # Cached features are shared by all backends of a model, and those of its proposals are not the usual ones.
        self.has_feature_split = self.network.has_feature_split and not proposals
        self._running = threading.Lock()
        if cuda_graphs and self.device.type != "cuda":
            raise UserError(
                f"CUDA graphs need an NVIDIA GPU, and the device is {self.device}. Leave out --cuda-graphs."
            )
        if cuda_graphs and not self.network.has_dense_path:
            raise UserError(
                f"CUDA graphs need a dense path (`forward_dense`), which this {type(model).__name__} lacks. "
                "Leave out --cuda-graphs."
            )
        self.batch_size = 8 if self.device.type == "cuda" else 1
        self.set_precision(precision)

    def set_precision(self, precision: str) -> None:
        """Run the network's heavy layers in auto, fp32, fp16 or bf16."""
        # In inference fp16 is as fast as bf16, and has three more bits.
        precision = "fp16" if self.device.type == "cuda" and precision == "auto" else precision
        dtype = choose_dtype(precision, self.device)
        self.network.set_precision(dtype)
        self._feature_cache = shared_cache((self.info.identity, dtype)) if self.has_feature_split else None
        self._on_device = None
        if self.device.type != "cpu":  # made anew, since earlier graphs would read the earlier weights
            self._on_device = DeviceDetection(self.network, self.device, self.cuda_graphs)

    def encode(self, prompts: Sequence[str]) -> np.ndarray:
        return self.text_encoder.embed(prompts)

    def tokenizer(self) -> Tokenizer | None:
        return self.text_encoder.find_tokenizer()

    @torch.inference_mode()
    def fold(self, embeddings: np.ndarray) -> FoldedVocabulary:
        return self.network.fold(self.from_numpy(embeddings))

    @torch.inference_mode()
    def run(self, pixels: np.ndarray, vocabulary: FoldedVocabulary, score_thr: float) -> Candidates:
        if self._feature_cache:
            return self.score_features(self.extract_features(pixels), vocabulary, score_thr)
        with self._running:
            return self.network(self.from_numpy(pixels), vocabulary, torch.tensor(float(score_thr)))

    @torch.inference_mode()
    def extract_features(self, pixels: np.ndarray) -> Features:
        with self._running:
            if self._feature_cache:
                return self._feature_cache(self.network.extract_features, self.from_numpy(pixels))
            return self.network.extract_features(self.from_numpy(pixels))

    @torch.inference_mode()
    def score_features(self, features: Features, vocabulary: FoldedVocabulary, score_thr: float) -> Candidates:
        with self._running:
            return self.network.score_features(features, vocabulary, torch.tensor(float(score_thr)))

    @torch.inference_mode()
    def detect(self, pixels: np.ndarray, vocabulary: FoldedVocabulary, selection: Selection) -> list[Candidates]:
        if self._on_device is not None:
            with self._running, suppress(TooManyCandidates):
                return self._on_device(self.from_numpy(pixels), vocabulary, selection)
        return super().detect(pixels, vocabulary, selection)

    @torch.inference_mode()
    def decode_masks(self, images: Sequence[MaskInputs]) -> list["CompactMask"]:
        if self._on_device is None:
            return super().decode_masks(images)
        return decode_masks_on_device(images)

    @torch.inference_mode()
    def run_with_class_map(
        self, pixels: np.ndarray, vocabulary: FoldedVocabulary, score_thr: float
    ) -> tuple[Candidates, np.ndarray]:
        inputs = self.from_numpy(pixels), vocabulary, torch.tensor(float(score_thr))
        with self._running:
            candidates, class_map = self.network.forward_with_class_map(*inputs)
        return candidates, self.to_numpy(class_map)

    def suppress(self, boxes: Tensor, scores: Tensor, labels: Tensor, iou: float) -> Tensor:
        return self.from_numpy(
            suppress_on_host(self.to_numpy(boxes), self.to_numpy(scores), self.to_numpy(labels), iou)
        )

    def from_numpy(self, array: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(array), self.device)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return (array.float() if array.is_floating_point() else array).cpu().numpy()
