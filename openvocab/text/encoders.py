"""Text encoders: prompts to unit-length embeddings."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional

from openvocab import compat  # noqa: F401
from openvocab.errors import UserError
from openvocab.files import digest, file_stamp
from openvocab.text.base_tower import TextTower
from openvocab.text.cache import EmbeddingCache, embed_unless_stored, in_batches
from openvocab.text.tokenizer import Tokenizer
from openvocab.text.towers import ClipTower, clip_config, ignores_padding
from openvocab.text.transformers_towers import POOLINGS, BertTower, TransformersTower, embedding_width

_PROMPTS_THAT_NEED_ROOM = 4096  # beside so many, the tower is not kept loaded
_ONNX_BYTES = 2**31  # the most that one file holds
_BERT, _BERT_WIDTH = "google-bert/bert-base-uncased", 768

_Value = TypeVar("_Value")


def weights_digest(tensors: Iterable[Tensor]) -> str:
    """Give a short name for the values of some tensors."""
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


def _named_identity(source: Sequence[str], templates: Sequence[str], variant: Sequence[str]) -> str:
    local = Path(source[-1]).expanduser()
    files = [path for path in (local, *sorted(local.glob("*"))) if path.is_file()]
    return digest(source, templates, [file_stamp(path) for path in files], *variant)


def checked_width(dim: int | None, width: int) -> int:
    """Give a tower's width, and refuse a config's `dim` that differs from it."""
    if dim not in (None, width):
        raise UserError(f"The text encoder's `dim` is {dim}, but its embeddings are {width} wide. Leave `dim` out.")
    return width


def clip_variant(names: Sequence[str]) -> list[str]:
    """Give the `variant` of an encoder with these open_clip towers.

    It keeps towers that are unlike OpenAI's from cached embeddings that were made as if they were.
    """
    configs = [clip_config(name)["text_cfg"] for name in names]
    like_openai = all(ignores_padding(each) and not each.get("tokenizer_kwargs") for each in configs)
    return [] if like_openai else ["own mask, padding and tokenizer"]


def _transformers_width(name: str, dim: int | None, templates: Sequence[str], variant: Sequence[str]) -> int:
    """Cached embeddings tell the width, so that a model whose prompts are cached opens without the network."""
    cached = EmbeddingCache(_named_identity([name], _templates(templates), variant)).width()
    return checked_width(dim, cached or dim or embedding_width(name))


class SharedRef(Generic[_Value]):
    """Holds what is no part of a model's state: its copies, such as the moving average, share it."""

    value: _Value | None = None

    def __deepcopy__(self, memo: dict[int, object]) -> "SharedRef[_Value]":
        return self


class TextEncoder(nn.Module):
    """Embeds prompts with a pretrained tower, which is loaded only when a prompt is not in the cache.

    The tower is part of the state dict, as `tower`, only if it is trained or a loaded state dict has one.

    source: what names the pretrained weights.
    dim: the width D of the embeddings.
    frozen: whether training leaves the tower alone.
    templates: sentences with `{}` for the prompt; an embedding is the mean over them. "imagenet" stands for CLIP's 80,
        and "imagenet-7" for its best seven.
    variant: whatever else changes the embeddings. It is part of the identity.
    """

    def __init__(
        self, source: Sequence[str], dim: int, frozen: bool, templates: Sequence[str], variant: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.source, self.dim, self.frozen, self.templates = list(source), dim, frozen, _templates(templates)
        self.variant = list(variant)
        self.tower: TextTower | None = None if frozen else self.build_tower(pretrained=True)
        self.stored_prompts: list[str] = []
        self.stored: Tensor | None
        self.register_buffer("stored", None)
        self._own_identity: str | None = None
        self._named_tower: SharedRef[TextTower] = SharedRef()
        self._training_prompts: SharedRef[Sequence[str]] = SharedRef()
        self._training_table: SharedRef[np.ndarray] = SharedRef()

    def build_tower(self, pretrained: bool) -> TextTower:
        """Make the tower, with the named weights if `pretrained`, and otherwise with any."""
        raise NotImplementedError

    def parts(self) -> Sequence["TextEncoder"]:
        """Give the one or two encoders, each with a tower, whose embeddings `join_embeddings` makes this one's of."""
        return [self]

    def store(self, prompts: Sequence[str]) -> None:
        """Make room in the state, as `stored`, for these prompts' embeddings. They are used in place of the tower's."""
        if prompts and not self.frozen:
            raise UserError("A text encoder that is trained can't have `stored_prompts`. Remove them from the config.")
        self.stored_prompts = list(prompts)
        self.stored = torch.zeros(len(prompts), self.dim) if prompts else None

    def stored_embeddings(self) -> dict[str, np.ndarray]:
        """Give the (D,) embedding of each prompt of `store`."""
        return {} if self.stored is None else dict(zip(self.stored_prompts, self.stored.cpu().numpy(), strict=True))

    def own_tower(self) -> None:
        """Make room in the state for weights that differ from the named ones."""
        if self.tower is None:
            self.tower = self.build_tower(pretrained=False).requires_grad_(False)
        self._own_identity = None

    def loaded_tower(self) -> TextTower:
        """Give the tower, and load it if this is its first use."""
        if self.tower is not None:
            return self.tower
        if self._named_tower.value is None:
            self._named_tower.value = self.build_tower(pretrained=True)
        return self._named_tower.value

    def find_tokenizer(self) -> Tokenizer | None:
        """Give the tokenizer, or None if there is no tower or it can't be loaded: cached prompts work without it."""
        try:
            return self.loaded_tower().tokenizer
        except (NotImplementedError, UserError):
            return None

    @property
    def identity(self) -> str:
        """A name that is equal for two encoders only if their towers give the same embeddings."""
        if self.tower is None:
            return _named_identity(self.source, self.templates, self.variant)
        if self._own_identity is None or not self.frozen:
            weights = weights_digest(self.tower.state_dict().values())
            self._own_identity = digest(self.source[0], self.templates, weights, *self.variant)
        return self._own_identity

    def embed(self, prompts: Sequence[str]) -> np.ndarray:
        """Give (prompts, D) float32 embeddings of unit length, without gradients."""
        if not self.frozen:
            return self.encode(list(prompts))
        cached = partial(EmbeddingCache(self.identity).embed, encode=self.encode)
        embeddings = embed_unless_stored(prompts, self.stored_embeddings(), cached)
        if len(prompts) > _PROMPTS_THAT_NEED_ROOM:
            self._named_tower.value = None
        return embeddings

    def prepare_training(self, prompts: Sequence[str], device: torch.device) -> None:
        """Fix the list that `look_up`'s ids index. A frozen encoder does all its work here."""
        if not self.frozen:
            self._training_prompts.value = prompts
            return
        cache = EmbeddingCache(self.identity)

        def encode(missing: list[str]) -> np.ndarray:
            return self.encode(missing, device)

        table = embed_unless_stored(prompts, self.stored_embeddings(), lambda some: cache.table(some, self.dim, encode))
        self._training_table.value, self._named_tower.value = table, None

    def look_up(self, prompt_ids: np.ndarray) -> tuple[Tensor, ...]:
        """Do the host's part of encoding a batch, and give the arguments of `forward`.

        prompt_ids: (B, P) indices of the list given to `prepare_training`.
        """
        table, prepared = self._training_table.value, self._training_prompts.value
        if table is not None:
            return (torch.from_numpy(table[prompt_ids]),)
        assert prepared is not None, "`prepare_training` comes first"
        distinct, inverse = np.unique(prompt_ids, return_inverse=True)
        tokens = self.loaded_tower().tokenizer([prepared[index] for index in distinct.tolist()], self.templates)
        return torch.from_numpy(tokens), torch.from_numpy(inverse)

    def forward(self, *looked_up: Tensor) -> Tensor:
        """Give the (B, P, D) embeddings, from the tensors of `look_up` on the model's device."""
        if self.frozen:
            return looked_up[0]
        tokens, inverse = looked_up
        return functional.embedding(inverse, self.encode_tokens(tokens))

    def train(self, mode: bool = True) -> "TextEncoder":
        return super().train(mode and not self.frozen)

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        """Embed (templates, prompts, length) ids as (prompts, D), the mean over the templates."""
        if torch.jit.is_tracing():
            self._check_exportable()
        features = self.loaded_tower()(tokens.flatten(0, 1)).float()
        checked_width(self.dim, int(features.shape[1]))
        units = functional.normalize(features, dim=1).view(tokens.shape[0], tokens.shape[1], -1)
        return functional.normalize(units.mean(0), dim=1)

    def _check_exportable(self) -> None:
        tower, advice = self.loaded_tower(), "Export a fixed vocabulary with --prompts."
        if not tower.traceable:
            raise UserError(f"The text tower of {self.source[0]} is of a kind that can't be exported. {advice}")
        if sum(each.nbytes for each in tower.parameters()) >= _ONNX_BYTES:
            raise UserError(f"The text tower of {self.source[0]} is over the 2 GB of an ONNX file. {advice}")

    def _encode(self, prompts: list[str]) -> Tensor:
        tower = self.loaded_tower()
        tokens = torch.from_numpy(tower.tokenizer(prompts, self.templates))
        return self.encode_tokens(tokens.to(next(tower.parameters()).device))

    @torch.no_grad()
    def encode(self, prompts: list[str], device: torch.device | None = None) -> np.ndarray:
        """Embed as `embed` does, without the cache. A `device` is where the tower is moved first."""
        tower = self.loaded_tower().to(device)
        was_training = tower.training
        tower.eval()
        embeddings = in_batches(lambda some: self._encode(some).cpu().numpy(), prompts, len(self.templates))
        tower.train(was_training)
        return embeddings


@MODELS.register_module()
class ClipTextEncoder(TextEncoder):
    """The text tower of an open_clip model, such as CLIP, MobileCLIP or SigLIP.

    name: one of open_clip's architectures.
    pretrained: its tag, a weights file, or a folder with one.
    dim: the architecture's width. It need not be given.
    frozen, templates: see `TextEncoder`.
    """

    def __init__(
        self,
        name: str = "ViT-B-32-quickgelu",
        pretrained: str = "openai",
        dim: int | None = None,
        frozen: bool = True,
        templates: Sequence[str] = ("{}",),
    ) -> None:
        width = checked_width(dim, clip_config(name)["embed_dim"])
        super().__init__([name, pretrained], width, frozen, templates, clip_variant([name]))

    def build_tower(self, pretrained: bool) -> TextTower:
        return ClipTower(self.source[0], self.source[1], load_weights=pretrained)


@MODELS.register_module()
class TransformersTextEncoder(TextEncoder):
    """The text tower of a transformers model: an image-text model such as SigLIP 2, or a language model.

    name: a model on the Hugging Face hub, or a local folder.
    pooling: for a language model, "mean" (the default), "first" or "last" of its last layer's tokens.
    dim: the model's width. It need not be given.
    frozen, templates: see `TextEncoder`.
    """

    def __init__(
        self,
        name: str,
        pooling: str | None = None,
        dim: int | None = None,
        frozen: bool = True,
        templates: Sequence[str] = ("{}",),
    ) -> None:
        if pooling not in (None, *POOLINGS):
            raise UserError(f"The text encoder's `pooling` is {pooling!r}. Give one of {', '.join(POOLINGS)}.")
        self.pooling, variant = pooling, [f"pooling: {pooling}"]
        super().__init__([name], _transformers_width(name, dim, templates, variant), frozen, templates, variant)

    def build_tower(self, pretrained: bool) -> TextTower:
        return TransformersTower(self.source[0], self.pooling, load_weights=pretrained)


@MODELS.register_module()
class BertTextEncoder(TextEncoder):
    """BERT's last layer, averaged over the tokens. Its arguments are as for `TransformersTextEncoder`."""

    def __init__(self, name: str = _BERT, dim: int | None = None, frozen: bool = True) -> None:
        width = checked_width(dim, _BERT_WIDTH) if name == _BERT else _transformers_width(name, dim, ["{}"], [])
        super().__init__([name], width, frozen, ["{}"])

    def build_tower(self, pretrained: bool) -> TextTower:
        return BertTower(self.source[0], load_weights=pretrained)


@MODELS.register_module()
class NoTextEncoder(TextEncoder):
    """Gives zeros for every prompt. With learned prompts, it makes a closed-set detector.

    dim: the width of those zeros.
    """

    def __init__(self, dim: int = 512) -> None:
        super().__init__(["no text", str(dim)], dim, True, [])

    def encode(self, prompts: list[str], device: torch.device | None = None) -> np.ndarray:
        return np.zeros((len(prompts), self.dim), np.float32)
