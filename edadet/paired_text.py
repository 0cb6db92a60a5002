"""Two text encoders as one, for a detector that compares each prompt with two kinds of image features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.registry import MODELS
from torch import Tensor

from openvocab.errors import UserError
from openvocab.files import digest
from openvocab.models.learned import PromptParts
from openvocab.text.cache import join_embeddings
from openvocab.text.encoders import TextEncoder
from openvocab.text.tokenizer import Tokenizer


@MODELS.register_module()
class PairedTextEncoder(TextEncoder):
    """Lays the embeddings of two frozen encoders end to end. Each has its own tokenizer, templates and cache.

    scorer: the config of the encoder that goes with the boxes' scores.
    clip: that of the encoder that goes with the dense map.
    """

    def __init__(self, scorer: dict[str, Any], clip: dict[str, Any]) -> None:
        first, second = MODELS.build(scorer), MODELS.build(clip)
        if not (first.frozen and second.frozen):
            raise UserError("The two halves of a PairedTextEncoder can't be trained. Leave out `frozen`.")
        super().__init__([*first.source, *second.source], first.dim + second.dim, True, first.templates)
        self.scorer: TextEncoder = first
        self.clip: TextEncoder = second

    def parts(self) -> Sequence[TextEncoder]:
        return self.scorer, self.clip

    @property
    def identity(self) -> str:
        return digest(self.scorer.identity, self.clip.identity)

    def find_tokenizer(self) -> Tokenizer | None:
        """Give the scorer's tokenizer: a prompt that the scorer can't read finds nothing."""
        return self.scorer.find_tokenizer()

    def encode(self, prompts: list[str], device: torch.device | None = None) -> np.ndarray:
        return join_embeddings([part.embed(prompts) for part in self.parts()])

    def split(self, prompts: PromptParts) -> tuple[PromptParts, PromptParts]:
        """Part prompts into the scorer's and the dense map's, each with a text of unit length.

        The learned bias is the scorer's alone.
        """

        def halves(embeddings: Tensor) -> tuple[Tensor, Tensor]:
            return embeddings[..., : self.scorer.dim], embeddings[..., self.scorer.dim :]

        scorer_text, clip_text = halves(prompts.text * 2**0.5)
        scorer_offset, clip_offset = halves(prompts.classes - prompts.text)
        return (
            prompts._replace(text=scorer_text, classes=scorer_text + scorer_offset),
            prompts._replace(text=clip_text, classes=clip_text + clip_offset, bias=torch.zeros_like(prompts.bias)),
        )
