"""The pretrained networks behind the text encoders. Each maps its tokenizer's (N, length) ids to (N, D)."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from openvocab.downloads import fetching
from openvocab.errors import UserError
from openvocab.text.tokenizer import Tokenizer


def load_clip(name: str, pretrained: str | None) -> Any:
    """An open_clip model with a separate text tower. `pretrained` is a tag, a weights file or a folder with one."""
    import open_clip

    if name not in open_clip.list_models():  # any other name would have it fetch a config, and code with it
        raise UserError(f"{name!r} is not one of open_clip's architectures.")
    if pretrained and Path(pretrained).is_dir():
        pretrained = str(Path(pretrained, "open_clip_model.safetensors"))
    parts = {key: value for key, value in open_clip.get_model_config(name).items() if key != "custom_text"}
    # `create_model` would fill both towers at random and then copy into them. Mapped weights cost nothing until used.
    with torch.device("meta" if pretrained else "cpu"), torch.random.fork_rng([]):
        model = open_clip.CustomTextCLIP(**parts)
    model.text.attn_mask = torch.full([model.text.context_length] * 2, -torch.inf).triu(1)
    if pretrained:
        with fetching(f"the CLIP model {name} ({pretrained})"):
            path = open_clip.download_pretrained(open_clip.get_pretrained_cfg(name, pretrained)) or pretrained
            state = open_clip.model.convert_to_custom_text_state_dict(open_clip.factory.load_state_dict(path))
            model.load_state_dict(state, assign=True)
    return model.float().eval()


class ClipTower(nn.Module):
    """It is causal, so the positions after the longest text are left out and change nothing."""

    def __init__(self, name: str, pretrained: str | None) -> None:
        import open_clip

        super().__init__()
        self.text = load_clip(name, pretrained).text
        self.tokenizer = Tokenizer.of_clip(open_clip.get_tokenizer(name))

    def forward(self, tokens: Tensor) -> Tensor:
        text, length = self.text, tokens.shape[1]
        states = text.token_embedding(tokens) + text.positional_embedding[:length]
        states = text.transformer(states, attn_mask=text.attn_mask[:length, :length])
        ends = states[
            torch.arange(tokens.shape[0], device=tokens.device), tokens.argmax(1)
        ]  # the end token has the highest id
        return text.ln_final(ends) @ text.text_projection


class BertTower(nn.Module):
    """The mean of the last layer over a text's tokens."""

    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer, BertModel

        super().__init__()
        with fetching(f"the BERT model {name}"):
            definition = AutoTokenizer.from_pretrained(name, trust_remote_code=False).backend_tokenizer.to_str()
            self.bert = BertModel.from_pretrained(name, add_pooling_layer=False)
        self.tokenizer = Tokenizer(definition, self.bert.config.max_position_embeddings)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens != 0
        return (self.bert(tokens, attention_mask=mask).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, True)
