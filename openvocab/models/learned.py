"""What fine-tuning learns for a prompt, on top of its text embedding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from openvocab.text.matching import Encode, match_prompts


class PromptParts(NamedTuple):
    """The parts of some prompts' embeddings.

    text: (..., D) as the encoder gave it.
    classes: (..., D) the text plus its learned offset: what objects are compared with.
    bias: (...) added to the prompt's logit.
    extension: (..., E) its weights on the features of added heads.
    """

    text: Tensor
    classes: Tensor
    bias: Tensor
    extension: Tensor

    def with_offset(self, gain: float) -> Tensor:
        """Give (..., D): the text plus `gain` times its learned offset."""
        return self.text + gain * (self.classes - self.text)


class LearnedPrompts(nn.Module):
    """A row of offset, bias and extension weights for each name. Every other prompt has zeros, and so is unchanged."""

    def __init__(self, names: Sequence[str], text_width: int, extension_width: int) -> None:
        super().__init__()
        self.names, self.text_width, self.width = list(names), text_width, text_width + 1 + extension_width
        self.weight = nn.Parameter(torch.zeros(len(names), self.width)) if names else None
        self.zeros: Tensor
        self.register_buffer("zeros", torch.zeros(1, self.width), persistent=False)
        self._rows = torch.zeros(0, dtype=torch.long)

    def prepare_training(self, prompts: Sequence[str], device: torch.device, encode: Encode) -> None:
        """Fix the list of prompts that `forward`'s ids index.

        encode: the text encoder, which decides whether a prompt is another spelling of a name.
        """
        rows = {name: row for row, name in enumerate(self.names)}
        rows_of_prompts = {prompt: rows[name] for prompt, name in match_prompts(prompts, rows, encode).items()}
        self._rows = torch.tensor([rows_of_prompts.get(prompt, len(rows)) for prompt in prompts], device=device)

    def forward(self, prompt_ids: Tensor) -> Tensor:
        """Look up the (..., width) rows of (...) prompts."""
        if self.weight is None:
            return self.zeros[0].expand(*prompt_ids.shape, -1)
        return functional.embedding(self._rows[prompt_ids], torch.cat([self.weight, self.zeros]))

    def rows(self) -> dict[str, list[float]]:
        """Each learned prompt's row, by name."""
        return {} if self.weight is None else dict(zip(self.names, self.weight.tolist(), strict=True))

    def split(self, embeddings: Tensor) -> PromptParts:
        """Part embeddings that are a text embedding followed by a row."""
        width = self.text_width
        text, offset = embeddings[..., :width], embeddings[..., width : 2 * width]
        return PromptParts(text, text + offset, embeddings[..., 2 * width], embeddings[..., 2 * width + 1 :])

    def adapt_state(self, state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """Pad a state's table with zeros for new names and new heads, which come after the old ones."""
        if self.weight is None:
            return state
        old = state.get(prefix + "weight", torch.zeros(0, self.width))
        rows, columns = (max(0, new - had) for new, had in zip(self.weight.shape, old.shape, strict=True))
        return state | {prefix + "weight": functional.pad(old, (0, columns, 0, rows))}
