"""Score thresholds: one for all classes, or one for each."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np

from openvocab.errors import UserError, some_of, suggestion
from openvocab.inference.backend import Backend
from openvocab.text.matching import by_spelling, match_prompts
from openvocab.text.vocabulary import Vocabulary

OTHER_CLASSES = "*"

ScoreThr = float | Mapping[str, float]  # for all classes, or by class name


class Thresholds(NamedTuple):
    """What a model, a detector or a call asks of the scores.

    general: for the classes that `by_name` lacks. None leaves those to other thresholds; see `over`.
    by_name: for some classes.
    """

    general: float | None
    by_name: Mapping[str, float]

    @classmethod
    def of(cls, score_thr: ScoreThr | None) -> "Thresholds":
        """Check a user's `score_thr`. In a mapping, `OTHER_CLASSES` stands for all that it does not name."""
        if score_thr is None:
            return cls(None, {})
        given = score_thr if isinstance(score_thr, Mapping) else {OTHER_CLASSES: score_thr}
        for name, value in given.items():
            if not isinstance(name, str):
                raise UserError(f"The score thresholds have the key {name!r}. Give each class by its name.")
            if not isinstance(value, Real) or not 0 <= float(value) <= 1:
                owner = "" if name == OTHER_CLASSES else f" of {name!r}"
                raise UserError(f"The score threshold{owner} is {value!r}. It must be from 0 to 1.")
        by_name = {name: float(value) for name, value in given.items()}
        return cls(by_name.pop(OTHER_CLASSES, None), by_name)

    def as_score_thr(self) -> dict[str, float]:
        """Give the argument from which `of` makes these thresholds."""
        return {**self.by_name} if self.general is None else {**self.by_name, OTHER_CLASSES: self.general}

    def over(self, defaults: "Thresholds") -> "Thresholds":
        """Take from `defaults` the classes that these thresholds say nothing about."""
        return self if self.general is not None else Thresholds(defaults.general, {**defaults.by_name, **self.by_name})

    def check_names(self, names: Sequence[str]) -> None:
        """Refuse a threshold for a class that is not among `names`."""
        if self.by_name and (unknown := sorted(self.by_name.keys() - set(names))):
            advice = suggestion(unknown[0], names) or f" The classes are {some_of(map(repr, names))}."
            raise UserError(f"There is a score threshold for {unknown[0]!r}, which is not a class's name.{advice}")

    def of_classes(self, names: Sequence[str]) -> np.ndarray:
        """Give (C,) each class's threshold."""
        return np.array([self.by_name.get(name, self.general) for name in names], np.float32)


def default_thresholds(backend: Backend, vocabulary: Vocabulary) -> Thresholds:
    """Give the thresholds that hold for a model's detections of these classes when the user gives none."""
    return Thresholds(backend.info.settings.score_thr, stored_thresholds(backend, vocabulary))


def stored_thresholds(backend: Backend, vocabulary: Vocabulary) -> dict[str, float]:
    """Give the model's `class_thresholds` under the names that `vocabulary` has for those classes.

    A threshold was chosen for a prompt's scores. So it follows the prompt, in any spelling, and not the class's name.
    """
    info = backend.info
    by_prompt = {
        prompt: info.class_thresholds[name]
        for name, prompts in zip(info.classes, info.prompts, strict=True)
        if name in info.class_thresholds
        for prompt in prompts
    }
    encode = by_spelling(info.ignores_case) if info.fixed_vocabulary else backend.encode
    known = match_prompts(vocabulary.prompts, by_prompt, encode)
    by_name: dict[str, float] = {}
    for prompt, label in zip(vocabulary.prompts, vocabulary.labels, strict=True):
        if prompt in known:
            by_name.setdefault(vocabulary.names[label], by_prompt[known[prompt]])
    return by_name
