"""INT8 exports, calibrated and scored on a user's dataset."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from openvocab.data.dataset import open_dataset
from openvocab.data.discovery import find_splits, with_role
from openvocab.evaluation.evaluator import Evaluator
from openvocab.export.writing import export
from openvocab.extras import import_quietly
from openvocab.inference.graph_backend import GraphBackend
from openvocab.inference.predictor import Predictor, embed
from openvocab.inference.runtimes import OpenVinoGraph
from openvocab.models.torch_backend import TorchBackend
from openvocab.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_CALIBRATION_IMAGES, _SCORED_IMAGES = 128, 1000


class Quantiser:
    """Calibrates on the dataset's training split if it has one, and scores on its validation split."""

    def __init__(self, data: Path, images: Path | None) -> None:
        self.nncf = import_quietly("nncf")
        self.nncf.set_log_level(logging.ERROR)
        where = data.absolute(), images and images.absolute()
        splits = find_splits(data)
        scored = with_role(splits, "val") or with_role(splits, "test") or splits
        self.scored = open_dataset(*where, scored[0].name, max_images=_SCORED_IMAGES)
        self.calibration = open_dataset(*where, (with_role(splits, "train") or scored)[0].name)

    def export(
        self, backend: TorchBackend, path: Path, vocabulary: Vocabulary | None, size: int | None, nms: bool
    ) -> list[Path]:
        """As `export`, and prints the AP before and after."""
        predictor = Predictor(backend, size=size, square=True)
        prompts = (vocabulary or Evaluator(self.scored).vocabulary).prompts
        others = {
            name: value.numpy() for name, value in backend.fold(embed(backend, prompts, predictor.learned)).items()
        }
        others["score_thr"] = np.array(0.01, np.float32)

        def quantise(graph: onnx.ModelProto) -> onnx.ModelProto:
            def inputs(row: int) -> dict[str, Any]:
                known = others | {"pixels": predictor.prepare(self.calibration.read_image(row)).pixels[None]}
                return {each.name: known[each.name] for each in graph.graph.input}

            rows = np.random.default_rng(0).permutation(len(self.calibration))[:_CALIBRATION_IMAGES].tolist()
            quantised = self.nncf.quantize(
                graph,
                self.nncf.Dataset(rows, inputs),
                preset=self.nncf.QuantizationPreset.MIXED,
                subset_size=len(rows),
                ignored_scope=self.nncf.IgnoredScope(names=_kept_in_float(graph), validate=False),
                # 7-bit weights, whose products don't saturate on CPUs without VNNI.
                advanced_parameters=self.nncf.AdvancedQuantizationParameters(overflow_fix=self.nncf.OverflowFix.ENABLE),
            )
            return _with_unsigned_activations(quantised)

        files = export(backend, path, vocabulary, size, nms, quantise=quantise)
        self._report(backend, path, vocabulary, size, nms)
        return files

    def _report(
        self, backend: TorchBackend, path: Path, vocabulary: Vocabulary | None, size: int | None, nms: bool
    ) -> None:
        table = self.scored.table
        firsts = [each[0] for each in table.classes["prompts"].to_pylist()]
        shared = [label for label, prompt in enumerate(firsts) if not vocabulary or prompt in vocabulary.prompts]
        if not shared:
            logger.warning("No AP can be given: %s has none of the prompts as a class.", table.source)
            return
        self.scored.table = table.take_classes(shared)
        evaluator, scores = Evaluator(self.scored), []
        with tempfile.TemporaryDirectory() as folder:
            unquantised = export(backend, Path(folder, "fp32.onnx"), vocabulary or evaluator.vocabulary, size, nms)[-1]
            for file, precision in ((unquantised, "fp32"), (path, "auto")):
                results = evaluator.detect_all(GraphBackend(file, OpenVinoGraph, precision))
                scores.append(evaluator.score([results]).metrics["AP"])
        print(f"AP on {len(table)} images of {table.source}: {scores[0]:.4f} before, {scores[1]:.4f} after INT8")


def _with_unsigned_activations(graph: onnx.ModelProto) -> onnx.ModelProto:
    """The same values. With signed ones and a zero point, OpenVINO's results are wrong enough to halve the AP."""
    constants = {each.name: each for each in graph.graph.initializer}
    for node in graph.graph.node:
        if node.op_type == "QuantizeLinear" and (zero := constants[node.input[2]]).data_type == onnx.TensorProto.INT8:
            shifted = onnx.numpy_helper.to_array(zero).astype(int) + 128
            zero.CopyFrom(onnx.numpy_helper.from_array(shifted.astype(np.uint8), zero.name))
    del graph.graph.value_info[:]
    return graph


def _kept_in_float(graph: onnx.ModelProto) -> list[str]:
    """All but the convolutions and what joins them: scores, boxes and the products with the text need precision."""
    wanted: set[str] = set()
    names = []
    for node in reversed(graph.graph.node):
        leads_to_convolution = node.op_type == "Conv" or not wanted.isdisjoint(node.output)
        if leads_to_convolution:
            wanted.update(node.input)
        if not leads_to_convolution or node.op_type in ("MatMul", "Gemm", "ReduceMax", "Softmax"):
            names.append(node.name)
    return names
