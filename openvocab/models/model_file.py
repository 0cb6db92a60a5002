"""The model file: weights in safetensors, with all that is needed to run them as JSON metadata."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
from torch import Tensor

from openvocab.errors import UserError, check_format_version
from openvocab.files import atomic_path
from openvocab.inference.info import Score
from openvocab.models.base import OpenVocabularyDetector
from openvocab.models.building import build_detector, check_parts, load_state, storable
from openvocab.plugins import register_parts

FORMAT_VERSION = 2  # of model files and of training checkpoints, which hold the same description


class _Description(msgspec.Struct):
    model: dict[str, Any]
    classes: list[str]
    prompts: list[str]
    class_thresholds: dict[str, Score]


def _migrated(description: dict[str, Any]) -> dict[str, Any]:
    """Bring a stored description to the current version.

    Version 1 has no class thresholds. Its config needs no change: each newer key defaults to what version 1 did.
    """
    return {"class_thresholds": {}} | description if description["format_version"] == 1 else description


@dataclass
class SavedModel:
    """A model's weights, with all that is needed to build and run it.

    config: the `model` of a config. It names the text encoder, and holds the preprocessing.
    state: the weights, by name.
    classes, prompts: the names that it was trained on and a prompt for each; none if it was trained on phrases.
    source: where it came from, for messages.
    class_thresholds: the default score thresholds of some of `classes`, by name.
    """

    config: dict[str, Any]
    state: dict[str, Tensor]
    classes: list[str] = field(default_factory=list)
    prompts: list[str] = field(default_factory=list)
    source: str = "The model"
    class_thresholds: dict[str, float] = field(default_factory=dict)

    @classmethod
    def described(cls, description: dict[str, Any], state: dict[str, Tensor], source: object) -> "SavedModel":
        """Check a stored description, and join it with its weights.

        description: as `description` gives it, from a file that may be hostile.
        source: where both came from, for messages.
        """
        try:
            check_format_version(source, description["format_version"], FORMAT_VERSION)
            fields = msgspec.convert(_migrated(description), _Description)
            register_parts()
            check_parts(fields.model, source)
        except (KeyError, TypeError, msgspec.ValidationError, RecursionError) as error:
            raise UserError(f"{source} has damaged metadata ({error}). Get the file again.") from error
        return cls(fields.model, state, fields.classes, fields.prompts, str(source), fields.class_thresholds)

    @classmethod
    def read(cls, path: Path) -> "SavedModel":
        """Read a model file."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                description = msgspec.json.decode((file.metadata() or {})["openvocab"])
            return cls.described(description, safetensors.torch.load_file(path), path)
        except KeyError as error:
            raise UserError(f"{path} holds tensors, but is not an openvocab model file.") from error
        except (safetensors.SafetensorError, msgspec.DecodeError, RecursionError) as error:
            raise UserError(f"{path} is damaged or cut short ({error}). Get the file again.") from error

    def description(self) -> dict[str, Any]:
        """Give all but the weights as plain JSON values."""
        return {"format_version": FORMAT_VERSION} | msgspec.structs.asdict(
            _Description(storable(self.config), self.classes, self.prompts, self.class_thresholds)
        )

    def write(self, path: Path) -> None:
        """Write a model file, which appears only when it is whole."""
        tensors = {key: value.detach().cpu().contiguous() for key, value in self.state.items()}
        metadata = {"openvocab": msgspec.json.encode(self.description()).decode()}
        with atomic_path(path) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, metadata))

    def build(self) -> OpenVocabularyDetector:
        """Build the detector in evaluation mode, with a text encoder that is frozen even if it was trained."""
        encoder = self.config.get("text_encoder")
        frozen = {"text_encoder": encoder | {"frozen": True}} if encoder and "frozen" in encoder else {}
        model = build_detector(self.config | frozen)
        load_state(model, self.state, self.source)
        return model.eval()
