"""Prompts in a script, such as Chinese or Cyrillic, that a text encoder does not know."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from openvocab.errors import some_of

if TYPE_CHECKING:
    from openvocab.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# The vocabularies of CLIP and English BERT have under 100 tokens in each other script, and under 500 in Chinese.
# That of the multilingual SigLIP 2 has over 1,000 in each of the main ones.
_LEAST_TOKENS, _LEAST_CHINESE_TOKENS = 100, 1000


def _scripts(text: str) -> Counter[str]:
    """Count a text's letters in each script, as Unicode's names of them start."""
    letters = filter(str.isalpha, unicodedata.normalize("NFKC", text))
    return Counter(re.split("[ -]", unicodedata.name(letter, "unnamed"))[0] for letter in letters)


def _other_scripts(prompt: str) -> set[str]:
    """Give a prompt's scripts besides Latin. One letter among Latin ones, as in "5 μm pore", is only a symbol."""
    if prompt.isascii():
        return set()
    scripts = _scripts(prompt)
    return {script for script, count in scripts.items() if script != "LATIN" and (count > 1 or not scripts["LATIN"])}


def known_scripts(tokens: Iterable[str]) -> set[str]:
    """Find the scripts that a tokenizer was made for, from the text of each of its tokens."""
    counts = Counter(script for token in tokens if not token.isascii() for script in _scripts(token))
    return {
        script
        for script, count in counts.items()
        if count >= (_LEAST_CHINESE_TOKENS if script == "CJK" else _LEAST_TOKENS)
    }


def in_unknown_script(prompts: Iterable[str], tokenizer: Callable[[], "Tokenizer | None"]) -> list[str]:
    """Give the prompts in a script that the encoder does not know.

    tokenizer: gives the encoder's, if it has one. It is called only if some prompt is not in Latin letters.
    """
    scripts = {prompt: other for prompt in prompts if (other := _other_scripts(prompt))}
    if not scripts or (loaded := tokenizer()) is None:
        return []
    return [prompt for prompt, other in scripts.items() if other - loaded.scripts]


def warn_of_unknown_script(prompts: Sequence[str]) -> None:
    """Tell the user about the prompts of `in_unknown_script`, if there are any."""
    if prompts:
        logger.warning(
            "The text encoder does not know the script of %s, so expect no right detections for that. "
            'Map each name to an English prompt, in a JSON prompts file or a Python dict: {"%s": "its English name"}.',
            some_of(map(repr, prompts)),
            prompts[0],
        )
