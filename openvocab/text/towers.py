"""The pretrained networks behind the text encoders. Each maps a list of strings to (N, D) features."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from openvocab.errors import UserError


@contextmanager
def fetching(what: str) -> Iterator[None]:
    """Turn a failure to get pretrained weights into one message."""
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"Could not load {what}: {reason}\nCheck the name and the network, or use a local copy."
        ) from error


def load_clip(name: str, pretrained: str | None) -> Any:
    """An open_clip model with a separate text tower. `pretrained` is a tag, a weights file or a folder with one."""
    import open_clip

    if name not in open_clip.list_models():  # any other name would have it fetch a config, and code with it
        raise UserError(f"{name!r} is not one of open_clip's architectures.")
    if pretrained and Path(pretrained).is_dir():
        pretrained = str(Path(pretrained, "open_clip_model.safetensors"))
    with fetching(f"the CLIP model {name} ({pretrained})"), torch.random.fork_rng([]):
        return open_clip.create_model(name, pretrained, force_custom_text=True).eval()


def _check_lengths(texts: list[str], lengths: list[int], limit: int) -> None:
    for text, length in zip(texts, lengths, strict=True):
        if length > limit:
            raise UserError(
                f"The prompt {text[:60]!r}... has {length} tokens, and the encoder reads {limit}. Shorten it."
            )


class ClipTower(nn.Module):
    def __init__(self, name: str, pretrained: str | None) -> None:
        import open_clip

        super().__init__()
        self.text = load_clip(name, pretrained).text
        self.tokenizer = open_clip.get_tokenizer(name)

    def tokenize(self, texts: list[str]) -> Tensor:
        """(N, longest) token ids. The tower is causal, so positions past the longest text change nothing."""
        rows = [[self.tokenizer.sot_token_id, *self.tokenizer.encode(t), self.tokenizer.eot_token_id] for t in texts]
        _check_lengths(texts, [len(row) for row in rows], self.text.context_length)
        return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        text, length = self.text, tokens.shape[1]
        states = text.token_embedding(tokens) + text.positional_embedding[:length]
        states = text.transformer(states, attn_mask=text.attn_mask[:length, :length])
        ends = states[torch.arange(tokens.shape[0]), tokens.argmax(1)]  # the end token has the highest id
        return text.ln_final(ends) @ text.text_projection

    def forward(self, texts: list[str]) -> Tensor:
        return self.encode_tokens(self.tokenize(texts).to(self.text.positional_embedding.device))


class BertTower(nn.Module):
    """The mean of the last layer over a text's tokens."""

    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer, BertModel

        super().__init__()
        with fetching(f"the BERT model {name}"):
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self.bert = BertModel.from_pretrained(name, add_pooling_layer=False)

    def forward(self, texts: list[str]) -> Tensor:
        batch = self.tokenizer(texts, padding=True, return_tensors="pt").to(self.bert.device)
        _check_lengths(texts, batch.attention_mask.sum(1).tolist(), self.bert.config.max_position_embeddings)
        mask = batch.attention_mask[..., None]
        return (self.bert(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
