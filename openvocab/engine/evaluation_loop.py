"""Validation and testing: each rank runs the folded detector on its share of the images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.dist import broadcast, broadcast_object_list, gather_object
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop

from openvocab.data.dataset import RegionTextDataset
from openvocab.engine.launch import long_wait_group, wait_for_ranks
from openvocab.engine.loader import build_datasets
from openvocab.evaluation.evaluator import Evaluator
from openvocab.evaluation.metrics import Scores
from openvocab.files import write_json
from openvocab.media.drawing import draw
from openvocab.media.images import write_image
from openvocab.models.torch_backend import TorchBackend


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
    """Writes `metrics.json` and `metrics_by_class.json` into the work folder.

    stage: "val" or "test", for the hooks.
    show_dir: where to draw each image's detections.
    """

    def __init__(
        self,
        runner: Any,
        dataloader: dict[str, Any],
        evaluator: dict[str, Any],
        stage: str,
        precision: str = "fp32",
        show_dir: str | None = None,
    ) -> None:
        (dataset,) = build_datasets(dataloader["dataset"])
        rows = range(runner.rank, len(dataset), runner.world_size)
        super().__init__(runner, _RankShard(**{**dataloader, "dataset": dataset, "rows": rows}))
        self.evaluator = Evaluator(dataset, **evaluator)
        self.stage, self.precision, self.show_dir = stage, precision, show_dir

    def run(self) -> dict[str, float]:
        runner, stage = self.runner, self.stage
        runner.call_hook(f"before_{stage}")
        runner.call_hook(f"before_{stage}_epoch")  # the moving average takes the weights' place
        runner.model.eval()
        if stage == "val":
            wait_for_ranks()  # rank 0 may be saving a checkpoint
            for buffer in runner.detector.buffers():  # without SyncBN, each rank has its own statistics
                broadcast(buffer)
        self._detect()
        parts = gather_object(self.evaluator.take_results(), group=long_wait_group())
        shared: list[Scores | None] = [self.evaluator.score(parts) if runner.rank == 0 else None]
        broadcast_object_list(shared, group=long_wait_group())
        assert shared[0] is not None
        metrics, classes = shared[0]
        if runner.rank == 0:
            write_json(Path(runner.work_dir, "metrics.json"), metrics)
            write_json(Path(runner.work_dir, "metrics_by_class.json"), classes)
        wait_for_ranks()
        if stage == "test":
            runner.logger.info(f"Protocol {self.evaluator.protocol.name}\n{shared[0].table()}")
        runner.call_hook(f"after_{stage}_epoch", metrics=metrics)
        runner.call_hook(f"after_{stage}")
        return metrics

    def _detect(self) -> None:
        runner, share = self.runner, self.dataloader
        backend = TorchBackend(runner.detector, self.precision)
        backend.batch_size = share.batch_size or backend.batch_size
        for index, (row, found) in enumerate(self.evaluator.detect(backend, share.rows, threads=share.num_workers)):
            runner.call_hook(f"before_{self.stage}_iter", batch_idx=index, data_batch=row)
            if self.show_dir:
                names, score_thr = self.evaluator.vocabulary.names, backend.info.settings.score_thr
                path = Path(self.show_dir, f"{row:06}_{share.dataset.path(row).stem}.jpg")
                write_image(path, draw(share.dataset.read_image(row), found, names, score_thr))
            runner.call_hook(f"after_{self.stage}_iter", batch_idx=index, data_batch=row, outputs=[found])
