"""Models and text towers from open_clip."""

from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from tokenizers import processors
from torch import Tensor, nn

from openvocab.downloads import fetching
from openvocab.errors import UserError, some_of, suggestion
from openvocab.files import read_json
from openvocab.text.base_tower import TextTower
from openvocab.text.tokenizer import Tokenizer, clip_definition
from openvocab.text.transformers_towers import TRACEABLE_MODEL_TYPES, load_config, load_tokenizer

if TYPE_CHECKING:
    from open_clip import CustomTextCLIP

_Module = TypeVar("_Module", bound=nn.Module)


def clip_config(name: str) -> dict[str, Any]:
    """Look up one of open_clip's architectures."""
    # Importing open_clip takes seconds, which a model whose prompts are cached need not wait for.
    package = find_spec("open_clip")
    files = Path(package.origin).parent.glob("model_configs/*.json") if package and package.origin else ()
    if path := next((each for each in files if each.stem == name), None):
        config = read_json(path, dict[str, Any])
    else:
        import open_clip

        if name not in open_clip.list_models():  # any other name would have it fetch a config, and code with it
            close = suggestion(name, open_clip.list_models())
            raise UserError(f"{name!r} is not one of open_clip's architectures.{close}")
        config = open_clip.get_model_config(name)
    if not {"text_cfg", "vision_cfg"} <= config.keys() or config["text_cfg"].get("tokenizer_type") == "tiktoken":
        raise UserError(
            f"open_clip's {name} can't be used: it is no pair of an image and a text tower, or it needs tiktoken. "
            "Choose another architecture."
        )
    if "hf_model_name" in config["text_cfg"]:
        config["text_cfg"]["hf_model_pretrained"] = False  # CLIP's own weights replace the language model's
    return config


def ignores_padding(text_cfg: dict[str, Any]) -> bool:
    """Whether a tower gives the same embedding however far a text is padded, so that the padding can be left out."""
    if "hf_model_name" in text_cfg:
        return True  # it masks the padding
    is_causal = text_cfg.get("text_arch", "clip") == "clip" and not text_cfg.get("no_causal_mask")
    return is_causal and text_cfg.get("pool_type", "argmax") in ("argmax", "eos") and not text_cfg.get("embed_cls")


def _read_weights(name: str, pretrained: str) -> dict[str, Tensor]:
    import open_clip

    path = Path(pretrained).expanduser()
    if path.is_dir():
        path = path / "open_clip_model.safetensors"
    elif tag := open_clip.get_pretrained_cfg(name, pretrained):
        path = Path(open_clip.download_pretrained(tag))
    elif not path.is_file():
        tags = some_of(open_clip.list_pretrained_tags_by_model(name), 12) or "none"
        raise UserError(f"`pretrained` is {pretrained!r}, which is no file, folder or tag. The tags of {name}: {tags}.")
    state = open_clip.model.convert_to_custom_text_state_dict(open_clip.factory.load_state_dict(str(path)))
    return {key: value for key, value in state.items() if not key.endswith("embeddings.position_ids")}


def _load(build: Callable[[], _Module], name: str, pretrained: str | None, prefix: str = "") -> _Module:
    """Build the part of a CLIP model whose weights' names start with `prefix`, and load those."""
    from open_clip.transformer import TextTransformer

    with fetching(f"the CLIP model {name} ({pretrained})"), torch.random.fork_rng([]):
        if not pretrained:
            return build().eval()
        weights = _read_weights(name, pretrained)
        state = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
        # `create_model` would fill the model at random and then copy into it. Mapped weights cost nothing until used.
        with torch.device("meta"):
            model = build()
        for module in model.modules():
            if isinstance(module, TextTransformer) and module.attn_mask is not None:
                module.attn_mask = module.build_causal_mask()
        if any(each.is_meta and key not in state for key, each in model.named_buffers()):
            model = build()  # it has other buffers that only its constructor can fill
        model.load_state_dict(state, assign=True)
    return model.float().eval()


def load_clip(name: str, pretrained: str | None) -> "CustomTextCLIP":
    """Load an open_clip model, with its towers as `visual` and `text`.

    name: one of open_clip's architectures.
    pretrained: its tag, a weights file, or a folder with one. None gives random weights.
    """
    from open_clip import CustomTextCLIP

    parts = {key: value for key, value in clip_config(name).items() if key != "custom_text"}
    if "multimodal_cfg" in parts:
        raise UserError(f"Only the text tower of the captioning model {name} can be used. Choose a CLIP model.")
    return _load(lambda: CustomTextCLIP(**parts), name, pretrained)


def load_clip_text(name: str, pretrained: str | None) -> nn.Module:
    """Load only the text tower of what `load_clip` gives."""
    from open_clip.model import _build_text_tower

    config = clip_config(name)
    arguments = config["embed_dim"], config["text_cfg"] | {"output_tokens": False}, config.get("quick_gelu", False)
    return _load(lambda: _build_text_tower(*arguments), name, pretrained, "text.")


class ClipTower(TextTower):
    """An open_clip text tower, with its own attention mask, pooling, projection and tokenizer.

    name, pretrained: as for `load_clip`. A folder may hold the tokenizer too.
    load_weights: False leaves the weights random, for a state that has its own.
    """

    def __init__(self, name: str, pretrained: str, load_weights: bool = True) -> None:
        super().__init__()
        self.text = load_clip_text(name, pretrained if load_weights else None)
        self._text_cfg, self._folder = clip_config(name)["text_cfg"], Path(pretrained).expanduser()
        if "hf_model_name" in self._text_cfg:
            self.traceable = load_config(self._text_cfg["hf_model_name"]).model_type in TRACEABLE_MODEL_TYPES

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from open_clip.tokenizer import SimpleTokenizer

        options = self._text_cfg.get("tokenizer_kwargs") or {}
        if options.keys() - {"clean", "strip_sep_token"} or self._text_cfg.get("tokenizer_mode"):
            raise UserError("Of open_clip's tokenizer options, only `clean` and `strip_sep_token` are supported.")
        if hub_id := self._text_cfg.get("hf_tokenizer_name"):
            source = load_tokenizer(str(self._folder) if (self._folder / "tokenizer_config.json").is_file() else hub_id)
            inner, pad_id, cleaning = source.backend_tokenizer, source.pad_token_id, options.get("clean", "whitespace")
            if options.get("strip_sep_token"):
                start = [("start", source.cls_token_id)]
                inner.post_processor = processors.TemplateProcessing("start $A", special_tokens=start)
            definition = inner.to_str()
        else:
            pad_id, cleaning = 0, options.get("clean", "lower")
            definition = clip_definition(SimpleTokenizer(), lower_case=cleaning != "whitespace")
        return Tokenizer(
            definition,
            limit=self._text_cfg.get("context_length", 77),
            fix_unicode=True,
            cleaning=cleaning,
            pad_id=pad_id,
            pad_to_limit=not ignores_padding(self._text_cfg),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.text(tokens)
