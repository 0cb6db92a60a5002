"""The noun phrases of a caption."""

import re
import threading
from typing import NamedTuple

# Words that the chunker takes for nouns, and that name no object.
_NO_OBJECTS = """
photo picture image view close closeup front side top bottom middle back left right background foreground
distance group couple pair bunch lot lots row kind type variety number something someone day night time
""".split()
_TAGGER = threading.Lock()  # its lexicon loads on first use, and another thread would see a part of it


class Phrase(NamedTuple):
    """A noun phrase of a caption.

    text: in lower case.
    start, end: its characters in the caption.
    """

    text: str
    start: int
    end: int


def noun_phrases(caption: str) -> list[Phrase]:
    """Find the runs of adjectives and nouns that end in a noun, in order. Articles and numbers are left out."""
    from textblob.en import tag

    words = list(re.finditer(r"[^\W_]+(?:-[^\W_]+)*|['’]s\b|\S", caption))
    with _TAGGER:
        tags = tag(" ".join(word[0].lower() for word in words), tokenize=False) if words else []
    # One letter a word, so that a pattern can find the phrases.
    letters = "".join(_letter(word, part) for word, part in tags)
    letters = re.sub("(da*n+)s", r"\1-", letters)  # in "a man rides", the last word is a verb
    spans = [(words[run.start()].start(), words[run.end() - 1].end()) for run in re.finditer("a*(n*s|n+)", letters)]
    phrases = (Phrase(" ".join(caption[start:end].lower().split()), start, end) for start, end in spans)
    return [phrase for phrase in phrases if phrase.text.split()[-1] not in _NO_OBJECTS]


def _letter(word: str, part: str) -> str:
    """Code a tagged word: d for "a" or "an", a for an adjective, n for a noun, s for a plural, and - otherwise."""
    if not word[0].isalpha():
        return "-"
    if word in ("a", "an"):
        return "s" if part.startswith("NN") else "d"
    if part in ("NNS", "NNPS"):
        return "s"
    if part.startswith("NN"):
        return "n"
    return "a" if part.startswith("JJ") else "-"
