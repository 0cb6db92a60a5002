"""What a text encoder needs of its network."""

from functools import cached_property

from torch import nn

from openvocab.text.tokenizer import Tokenizer


class TextTower(nn.Module):
    """Maps its tokenizer's (N, length) ids to (N, D) embeddings."""

    traceable = True  # whether a trace of it holds for any number and length of texts

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tower's tokenizer. It is loaded on first use, because cached prompts need none."""
        raise NotImplementedError
