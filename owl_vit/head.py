"""From a scorer's features and the prompts to logits, with what fine-tuning learned for each prompt."""

import torch
from torch import Tensor, nn

from openvocab.models.box_scorer import BoxScorer
from openvocab.models.learned import PromptParts


def extension_head(text_width: int, width: int) -> nn.Module:
    """Make a small head on the regions' embeddings, whose `width` outputs only learned prompts give any weight."""
    return nn.Sequential(nn.LayerNorm(text_width), nn.Linear(text_width, width), nn.GELU())


def classifier_weights(scorer: BoxScorer, prompts: PromptParts) -> dict[str, Tensor]:
    """Turn (B, P, ...) prompts into "weight" (B, P, D), "bias" (B, 1, P) and, with added heads, "extension"."""
    weights = {
        "weight": prompts.with_offset(scorer.offset_gain),
        "bias": prompts.bias[:, None],
    }
    if int(prompts.extension.shape[2]):
        weights["extension"] = prompts.extension
    return weights


def prompt_logits(
    scorer: BoxScorer, extensions: nn.ModuleList, features: dict[str, Tensor], weights: dict[str, Tensor]
) -> Tensor:
    """Give the (B, Q, P) logits.

    extensions: the heads from `extension_head`. There may be none.
    features: the scorer's.
    weights: from `classifier_weights`, for each image or for all.
    """
    logits = scorer.logits(features, weights["weight"]) + weights["bias"]
    if not extensions:
        return logits
    added = torch.cat([head(features["regions"]) for head in extensions], 2)
    return logits + added @ weights["extension"].transpose(1, 2)
