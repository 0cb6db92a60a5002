"""Re-parameterisation (section 3.3): with the prompts fixed, the text path is a few constant matrices."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn
from torch.nn import functional

from openvocab import compat  # noqa: F401
from openvocab.inference.candidates import MAX_CANDIDATES, Candidates, DenseCandidates
from openvocab.inference.static_graph import RawOutputs
from openvocab.models.backbones import UNIT_RGB, PixelNorm
from openvocab.models.base import FoldedDetector
from openvocab.models.prompt_scan import ScansPrompts, State, is_large, scan_prompts
from openvocab.models.topk import Pairs, best_first, best_pairs, merge_pairs, take_rows
from yolo_world.contrast import TextContrast, TextMap
from yolo_world.head import by_anchor, cell_anchors, decode_boxes
from yolo_world.sparse import branch_at

# isort: split
from mmyolo.models.backbones import YOLOv5CSPDarknet, YOLOv8CSPDarknet

if TYPE_CHECKING:
    from yolo_world.detector import YOLOWorld

TRAINING_VOCABULARY = 80  # shorter ones were padded with the blank, so the neck expects it
_GROUPS, _PROMPTS_COUNTED = 32, 1280
_FAR_LOGIT = 1e4  # in place of infinity, for thresholds of 0 and 1
_LOGITS_AT_ONCE = 3 << 25  # enough for 8 images of 640 pixels and 1,203 prompts


def fuse_batch_norms(module: nn.Module) -> None:
    """Merge each `ConvModule`'s BatchNorm into its convolution, if that is a plain one and comes just before."""
    for block in module.modules():
        if not isinstance(block, ConvModule) or not isinstance(block.norm, nn.modules.batchnorm._BatchNorm):
            continue
        if type(block.conv) is nn.Conv2d and block.order[:2] == ("conv", "norm"):
            block.conv = nn.utils.fuse_conv_bn_eval(block.conv, block.norm)
            setattr(block, block.norm_name, nn.Identity())


def fold_pixel_norm(backbone: nn.Module, pixel_norm: PixelNorm) -> bool:
    """Make the backbone read BGR bytes if that is exact, and say whether it was.

    It is where the pixels go straight into one convolution, and have no mean, which would change its zero padding.
    """
    if type(backbone) not in (YOLOv5CSPDarknet, YOLOv8CSPDarknet) or pixel_norm != UNIT_RGB:
        return False
    stem = backbone.get_parameter("stem.conv.weight")
    stem.copy_(stem.flip(1) / 255)
    return True


def _linear(features: Tensor, weights: Tensor) -> Tensor:
    """Give the (B, H, W, P) dot products of (B, H, W, K) features and (P, K) weights."""
    if torch.jit.is_tracing() or features.is_cuda:
        return features @ weights.transpose(0, 1)
    # PyTorch's convolutions are up to twice as fast as its matrix products on a CPU.
    return functional.conv2d(features.permute(0, 3, 1, 2), weights[:, :, None, None]).permute(0, 2, 3, 1)


def prompt_logits(features: dict[str, Tensor], vocabulary: dict[str, Tensor], prompts: slice | None = None) -> Tensor:
    """Give (B, H, W, P) for one level's `class_features`, and for all prompts or a slice of them."""
    weights = (vocabulary[name] if prompts is None else vocabulary[name][prompts] for name in features)
    return reduce(torch.add, map(_linear, features.values(), weights))


def topk_logit_threshold(logits: Tensor, images: Tensor, batch_size: int) -> Tensor:
    """Find a logit that enough candidates of the same image exceed, so that those below it can't reach NMS.

    It is found by counting groups' maxima above some fixed levels, which is far cheaper than a top-k.
    logits: (N, P) at anchors of the (N,) images. Gives (N, 1).
    """
    logits = logits[:, :_PROMPTS_COUNTED]
    levels, members = torch.arange(-10, 4, 0.5, device=logits.device), logits.shape[1] // _GROUPS + 1
    padded = functional.pad(logits, (0, members * _GROUPS - logits.shape[1]), value=-100)
    maxima = padded.reshape(logits.shape[0], members, _GROUPS).amax(1)
    counts = (maxima[:, None] > levels[:, None]).float().sum(2)
    owned = (torch.arange(batch_size, device=logits.device)[:, None] == images).float()
    enough = (owned[:, :, None] * counts[None]).sum(1) >= MAX_CANDIDATES
    return torch.where(enough, levels, -torch.inf).amax(1, keepdim=True)[images]


class PassingPairs(NamedTuple):
    """One level's N pairs of a cell and a prompt that score above the threshold, less some that can't reach NMS.

    passes: (B, H, W) bool, the cells that have such a pair.
    cells: their indices in the flattened `passes`.
    rows: (N,) each pair's cell, as an index of `cells`.
    labels: (N,) its prompt.
    logits: (N,) float32.
    """

    passes: Tensor
    cells: Tensor
    rows: Tensor
    labels: Tensor
    logits: Tensor


def passing_pairs(features: dict[str, Tensor], vocabulary: dict[str, Tensor], logit_thr: Tensor) -> PassingPairs:
    """Find the pairs from all logits at once. `features` and `vocabulary` are as for `prompt_logits`."""
    logits = prompt_logits(features, vocabulary)
    passes = logits.amax(3).float() > logit_thr
    cells = passes.flatten().nonzero()[:, 0]
    images = cells // (logits.shape[1] * logits.shape[2])
    passing = logits.flatten(0, 2)[cells].float()
    thresholds = topk_logit_threshold(passing, images, logits.shape[0]).maximum(logit_thr)
    rows, labels = (passing > thresholds).nonzero().unbind(1)
    return PassingPairs(passes, cells, rows, labels, passing.flatten()[rows * passing.shape[1] + labels])


def scan_passing_pairs(features: dict[str, Tensor], vocabulary: dict[str, Tensor], logit_thr: Tensor) -> PassingPairs:
    """Do `passing_pairs` in bounded memory, by keeping each image's best pairs among the prompts so far."""
    name = next(iter(features))
    batch_size, height, width, _ = features[name].shape

    def step(best: State, prompts: slice) -> State:
        logits = prompt_logits(features, vocabulary, prompts).flatten(1, 2)
        # Only what beats some image's worst kept pair is ranked.
        worst = best[0].amin(1, keepdim=True)
        places = (logits.amax(2).float() - worst).amax(0).gt(0).nonzero()[:, 0]
        values = logits.index_select(1, places).float().flatten(1)
        pairs = (values - worst).amax(0).gt(0).nonzero()[:, 0]
        new_places, new_labels = places[pairs // logits.shape[2]], pairs % logits.shape[2] + prompts.start
        new = values.index_select(1, pairs), *(each[None].repeat(batch_size, 1) for each in (new_places, new_labels))
        return merge_pairs(cast(Pairs, best), cast(Pairs, new), MAX_CANDIDATES)

    # A place in the ranking that no pair has taken has the threshold as its logit, and -1 as its prompt.
    zeros = torch.zeros(batch_size, MAX_CANDIDATES, dtype=torch.long, device=features[name].device)
    first = zeros.float() + logit_thr.clamp(-_FAR_LOGIT, _FAR_LOGIT), zeros, zeros - 1
    logits, places, labels = scan_prompts(step, first, vocabulary[name].shape[0])

    taken = ((labels >= 0) & (logits > logit_thr)).flatten().nonzero()[:, 0]
    cells = taken // MAX_CANDIDATES * (height * width) + places.flatten()[taken]
    marks = zeros.new_zeros(batch_size * height * width).scatter(0, cells, torch.ones_like(cells))
    passes = marks.view(batch_size, height, width) > 0
    rows = marks.cumsum(0)[cells] - 1
    return PassingPairs(passes, marks.nonzero()[:, 0], rows, labels.flatten()[taken], logits.flatten()[taken])


class FoldedClassifier(nn.Module):
    """One level's class branch, which never forms the object embedding.

    branch, contrast: the head's, for this level.
    """

    def __init__(self, branch: nn.Sequential, contrast: TextContrast) -> None:
        super().__init__()
        self.hidden = branch[:2]
        embedding = branch[2]
        assert isinstance(embedding, nn.Conv2d)
        self.narrow, text_map = contrast.folded(embedding)
        self.text_map = TextMap(*(each.detach().clone() for each in text_map))  # no buffers: they stay float32

    def forward(self, x: Tensor) -> Tensor:
        """Give (B, K, H, W) features, on which each prompt is a linear classifier."""
        hidden = self.hidden(x)
        if self.narrow is None:
            return hidden
        return functional.normalize(self.narrow(hidden).float(), dim=1).to(x.dtype)


class FoldedYOLOWorld(FoldedDetector, ScansPrompts):
    """A copy of YOLO-World for inference, with its BatchNorms fused and its text path in `fold`.

    detector: what is copied. It is left as it is.
    blank: (1, D) the embedding of the empty prompt, or (0, D) for a model that is not given it.
    """

    has_dense_path = True

    @torch.no_grad()
    def __init__(self, detector: "YOLOWorld", blank: Tensor) -> None:
        super().__init__()
        self.backbone, self.backbone_adapter = deepcopy((detector.backbone, detector.backbone_adapter))
        self.projections, self.neck, self.head = deepcopy((detector.projections, detector.neck, detector.bbox_head))
        self.eval()  # MMYOLO's modules return nothing from it
        fuse_batch_norms(self)
        self.classifiers: Any = nn.ModuleList(map(FoldedClassifier, self.head.cls_preds, self.head.cls_contrasts))
        del self.head.cls_preds, self.head.cls_contrasts
        self.split, self.blank, self.reads_text = detector.learned.split, blank.to(detector.device), detector.reads_text
        self.reads_bytes = fold_pixel_norm(self.backbone, self.backbone_adapter.pixel_norm)
        self.takes_any_shape = self.backbone_adapter.traces_any_shape
        self.dtype = torch.float32
        self.requires_grad_(False).to(memory_format=torch.channels_last)

    def set_precision(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        for part in self.children():
            if part is not self.backbone_adapter:  # the pixels' mean and deviation stay exact
                part.to(dtype)

    def fold(self, embeddings: Tensor) -> dict[str, Tensor]:
        prompts = self.split(embeddings)
        vocabulary: dict[str, Tensor] = {}
        if self.reads_text:
            # A short vocabulary gets one blank. This is arithmetic and not an `if`, so that a trace holds for any.
            count = torch.as_tensor(embeddings.shape[0])
            text = torch.cat([prompts.text, self.blank])[: count + (count < TRAINING_VOCABULARY).long()]
            vocabulary |= self.neck.guides(text[None].to(self.dtype))
        for level, classifier in enumerate(self.classifiers):
            weight, bias = classifier.text_map.classifier(prompts.classes)
            # The bias is two more columns, so that no pass over all logits adds it. Two keep it precise in bf16.
            bias = (bias + prompts.bias)[:, None]
            vocabulary[f"classifier{level}"] = torch.cat([weight, bias.round(), bias - bias.round()], 1)
        if self.head.extensions:
            vocabulary["extension"] = prompts.extension
        return {name: value.to(self.dtype).contiguous() for name, value in vocabulary.items()}

    def maps(self, pixels: Tensor, vocabulary: dict[str, Tensor]) -> Sequence[Tensor]:
        """Give the neck's (B, C, H, W) map for each level. The arguments are those of `forward`."""
        inputs = pixels.permute(0, 3, 1, 2)
        if not self.reads_bytes:
            inputs = self.backbone_adapter.normalise(inputs.float().flip(1) / 255)
        features = self.projections(self.backbone_adapter(self.backbone, inputs.to(self.dtype)))
        return self.neck(features, vocabulary) if self.reads_text else self.neck(features)

    def class_features(self, level: int, x: Tensor) -> dict[str, Tensor]:
        """Give one level's (B, H, W, K) features, each under the name of the vocabulary's weights for it."""
        features = {
            f"classifier{level}": functional.pad(self.classifiers[level](x).permute(0, 2, 3, 1), (0, 2), value=1)
        }
        if self.head.extensions:
            added = torch.cat([branches[level](x) for branches in self.head.extensions], 1)
            features["extension"] = added.permute(0, 2, 3, 1)
        return features

    def logits(self, level: int, x: Tensor, vocabulary: dict[str, Tensor]) -> Tensor:
        """Give the (B, H, W, P) logits for one level's map."""
        return prompt_logits(self.class_features(level, x), vocabulary)

    def forward(self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor) -> Candidates:
        maps = self.maps(pixels, vocabulary)
        levels = [self._candidates(level, x, vocabulary, score_thr.logit()) for level, x in enumerate(maps)]
        columns = [torch.cat(parts) for parts in zip(*levels, strict=True)]
        if self.head.seg_preds is not None:
            columns.append(self.head.proto_pred(maps[0]))
        return Candidates(*columns)

    def forward_dense(
        self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor, count: int
    ) -> DenseCandidates:
        maps = self.maps(pixels, vocabulary)
        logits, places, labels = self._best_pairs(maps, vocabulary, count)
        scores = logits.sigmoid() * (logits > score_thr.logit())
        order = best_first(scores, places * len(vocabulary["classifier0"]) + labels)
        scores, places, labels = (each.gather(1, order) for each in (scores, places, labels))
        boxes, *masks = self._regions(maps)
        if not masks:
            return DenseCandidates(labels, scores, take_rows(boxes, places))
        coefficients, prototypes = masks
        return DenseCandidates(labels, scores, take_rows(boxes, places), take_rows(coefficients, places), prototypes)

    def forward_raw(self, pixels: Tensor, vocabulary: dict[str, Tensor]) -> RawOutputs:
        """Score every anchor for every prompt, as `HasRawOutputs` asks."""
        maps = self.maps(pixels, vocabulary)
        logits = torch.cat([self.logits(level, x, vocabulary).flatten(1, 2) for level, x in enumerate(maps)], 1)
        return RawOutputs(logits.sigmoid(), *self._regions(maps))

    def _regions(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """Give all anchors' (B, A, 4) boxes, and with masks their (B, A, C) coefficients and the prototypes."""
        head = self.head
        anchors = torch.cat([cell_anchors(x, stride) for x, stride in zip(maps, head.featmap_strides, strict=True)])
        boxes = decode_boxes(by_anchor(head.reg_preds, maps).unflatten(2, (4, head.reg_max)), anchors)
        return [boxes] if head.seg_preds is None else [boxes, by_anchor(head.seg_preds, maps), head.proto_pred(maps[0])]

    def _best_pairs(self, maps: Sequence[Tensor], vocabulary: dict[str, Tensor], count: int) -> Pairs:
        """Give `best_pairs` of all levels' logits, in float32. A long vocabulary is taken in parts, to bound memory."""
        levels = [self.class_features(level, x) for level, x in enumerate(maps)]
        step = max(1, _LOGITS_AT_ONCE // sum(int(x.numel() // x.shape[1]) for x in maps))

        def best_from(start: int) -> Pairs:
            some = slice(start, start + step)
            logits, places, labels = best_pairs(
                torch.cat([prompt_logits(each, vocabulary, some).flatten(1, 2) for each in levels], 1), count
            )
            return logits.float(), places, labels + start

        return reduce(partial(merge_pairs, count=count), map(best_from, range(0, len(vocabulary["classifier0"]), step)))

    def _candidates(self, level: int, x: Tensor, vocabulary: dict[str, Tensor], logit_thr: Tensor) -> list[Tensor]:
        """Give one level's columns of `Candidates`. The box and mask branches run only where some prompt passes."""
        head = self.head
        find_pairs = scan_passing_pairs if is_large(vocabulary["classifier0"].shape[0]) else passing_pairs
        passes, cells, rows, labels, logits = find_pairs(self.class_features(level, x), vocabulary, logit_thr)
        images, places = cells // (x.shape[2] * x.shape[3]), cells % (x.shape[2] * x.shape[3])

        bins = branch_at(head.reg_preds[level], x, passes).view(cells.shape[0], 4, head.reg_max)
        boxes = decode_boxes(bins, cell_anchors(x, head.featmap_strides[level])[places])
        masks = [] if head.seg_preds is None else [branch_at(head.seg_preds[level], x, passes).float()[rows]]
        return [images[rows], labels, logits.sigmoid(), boxes[rows], *masks]
