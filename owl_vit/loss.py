"""OWL-ViT's loss: DETR's bipartite matching, with a focal loss on each prompt."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou, generalized_box_iou_loss, sigmoid_focal_loss

from openvocab.loading.batch import Batch

_ALPHA = 0.3  # the focal loss's weight on positives. It is the paper's, as are the equal weights of the three terms.


def _centred(boxes: Tensor) -> Tensor:
    return box_convert(boxes, "xyxy", "cxcywh")


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, labels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Pair one image's boxes and targets at the least total loss. Gives the indices of both, min(Q, G) of each.

    logits, boxes: (Q, P) and (Q, 4) xyxy as fractions.
    labels, targets: (G,) each target's prompt or -1, and (G, 4) its box.
    """
    own = logits[:, labels]
    as_positive, as_negative = (sigmoid_focal_loss(own, torch.full_like(own, each), _ALPHA) for each in (1, 0))
    costs = (as_positive - as_negative) * (labels >= 0)
    costs += torch.cdist(_centred(boxes), _centred(targets), p=1) - generalized_box_iou(boxes, targets)
    rows, columns = linear_sum_assignment(costs.nan_to_num().cpu().numpy())
    return torch.from_numpy(rows).to(logits.device), torch.from_numpy(columns).to(logits.device)


def detection_losses(logits: Tensor, boxes: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Give the losses for each box of the batch. Model-labelled boxes add no box loss. It waits for the device.

    logits, boxes: (B, Q, P) and (B, Q, 4) xyxy as fractions.
    """
    size = batch.pixels.shape[1]
    is_positive, counts = torch.zeros_like(logits), torch.ones_like(logits) * ~batch.blank[:, None]
    matched, wanted = [], []
    per_image = (each.split(batch.counts) for each in (batch.labels, batch.boxes / size, batch.pseudo))
    for image, (labels, targets, pseudo) in enumerate(zip(*per_image, strict=True)):
        if batch.ignore_mask is not None:
            centres = _centred(boxes[image].detach())[:, :2] * size
            counts[image] *= batch.known(centres)[image]  # type: ignore[index]
        rows, columns = match(logits[image], boxes[image], labels, targets)
        has_class = labels[columns] >= 0
        positives = image, rows[has_class], labels[columns][has_class]
        counts[image, rows[~has_class]] = 0
        is_positive[positives] = counts[positives] = 1
        trains_box = ~pseudo[columns]
        matched.append(boxes[image, rows[trains_box]])
        wanted.append(targets[columns[trains_box]])
    found, targets, count = torch.cat(matched), torch.cat(wanted), max(1, len(batch.boxes))
    return {
        "loss_cls": (sigmoid_focal_loss(logits, is_positive, _ALPHA) * counts).sum() / count,
        "loss_bbox": (_centred(found) - _centred(targets)).abs().sum() / count,
        "loss_iou": generalized_box_iou_loss(found, targets, "sum") / count,
    }
