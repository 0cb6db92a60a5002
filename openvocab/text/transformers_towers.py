"""Text towers from the transformers library. No code from a model's repository is ever run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import torch
from torch import Tensor

from openvocab.downloads import fetching, folder_or_hub_id
from openvocab.errors import UserError, some_of
from openvocab.text.base_tower import TextTower
from openvocab.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
    from transformers.modeling_outputs import BaseModelOutputWithPooling

POOLINGS = ("mean", "first", "last")
# Tracing can silently fix a model to one length of text. These are tested not to be.
TRACEABLE_MODEL_TYPES = ("bert", "clip", "distilbert", "mpnet", "roberta", "siglip", "siglip2", "t5", "xlm-roberta")

_SIGLIP_TYPES = ("siglip", "siglip2")  # trained on lower case, with padding to full length that is not masked
_PADDING = -1  # no token's id, since some tokenizers have no padding token or use it within texts
_DEFAULT_LIMIT = 512


@runtime_checkable
class _ImageTextModel(Protocol):
    def get_text_features(self, input_ids: Tensor, attention_mask: Tensor | None) -> "BaseModelOutputWithPooling": ...


@contextmanager
def loading(name: str, what: str = "text model") -> Iterator[str]:
    """Give what `from_pretrained` takes, and hide the library's tables of unused weights meanwhile."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with fetching(f"the {what} {name}"), torch.random.fork_rng([]):
            yield folder_or_hub_id(name)
    finally:
        logging.set_verbosity(verbosity)


def load_config(name: str) -> "PretrainedConfig":
    """Read the config of a model on the Hugging Face hub or in a folder."""
    from transformers import AutoConfig

    with loading(name) as source:
        return AutoConfig.from_pretrained(source, trust_remote_code=False)


def load_tokenizer(name: str) -> "PreTrainedTokenizerFast":
    """Load a model's tokenizer in the form of the `tokenizers` library, which an export can carry."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    with loading(name) as source:
        try:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except ImportError:  # its class needs SentencePiece
            tokenizer = None
        if not isinstance(tokenizer, PreTrainedTokenizerFast):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
    # Without its files, the library makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer. Save one there with `save_pretrained`.")
    return tokenizer


def _load_text_model(name: str, load_weights: bool) -> "PreTrainedModel":
    """Load the part of a model that encodes text, and refuse weights that leave some of it random."""
    from transformers import AutoModel

    config = load_config(name)
    if config.model_type.endswith("_text_model"):
        raise UserError(f"{name} is half of an image-text model, and may lack its projection. Name the whole model.")
    # Left to the model's config, the attention could name a kernel to download.
    options = {"trust_remote_code": False, "attn_implementation": "eager", "dtype": torch.float32}
    with loading(name) as source:
        if not load_weights:
            return _text_part(AutoModel.from_config(config, **options), name).eval()
        model, report = AutoModel.from_pretrained(source, output_loading_info=True, **options)
    unloaded = {id(value): key for key, value in model.named_parameters() if key in report["missing_keys"]}
    text_model = _text_part(model, name)
    if missing := [unloaded[id(each)] for each in text_model.parameters() if id(each) in unloaded]:
        raise UserError(f"The weights of {name} lack {some_of(missing, 3)}. Give a complete model.")
    return text_model


def _text_part(model: "PreTrainedModel", name: str) -> "PreTrainedModel":
    """Drop what encoding text does not use: it would be stored, and DDP would wait for its gradients."""
    parts = dict(model.named_children()) | dict(model.named_parameters(recurse=False))
    if isinstance(model, _ImageTextModel):
        for part in parts:
            if not part.startswith("text_"):
                delattr(model, part)
        return model
    if model.main_input_name != "input_ids":
        raise UserError(f"{name} is a {model.config.model_type} model, which reads no text. Name a text model.")
    if model.config.is_encoder_decoder:
        return model.get_encoder()
    if "pooler" in parts:
        model.pooler = None
    model.config.use_cache = False
    return model


def pool_tokens(states: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """Reduce (N, length, D) states to (N, D).

    mask: (N, length) whether a position holds a token. Padding comes last.
    pooling: one of `POOLINGS`.
    """
    if pooling == "mean":
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    if pooling == "first":
        return states[:, 0]
    return states[torch.arange(states.shape[0], device=states.device), mask.sum(1) - 1]


class TransformersTower(TextTower):
    """An image-text model's own text features, or a language model's last layer pooled over the tokens.

    name: a model on the Hugging Face hub, or a folder.
    pooling: one of `POOLINGS`, for a language model. None is "mean".
    load_weights: False leaves the weights random, for a state that has its own.
    """

    def __init__(self, name: str, pooling: str | None = None, load_weights: bool = True) -> None:
        super().__init__()
        self.name, self.pooling = name, pooling or "mean"
        self.model = _load_text_model(name, load_weights)
        self.traceable = self.model.config.model_type in TRACEABLE_MODEL_TYPES
        self._is_siglip = self.model.config.model_type in _SIGLIP_TYPES
        self._text_config = self.model.config.get_text_config().to_dict()
        if pooling and isinstance(self.model, _ImageTextModel):
            raise UserError(f"{name} is an image-text model, which has its own pooling. Leave out `pooling`.")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        source = load_tokenizer(self.name)
        definition = source.backend_tokenizer.to_str()
        positions = self._text_config.get("max_position_embeddings") or _DEFAULT_LIMIT
        if self._is_siglip:
            return Tokenizer(definition, positions, cleaning="lower", pad_id=source.pad_token_id, pad_to_limit=True)
        return Tokenizer(definition, min(positions, source.model_max_length), pad_id=_PADDING)

    def forward(self, tokens: Tensor) -> Tensor:
        if self._is_siglip:
            return self.model.get_text_features(input_ids=tokens).pooler_output
        is_token = tokens != _PADDING
        ids = tokens.masked_fill(~is_token, self._text_config.get("pad_token_id") or 0)
        # Some tokenizers give no token at all for the blank prompt.
        mask = is_token | (torch.arange(tokens.shape[1], device=tokens.device) == 0)
        if isinstance(self.model, _ImageTextModel):
            return self.model.get_text_features(input_ids=ids, attention_mask=mask.long()).pooler_output
        return pool_tokens(self.model(input_ids=ids, attention_mask=mask.long()).last_hidden_state, mask, self.pooling)


class BertTower(TextTower):
    """The mean of BERT's last layer over a text's tokens. Its arguments are as for `TransformersTower`."""

    def __init__(self, name: str, load_weights: bool = True) -> None:
        super().__init__()
        self.name, self.bert = name, _load_text_model(name, load_weights)
        if self.bert.config.model_type != "bert":
            raise UserError(f"{name} is a {self.bert.config.model_type} model. Use TransformersTextEncoder for it.")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(load_tokenizer(self.name).backend_tokenizer.to_str(), self.bert.config.max_position_embeddings)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens != 0
        return pool_tokens(self.bert(tokens, attention_mask=mask).last_hidden_state, mask, "mean")


def embedding_width(name: str) -> int:
    """Find the width of a model's text embeddings from its config, without its weights."""
    config = load_config(name)
    text = config.get_text_config()
    for settings, key in ((config, "projection_dim"), (text, "projection_size")):
        if text is not config and key in settings.to_dict():
            return settings.to_dict()[key]
    try:
        return text.hidden_size
    except AttributeError as error:
        raise UserError(f"The config of {name} does not give its width. Set the text encoder's `dim`.") from error
