"""The text side of OWL-ViT and OWLv2."""

from collections.abc import Sequence
from functools import cached_property

from mmengine.registry import MODELS
from msgspec.structs import replace

from openvocab.text.base_tower import TextTower
from openvocab.text.encoders import TransformersTextEncoder
from openvocab.text.tokenizer import Tokenizer
from openvocab.text.transformers_towers import TransformersTower

TEMPLATES = ("{}", "a photo of a {}")


class OwlTextTower(TransformersTower):
    """It reads only 16 tokens, so a prompt that leaves no room for a template is read without it."""

    def __init__(self, name: str, load_weights: bool = True) -> None:
        super().__init__(name, load_weights=load_weights)
        self.traceable = True

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return replace(super().tokenizer, drops_templates=True)


@MODELS.register_module()
class OwlTextEncoder(TransformersTextEncoder):
    """The text tower of an OWL-ViT or OWLv2 detector. The arguments are as for `TransformersTextEncoder`."""

    def __init__(
        self, name: str, dim: int | None = None, frozen: bool = True, templates: Sequence[str] = TEMPLATES
    ) -> None:
        super().__init__(name, dim=dim, frozen=frozen, templates=templates)

    def build_tower(self, pretrained: bool) -> TextTower:
        return OwlTextTower(self.source[0], load_weights=pretrained)
