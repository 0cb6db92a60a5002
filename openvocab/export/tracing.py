"""A folded detector, its folding and its text encoder as ONNX graphs."""

import io
import warnings
from collections.abc import Callable, Sequence

import onnx
import torch
import torchvision
from torch import Tensor, nn

from openvocab.export.loops import roll_loops
from openvocab.inference.backend import LARGE_VOCABULARY
from openvocab.inference.candidates import Candidates
from openvocab.inference.synonyms import SYNONYMS, synonym_table
from openvocab.models.base import FoldedDetector
from openvocab.models.prompt_scan import ScansPrompts
from openvocab.text.encoders import TextEncoder

_OPSET = 17
_GROUPS_PER_ROW = 64

_Outputs = Tensor | Sequence[Tensor]
_Axes = dict[str, dict[int, str]]


class _Call(nn.Module):
    """A function as a module that owns the weights that it uses."""

    def __init__(self, function: Callable[..., _Outputs], owner: nn.Module) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, *inputs: Tensor) -> _Outputs:
        return self.function(*inputs)


def trace(
    function: Callable[..., _Outputs], owner: nn.Module, inputs: dict[str, Tensor], outputs: Sequence[str], axes: _Axes
) -> onnx.ModelProto:
    """Trace a function to an ONNX graph.

    owner: the module that has the function's weights.
    inputs: an example of each argument, by name.
    outputs: the names of its results.
    axes: for each input and output, the names of its axes of any length.
    """
    file = io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        # The tracing exporter takes a tenth of the newer one's time, which a first prediction would wait for.
        torch.onnx.export(
            _Call(function, owner).eval(),
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
        )
    return roll_loops(_without_doubles(onnx.load_from_string(file.getvalue())))


def _without_doubles(model: onnx.ModelProto) -> onnx.ModelProto:
    """Use float32 where the exporter's own arithmetic on sizes left float64, which few runtimes compute in."""
    for node in model.graph.node:
        for each in node.attribute:
            if node.op_type == "Cast" and each.name == "to" and each.i == onnx.TensorProto.DOUBLE:
                each.i = onnx.TensorProto.FLOAT
            elif each.t.data_type == onnx.TensorProto.DOUBLE:
                each.t.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(each.t).astype("float32")))
    return model


@torch.no_grad()
def _prompt_axes(network: FoldedDetector, width: int) -> _Axes:
    """The axis of each vocabulary tensor that grows with the prompts."""
    few, more = (network.fold(torch.ones(count, width)) for count in (2, 3))
    axes = {
        name: {axis: f"{name}_prompts" for axis, size in enumerate(value.shape) if size != more[name].shape[axis]}
        for name, value in few.items()
    }
    if SYNONYMS in axes:
        axes[SYNONYMS] = {0: "classes_with_synonyms", 1: "most_synonyms"}
    return axes


def trace_fold(network: FoldedDetector, width: int) -> onnx.ModelProto:
    """Trace the graph from (P, width) embeddings to the folded vocabulary."""
    axes = _prompt_axes(network, width)

    def fold(embeddings: Tensor) -> list[Tensor]:
        return list(network.fold(embeddings).values())

    return trace(fold, network, {"embeddings": torch.ones(2, width)}, list(axes), axes | {"embeddings": {0: "prompts"}})


def trace_text(encoder: TextEncoder) -> onnx.ModelProto:
    """Trace the graph from (templates, P, length) tokens to (P, D) text embeddings."""
    tower = encoder.loaded_tower().eval()
    tokens = torch.from_numpy(tower.tokenizer(["a dog", "a small red bus"], encoder.templates))
    axes = {"tokens": {1: "prompts", 2: "length"}, "text": {0: "prompts"}}
    return trace(encoder.encode_tokens, tower, {"tokens": tokens}, ["text"], axes)


def _example_pixels(size: int, any_shape: bool) -> tuple[dict[str, Tensor], _Axes]:
    axes = {0: "batch", 1: "height", 2: "width"} if any_shape else {0: "batch"}
    return {"pixels": torch.zeros(1, size, size, 3, dtype=torch.uint8)}, {"pixels": axes}


@torch.no_grad()
def _example_features(network: FoldedDetector, size: int, any_shape: bool) -> tuple[dict[str, Tensor], _Axes]:
    features = network.extract_features(*_example_pixels(size, any_shape)[0].values())
    axes = {
        name: {0: "batch"} | {axis: f"{name}_{axis}" for axis in range(1, value.ndim) if any_shape}
        for name, value in features.items()
    }
    return features, axes


def trace_features(network: FoldedDetector, size: int, any_shape: bool) -> onnx.ModelProto:
    """Trace the graph from pixels to the result of `extract_features`. The arguments are as for `trace_detector`."""
    (pixels, axes), (features, feature_axes) = (
        _example_pixels(size, any_shape),
        _example_features(network, size, any_shape),
    )

    def extract(pixels: Tensor) -> list[Tensor]:
        return list(network.extract_features(pixels).values())

    return trace(extract, network, pixels, list(features), axes | feature_axes)


def baked_vocabulary(network: FoldedDetector, embeddings: Tensor, classes: Tensor | None) -> dict[str, Tensor]:
    """Fold the (P, width) embeddings, with the synonyms that the prompts' (P,) classes imply, if those are known."""
    vocabulary = network.fold(embeddings)
    if classes is not None and SYNONYMS in vocabulary:
        vocabulary[SYNONYMS] = torch.from_numpy(synonym_table(classes.numpy()))
    return vocabulary


@torch.no_grad()
def trace_detector(
    network: FoldedDetector,
    embeddings: Tensor,
    size: int,
    masks: bool,
    baked: bool = False,
    any_shape: bool = False,
    nms: Callable[[Candidates], Candidates] | None = None,
    classes: Tensor | None = None,
    from_features: bool = False,
) -> onnx.ModelProto:
    """Trace the graph from pixels and a score threshold to candidates.

    embeddings: (P, width) of some prompts.
    size: the side of the square input.
    masks: whether the coefficients and the prototypes are outputs too.
    baked: whether the vocabulary of `embeddings` is a constant, or only an example of further inputs.
    any_shape: whether the input's height and width may vary.
    nms: applied to the candidates, inside the graph.
    classes: (P,) each prompt's class, if the vocabulary is baked in.
    from_features: whether the outputs of `trace_features` take the place of the pixels.
    """
    vocabulary = baked_vocabulary(network, embeddings, classes)
    images, axes = _example_features(network, size, any_shape) if from_features else _example_pixels(size, any_shape)
    inputs = images | {"score_thr": torch.tensor(0.5)}
    if not baked:
        inputs |= vocabulary
        axes |= _prompt_axes(network, embeddings.shape[1])
    outputs = Candidates._fields[: 6 if masks else 4]
    axes |= {name: {0: "candidates"} for name in outputs[:5]}
    if masks:
        axes["prototypes"] = {0: "batch", 2: "rows", 3: "columns"}

    def detect(*values: Tensor) -> _Outputs:
        given = vocabulary | dict(zip(inputs, values, strict=True))
        folded = {name: given[name] for name in vocabulary}
        if from_features:
            candidates = network.score_features({name: given[name] for name in images}, folded, given["score_thr"])
        else:
            candidates = network(given["pixels"], folded, given["score_thr"])
        return (nms(candidates) if nms else candidates)[: len(outputs)]

    return trace(detect, network, inputs, outputs, axes)


def trace_large_detector(
    network: FoldedDetector,
    width: int,
    size: int,
    masks: bool,
    any_shape: bool = False,
    nms: Callable[[Candidates], Candidates] | None = None,
    from_features: bool = False,
) -> onnx.ModelProto | None:
    """Trace the graph that loops over a large vocabulary, or give None for a network that has no such loops.

    width: of the prompts' embeddings. The other arguments are as for `trace_detector`.
    """
    if not isinstance(network, ScansPrompts):
        return None
    embeddings = torch.ones(LARGE_VOCABULARY + 1, width) / width
    return trace_detector(network, embeddings, size, masks, any_shape=any_shape, nms=nms, from_features=from_features)


def suppress_in_graph(candidates: Candidates, classes: Tensor | None, iou: float) -> Candidates:
    """Run NMS for each image and class, in one call that can be traced.

    classes: (P,) each prompt's class, if the vocabulary is baked in.
    iou: a box that overlaps a better one of its class by more is dropped.
    """
    labels = candidates.labels if classes is None else classes[candidates.labels]
    groups = candidates.images * (torch.cat([labels, torch.zeros(1, dtype=torch.long)]).max() + 1) + labels
    # Each group is moved to its own square of a grid; in one row, float32 would round the far boxes.
    side = 2 * torch.cat([candidates.boxes.flatten().abs(), torch.ones(1)]).max().ceil()
    shifts = torch.stack([groups % _GROUPS_PER_ROW, groups // _GROUPS_PER_ROW], 1).repeat(1, 2).float() * side
    return candidates.take(torchvision.ops.nms(candidates.boxes + shifts, candidates.scores, iou))
