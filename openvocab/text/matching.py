"""Which prompts are the same to a text encoder, as "Part 3" and "part 3" are to CLIP and are not to a cased BERT.

The embeddings decide. So this holds for any encoder and any export, and cached prompts need no tokenizer.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

Encode = Callable[[Sequence[str]], np.ndarray]  # from P prompts to their (P, D) embeddings

_ROUNDING = 5e-3  # the distance between two unit embeddings of the same tokens, from any batch or device


def _letters(prompt: str) -> str:
    """Drop all that a tokenizer might: case, accents, spaces and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", prompt).casefold()))


def _equal_pairs(pairs: list[tuple[str, str]], encode: Encode) -> list[tuple[str, str]]:
    """Keep the pairs whose prompts have the same embedding."""
    if not pairs:
        return []
    prompts = list(dict.fromkeys(prompt for pair in pairs for prompt in pair))
    embeddings = dict(zip(prompts, encode(prompts), strict=True))

    def are_equal(first: str, second: str) -> bool:
        if not embeddings[first].any():  # a detector without a text encoder
            return first.casefold() == second.casefold()
        return bool(np.linalg.norm(embeddings[first] - embeddings[second]) < _ROUNDING)

    return [pair for pair in pairs if are_equal(*pair)]


def match_prompts(prompts: Collection[str], known: Iterable[str], encode: Encode) -> dict[str, str]:
    """Map each prompt that is the same as a known one to that one. An exact spelling wins, and then the first.

    encode: is called only for spellings that nearly agree.
    """
    spellings = defaultdict(list)
    for name in known:
        spellings[_letters(name)].append(name)
    if not spellings:
        return {}
    matches, near = {}, []
    for prompt in prompts:
        candidates = spellings.get(_letters(prompt), [])
        if prompt in candidates:
            matches[prompt] = prompt
        else:
            near += [(prompt, name) for name in candidates]
    for prompt, name in _equal_pairs(near, encode):
        matches.setdefault(prompt, name)
    return matches


def first_spellings(prompts: Iterable[str], encode: Encode) -> dict[str, str]:
    """Map each prompt that is the same as an earlier one, but is spelled otherwise, to the first spelling."""
    spellings: dict[str, list[str]] = defaultdict(list)
    near = []
    for prompt in dict.fromkeys(prompts):
        earlier = spellings[_letters(prompt)]
        near += [(prompt, each) for each in earlier]
        earlier.append(prompt)
    return dict(reversed(_equal_pairs(near, encode)))


def by_spelling(ignores_case: bool) -> Encode:
    """Stand in for the text encoder where there is none, as in an export whose prompts are baked in."""

    def encode(prompts: Sequence[str]) -> np.ndarray:
        spellings = [prompt.lower() if ignores_case else prompt for prompt in prompts]
        return np.unique(spellings, return_inverse=True)[1][:, None] + 1.0

    return encode
