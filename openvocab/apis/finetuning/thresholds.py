"""Giving a fine-tuned model its default score threshold, and finding what `predict` then gives."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import structs
from tqdm import tqdm

from openvocab.apis.opening import open_torch_backend
from openvocab.data.dataset import RegionTextDataset
from openvocab.data.results import Results
from openvocab.data.table import AnnotationTable
from openvocab.evaluation.evaluator import Evaluator
from openvocab.evaluation.mistakes import ThresholdCurve, match, threshold_curve
from openvocab.inference.backend import Backend
from openvocab.inference.predictor import Predictor
from openvocab.models.model_file import SavedModel
from openvocab.text.matching import match_prompts
from openvocab.text.vocabulary import Vocabulary
from openvocab.threads import map_ahead

# A model has learned if it reaches both. F1 alone could come from one frequent class.
LEAST_F1, LEAST_AP50 = 0.3, 0.1
_LOWEST_THRESHOLD = 0.001


class Predictions(NamedTuple):
    """What `predict` gives by default on the validation images.

    dataset: the validation data, with every fine-tuned class among its classes.
    results: the detections of those classes.
    threshold: that of the fine-tuned classes. It is the best of `curve` if the model `has_learned`, and else the
        model's general default.
    has_other_classes: whether the model also looks for classes that `dataset` lacks.
    size: the input's long side.
    """

    dataset: RegionTextDataset
    results: Results
    threshold: float
    curve: ThresholdCurve
    has_learned: bool
    has_other_classes: bool
    size: int


def open_with_stride_padding(model: str | Path, device: str) -> Backend:
    """Open a model so that evaluation pads any data as `predict` does, whatever the model's paper does."""
    backend = open_torch_backend(model, device)
    backend.info.settings = structs.replace(backend.info.settings, square=False)
    return backend


def store_thresholds(
    model: Path,
    training: AnnotationTable,
    validation: RegionTextDataset,
    validated: Results | None,
    ap50: float,
    earlier: Mapping[str, float],
    device: str,
) -> Predictions:
    """Write the threshold with the best F1 into a model file for its fine-tuned classes, if it has learned.

    model: as training wrote it, without thresholds.
    training, validation: the data that it was fine-tuned and validated on.
    validated: its detections from validation, if they are at hand and no protocol was named for them.
    ap50: its AP50 there.
    earlier: the thresholds of the model that it started from, if their classes' weights were left alone.
    """
    backend, saved = open_with_stride_padding(model, device), SavedModel.read(model)
    trained_prompts = [prompts[0] for prompts in training.classes["prompts"].to_pylist()]
    retrained = match_prompts(saved.prompts, trained_prompts, backend.encode)  # also under an earlier spelling
    tuned = [name for name, prompt in zip(saved.classes, saved.prompts, strict=True) if prompt in retrained]
    kept = {name: earlier[name] for name in saved.classes if name in earlier and name not in tuned}

    settings, names = backend.info.settings, set(validation.table.names)
    if training.kind == "grounding":  # a model does not keep phrases as classes, so `predict` is given them
        dataset, untuned = validation, set()
        if validated is not None and not names.isdisjoint(training.names):  # or validation had the paper's padding
            results = validated
        else:
            results = Evaluator(validation).detect_all(backend)
    else:
        dataset, untuned = _with_classes_of(training, validation), set(saved.classes) - set(tuned)
        # Other prompts bear on a class's scores, so validation's detections serve only if it had the same ones.
        if validated is not None and names == set(tuned) and not untuned:
            results = validated
        else:
            results = _predict(backend, dataset, kept | dict.fromkeys(tuned, _LOWEST_THRESHOLD))

    table = dataset.table
    has_passed = np.array([name in untuned for name in table.names])[results.labels]  # its own class's threshold
    scores = np.where(has_passed, 1, results.scores).astype(np.float32)
    curve = threshold_curve(table, scores, match(table, results))
    has_learned = bool(curve.counts.f1.max() >= LEAST_F1 and ap50 >= LEAST_AP50)
    threshold = curve.best_threshold() if has_learned else settings.score_thr
    if thresholds := kept | (dict.fromkeys(tuned, threshold) if has_learned else {}):
        replace(saved, class_thresholds=thresholds).write(model)
    has_other_classes = bool(untuned - set(table.names))
    results = results.take(scores > np.float32(threshold))
    return Predictions(dataset, results, threshold, curve, has_learned, has_other_classes, settings.input_size)


def _with_classes_of(training: AnnotationTable, validation: RegionTextDataset) -> RegionTextDataset:
    """Add the classes that only the training data lists, so that their false positives count."""
    table = validation.table
    added = training.classes.filter(~np.isin(training.names, table.names)).drop_columns("id")
    classes = pa.concat_tables([table.classes, added], promote_options="default")
    return replace(validation, table=replace(table, classes=classes))


def _predict(backend: Backend, dataset: RegionTextDataset, thresholds: dict[str, float]) -> Results:
    """Look for all of the model's classes, as `predict` does, and keep the detections of the dataset's."""
    predictor, rows = Predictor(backend, thresholds), range(len(dataset))
    predictor.set_vocabulary(Vocabulary.of(backend.info.prompts, backend.info.classes))
    label_of = {name: label for label, name in enumerate(dataset.table.names)}
    labels = np.array([label_of.get(name, -1) for name in predictor.vocabulary.names])
    detections = predictor.detect(map_ahead(lambda row: predictor.prepare(dataset.read_image(row)), rows))
    progress = tqdm(detections, total=len(rows), unit=" images", delay=2, disable=None)
    results = Results.join(
        [Results.of_image(row, found._replace(masks=None), labels) for row, found in enumerate(progress)]
    )
    return results.take(results.labels >= 0)
