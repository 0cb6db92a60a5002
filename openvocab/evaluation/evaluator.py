"""Running a model over a dataset and scoring it. Validation, `tools/test.py` and `evaluate` all do it here."""

import logging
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
from openvocab.evaluation.comparison import draw_beside_truth
from openvocab.evaluation.metrics import Scores, score
from openvocab.evaluation.protocols import choose_protocol
from openvocab.files import is_stream
from openvocab.inference.backend import Backend
from openvocab.inference.predictor import Predictor, learned_parts
from openvocab.inference.thresholds import default_thresholds
from openvocab.inference.tiles import check_tile
from openvocab.media.detections import ImageDetections
from openvocab.media.images import UnwritableImage, write_image
from openvocab.outputs import RESULTS, Kind, check_outputs, free_path
from openvocab.threads import core_count, map_ahead

logger = logging.getLogger(__name__)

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

    protocol: a name, or None for the dataset's usual one. Under a name, a fine-tuned model keeps its paper's padding.
    results_file: where to write the detections for an official server.
    model_boxes: `score_thr`, and optionally `max_iou`, of the dataset's `model_boxes` that will read that file. Only
        the boxes that it would add are kept. They miss the annotations on purpose, so they are counted and not scored.
    tile: as for `Predictor`. The protocol's `kept` then holds for each tile.
    """

    def __init__(
        self,
        dataset: RegionTextDataset,
        protocol: str | None = None,
        results_file: str | None = None,
        model_boxes: dict[str, float] | None = None,
        tile: int | None = None,
    ) -> None:
        check_outputs(*results_outputs(results_file), inputs=[dataset.table.source])
        self.dataset, self.results_file, self.model_boxes = dataset, results_file, model_boxes
        self.protocol = choose_protocol(protocol, dataset.table)
        self._is_protocol_named = protocol is not None
        self.tile = tile
        if tile is not None:
            check_tile(tile)
            self._warn_of_crowded_images()
        self.vocabulary = self.protocol.vocabulary(dataset.table)
        self._labels = self.protocol.labels(dataset.table).astype(np.int32)
        self.masks_file: Path | None = None  # where `score` wrote masks
        self._parts: list[Results] = []
        self._uncut = 0
        _ = dataset.image_root  # fail before training, and not after its first epoch

    def _warn_of_crowded_images(self) -> None:
        """Large images may have more objects than the protocol scores."""
        table, protocol = self.dataset.table, self.protocol
        groups, limit, what = table.regions["image"].to_numpy().astype(np.int64), protocol.scored, "objects"
        if not protocol.agnostic and not protocol.per_image:
            groups, what = groups * len(table.names) + table.labels, "objects of one class"
        if (most := np.unique(groups, return_counts=True)[1].max(initial=0)) > limit:
            message = "An image has %d %s, and the protocol %s scores only the best %d detections. That limits recall."
            logger.warning(message, most, what, protocol.name, limit)

    def detect(
        self, backend: Backend, rows: Sequence[int], size: int | None = None, threads: int = 1
    ) -> Iterator[tuple[int, ImageDetections]]:
        """Yield each row with its detections, and keep them for `take_results`.

        backend: for an `agnostic` protocol, one that was opened for the model's proposals.
        rows: the images, by their positions in the dataset.
        size: the input size, by default the model's.
        threads: how many images are decoded at a time.
        """
        square = self._pads_to_square(backend)
        predictor = Predictor(backend, self.protocol.score_thr, self.protocol.kept, size, square, tile=self.tile)
        predictor.limits_merged = False
        predictor.set_vocabulary(self.vocabulary)
        inputs = map_ahead(lambda row: predictor.prepare(self.dataset.read_image(row)), rows, max(1, threads))
        for row, found in zip(rows, predictor.detect(inputs), strict=True):
            self._keep(row, self._scored_part(found) if self.tile else found)
            yield row, found

    def _pads_to_square(self, backend: Backend) -> bool:
        square = backend.info.settings.square
        if square == "unless_learned":
            return self._is_protocol_named or not learned_parts(backend, self.vocabulary.prompts, backend.info.learned)
        return square

    def detect_all(self, backend: Backend, size: int | None = None, show_dir: Path | None = None) -> Results:
        """Detect in every image, with a progress bar.

        size: the input size, by default the model's.
        show_dir: where to draw each image's truth beside the detections that pass the model's default thresholds.
        """
        rows = range(len(self.dataset))
        threads = 1 if self.tile else min(backend.batch_size, core_count())  # large images are not read far ahead
        steps: Iterator[object]
        steps = detections = self.detect(backend, rows, size, threads)
        if show_dir:
            thresholds = np.zeros(len(self.dataset.table.names), np.float32)
            thresholds[self._labels] = default_thresholds(backend, self.vocabulary).of_classes(self.vocabulary.names)
            steps = map_ahead(lambda each: self._show(*each, thresholds, show_dir), detections)
        deque(tqdm(steps, total=len(rows), unit=" images", delay=2, disable=None), maxlen=0)
        return self.take_results()

    def _show(self, row: int, found: ImageDetections, thresholds: np.ndarray, folder: Path) -> None:
        results = Results.of_image(row, found._replace(masks=None), self._labels)
        image = draw_beside_truth(self.dataset, row, results, thresholds, agnostic=self.protocol.agnostic)
        try:
            write_image(free_path(folder / f"{row:06}_{self.dataset.path(row).stem}.jpg"), image)
        except UnwritableImage as error:
            logger.warning("%s", error)

    def _scored_part(self, found: ImageDetections) -> ImageDetections:
        """Drop the detections of a tiled image that neither the protocol scores nor an untiled image would keep."""
        rows = np.arange(len(found.scores))
        scored = Results(rows, found.labels, found.scores, found.boxes).best_of_each(found.labels, self.protocol.scored)
        kept = np.union1d(rows[: self.protocol.kept], scored.rows).tolist()
        masks = None if found.masks is None else found.masks[kept]
        return ImageDetections(found.boxes[kept], found.scores[kept], found.labels[kept], masks)

    def _keep(self, row: int, found: ImageDetections) -> None:
        self._parts.append(Results.of_image(row, found, self._labels))
        self._uncut += len(found.scores)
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
