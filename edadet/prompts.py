"""From prompts to a classifier's weights, with background classes for when the prompts are few."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from edadet.classifier import Classes
from openvocab.files import class_list
from openvocab.models.learned import PromptParts
from openvocab.text.encoders import TextEncoder

LEFT_OUT = -1e4  # the bias of a class that takes no part
_OFFSET_GAIN = 2.0  # in logits. Divided by τ as the text is, one step of a learned offset would swamp it.


@dataclass(frozen=True)
class Background:
    """Adds common things as classes that are never reported, since a softmax gives every object one of its classes.

    names: a list that ships with the project.
    below: they are added only to fewer prompts than this. None adds them to any number.
    same_meaning: one whose text is more similar than this to a prompt's is left out, or it would take its objects.
    least_contrast: a prompt that is nearer than this to their mean is stretched away from it. A broad word such as
        "person" lies near that mean, and would score low everywhere.
    """

    names: str = "background"
    below: int | None = 48
    same_meaning: float = 0.9
    least_contrast: float = 0.0

    def append(self, classes: Classes, text: Tensor, embeddings: Tensor, temperature: float) -> Classes:
        """Add the background classes after the prompts' classes.

        text: (B, P, D) the prompts' embeddings.
        embeddings: (N, D) those of the background names.
        """
        left_out = (text @ embeddings.transpose(0, 1)).amax(1) > self.same_meaning
        if self.below is not None:
            count = torch.ones_like(classes.bias).sum(1, keepdim=True)  # a tensor, so that a trace holds for any P
            left_out = left_out | (count >= self.below)
        contrast = text - embeddings.mean(0)
        stretch = (self.least_contrast / contrast.norm(dim=2, keepdim=True).clamp(min=1e-6) - 1).clamp(min=0)
        return Classes(
            torch.cat(
                [
                    classes.weight + stretch * contrast / temperature,
                    (embeddings / temperature).expand(text.shape[0], -1, -1),
                ],
                1,
            ),
            torch.cat([classes.bias, left_out.float() * LEFT_OUT], 1),
            functional.pad(classes.extension, (0, 0, 0, len(embeddings))),
        )


def as_classes(prompts: PromptParts, temperature: float) -> Classes:
    """Turn the prompts' text embeddings and learned parts into a linear classifier."""
    weight = prompts.text / temperature + _OFFSET_GAIN * (prompts.classes - prompts.text)
    return Classes(weight, prompts.bias, prompts.extension)


def background_embeddings(background: Background | None, encoder: TextEncoder, device: torch.device) -> Tensor | None:
    """Give the (N, D) embeddings of the background's names, or None if there is no background."""
    return None if background is None else torch.from_numpy(encoder.embed(class_list(background.names))).to(device)


def training_classes(
    prompts: PromptParts, blank: Tensor, temperature: float, background: Background | None, embeddings: Tensor | None
) -> Classes:
    """Give the classes of a training batch: its prompts, and then the background's.

    blank: (B, P) whether a prompt is padding, which takes no part.
    embeddings: (N, D) those of the background's names, or None to leave the background out.
    """
    classes = as_classes(prompts._replace(bias=prompts.bias + LEFT_OUT * blank), temperature)
    if background is None or embeddings is None:
        return classes
    return background.append(classes, prompts.text, embeddings, temperature)
