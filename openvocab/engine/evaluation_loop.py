"""Validation and testing: each rank runs the folded detector on its share of the images."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from mmengine.dist import broadcast, broadcast_object_list, gather_object
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop
from mmengine.visualization import Visualizer

from openvocab.data.dataset import RegionTextDataset
from openvocab.engine.data_samples import LazyOutputs, data_sample
from openvocab.engine.launch import long_wait_group, wait_for_ranks
from openvocab.engine.loader import build_datasets
from openvocab.engine.metrics import EvaluatorConfig, RegisteredMetric, split_evaluator
from openvocab.errors import UserError, check_keys
from openvocab.evaluation.evaluator import Evaluator, require_boxes, results_outputs
from openvocab.evaluation.metrics import Scores
from openvocab.files import write_json
from openvocab.media.drawing import draw
from openvocab.media.images import UnwritableImage, write_image
from openvocab.models.torch_backend import TorchBackend
from openvocab.outputs import CLASS_METRICS, METRICS, REGISTERED_METRICS, check_outputs, free_path

if TYPE_CHECKING:
    from openvocab.engine.runner import OpenVocabRunner


@dataclass
class _RankShard:
    """What MMEngine's hooks ask of a dataloader."""

    dataset: RegionTextDataset
    rows: range
    batch_size: int | None = None
    num_workers: int = 1

    def __len__(self) -> int:
        return len(self.rows)


@LOOPS.register_module()
class EvaluationLoop(BaseLoop):
    """Scores the detector, and writes `metrics.json` and `metrics_by_class.json` into the work folder.

    An iteration is one image. Hooks get its row in the dataset as `data_batch`, and its `DetDataSample` in `outputs`.

    dataloader: `dataset`, and optionally `batch_size` and `num_workers`.
    evaluator: our protocol, `METRICS` configs, or a list of both. The protocol's metrics come first.
    stage: "val" or "test", for the hooks.
    precision: that of the forward pass.
    show_dir: where to draw each image's detections.
    """

    def __init__(
        self,
        runner: "OpenVocabRunner",
        dataloader: dict[str, Any],
        evaluator: EvaluatorConfig,
        stage: str,
        precision: str = "fp32",
        show_dir: str | None = None,
    ) -> None:
        check_keys(f"{stage}_dataloader", dataloader, ("dataset", "batch_size", "num_workers"))
        section = f"{stage}_evaluator"
        parts = split_evaluator(evaluator, section)
        dataset, *others = build_datasets(dataloader["dataset"])
        if others:
            raise UserError(f"{stage}_dataloader has several datasets. Give one, or a ConcatDataset of equal classes.")
        rows = range(runner.rank, len(dataset), runner.world_size)
        super().__init__(runner, _RankShard(**{**dataloader, "dataset": dataset, "rows": rows}))
        self.evaluator = Evaluator(dataset, **parts.protocol or {})
        self._scores_protocol = parts.protocol is not None
        self._prompted_dataset = _with_classes(dataset, self.evaluator.protocol.labels(dataset.table))
        self._metrics = [RegisteredMetric(config, self._prompted_dataset, section) for config in parts.metrics]
        _check_visualizer(runner)
        check_outputs(folder=show_dir)
        if stage == "test":  # a training sets its folder's earlier files aside
            _check_metrics_files(Path(runner.work_dir), self.evaluator)
            if self._scores_protocol and not self.evaluator.results_file:
                require_boxes(dataset.table, f"For a test set without labels, give {section} a `results_file`.")
        self.stage, self.precision, self.show_dir = stage, precision, show_dir

    def run(self) -> dict[str, float]:
        """Evaluate once, and give the metrics on every rank."""
        runner, stage = self.runner, self.stage
        runner.visualizer.dataset_meta = self._prompted_dataset.metainfo
        runner.call_hook(f"before_{stage}")
        runner.call_hook(f"before_{stage}_epoch")  # the moving average takes the weights' place
        runner.model.eval()
        if stage == "val":
            wait_for_ranks()  # rank 0 may be saving a checkpoint
            for buffer in runner.detector.buffers():  # without SyncBN, each rank has its own statistics
                broadcast(buffer)
        self._detect()
        scores = self._protocol_scores()
        metrics = self._with_registered_metrics(scores.metrics)
        if runner.rank == 0:
            write_json(Path(runner.work_dir, "metrics.json"), metrics)
            write_json(Path(runner.work_dir, "metrics_by_class.json"), scores.classes)
        wait_for_ranks()
        if stage == "test" and self._scores_protocol:
            runner.logger.info(f"Protocol {self.evaluator.protocol.name}\n{scores.table()}")
        if stage == "test" and self.evaluator.masks_file:
            runner.logger.info(f"The masks are in {self.evaluator.masks_file}")
        runner.call_hook(f"after_{stage}_epoch", metrics=metrics)
        runner.call_hook(f"after_{stage}")
        return metrics

    def _protocol_scores(self) -> Scores:
        parts = gather_object(self.evaluator.take_results(), group=long_wait_group())
        shared = [Scores({}, [])]
        if self._scores_protocol and self.runner.rank == 0:
            shared = [self.evaluator.score(parts)]
        broadcast_object_list(shared, group=long_wait_group())
        return shared[0]

    def _with_registered_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        for metric in self._metrics:
            values = metric.evaluate()
            if repeated := metrics.keys() & values.keys():
                raise UserError(f"{metric.section} gives {min(repeated)} twice. Give each metric its own `prefix`.")
            metrics = metrics | values
        return metrics

    def _detect(self) -> None:
        runner, shard = self.runner, self.dataloader
        backend = TorchBackend(runner.detector, self.precision, proposals=self.evaluator.protocol.agnostic)
        backend.batch_size = shard.batch_size or backend.batch_size
        for index, (row, found) in enumerate(self.evaluator.detect(backend, shard.rows, threads=shard.num_workers)):
            runner.call_hook(f"before_{self.stage}_iter", batch_idx=index, data_batch=row)
            if self.show_dir:
                names, score_thr = self.evaluator.vocabulary.names, backend.info.settings.score_thr
                path = Path(self.show_dir, f"{row:06}_{shard.dataset.path(row).stem}.jpg")
                try:
                    write_image(free_path(path), draw(shard.dataset.read_image(row), found, names, score_thr))
                except UnwritableImage as error:
                    runner.logger.warning(str(error))
            for metric in self._metrics:
                metric.process(row, found)
            outputs = LazyOutputs(partial(data_sample, self._prompted_dataset, row, found))
            runner.call_hook(f"after_{self.stage}_iter", batch_idx=index, data_batch=row, outputs=outputs)


def _with_classes(dataset: RegionTextDataset, labels: np.ndarray) -> RegionTextDataset:
    """The dataset with only these classes, which are in ascending order."""
    if len(labels) == len(dataset.table.names):
        return dataset
    return replace(dataset, table=dataset.table.take_classes(labels))


def _check_metrics_files(folder: Path, evaluator: Evaluator) -> None:
    by_class = folder / "metrics_by_class.json"
    check_outputs(
        (folder / "metrics.json", REGISTERED_METRICS if by_class.exists() else METRICS),
        (by_class, CLASS_METRICS),
        *results_outputs(evaluator.results_file),
        inputs=[evaluator.dataset.table.source],
    )


def _check_visualizer(runner: "OpenVocabRunner") -> None:
    """MMEngine's own visualizer takes a hook's samples and draws nothing."""
    draws = any(type(hook).__name__ == "DetVisualizationHook" and hook.draw for hook in runner.hooks)
    if draws and type(runner.visualizer) is Visualizer:
        raise UserError('DetVisualizationHook draws only with visualizer = dict(type="mmdet.DetLocalVisualizer").')
