"""The `METRICS` of a config's evaluator, which run beside our protocol."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import CheckpointHook, EarlyStoppingHook
from mmengine.registry import METRICS

from openvocab.data.dataset import RegionTextDataset
from openvocab.data.readers import coco
from openvocab.data.table import AnnotationTable
from openvocab.engine.console import log_to_file
from openvocab.engine.data_samples import data_sample
from openvocab.errors import UserError, check_keys, some_of
from openvocab.files import data_path
from openvocab.loading.registries import build_part
from openvocab.media.detections import ImageDetections

EvaluatorConfig = dict[str, Any] | Sequence[dict[str, Any]]

_PROTOCOL_KEYS = ("protocol", "results_file", "model_boxes")

# These hooks tell from a metric's name whether more is better, and know "mAP" but none of ours.
for _hook in (CheckpointHook, EarlyStoppingHook):
    _hook._default_greater_keys = [*_hook._default_greater_keys, "AP", "AR300", "ARs", "ARm", "ARl"]


class EvaluatorParts(NamedTuple):
    """A config's evaluator, taken apart.

    protocol: the arguments of our `Evaluator`, or None if the config has only `METRICS`.
    metrics: the `METRICS` configs.
    """

    protocol: dict[str, Any] | None
    metrics: list[dict[str, Any]]


def split_evaluator(config: EvaluatorConfig, section: str) -> EvaluatorParts:
    """Tell our protocol from the `METRICS`, which have a `type`.

    config: a dict or a list of them. A metric merged over a base config's `protocol` counts as both.
    section: "val_evaluator" or "test_evaluator", for messages.
    """
    protocols, metrics = [], []
    for entry in config if isinstance(config, list | tuple) else [config]:
        if not isinstance(entry, dict):
            raise UserError(f"{section} has {entry!r}. Give dict(protocol=...), dict(type=...) or a list of them.")
        ours = {key: value for key, value in entry.items() if key in _PROTOCOL_KEYS}
        if "type" in entry:
            metrics.append({key: value for key, value in entry.items() if key not in ours})
        else:
            check_keys(section, entry, (*_PROTOCOL_KEYS, "type"))
        if ours or "type" not in entry:
            protocols.append(ours)
    if len(protocols) > 1:
        raise UserError(f"{section} has {len(protocols)} protocols. Keep one: it decides what the model is asked.")
    if not protocols and not metrics:
        raise UserError(f"{section} is empty. Give dict(protocol=...) or dict(type=...).")
    return EvaluatorParts(protocols[0] if protocols else None, metrics)


class RegisteredMetric:
    """Feeds a `METRICS` entry as MMEngine's test loop would.

    config: the metric's config.
    dataset: the images, with only the classes that the model is prompted with.
    section: where the config stands, for messages.
    """

    def __init__(self, config: dict[str, Any], dataset: RegionTextDataset, section: str) -> None:
        from mmdet.evaluation import CocoMetric, VOCMetric

        if config.get("ann_file"):
            config = config | {"ann_file": str(data_path(config["ann_file"]))}
        with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
            self.metric: BaseMetric = build_part(METRICS, config, section)
        self.metric.dataset_meta = dataset.metainfo
        self.dataset, self.section = dataset, section
        self._needs_bitmaps = type(self.metric) not in (CocoMetric, VOCMetric)
        self._needs_masks = isinstance(self.metric, CocoMetric) and "segm" in self.metric.metrics
        if isinstance(self.metric, CocoMetric) and config.get("ann_file"):
            # It would number the classes in its file's order, and count the images that the dataset leaves out.
            self.metric.cat_ids, self.metric.img_ids = _ids_in_file(dataset.table, Path(config["ann_file"]))

    def process(self, row: int, found: ImageDetections) -> None:
        """Give the metric one image's detections."""
        if self._needs_masks and found.masks is None:
            raise UserError(f"{self.section} scores `segm`, and the model predicts no masks. Use metric='bbox'.")
        sample = data_sample(self.dataset, row, found, self._needs_bitmaps)
        self.metric.process({"data_samples": [sample]}, [sample.to_dict()])

    def evaluate(self) -> dict[str, Any]:
        """Compute the metric over the images of all ranks. Every rank must call it."""
        # The lvis package still uses NumPy's old alias. It and pycocotools print each stage of their work.
        with patch.object(np, "float", float, create=True), redirect_stdout(io.StringIO()) as printed:
            values = self.metric.evaluate(len(self.dataset))
        log_to_file(printed.getvalue())
        return {
            name: value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value
            for name, value in values.items()
        }


def _ids_in_file(table: AnnotationTable, path: Path) -> tuple[list[int], list[int]]:
    """The ids that a COCO file has for a table's classes, matched by name, and for its images."""
    annotated = coco.file_table(path)
    classes = list(zip(annotated.names, annotated.classes["id"].to_pylist(), strict=True))
    id_of_name, image_ids = dict(classes), table.images["id"].to_pylist()
    missing = [name for name in table.names if name not in id_of_name]
    missing += sorted(set(image_ids) - set(annotated.images["id"].to_pylist()))
    if missing:
        raise UserError(
            f"The metric's `ann_file` {path} lacks classes or image ids of {table.source}: {some_of(missing)}. "
            "Name the dataset's own file, or remove `ann_file`."
        )
    own_classes = zip(table.names, table.classes["id"].to_pylist(), strict=True)
    return [id_ if (name, id_) in classes else id_of_name[name] for name, id_ in own_classes], image_ids
