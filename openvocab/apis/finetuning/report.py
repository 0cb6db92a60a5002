"""One HTML file that says how a fine-tuning went."""

import base64
import io
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import jinja2
import numpy as np
from matplotlib.figure import Figure

from openvocab.data.dataset import RegionTextDataset
from openvocab.data.results import Results
from openvocab.evaluation.evaluator import Evaluator
from openvocab.evaluation.metrics import Scores
from openvocab.evaluation.mistakes import best_threshold, match
from openvocab.files import atomic_path, read_text

_CROPS = 8
_CROP_SIZE = 256


class Outcome(NamedTuple):
    """A model's detections on a dataset, and their scores."""

    results: Results
    scores: Scores


def write_report(
    path: Path,
    facts: dict[str, Any],
    work_dir: Path,
    evaluators: Sequence[Evaluator],
    before: Sequence[Outcome] | None,
    after: Sequence[Outcome],
) -> None:
    """Write the scores, the learning curves and the worst mistakes as one HTML file.

    facts: the rows of the table at the top.
    work_dir: has a log folder for each time that the run was started or resumed.
    evaluators: of the validation data, and then of the second dataset if there is one.
    before, after: the outcome for each of those. A model that started from scratch has no `before`.
    """
    dataset, results = evaluators[0].dataset, after[0].results
    table, matches = dataset.table, match(dataset.table, results)
    best = best_threshold(results.scores, matches)
    missed = np.flatnonzero(matches.found_at < max(best["threshold"], 1e-9))
    missed = missed[np.lexsort((-table.boxes[missed, 2:].prod(1), matches.found_at[missed]))][:_CROPS]
    alarms = np.flatnonzero(matches.wrong & (results.scores >= best["threshold"]))
    alarms = alarms[np.argsort(-results.scores[alarms])][:_CROPS]
    owners = table.regions["image"].to_numpy()

    template = jinja2.Template(read_text(Path(__file__).with_suffix(".html")), autoescape=True)
    page = template.render(
        facts=facts,
        sources=[evaluator.dataset.table.source for evaluator in evaluators],
        before=[outcome.scores for outcome in before or ()],
        after=[outcome.scores for outcome in after],
        best=best,
        curves=_curves(logged_curves(work_dir)),
        misses=[_crop(dataset, owners[at], table.boxes[at], table.labels[at], matches.found_at[at]) for at in missed],
        alarms=[
            _crop(dataset, results.rows[at], results.boxes[at], results.labels[at], results.scores[at]) for at in alarms
        ],
    )
    with atomic_path(path) as partial:
        partial.write_text(page, encoding="utf-8")


def logged_curves(work_dir: Path) -> dict[str, dict[int, float]]:
    """Give each logged scalar's value by step, or by epoch for a metric, over all of a run's logs.

    Where a run went back to a checkpoint, what it had logged after that is dropped.
    """
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for path in sorted(work_dir.glob("*/vis_data/scalars.json")):
        for line in read_text(path).splitlines():
            try:
                record = json.loads(line)
            except json.JSONDecodeError:  # the run was killed while it wrote this
                continue
            step = record.pop("step")
            for name, value in record.items():
                curve = curves[name]
                while curve and next(reversed(curve)) >= step:
                    curve.popitem()
                curve[step] = value
    return curves


def _curves(curves: dict[str, dict[int, float]]) -> str:
    figure = Figure((10, 3), layout="constrained")
    for axes, (unit, start) in zip(figure.subplots(1, 2), (("step", "loss_"), ("epoch", "AP")), strict=True):
        for name, curve in curves.items():
            if name.startswith(start) and name not in ("APs", "APm", "APl"):
                axes.plot(list(curve), list(curve.values()), ".-", label=name)
        axes.set(xlabel=unit, ylim=(0, None))
        axes.legend()
    figure.savefig(file := io.BytesIO(), format="png")
    return base64.b64encode(file.getvalue()).decode()


def _crop(dataset: RegionTextDataset, row: int, box: np.ndarray, label: int, score: float) -> dict[str, Any]:
    """Crop an xywh box with its surroundings."""
    zoom = _CROP_SIZE / max(2 * box[2:].max(), 48)
    shift = _CROP_SIZE / 2 - (box[:2] + box[2:] / 2) * zoom
    matrix = np.column_stack([np.eye(2) * zoom, shift])
    crop = cv2.warpAffine(dataset.read_image(int(row)), matrix, (_CROP_SIZE,) * 2, borderValue=(240,) * 3)
    cv2.rectangle(crop, *(box.reshape(2, 2).cumsum(0) * zoom + shift).round().astype(int).tolist(), (0, 0, 255), 2)
    jpeg = base64.b64encode(cv2.imencode(".jpg", crop)[1].tobytes()).decode()
    return {"jpeg": jpeg, "name": dataset.table.names[label], "score": score, "file": dataset.path(int(row)).name}
