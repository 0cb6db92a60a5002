"""Text to token ids, without torch, so that an export can carry it."""

import html
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from openvocab.errors import UserError

_CLIP_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_CHARACTERS_A_TOKEN = 64  # longer than any entry of the vocabularies


class Tokenizer(msgspec.Struct, dict=True):
    """definition: the JSON of a `tokenizers.Tokenizer`. limit: the most tokens that the tower reads.
    mend: whether broken Unicode and HTML entities are mended first, as CLIP's were.
    """

    definition: str
    limit: int
    mend: bool = False

    @classmethod
    def of_clip(cls, source: Any) -> "Tokenizer":
        """source: open_clip's tokenizer."""
        merges = sorted(source.bpe_ranks, key=source.bpe_ranks.get)
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(source.encoder, merges, end_of_word_suffix="</w>"))
        inner.normalizer = normalizers.Lowercase()
        words = pre_tokenizers.Split(tokenizers.Regex(_CLIP_WORDS), "removed", invert=True)
        inner.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
        ends = [("start", source.sot_token_id), ("end", source.eot_token_id)]
        inner.post_processor = processors.TemplateProcessing("start $A end", special_tokens=ends)
        return cls(inner.to_str(), source.context_length, mend=True)

    @cached_property
    def _inner(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.definition)

    def __call__(self, prompts: list[str], templates: list[str]) -> np.ndarray:
        """(templates, prompts, longest) ids, padded with 0. A text that is too long is refused, and never cut."""
        rows = [self._ids(template, prompt) for template in templates for prompt in prompts]
        tokens = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for row, ids in zip(tokens, rows, strict=True):
            row[: len(ids)] = ids
        return tokens.reshape(len(templates), len(prompts), -1)

    def _ids(self, template: str, prompt: str) -> list[int]:
        import ftfy

        text = template.replace("{}", prompt)
        if len(text) <= _CHARACTERS_A_TOKEN * self.limit:
            ids = self._inner.encode(html.unescape(html.unescape(ftfy.fix_text(text))) if self.mend else text).ids
            if len(ids) <= self.limit:
                return ids
        raise UserError(f"The prompt {prompt[:60]!r}... is over the text encoder's {self.limit} tokens. Shorten it.")
