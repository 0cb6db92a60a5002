"""A network that gives a fixed set of boxes and scores each for any prompt, as a part of a detector."""

from typing import Protocol

import torch
from torch import Tensor

from openvocab.loading.batch import Batch


class BoxScorer(Protocol):
    """An `nn.Module` in `MODELS` whose Q boxes do not depend on the prompts. Each method can be traced.

    A detector that is built around one has it as `scorer`. So another can borrow it by name alone: of
    `saved = load_model(NAME)`, take `saved.config["scorer"]`, the keys of `saved.state` that start with "scorer.",
    `saved.config["text_encoder"]`, and the `input_size`, `stride` and `resize` of that config.
    """

    offset_gain: float  # for a prompt's learned offset. All detectors learn at one rate, and this sizes its steps.

    def extract_features(self, images: Tensor) -> dict[str, Tensor]:
        """Do all that does not depend on the prompts. Each tensor is float32, and has a row for each image.

        images: (B, 3, H, W) RGB in [0, 1].
        """

    def boxes(self, features: dict[str, Tensor]) -> Tensor:
        """Give (B, Q, 4) xyxy as fractions of the input's sides. They may reach outside it.

        features: from `extract_features`. Other keys are ignored.
        """

    def logits(self, features: dict[str, Tensor], embeddings: Tensor) -> Tensor:
        """Give the (B, Q, P) logits, whose sigmoids are scores. They are differentiable in `embeddings`.

        features: as for `boxes`.
        embeddings: (B or 1, P, D) from its text encoder. They are used as they are, so a learned offset may be added.
        """

    def losses(self, logits: Tensor, boxes: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Give the scalar losses that it is trained with, by name, from the results of `logits` and `boxes`."""

    def set_precision(self, dtype: torch.dtype) -> None:
        """Run the heavy layers of `extract_features` in `dtype`."""
