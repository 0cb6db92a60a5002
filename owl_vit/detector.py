"""OWL-ViT and OWLv2 as they are trained and stored."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn

from openvocab.errors import UserError
from openvocab.loading.batch import Batch
from openvocab.models.base import FinetuningDefaults, FoldedDetector, OpenVocabularyDetector
from openvocab.models.feature_cache import FeatureCache
from owl_vit.folding import FoldedOwlVit
from owl_vit.head import classifier_weights, extension_head, prompt_logits
from owl_vit.loss import detection_losses
from owl_vit.scorer import OwlVitScorer


@MODELS.register_module()
class OwlVit(OpenVocabularyDetector):
    """Scores each patch's box by the similarity of its embedding to each prompt's.

    scorer: the config of an `OwlVitScorer`.
    extensions, kwargs: as for `OpenVocabularyDetector`. It has no mask head, and `masks` adds none.
    """

    finetuning = FinetuningDefaults(lr=1e-5, augment_when_frozen=False)

    def __init__(self, scorer: dict[str, Any], extensions: Sequence[int] = (), **kwargs: Any) -> None:
        super().__init__(extensions=extensions, **kwargs)
        self.scorer: OwlVitScorer = MODELS.build(scorer)
        self.extensions = nn.ModuleList(extension_head(self.text_encoder.dim, width) for width in extensions)
        self._cache = FeatureCache()
        patch_size = self.scorer.architecture.patch_size
        if not self.settings.is_always_square or self.settings.stride % patch_size:
            raise UserError(f'OwlVit needs `resize` "stretch" or "pad", and `stride` {patch_size}, its patch size.')

    @classmethod
    def default_finetuning_mode(cls, config: dict[str, Any]) -> str:
        """Learning prompts takes a minute on a CPU, where training the ViT would take hours."""
        return "prompts"

    def extension_heads(self) -> list[nn.Module]:
        return list(self.extensions)

    def compiled_parts(self) -> list[nn.Module]:
        return [self.scorer.encoder]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        if any(each.requires_grad for each in self.scorer.parameters()):
            features = self.scorer.extract_features(batch.images())
        else:
            features = self._cache.of_batch(self.scorer.extract_features, batch)
        embeddings = self.embeddings(batch).float()
        with torch.autocast(self.device.type, enabled=False):
            weights = classifier_weights(self.scorer, self.learned.split(embeddings))
            logits = prompt_logits(self.scorer, self.extensions, features, weights)
            return detection_losses(logits, self.scorer.boxes(features), batch)

    def folded(self) -> FoldedDetector:
        if self.predicts_masks:
            raise UserError("OwlVit has no mask head. Leave out `masks`.")
        return FoldedOwlVit(self)
