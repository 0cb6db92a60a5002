"""The classes that a detector looks for."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from openvocab.errors import UserError, some_of

MAX_PROMPTS = 100_000
_CLASSES_SHOWN = 12

Prompts = str | Sequence[str | Sequence[str]]


def clean(prompt: str) -> str:
    """Give one spelling for prompts that differ only in spaces or in how accents are stored."""
    return " ".join(unicodedata.normalize("NFC", prompt).split())


def prompts_of_synonyms(synonyms: Sequence[str]) -> list[str]:
    """Turn a dataset's names for a class into prompts: `bat_(animal)` gives "bat" and "bat animal"."""
    prompts = []
    for synonym in synonyms:
        words = synonym.replace("_", " ")
        prompts += [clean(words.partition("(")[0]), clean(re.sub("[()]", "", words))]
    return list(dict.fromkeys(filter(None, prompts)))


@dataclass(frozen=True)
class Vocabulary:
    """Class names, and the prompts that stand for them.

    names: one for each class. They may repeat, so a label is an index.
    prompts: at least one for each class. A class scores as its best prompt does.
    labels: (prompts,) the class of each prompt.
    is_typed: whether it is a user's bare list, in which a repeat is a slip. Named classes may share a prompt.
    """

    names: list[str]
    prompts: list[str]
    labels: np.ndarray
    is_typed: bool = False

    @classmethod
    def of(cls, prompts: Prompts, names: Sequence[str] | None = None) -> "Vocabulary":
        """Make a vocabulary from a user's prompts, and check them.

        prompts: one prompt, a list of them, or a list of synonym lists.
        names: one for each class. By default a class is named by its first prompt.
        """
        entries = [prompts] if isinstance(prompts, str) else list(prompts)
        groups = [list(entry) if isinstance(entry, list | tuple) else [entry] for entry in entries]
        if not groups:
            raise UserError("The prompt list is empty. Give at least one prompt, such as 'dog'.")
        for position, group in enumerate(groups, 1):
            if not group or not all(isinstance(prompt, str) and prompt.strip() for prompt in group):
                raise UserError(f"Prompt {position} is {entries[position - 1]!r}. Each must be text, and not blank.")
        flat = [clean(str(prompt)) for group in groups for prompt in group]
        if len(flat) > MAX_PROMPTS:
            raise UserError(f"There are {len(flat):,} prompts, and the limit is {MAX_PROMPTS:,}.")
        labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        return cls(list(names or (clean(str(group[0])) for group in groups)), flat, labels)

    @property
    def synonyms(self) -> list[list[str]]:
        """Each class's prompts."""
        groups: list[list[str]] = [[] for _ in self.names]
        for prompt, label in zip(self.prompts, self.labels, strict=True):
            groups[label].append(prompt)
        return groups

    def summary(self) -> str:
        """Describe the first classes in one line, such as `2 classes: "sofa" | "couch", Hund = "dog"`."""
        classes = []
        for name, synonyms in zip(self.names, self.synonyms, strict=True):
            prompts = " | ".join(f'"{prompt}"' for prompt in synonyms)
            classes.append(prompts if name == synonyms[0] else f"{name} = {prompts}")
        count = "1 class" if len(classes) == 1 else f"{len(classes):,} classes"
        return f"{count}: {some_of(classes, _CLASSES_SHOWN)}"
