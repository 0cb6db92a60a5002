"""Prompts as people type them: with commas between them, and sometimes twice."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from openvocab.errors import some_of
from openvocab.text.matching import Encode, first_spellings
from openvocab.text.vocabulary import Prompts, Vocabulary

logger = logging.getLogger(__name__)

THOUSANDS_COMMA = r"(?<=\d),\d{3}\b"  # as in 1,000
_BETWEEN_CLASSES = re.compile(rf"[\n;，、；،]|(?!{THOUSANDS_COMMA}),")


def split_synonyms(text: str) -> list[str]:
    """Split a class's text at each `|`."""
    return [each for each in text.split("|") if each.strip()]


def split_classes(texts: Sequence[str]) -> list[list[str]]:
    """Split texts into classes at commas, semicolons and line breaks, and each class into its synonyms.

    A blank text stays, and separators alone give a blank prompt, for `Vocabulary.of` to refuse.
    """
    classes = []
    for text in texts:
        classes += list(filter(None, map(split_synonyms, _BETWEEN_CLASSES.split(text)))) if text.strip() else [[text]]
    return [[""]] if texts and not classes else classes


def typed_vocabulary(prompts: Prompts) -> Vocabulary:
    """Make a vocabulary whose repeats `without_repeats` drops. A lone string is split, and a list's items are not."""
    return replace(Vocabulary.of(split_classes([prompts]) if isinstance(prompts, str) else prompts), is_typed=True)


def without_repeats(vocabulary: Vocabulary, encode: Encode) -> Vocabulary:
    """Drop each class of a typed vocabulary whose prompts are those of an earlier one: it would double every box.

    encode: the text encoder, which decides whether two spellings are the same prompt.
    """
    if not vocabulary.is_typed:
        return vocabulary
    spelling = first_spellings(vocabulary.prompts, encode)
    classes: dict[frozenset[str], list[str]] = {}
    repeats = []
    for synonyms in vocabulary.synonyms:
        key = frozenset(spelling.get(prompt, prompt) for prompt in synonyms)
        if key in classes:
            repeats.append(synonyms[0])
        else:
            classes[key] = synonyms
    if not repeats:
        return vocabulary
    logger.warning("Left out as repeats: %s. Labels number the prompts that remain.", some_of(map(repr, repeats)))
    return Vocabulary.of(list(classes.values()))
