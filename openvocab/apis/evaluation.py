"""`openvocab evaluate` and `openvocab score`: a model's or a results file's metrics on a dataset."""

import logging
from pathlib import Path

from openvocab.apis.opening import export_file, open_backend, open_torch_backend
from openvocab.data.dataset import open_dataset
from openvocab.data.results import read_results
from openvocab.evaluation import metrics
from openvocab.evaluation.evaluator import Evaluator, require_boxes, results_outputs
from openvocab.evaluation.metrics import Scores
from openvocab.evaluation.protocols import choose_protocol
from openvocab.files import write_json
from openvocab.inference.backend import Backend
from openvocab.outputs import METRICS, check_outputs

logger = logging.getLogger(__name__)

_IMAGES_WORTH_CONVERTING = 30


def evaluate(
    model: str,
    data: Path,
    images: Path | None = None,
    split: str | None = None,
    protocol: str | None = None,
    out: Path | None = None,
    results: str | None = None,
    size: int | None = None,
    device: str | None = None,
    precision: str = "fp32",
    engine: str = "auto",
    tile: int | None = None,
    show_dir: Path | None = None,
) -> tuple[Scores, str]:
    """Run a model over a dataset. Gives its scores and the name of their protocol.

    data, images, split: the dataset, as for `open_dataset`.
    protocol: a name, or None for the dataset's usual one.
    out: where to write the metrics.
    results: where to write the detections, in COCO's format.
    size: the input's long side; the model's own by default.
    device, precision, engine: as for `open_backend`.
    tile: the side of the tiles in which larger images are looked at too.
    show_dir: where to draw each image's detections beside its annotations.
    """
    dataset = open_dataset(data.absolute(), images and images.absolute(), split)
    check_outputs(
        (out, METRICS), *results_outputs(results), folder=show_dir, inputs=[model, data, dataset.table.source]
    )
    if not results:
        require_boxes(dataset.table, "For a test set without labels, give --results to write the detections.")
    elif not dataset.table.regions.num_rows:
        logger.warning("The split has no boxes, so the detections are written, and every metric is -1.")
    evaluator = Evaluator(dataset, protocol, results, tile=tile)
    backend: Backend
    if evaluator.protocol.agnostic and engine in ("auto", "torch") and not export_file(model):
        backend = open_torch_backend(model, device, precision, proposals=True)
    else:
        convert = tile is not None or len(dataset) >= _IMAGES_WORTH_CONVERTING
        backend = open_backend(model, device, precision, engine, convert=convert, size=size)
        if evaluator.protocol.agnostic:
            logger.warning(
                'An export or a converted model has no proposals, so its detections of "object" are scored. '
                "For a model's own proposals, give its model file and leave out --engine."
            )
    scores = evaluator.score([evaluator.detect_all(backend, size, show_dir)])
    if evaluator.masks_file:
        logger.info("The masks are in %s.", evaluator.masks_file)
    if out:
        write_json(out, scores.metrics)
    return scores, evaluator.protocol.name


def score(
    results: Path,
    data: Path,
    split: str | None = None,
    protocol: str | None = None,
    out: Path | None = None,
    iou_type: str = "bbox",
) -> tuple[Scores, str]:
    """Score a results file in COCO's format. Gives the scores and the name of their protocol.

    data, split, protocol, out: as for `evaluate`.
    iou_type: "bbox" to score the boxes, or "segm" to score the masks.
    """
    table = open_dataset(data.absolute(), split=split).table
    check_outputs((out, METRICS), inputs=[results, data, table.source])
    require_boxes(table)
    chosen = choose_protocol(protocol, table)
    scores = metrics.score(table, read_results(results, table, iou_type == "segm"), chosen, (iou_type,))
    if out:
        write_json(out, scores.metrics)
    return scores, chosen.name
