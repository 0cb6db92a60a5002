"""One HTML file that says how a fine-tuning went. Its words are in `report.html`."""

import base64
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from openvocab.apis.finetuning import charts
from openvocab.apis.finetuning.mistake_examples import gather_mistakes
from openvocab.apis.finetuning.thresholds import LEAST_AP50, LEAST_F1, Predictions
from openvocab.data.model_boxes import is_model_labelled
from openvocab.data.table import AnnotationTable
from openvocab.evaluation.metrics import Scores
from openvocab.evaluation.mistakes import Counts, Kind, Matches, confusion_matrix, count_by_class, is_object, match
from openvocab.files import atomic_path, read_text

_CLASSES_IN_MATRIX = 20


class Comparison(NamedTuple):
    """A dataset's scores. A model that started from scratch has no `before`."""

    source: str
    before: Scores | None
    after: Scores


class Run(NamedTuple):
    """A finished fine-tuning.

    folder: has a log folder for each time that the run was started or resumed.
    model, data, mode: as the user gave them.
    splits: a sentence on what was trained and validated on.
    is_held_out: whether the validation images are others than those of `training`.
    validates_on_part: whether they were taken out of the training split.
    epochs, kept_epoch: how many were trained, and after which the kept model was validated.
    is_default_length: whether the number of epochs was left to `finetune`.
    validation, check: the scores on the validation data, and on the second dataset if there is one.
    """

    folder: Path
    model: str
    data: str
    mode: str
    splits: str
    training: AnnotationTable
    is_held_out: bool
    validates_on_part: bool
    epochs: int
    kept_epoch: int
    is_default_length: bool
    validation: Comparison
    check: Comparison | None


class _ClassRow(NamedTuple):
    """before, after: the class's entries in `Scores.classes`, which are empty if it has none."""

    label: int
    name: str
    training_boxes: int
    counts: Counts
    before: dict[str, Any]
    after: dict[str, Any]


class _Confusion(NamedTuple):
    """names: of the classes that are shown. matrix: from `confusion_matrix`. is_whole: whether no class is left out."""

    names: list[str]
    matrix: list[list[int]]
    is_whole: bool


def write_report(path: Path, run: Run, predictions: Predictions) -> None:
    """Write the verdict, the scores, the charts and the mistakes as one HTML file."""
    dataset, results = predictions.dataset, predictions.results
    table, matches = dataset.table, match(dataset.table, results)
    by_class = count_by_class(table, results, matches)
    rows = _class_rows(run, table, by_class)
    on_found_objects = np.isin(matches.objects, matches.objects[matches.right])

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    page = environment.from_string(read_text(Path(__file__).with_suffix(".html"))).render(
        run=run,
        predictions=predictions,
        least={"F1": LEAST_F1, "AP50": LEAST_AP50},
        is_model_labelled=is_model_labelled(table),
        total=Counts(*(each.sum() for each in by_class)),
        classes=[row for row in rows if row.counts.objects],
        unvalidated=[row for row in rows if not row.counts.objects],
        confusion=_confusion(predictions, matches, rows),
        mistakes=gather_mistakes(dataset, results, matches),
        second_classes=(on_found_objects & (matches.kinds == Kind.WRONG_CLASS)).sum(),
        charts=_charts(run, predictions),
    )
    with atomic_path(path) as partial:
        partial.write_text(page, encoding="utf-8")


def _class_rows(run: Run, table: AnnotationTable, by_class: Counts) -> list[_ClassRow]:
    """Give a row for each class, the weakest first: by F1, then by AP, then by the number of mistakes."""
    training = Counter(run.training.names[label] for label in run.training.labels[is_object(run.training)].tolist())
    before, after = (
        {entry["name"]: entry for entry in scores.classes} if scores else {}
        for scores in (run.validation.before, run.validation.after)
    )
    rows = [
        _ClassRow(label, name, training[name], Counts(*counts), before.get(name, {}), after.get(name, {}))
        for label, (name, *counts) in enumerate(zip(table.names, *by_class, strict=True))
    ]
    return sorted(rows, key=lambda row: (row.counts.f1, row.after.get("AP", 0), -_mistake_count(row.counts)))


def _mistake_count(counts: Counts) -> int:
    return int(counts.objects - counts.right + counts.wrong)


def _confusion(predictions: Predictions, matches: Matches, rows: list[_ClassRow]) -> _Confusion:
    """Show the classes that have an object or a detection. Of many, show those with the most mistakes."""
    table = predictions.dataset.table
    present = [row for row in rows if row.counts.objects or row.counts.wrong]
    worst = sorted(present, key=lambda row: -_mistake_count(row.counts))[:_CLASSES_IN_MATRIX]
    shown = np.array(sorted(row.label for row in worst), int)
    matrix = confusion_matrix(table, predictions.results, matches, shown)
    return _Confusion([table.names[label] for label in shown], matrix.tolist(), len(worst) == len(present))


def _charts(run: Run, predictions: Predictions) -> list[charts.Chart]:
    logged, before = charts.logged_curves(run.folder), run.validation.before
    drawn = [
        charts.accuracy_chart(logged, before.metrics if before else None, run.kept_epoch),
        charts.loss_chart(logged),
    ]
    if predictions.has_learned:
        drawn.append(charts.threshold_chart(predictions.curve, predictions.threshold))
    return drawn
