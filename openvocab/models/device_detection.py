"""From pixels on a GPU to a batch's detections on the host, with one wait for the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from openvocab.inference.candidates import (
    MAX_CANDIDATES,
    Candidates,
    DenseCandidates,
    Selection,
    select,
    suppress_on_host,
)
from openvocab.models.base import FoldedDetector
from openvocab.models.cuda_graphs import GraphedFunction
from openvocab.models.device_nms import batch_nms, block_count
from openvocab.transfer import HostCopy, upload

_COLUMNS = 6  # a box, its score and its class


class TooManyCandidates(Exception):
    """Candidates under their own class's threshold have taken the place of some that might be detections."""


class _Inputs(NamedTuple):
    """The fields of `Selection` among them. Those that are not tensors become part of a CUDA graph."""

    pixels: Tensor
    vocabulary: dict[str, Tensor]
    classes: Tensor
    score_thr: Tensor
    nms_iou: float
    limit: int
    agnostic: bool
    class_thresholds: Tensor | None
    blocks: int


class _Outputs(NamedTuple):
    """packed: (B, 6 K + n + 1) float32: the K candidates, and then both results of `batch_nms`."""

    packed: Tensor
    candidates: DenseCandidates


class DeviceDetection:
    """Runs the network and NMS on the device, for one thread at a time: a graph's next call overwrites its outputs.

    All candidates come to the host along with the result of NMS. So where the device's fixed amount of work did not
    suffice for an image, the host can do that image's NMS, exactly and with no further wait.

    network: on `device`. A CUDA graph keeps the addresses of its weights, so they must not be replaced.
    cuda_graphs: whether to replay CUDA graphs, which needs a dense path.
    """

    def __init__(self, network: FoldedDetector, device: torch.device, cuda_graphs: bool) -> None:
        self.network, self.device = network, device
        self._graphed = GraphedFunction(self._forward, device) if cuda_graphs else None

    def __call__(self, pixels: Tensor, vocabulary: dict[str, Tensor], selection: Selection) -> list[Candidates]:
        """See `Backend.detect`. With `class_thresholds` it may raise TooManyCandidates."""
        classes, score_thr, nms_iou, limit, agnostic, class_thresholds = selection
        threshold = torch.full((), float(score_thr), device=self.device if self.network.has_dense_path else "cpu")
        blocks = block_count(score_thr, limit)
        inputs = _Inputs(pixels, vocabulary, classes, threshold, nms_iou, limit, agnostic, class_thresholds, blocks)
        if self._graphed is None:
            return self._read(self._forward(inputs), selection)
        return self._read(self._graphed(inputs, (pixels.shape, len(classes))), selection)

    def _forward(self, inputs: _Inputs) -> _Outputs:
        pixels, vocabulary, classes, score_thr, nms_iou, limit, agnostic, class_thresholds, blocks = inputs
        if self.network.has_dense_path:
            found = self.network.forward_dense(pixels, vocabulary, score_thr, MAX_CANDIDATES)
        else:
            found = _as_dense(self.network(pixels, vocabulary, score_thr), len(pixels))
        boxes, scores, labels = found.boxes.float(), found.scores.float(), classes[found.labels]
        if class_thresholds is not None:
            labels = labels.where(scores > class_thresholds[labels], -1)
        groups = labels.clamp(max=0) if agnostic else labels
        rows, is_exact = batch_nms(boxes, groups, scores > 0, nms_iou, limit, blocks)
        table = torch.cat([boxes, scores[..., None], labels[..., None].float()], 2)
        return _Outputs(torch.cat([table.flatten(1), rows.float(), is_exact[:, None].float()], 1), found)

    def _read(self, outputs: _Outputs, selection: Selection) -> list[Candidates]:
        found, count = outputs.candidates, outputs.candidates.scores.shape[1]
        prototypes = None if found.prototypes is None else found.prototypes.clone()
        detections = []
        for image, packed in enumerate(HostCopy(outputs.packed).read().numpy()):
            table, kept, is_exact = np.split(packed, [count * _COLUMNS, -1])
            table = table.reshape(count, _COLUMNS)
            rows = kept[kept >= 0].astype(np.int64) if is_exact[0] else _select_on_host(table, selection)
            is_full = count == MAX_CANDIDATES and table[-1, 4] > 0
            if is_full and selection.class_thresholds is not None and len(rows) < selection.limit:
                raise TooManyCandidates
            best = _as_candidates(table[rows], np.full(len(rows), image))
            if prototypes is not None:
                coefficients = found.coefficients[image, upload(torch.from_numpy(rows), self.device)]
                best = best._replace(coefficients=coefficients, prototypes=prototypes)
            detections.append(best)
        return detections


def _select_on_host(table: np.ndarray, selection: Selection) -> np.ndarray:
    """Give the rows of a (K, 6) table that NMS keeps."""
    candidates = _as_candidates(table, np.arange(len(table)))  # with row numbers in place of images
    eligible = candidates.take((candidates.scores > 0) & (candidates.labels >= 0))
    return np.asarray(select(eligible, suppress_on_host, selection.nms_iou, selection.limit, selection.agnostic).images)


def _as_candidates(table: np.ndarray, images: np.ndarray) -> Candidates:
    return Candidates(images, table[:, 5].astype(np.int64), table[:, 4].copy(), table[:, :4])


def _as_dense(candidates: Candidates, batch_size: int) -> DenseCandidates:
    """Group a sparse path's candidates by image, without a wait."""
    is_own = candidates.images == torch.arange(batch_size, device=candidates.images.device)[:, None]
    scores, order = candidates.scores.float().where(is_own, 0).sort(dim=1, descending=True, stable=True)
    best = candidates.take(order[:, :MAX_CANDIDATES])
    return DenseCandidates(best.labels, scores[:, :MAX_CANDIDATES], best.boxes, best.coefficients, best.prototypes)
