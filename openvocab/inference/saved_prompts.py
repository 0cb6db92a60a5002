"""A vocabulary with its learned prompts, as a file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from openvocab.errors import UserError, check_format_version
from openvocab.files import atomic_path
from openvocab.inference.info import ModelInfo
from openvocab.outputs import SAVED_PROMPTS, check_outputs
from openvocab.text.vocabulary import Vocabulary

FORMAT_VERSION = 1


class _Description(msgspec.Struct):
    classes: list[str]
    prompts: list[list[str]]
    learned: list[str]
    model: str


class LearnedParts(NamedTuple):
    """The learned parts of a file's prompts.

    source: the file.
    model: the `ModelInfo.identity` of the model that they were learned with.
    rows: each prompt's learned part.
    """

    source: Path
    model: str
    rows: dict[str, list[float]]

    def for_model(self, info: ModelInfo) -> dict[str, list[float]]:
        """Give the rows, or refuse a model that they were not learned with."""
        if self.rows and (self.model != info.identity or max(map(len, self.rows.values())) > info.learned_width):
            raise UserError(f"The prompts in {self.source} were learned with another model. Use that one.")
        return self.rows


def write_saved_prompts(
    path: Path, vocabulary: Vocabulary, learned: Mapping[str, Sequence[float]], info: ModelInfo
) -> None:
    """Write a vocabulary as a .safetensors file.

    learned: the learned parts, of which those of the vocabulary's prompts are kept.
    info: of the model that they were learned with.
    """
    if path.suffix != ".safetensors":
        raise UserError(f"Saved prompts need a name that ends in .safetensors, and not {path.name}.")
    check_outputs((path, SAVED_PROMPTS))
    names = [name for name in learned if name in vocabulary.prompts]
    description = _Description(vocabulary.names, vocabulary.synonyms, names, info.identity)
    metadata = msgspec.json.encode({"format_version": FORMAT_VERSION} | msgspec.structs.asdict(description))
    rows = {str(index): np.array(learned[name], np.float32) for index, name in enumerate(names)}
    with atomic_path(path) as partial:
        partial.write_bytes(safetensors.numpy.save(rows, {"openvocab_prompts": metadata.decode()}))


def read_saved_prompts(path: Path) -> tuple[Vocabulary, LearnedParts]:
    """Read what `write_saved_prompts` wrote."""
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = msgspec.json.decode((file.metadata() or {})["openvocab_prompts"], type=dict)
            check_format_version(path, metadata["format_version"], FORMAT_VERSION)
            saved = msgspec.convert(metadata, _Description)
            rows = {name: file.get_tensor(str(index)).ravel().tolist() for index, name in enumerate(saved.learned)}
    except (KeyError, safetensors.SafetensorError, msgspec.MsgspecError, RecursionError) as error:
        raise UserError(f"{path} is damaged, or is not a file that `Detector.save_prompts` wrote.") from error
    return Vocabulary.of(saved.prompts, saved.classes), LearnedParts(path, saved.model, rows)
