"""What a detector implements to be trained, evaluated, run and exported by the shared code."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn

from openvocab.data.batch import Batch
from openvocab.errors import UserError
from openvocab.inference.candidates import Candidates, DenseCandidates
from openvocab.inference.engine import NO_CLASS_MAP
from openvocab.inference.info import Settings
from openvocab.models.learned import LearnedPrompts
from openvocab.text.encoders import TextEncoder
from openvocab.transfer import upload


class FoldedDetector(nn.Module):
    """A copy of a detector for inference. Exports are traced from `fold` and the forward methods."""

    takes_any_shape = True  # whether one trace holds for all image sizes. Only then is it converted for CPUs.
    has_dense_path = False  # whether it implements `forward_dense`. If not, a GPU runs `forward`.

    def fold(self, embeddings: Tensor) -> dict[str, Tensor]:
        """All that is constant for a vocabulary. embeddings: (P, width) as `OpenVocabularyDetector.embeddings`."""
        raise NotImplementedError

    def forward(self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor) -> Candidates:
        """pixels: (B, H, W, 3) uint8 BGR. vocabulary: from `fold`. score_thr: a scalar."""
        raise NotImplementedError

    def forward_dense(
        self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor, count: int
    ) -> DenseCandidates:
        """Give each image's best candidates of `forward` in fixed shapes, without waiting for the device.

        It is optional, and may be captured in a CUDA graph, so it must not read a tensor that is on the host.

        pixels, vocabulary: as in `forward`.
        score_thr: a scalar on the device of `pixels`.
        count: the most candidates for an image.
        """
        raise NotImplementedError

    def set_precision(self, dtype: torch.dtype) -> None:
        """Run the heavy layers in `dtype`. Embeddings, scores and boxes stay in float32."""
        raise NotImplementedError

    def class_map(self, pixels: Tensor, vocabulary: dict[str, Tensor]) -> Tensor:
        """(B, h, w) each place's best prompt, or -1 for none."""
        raise UserError(NO_CLASS_MAP)


class OpenVocabularyDetector(BaseModel):
    """text_encoder: its config.
    learned: the prompts that have a learned part, besides their text embedding.
    extensions: the width of each small head that fine-tuning added for those prompts. The model keeps these heads in
        a list named `extensions`.
    masks: whether it predicts masks.
    settings: the fields of `Settings`.
    """

    scope = "mmengine"  # the OpenMMLab registry that the config's parts are looked up in
    sums_over_batch = False  # whether the loss grows with the batch, or is its mean
    normalises_by_step = (
        False  # whether `loss` reads `Batch.step_counts`, for which a step's batches are gathered first
    )
    has_fixed_shapes = False  # whether `loss` needs only `Batch.fixed_shapes` and never waits, as CUDA graphs require
    mask_modules: tuple[str, ...] = ()  # texts in the names of what `masks` adds
    finetuning_lr = 5e-4
    remembers_pictures = False  # whether, when frozen, it runs once for each picture. Fine-tuning then varies none.

    def __init__(
        self,
        text_encoder: dict[str, Any],
        learned: Sequence[str] = (),
        extensions: Sequence[int] = (),
        masks: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.settings = Settings(**settings)
        self.text_encoder: TextEncoder = MODELS.build(text_encoder)
        self.learned = LearnedPrompts(learned, self.text_encoder.dim, sum(extensions))
        self.predicts_masks = masks
        self._frozen_modules: list[nn.Module] = []

    @property
    def device(self) -> torch.device:
        return self.learned.zeros.device

    @property
    def trains_masks(self) -> bool:
        trained = (name for name, parameter in self.named_parameters() if parameter.requires_grad)
        return any(text in name for name in trained for text in self.mask_modules)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    def folded(self) -> FoldedDetector:
        raise NotImplementedError

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.loss(batch)

    def prepare_training(self, prompts: Sequence[str], device: torch.device) -> None:
        """prompts: what the batches' `prompt_ids` index."""
        self.text_encoder.prepare_training(prompts, device)
        self.learned.prepare_training(prompts, device)

    def to_device(self, batch: Batch) -> Batch:
        """Start to copy a batch from the host, along with its prompts' text, so that `loss` needs the host no more."""
        return batch._replace(text=self.text_encoder.look_up(batch.prompt_ids.numpy())).to(self.device)

    def embeddings(self, batch: Batch) -> Tensor:
        """(B, P, width): each prompt's text embedding and then its learned part. `learned.split` parts them."""
        looked_up = batch.text or self.text_encoder.look_up(batch.prompt_ids.cpu().numpy())
        text = self.text_encoder(*(upload(each, self.device) for each in looked_up))
        return torch.cat([text, self.learned(batch.prompt_ids)], -1)

    def adapt_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """A state from another configuration, with what carries over exactly brought to this model's shapes."""
        return self.learned.adapt_state(state, "learned.")

    def train_only(self, texts: Sequence[str]) -> None:
        """Freeze every parameter and BatchNorm statistic whose name contains none of `texts`."""
        names = [name for name, _ in self.named_parameters()]
        if unknown := [text for text in texts if not any(text in name for name in names)]:
            raise UserError(f"`trainable` names {unknown[0]!r}, and no parameter of the model has that in its name.")
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and any(text in name for text in texts))
        self._frozen_modules = [
            module
            for module in self.modules()
            if (parameters := list(module.parameters())) and not any(each.requires_grad for each in parameters)
        ]

    def train(self, mode: bool = True) -> "OpenVocabularyDetector":
        super().train(mode)
        for module in self._frozen_modules:
            module.eval()
        return self
