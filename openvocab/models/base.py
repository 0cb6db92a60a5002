"""What a detector implements to be trained, evaluated, run and exported by the shared code."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn

from openvocab.errors import UserError, suggestion
from openvocab.inference.candidates import Candidates, DenseCandidates
from openvocab.inference.info import Settings
from openvocab.loading.batch import Batch
from openvocab.models.learned import LearnedPrompts
from openvocab.text.encoders import TextEncoder
from openvocab.transfer import upload


class FoldedDetector(nn.Module):
    """A copy of a detector for inference. Exports are traced from `fold` and the forward methods."""

    # Whether one trace holds for all image sizes. If not, it is converted for CPUs only with `is_always_square`.
    takes_any_shape = True
    is_misled_by_padding = False  # whether grey bars cost it much accuracy, which a square export then warns of
    is_converted_for_cpus = True  # if not, it runs in PyTorch until it is exported
    has_feature_split = False  # whether it implements `extract_features` and `score_features`
    has_dense_path = False  # whether it implements `forward_dense`. If not, a GPU runs `forward`.

    def fold(self, embeddings: Tensor) -> dict[str, Tensor]:
        """Compute all that is constant for a vocabulary.

        embeddings: (P, width), as `OpenVocabularyDetector.embeddings` gives them.
        """
        raise NotImplementedError

    def forward(self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor) -> Candidates:
        """Find the pairs of a box and a prompt that score above the threshold, before NMS.

        pixels: (B, H, W, 3) uint8 BGR.
        vocabulary: from `fold`.
        score_thr: a scalar.
        """
        return self.score_features(self.extract_features(pixels), vocabulary, score_thr)

    def extract_features(self, pixels: Tensor) -> dict[str, Tensor]:
        """Do the part of `forward` that does not depend on the prompts, so that it can be kept while they change.

        It is optional. Each tensor has a row for each image, and a name that no tensor of `fold` or field of
        `Candidates` has. A CPU's fast backend runs this part in reduced precision, and `score_features` in float32.

        pixels: as in `forward`.
        """
        raise NotImplementedError

    def score_features(
        self, features: dict[str, Tensor], vocabulary: dict[str, Tensor], score_thr: Tensor
    ) -> Candidates:
        """Do the rest of `forward`, without changing `features`.

        features: from `extract_features`.
        vocabulary, score_thr: as in `forward`.
        """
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

    def forward_with_class_map(
        self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor
    ) -> tuple[Candidates, Tensor]:
        """Give the result of `forward`, and a (B, h, w) map of each place's best prompt, or -1 for none."""
        raise UserError("This model has no class map. Leave out --maps.")


class FinetuningDefaults(NamedTuple):
    """What a detector asks of `openvocab finetune` and `learn_prompt`.

    lr: the learning rate when the whole detector is trained.
    augment_when_frozen: False for a detector that caches each image's features while only prompts are learned.
    """

    lr: float = 5e-4
    augment_when_frozen: bool = True


class OpenVocabularyDetector(BaseModel):
    """A detector as it is trained and stored. A subclass implements `loss` and `folded`.

    text_encoder: its config.
    learned: the prompts that have a learned part, besides their text embedding.
    extensions: the width of each small head that fine-tuning added for those prompts; see `extension_heads`.
    masks: whether it predicts masks.
    settings: the fields of `Settings`.
    """

    scope = "mmengine"  # the OpenMMLab registry that the config's parts are looked up in
    sums_over_batch = False  # whether the loss grows with the batch, or is its mean
    normalises_by_step = False  # whether `loss` reads `Batch.step_counts`, so that a step's batches are gathered
    has_fixed_shapes = False  # whether `loss` needs only `Batch.fixed_shapes` and never waits, as CUDA graphs require
    finetuning = FinetuningDefaults()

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

    @classmethod
    def default_finetuning_mode(cls, config: dict[str, Any]) -> str:
        """Say what `finetune` does without `--mode`: "full", "prompts" or "extend".

        config: the `model` of the trained detector that it starts from.
        """
        return "full"

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.learned.zeros.device

    @property
    def trains_masks(self) -> bool:
        """Whether batches need masks."""
        return any(each.requires_grad for layer in self.mask_layers() for each in layer.parameters())

    def mask_layers(self) -> list[nn.Module]:
        """The modules that `masks` adds."""
        return []

    def extension_heads(self) -> list[nn.Module]:
        """The module for each of `extensions`. A detector that has none cannot be extended."""
        return []

    def compiled_parts(self) -> list[nn.Module]:
        """The modules that a config's `compile` applies to."""
        others = self.text_encoder, self.learned, self.data_preprocessor
        return [each for each in self.children() if each not in others]

    def prefixes(self, modules: Sequence[nn.Module]) -> list[str]:
        """What the names of these submodules' weights start with."""
        return [f"{name}." for name, module in self.named_modules() if module in modules]

    def shared_weights(self) -> list[Tensor]:
        """The weights on which every prompt's detections depend: all but those of the text and of learned prompts."""
        own = tuple(self.prefixes([self.text_encoder, self.learned, *self.extension_heads()]))
        state = self.state_dict().items()
        return [value for name, value in state if not name.startswith(own) and not name.endswith("num_batches_tracked")]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the scalar losses of a batch on the model's device, by name. Their sum is minimised."""
        raise NotImplementedError

    def folded(self) -> FoldedDetector:
        """Make a copy for inference, which later training leaves alone."""
        raise NotImplementedError

    def folded_proposals(self) -> FoldedDetector:
        """Make a copy that gives every class-agnostic proposal with its objectness, whatever the prompts.

        It is optional. A detector that makes no proposals gives `folded`, and so its detections of the prompts.
        """
        return self.folded()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.loss(batch)

    def prepare_training(self, prompts: Sequence[str], device: torch.device) -> None:
        """Fix the list of prompts that the batches' `prompt_ids` index. Call it once the model is on `device`."""
        self.text_encoder.prepare_training(prompts, device)
        self.learned.prepare_training(prompts, device, self.text_encoder.embed)

    def keep_frozen_features(self, folder: Path) -> None:
        """From now on, keep the frozen parts' features of each image in `folder`, and reuse them. It is optional."""
        raise UserError(f"{type(self).__name__} keeps no features on disk. Remove `feature_cache` from the config.")

    def to_device(self, batch: Batch) -> Batch:
        """Start to copy a batch from the host, along with its prompts' text, so that `loss` needs the host no more."""
        return batch._replace(text=self.text_encoder.look_up(batch.prompt_ids.numpy())).to(self.device)

    def embeddings(self, batch: Batch) -> Tensor:
        """Give each prompt's text embedding and then its learned part, as (B, P, width). `learned.split` parts them."""
        looked_up = batch.text or self.text_encoder.look_up(batch.prompt_ids.cpu().numpy())
        text = self.text_encoder(*(upload(each, self.device) for each in looked_up))
        return torch.cat([text, self.learned(batch.prompt_ids)], -1)

    def adapt_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Bring a state from another configuration to this model's shapes, where that is exact."""
        return self.learned.adapt_state(state, "learned.")

    def train_only(self, substrings: Sequence[str]) -> None:
        """Freeze every parameter and BatchNorm statistic whose name contains none of `substrings`."""
        names = [name for name, _ in self.named_parameters()]
        for substring in substrings:
            if not any(substring in name for name in names):
                advice = suggestion(substring, {part for name in names for part in name.split(".")})
                raise UserError(f"`trainable` names {substring!r}, which is in no parameter's name.{advice}")
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and any(each in name for each in substrings))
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
