"""Text to token ids, without torch, so that an export can carry it."""

import html
import string
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import msgspec
import numpy as np
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from openvocab.errors import UserError
from openvocab.text.scripts import known_scripts

if TYPE_CHECKING:
    from open_clip.tokenizer import SimpleTokenizer

_CLIP_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_CHARACTERS_PER_TOKEN = 64  # longer than any entry of the vocabularies
_WITHOUT_PUNCTUATION = str.maketrans("_", " ", string.punctuation.replace("_", ""))

Cleaning = Literal["none", "whitespace", "lower", "canonicalize"]


class Tokenizer(msgspec.Struct, dict=True):
    """Cleans, tokenizes and pads texts as a text tower expects them.

    definition: the JSON of a `tokenizers.Tokenizer`.
    limit: the most tokens that the tower reads.
    fix_unicode: whether broken Unicode and HTML entities are repaired first, as open_clip does.
    cleaning: "whitespace" collapses spaces, "lower" also lowers the case, and "canonicalize" also drops punctuation.
    pad_id: what follows a text's tokens.
    pad_to_limit: whether every text is padded to `limit`, for a tower whose output depends on the padding.
    drops_templates: whether a prompt that is too long within a template is read alone in its place.
    """

    definition: str
    limit: int
    fix_unicode: bool = msgspec.field(default=False, name="mend")  # its key in stored exports
    cleaning: Cleaning = "none"
    pad_id: int = 0
    pad_to_limit: bool = False
    drops_templates: bool = False

    @cached_property
    def _inner(self) -> tokenizers.Tokenizer:
        inner = tokenizers.Tokenizer.from_str(self.definition)
        inner.no_padding()
        inner.no_truncation()
        return inner

    @cached_property
    def scripts(self) -> set[str]:
        """The scripts that it was made for, such as "CYRILLIC"."""
        inner = tokenizers.Tokenizer.from_str(self.definition)
        if inner.decoder is None and "ByteLevel" in repr(inner.pre_tokenizer):  # as from `clip_definition`
            inner.decoder = tokenizers.decoders.ByteLevel()
        return known_scripts(inner.decode_batch([[token] for token in range(inner.get_vocab_size())]))

    @property
    def ignores_case(self) -> bool:
        """Whether upper and lower case give the same tokens."""
        return self._ids("{}", "A Dog") == self._ids("{}", "a dog")

    def __call__(self, prompts: list[str], templates: list[str]) -> np.ndarray:
        """Give (templates, prompts, length) ids. A text that is too long is refused, and never cut."""
        rows = [self._ids(template, prompt) for template in templates for prompt in prompts]
        length = self.limit if self.pad_to_limit else max(1, *map(len, rows))
        tokens = np.full((len(rows), length), self.pad_id, np.int64)
        for row, ids in zip(tokens, rows, strict=True):
            row[: len(ids)] = ids
        return tokens.reshape(len(templates), len(prompts), -1)

    def _ids(self, template: str, prompt: str) -> list[int]:
        text = template.replace("{}", prompt)
        if len(text) <= _CHARACTERS_PER_TOKEN * self.limit:
            ids = self._inner.encode(self._clean(text)).ids
            if len(ids) <= self.limit:
                return ids
        if self.drops_templates and template != "{}":
            return self._ids("{}", prompt)
        raise UserError(f"The prompt {prompt[:60]!r}... is over the text encoder's {self.limit} tokens. Shorten it.")

    def _clean(self, text: str) -> str:
        import ftfy

        if self.fix_unicode:
            text = html.unescape(html.unescape(ftfy.fix_text(text)))
        if self.cleaning == "canonicalize":
            text = text.translate(_WITHOUT_PUNCTUATION)
        if self.cleaning in ("lower", "canonicalize"):
            text = text.lower()
        return text if self.cleaning == "none" else " ".join(text.split())


def clip_definition(source: "SimpleTokenizer", lower_case: bool) -> str:
    """Translate open_clip's own byte-pair tokenizer into a `Tokenizer.definition`."""
    merges = sorted(source.bpe_ranks, key=source.bpe_ranks.get)
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(source.encoder, merges, end_of_word_suffix="</w>"))
    if lower_case:
        inner.normalizer = normalizers.Lowercase()
    words = pre_tokenizers.Split(tokenizers.Regex(f"(?i){_CLIP_WORDS}"), "removed", invert=True)
    inner.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    ends = [("start", source.sot_token_id), ("end", source.eot_token_id)]
    inner.post_processor = processors.TemplateProcessing("start $A end", special_tokens=ends)
    return inner.to_str()
