"""Text encoders: prompts to unit-length embeddings."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional

from openvocab import compat  # noqa: F401
from openvocab.errors import UserError
from openvocab.files import digest, file_stamp
from openvocab.text.cache import EmbeddingCache, in_batches
from openvocab.text.towers import BertTower, ClipTower

_PROMPTS_THAT_NEED_ROOM = 4096  # beside so many, the tower is not kept loaded


def weights_digest(tensors: Iterable[Tensor]) -> str:
    weights = hashlib.sha256()
    for tensor in tensors:
        weights.update(tensor.cpu().flatten().numpy().data)
    return weights.hexdigest()[:24]


def _templates(templates: Sequence[str]) -> list[str]:
    if templates in ("imagenet", "imagenet-7"):
        from open_clip import OPENAI_IMAGENET_TEMPLATES, SIMPLE_IMAGENET_TEMPLATES

        return [
            fill("{}") for fill in (OPENAI_IMAGENET_TEMPLATES if templates == "imagenet" else SIMPLE_IMAGENET_TEMPLATES)
        ]
    if not all("{}" in each for each in templates):
        raise UserError(f'`templates` is {templates!r}. Give "imagenet", or a list of sentences that each have {{}}.')
    return list(templates)


class SharedRef:
    """Holds what is no part of a model's state: its copies, such as the moving average, share it."""

    value: Any = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedRef":
        return self


class TextEncoder(nn.Module):
    """A pretrained tower, loaded only when a prompt is not in the cache.

    The tower is part of the state dict, as `tower`, only if it is trained or a loaded state dict has one.

    source: what names the pretrained weights.
    dim: the width D of the embeddings.
    frozen: whether training leaves the tower alone.
    templates: sentences with `{}` for the prompt; an embedding is the mean over them. "imagenet" stands for CLIP's 80,
        and "imagenet-7" for its best seven.
    """

    def __init__(self, source: Sequence[str], dim: int, frozen: bool, templates: Sequence[str]) -> None:
        super().__init__()
        self.source, self.dim, self.frozen, self.templates = list(source), dim, frozen, _templates(templates)
        self.tower: nn.Module | None = None if frozen else self.build_tower(pretrained=True)
        self._own_identity: str | None = None
        self._named_tower, self._training_prompts = SharedRef(), SharedRef()

    def build_tower(self, pretrained: bool) -> nn.Module:
        raise NotImplementedError

    def own_tower(self) -> None:
        """Make room in the state for weights that differ from the named ones."""
        if self.tower is None:
            self.tower = self.build_tower(pretrained=False).requires_grad_(False)
        self._own_identity = None

    def loaded_tower(self) -> Any:
        if self.tower is not None:
            return self.tower
        if self._named_tower.value is None:
            self._named_tower.value = self.build_tower(pretrained=True)
        return self._named_tower.value

    @property
    def identity(self) -> str:
        """Equal for two encoders only if they give the same embeddings."""
        if self.tower is None:
            local = Path(self.source[-1])
            files = [path for path in (local, *sorted(local.glob("*"))) if path.is_file()]
            return digest(self.source, self.templates, [file_stamp(path) for path in files])
        if self._own_identity is None or not self.frozen:
            weights = weights_digest(self.tower.state_dict().values())
            self._own_identity = digest(self.source[0], self.templates, weights)
        return self._own_identity

    def embed(self, prompts: Sequence[str]) -> np.ndarray:
        """(prompts, D) float32, without gradients."""
        if not self.frozen:
            return self.encode(list(prompts))
        embeddings = EmbeddingCache(self.identity).embed(prompts, self.encode)
        if len(prompts) > _PROMPTS_THAT_NEED_ROOM:
            self._named_tower.value = None
        return embeddings

    def prepare_training(self, prompts: Sequence[str], device: torch.device) -> None:
        """Fix the list that `look_up`'s ids index. A frozen encoder does all its work here."""
        if not self.frozen:
            self._training_prompts.value = prompts
            return
        table = EmbeddingCache(self.identity).table(prompts, self.dim, lambda missing: self.encode(missing, device))
        self._training_prompts.value, self._named_tower.value = table, None

    def look_up(self, prompt_ids: np.ndarray) -> tuple[Tensor, ...]:
        """The host's part of encoding a batch: the arguments of `forward`.

        prompt_ids: (B, P) indices of the list given to `prepare_training`.
        """
        prepared = self._training_prompts.value
        if self.frozen:
            return (torch.from_numpy(prepared[prompt_ids]),)
        distinct, inverse = np.unique(prompt_ids, return_inverse=True)
        tokens = self.loaded_tower().tokenizer([prepared[index] for index in distinct.tolist()], self.templates)
        return torch.from_numpy(tokens), torch.from_numpy(inverse)

    def forward(self, *looked_up: Tensor) -> Tensor:
        """The (B, P, D) embeddings, from the tensors of `look_up` on the model's device."""
        if self.frozen:
            return looked_up[0]
        tokens, inverse = looked_up
        return functional.embedding(inverse, self.encode_tokens(tokens))

    def train(self, mode: bool = True) -> "TextEncoder":
        return super().train(mode and not self.frozen)

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        """(templates, prompts, length) to (prompts, D)."""
        features = self.loaded_tower()(tokens.flatten(0, 1)).float()
        units = functional.normalize(features, dim=1).view(tokens.shape[0], tokens.shape[1], -1)
        return functional.normalize(units.mean(0), dim=1)

    def _encode(self, prompts: list[str]) -> Tensor:
        tower = self.loaded_tower()
        tokens = torch.from_numpy(tower.tokenizer(prompts, self.templates))
        return self.encode_tokens(tokens.to(next(tower.parameters()).device))

    @torch.no_grad()
    def encode(self, prompts: list[str], device: torch.device | None = None) -> np.ndarray:
        """As `embed`, without the cache."""
        tower = self.loaded_tower().to(device)
        was_training = tower.training
        tower.eval()
        embeddings = in_batches(lambda some: self._encode(some).cpu().numpy(), prompts, len(self.templates))
        tower.train(was_training)
        return embeddings


@MODELS.register_module()
class ClipTextEncoder(TextEncoder):
    """name: an open_clip architecture. pretrained: its tag, a weights file, or a folder with one."""

    def __init__(
        self,
        name: str = "ViT-B-32-quickgelu",
        pretrained: str = "openai",
        dim: int = 512,
        frozen: bool = True,
        templates: Sequence[str] = ("{}",),
    ) -> None:
        super().__init__([name, pretrained], dim, frozen, templates)

    def build_tower(self, pretrained: bool) -> nn.Module:
        return ClipTower(self.source[0], self.source[1] if pretrained else None)


@MODELS.register_module()
class NoTextEncoder(TextEncoder):
    """Zeros for every prompt. With learned prompts, it makes a closed-set detector."""

    def __init__(self, dim: int = 512) -> None:
        super().__init__(["no text", str(dim)], dim, True, [])

    def encode(self, prompts: list[str], device: torch.device | None = None) -> np.ndarray:
        return np.zeros((len(prompts), self.dim), np.float32)


@MODELS.register_module()
class BertTextEncoder(TextEncoder):
    """name: a BERT model on the Hugging Face hub, or a local folder."""

    def __init__(self, name: str = "google-bert/bert-base-uncased", dim: int = 768, frozen: bool = True) -> None:
        super().__init__([name], dim, frozen, ["{}"])

    def build_tower(self, pretrained: bool) -> nn.Module:
        return BertTower(self.source[0])
