"""Running a model over a dataset and scoring it. Validation, `tools/test.py` and `evaluate` all do it here."""

from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from openvocab.data.dataset import RegionTextDataset
from openvocab.data.model_boxes import select_model_boxes
from openvocab.data.results import Results, masks_path, write_results
from openvocab.data.table import AnnotationTable
from openvocab.errors import UserError
from openvocab.evaluation.metrics import Scores, score
from openvocab.evaluation.protocols import choose_protocol
from openvocab.files import is_stream
from openvocab.inference.backend import Backend
from openvocab.inference.predictor import Predictor
from openvocab.media.detections import ImageDetections
from openvocab.outputs import RESULTS, Kind, check_outputs
from openvocab.threads import core_count, map_ahead

_DETECTIONS_BETWEEN_CUTS = 2_000_000


def results_outputs(results_file: str | None) -> list[tuple[Path, Kind]]:
    """List what may be written for a results file, for `check_outputs`: the boxes, and the masks beside them."""
    if not results_file or is_stream(path := Path(results_file)):
        return []
    return [(path, RESULTS)] if path.is_dir() else [(path, RESULTS), (masks_path(path), RESULTS)]


def require_boxes(table: AnnotationTable, advice: str = "") -> None:
    """Refuse a split without boxes, on which every metric is undefined.

    advice: a sentence that ends the message.
    """
    if not table.regions.num_rows:
        message = f"{table.source}: the split has no boxes to score against. Find its labels with `openvocab inspect`."
        raise UserError(f"{message} {advice}".rstrip())


class Evaluator:
    """Detects in a dataset's images, and scores the detections by a protocol.

    protocol: a name, or None for the dataset's usual one.
    results_file: where to write the detections for an official server.
    model_boxes: `score_thr`, and optionally `max_iou`, of the dataset's `model_boxes` that will read that file. Only
        the boxes that it would add are kept. They miss the annotations on purpose, so they are counted and not scored.
    """

    def __init__(
        self,
        dataset: RegionTextDataset,
        protocol: str | None = None,
        results_file: str | None = None,
        model_boxes: dict[str, float] | None = None,
    ) -> None:
        check_outputs(*results_outputs(results_file), inputs=[dataset.table.source])
        self.dataset, self.results_file, self.model_boxes = dataset, results_file, model_boxes
        self.protocol = choose_protocol(protocol, dataset.table)
        self.vocabulary = self.protocol.vocabulary(dataset.table)
        self._labels = self.protocol.labels(dataset.table).astype(np.int32)
        self.masks_file: Path | None = None  # where `score` wrote masks
        self._parts: list[Results] = []
        self._uncut = 0
        _ = dataset.image_root  # fail before training, and not after its first epoch

    def detect(
        self, backend: Backend, rows: Sequence[int], size: int | None = None, threads: int = 1
    ) -> Iterator[tuple[int, ImageDetections]]:
        """Yield each row with its detections, and keep them for `take_results`.

        backend: for an `agnostic` protocol, one that was opened for the model's proposals.
        rows: the images, by their positions in the dataset.
        size: the input size, by default the model's.
        threads: how many images are decoded at a time.
        """
        predictor = Predictor(backend, self.protocol.score_thr, self.protocol.kept, size, backend.info.settings.square)
        predictor.set_vocabulary(self.vocabulary)
        inputs = map_ahead(lambda row: predictor.prepare(self.dataset.read_image(row)), rows, max(1, threads))
        for row, found in zip(rows, predictor.detect(inputs), strict=True):
            self._keep(row, found)
            yield row, found

    def detect_all(self, backend: Backend, size: int | None = None) -> Results:
        """Detect in every image, with a progress bar.

        size: the input size, by default the model's.
        """
        rows = range(len(self.dataset))
        detections = self.detect(backend, rows, size, threads=min(backend.batch_size, core_count()))
        deque(tqdm(detections, total=len(rows), unit=" images", delay=2, disable=None), maxlen=0)
        return self.take_results()

    def _keep(self, row: int, found: ImageDetections) -> None:
        boxes = np.concatenate([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]], 1)
        masks = None if found.masks is None else np.array(found.masks.to_coco_rle(), object)
        rows = np.full(len(boxes), row, np.int32)
        self._parts.append(Results(rows, self._labels[found.labels], found.scores, boxes, masks))
        self._uncut += len(boxes)
        if self._uncut > _DETECTIONS_BETWEEN_CUTS:
            self._parts = [self.take_results()]

    def take_results(self) -> Results:
        """Hand over the detections kept since the last call, within the protocol's limits."""
        parts, self._parts, self._uncut = self._parts, [], 0
        results = self.protocol.limit(Results.join(parts))
        return select_model_boxes(self.dataset.table, results, **self.model_boxes) if self.model_boxes else results

    def score(self, parts: Sequence[Results]) -> Scores:
        """Compute the metrics, and write `results_file` if there is one.

        parts: from `take_results` on each rank. How the images were shared changes nothing.
        """
        table, results = self.dataset.table, Results.join(parts)
        if len(parts) > 1:
            results = self.protocol.limit(results.take(results.rows.argsort(stable=True)))
        if self.results_file:
            self.masks_file = write_results(Path(self.results_file), results, table)
        if self.model_boxes:
            return Scores({"model_boxes": len(results.rows)}, [])
        has_masks = results.masks is not None and table.regions["mask"].null_count < table.regions.num_rows
        return score(table, results, self.protocol, ("bbox", "segm") if has_masks else ("bbox",))
