"""The noun phrases of a caption.

TextBlob's lexicon has one part of speech for each word, taken from news: "bear" is a verb and "remote" an adjective.
So a word's neighbours decide whether it is a noun. Each word is coded as a letter, for patterns to match:

    n  singular noun       v  verb's base form     d  "a" or "an"                     p  preposition
    s  plural noun         z  verb ending in -s    t  "the", or a possessive          c  "and", "or" or a comma
    a  adjective           g  participle           q  number or other quantifier      o  pronoun
    m  "can" and the like  x  auxiliary verb       .  the end of a sentence           -  anything else
    '  possessive 's       k  participle that is followed by its object, and so is no part of a compound
"""

import re
import threading
from typing import NamedTuple

# Nouns that name no object.
_NO_OBJECTS = """
photo picture image view closeup front side top bottom middle back left right background foreground
distance group couple pair bunch lot lots row kind type variety number something someone day night time
""".split()
# What captions' subjects do. These are nouns only straight after a determiner, as in "a stand".
_ACTIONS = """
appear approach arrive await balance carry catch celebrate chase chew climb come compete cross cut depict dig drive
eat enjoy enter fall feed feel fly gather get give glide go grab graze hang hold hurl include inspect jump keep kneel
know laugh lay lead lean let lick lie look make move offer open pause perform pick play pose prepare pull push put
reach react read reflect rest ride run say see seem serve share shine show sit sleep smile speak spin stand stare
start swim take talk throw travel try turn use wait walk want wear
""".split()
# Adjectives that follow their noun, as in "a plate full", or that stand alone and name no object.
_NEVER_NOUNS = """
able alone apart asleep available busy close deep empty few first full high last little low many more nearby next open
other overhead own past ready same second several tall third upright visible wide
big bright giant huge large small tiny black blue brown gray green grey pink purple red white yellow
""".split()

_LETTER_OF_WORD = {
    word: letter
    for letter, words in {
        "d": "a an another",
        "t": "the",
        "'": "'s ’s",
        "q": "some several many few these those multiple various",
        "c": "and or , &",
        "x": "am is are was were be been has have had do does",
        "k": "carrying eating holding playing using watching wearing",
        "-": "that as while if because close",
    }.items()
    for word in words.split()
}
_LETTER_OF_TAG = {
    tag: letter
    for letter, tags in {
        "n": "NN NNP",
        "s": "NNS NNPS",
        "a": "JJ JJR JJS",
        "v": "VB VBP",
        "z": "VBZ",
        "g": "VBG VBN VBD",
        "m": "MD",
        "t": "PRP$",
        "q": "CD",
        "p": "IN",
        "o": "PRP",
        ".": ".",
    }.items()
    for tag in tags.split()
}
_CONTEXT = 12  # the words on either side that a pattern sees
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
    matches = list(re.finditer(r"[^\W_]+(?:-[^\W_]+)*|['’]s\b|\S", caption))
    words = [match[0].lower() for match in matches]
    letters = _letters_in_context(words)
    phrases = []
    for run in re.finditer("a*(n*s|n+)", letters):
        last = run.end() - 1
        while last >= run.start() and words[last] in _NO_OBJECTS:  # "a stove top" gives "stove"
            last -= 1
        is_only_a_modifier = last < run.end() - 1 and words[last].endswith("ing")  # "a parking lot"
        if last >= run.start() and letters[last] != "a" and not is_only_a_modifier:
            start, end = matches[run.start()].start(), matches[last].end()
            phrases.append(Phrase(" ".join(caption[start:end].lower().split()), start, end))
    return phrases


def _lexicon_letters(words: list[str]) -> list[str]:
    from textblob.en import tag

    with _TAGGER:
        tagged = tag(" ".join(words), tokenize=False) if words else []
    letters = []
    for word, part in tagged:
        letter = _LETTER_OF_WORD.get(word) or _LETTER_OF_TAG.get(part, "-")
        letters.append("-" if letter in "nsa" and not word[0].isalpha() else letter)
    return letters


def _letters_in_context(words: list[str]) -> str:
    """Code each word as a letter. The words are settled from left to right."""
    letters = [".", *_lexicon_letters(words), "."]
    for at, word in enumerate(words, 1):
        if word == "to" and at > 1 and words[at - 2] in ("next", "close"):
            letters[at] = "p"
        if letters[at] not in "vzsamn":
            continue
        before, after = "".join(letters[max(0, at - _CONTEXT) : at]), "".join(letters[at + 1 : at + _CONTEXT])
        if letters[at] == "v" and _base_form_is_noun(word, before, after):
            letters[at] = "n"
        elif letters[at] == "z" and _s_form_is_noun(word, before, after):
            letters[at] = "s"
        elif letters[at] == "s" and _plural_is_verb(word, before, after):
            letters[at] = "z"
        elif letters[at] == "a" and _adjective_is_noun(word, before, after):
            letters[at] = "n"
        elif letters[at] == "n" and word.endswith("ing") and before[-1] in "nsx" and after[0] in "dt":
            letters[at] = "g"  # "a man reading a book"
        elif letters[at] == "m" and re.search("[dtan]$", before) and after[0] in ".pcgkzs":  # "a trash can."
            letters[at] = "n"
    return "".join(letters[1:-1])


def _is_action(word: str) -> bool:
    stems = word, word.removesuffix("s"), word.removesuffix("es"), re.sub("ies$", "y", word)
    return any(stem in _ACTIONS for stem in stems)


def _base_form_is_noun(word: str, before: str, after: str) -> bool:
    """Tell "a kitchen sink" from "boats sink". `before` and `after` are the letters on either side."""
    if re.search("[dt']a*$", before):
        return True
    if _is_action(word) or after[0] in "dto":  # "watch a game"
        return False
    if re.search("[ns]c$", before):  # "a tub and sink", but "sit on a bench and watch boats"
        return after[0] not in "nsaq" or not re.search("[vz]", before)
    if before[-1] == "q":  # "one bear", "two stop signs"
        return True
    return before[-1] in ".pagkn"  # after a singular subject, a verb would end in -s


def _s_form_is_noun(word: str, before: str, after: str) -> bool:
    """Tell "two teddy bears" from "a boat sinks"."""
    if re.search("[t']a*$|qa+$", before) or re.match("mv", after):
        return True
    if _is_action(word) or after[0] in "dto" or re.search("d[ag]*n*$", before):
        return False
    if re.search(r"\.t[ag]*n+$", before):  # "The boat sinks", but "The teddy bears are"
        return after[0] in "xvgk"
    if re.search("[ns]c$", before):  # "cups and sinks", but "A man sits on a bed and laughs"
        return "z" not in before
    return before[-1] in ".pqagkn"


def _plural_is_verb(word: str, before: str, after: str) -> bool:
    """Tell "a man rides" from "park rides"."""
    if re.search("da*n+$", before):
        return True
    return before[-1] == "n" and (after[0] in "dt" or _is_action(word))


def _adjective_is_noun(word: str, before: str, after: str) -> bool:
    """Tell "a white remote" from "a remote beach": the last word of a noun phrase is its noun."""
    if word in _NEVER_NOUNS or re.match("[nsav]|g+a*[ns]|c+a|c+g[ns]", after):
        return False
    ends_a_compound = re.search("[dt]a*n+g$", before) and after[0] == "."  # "the gaming remote."
    return bool(ends_a_compound or re.search("[dt'][ag]*n*$|[pgkc]a*n+$|p$", before))
