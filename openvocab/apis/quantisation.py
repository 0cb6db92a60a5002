"""INT8 exports, calibrated and scored on a user's dataset."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from openvocab.data.dataset import open_dataset
from openvocab.data.discovery import find_splits, with_role
from openvocab.evaluation.evaluator import Evaluator
from openvocab.export.quantisation import quantise_graph
from openvocab.extras import import_quietly
from openvocab.inference.graph_backend import GraphBackend
from openvocab.inference.info import StaticLayout
from openvocab.inference.predictor import Predictor, embed
from openvocab.inference.runtimes import OpenVinoGraph
from openvocab.inference.static_graph import static_input
from openvocab.models.torch_backend import TorchBackend
from openvocab.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_CALIBRATION_IMAGES, _SCORED_IMAGES = 128, 1000


class Int8Accuracy(NamedTuple):
    """The AP before and after quantising, on some images of the annotation file `source`."""

    source: str
    images: int
    before: float
    after: float


class Quantiser:
    """Calibrates on a dataset's training split if it has one, and scores on its validation split.

    data, images: the dataset, and the folder of its images if that is not in a usual place.
    """

    def __init__(self, data: Path, images: Path | None) -> None:
        import_quietly("nncf")  # its absence is reported before any slow work
        where = data.absolute(), images and images.absolute()
        splits = find_splits(data)
        scored = with_role(splits, "val") or with_role(splits, "test") or splits
        self.scored = open_dataset(*where, scored[0].name, max_images=_SCORED_IMAGES)
        self.calibration = open_dataset(*where, (with_role(splits, "train") or scored)[0].name)

    def calibrated(
        self,
        backend: TorchBackend,
        vocabulary: Vocabulary | None,
        size: int | None,
        static: StaticLayout | None,
        path: Path,
    ) -> Callable[[onnx.ModelProto], onnx.ModelProto]:
        """Give the `quantise` of `writing.export`, for the export that has these arguments."""
        predictor = Predictor(backend, size=size, square=True)
        prompts = (vocabulary or Evaluator(self.scored).vocabulary).prompts
        others = {
            name: value.numpy() for name, value in backend.fold(embed(backend, prompts, predictor.learned)).items()
        }
        others["score_thr"] = np.array(0.01, np.float32)

        def read_inputs(rows: Sequence[int]) -> dict[str, np.ndarray]:
            pixels = np.stack([predictor.prepare(self.calibration.read_image(row)).pixels for row in rows])
            return others | {"pixels": static_input(pixels, static) if static else pixels}

        rows = np.random.default_rng(0).permutation(len(self.calibration))[:_CALIBRATION_IMAGES].tolist()
        step = static.batch if static else 1
        batches = [rows[start : start + step] for start in range(0, len(rows), step)]
        symmetric = static is not None and path.suffix == ".onnx"
        if symmetric:
            logger.warning(
                "This export has signed INT8 activations, for TensorRT. OpenVINO computes those wrongly, unless "
                "openvocab runs it. For your own OpenVINO program, export to F.xml."
            )
        return partial(quantise_graph, batches=batches, read_inputs=read_inputs, symmetric=symmetric)

    def compare(
        self, write: Callable[[Path, Vocabulary], list[Path]], path: Path, vocabulary: Vocabulary | None
    ) -> Int8Accuracy | None:
        """Score an INT8 export, and the same in fp32. None if no prompt is a class.

        write: writes the export in fp32, given a path and a vocabulary, and gives its files.
        path, vocabulary: the INT8 export's.
        """
        table = self.scored.table
        firsts = [each[0] for each in table.classes["prompts"].to_pylist()]
        shared = [label for label, prompt in enumerate(firsts) if not vocabulary or prompt in vocabulary.prompts]
        if not shared:
            logger.warning("No AP can be given: %s has none of the prompts as a class.", table.source)
            return None
        self.scored.table = table.take_classes(shared)
        evaluator, scores = Evaluator(self.scored), []
        with tempfile.TemporaryDirectory() as folder:
            unquantised = write(Path(folder, "fp32.onnx"), vocabulary or evaluator.vocabulary)[-1]
            for file, precision in ((unquantised, "fp32"), (path, "auto")):
                results = evaluator.detect_all(GraphBackend(file, OpenVinoGraph, precision))
                scores.append(evaluator.score([results]).metrics["AP"])
        return Int8Accuracy(table.source, len(table), *scores)
