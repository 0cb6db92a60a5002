"""Writing only the boxes that a later stage of training adds."""

import numpy as np

from openvocab.data.dataset import open_dataset
from openvocab.engine import jobs
from openvocab.files import read_json
from tests.builders import write_config


def test_the_file_has_exactly_the_boxes_that_training_takes_from_all_detections(tmp_path, shapes, model_file):
    def write(name, *options):
        options = ["model.input_size=128", "model.masks=True", "test_evaluator.protocol=proposals", *options]
        options.append(f"test_evaluator.results_file={tmp_path / name}")
        metrics = jobs.test(jobs.read_config(write_config(tmp_path, shapes), options), model_file, tmp_path / "work")
        return read_json(tmp_path / name), metrics

    def table(*names):
        model_boxes = [{"results": tmp_path / name, "score_thr": score_thr} for name in names]
        return open_dataset(shapes / "val.json", model_boxes=model_boxes).table

    everything, _ = write("all.json")
    score_thr = round(np.median([record["score"] for record in everything]), 3)
    kept, metrics = write("kept.json", f"test_evaluator.model_boxes.score_thr={score_thr}")
    assert table("kept.json").regions.equals(table("all.json").regions)
    assert metrics["model_boxes"] == len(kept) == len(table("all.json").boxes) - len(table().boxes)
    assert 0 < len(kept) < sum(record["score"] > score_thr for record in everything)


def test_the_rpn_writes_what_edadet_reads():
    written = jobs.read_config("configs/edadet/coco/rpn.py").test_evaluator
    read = jobs.read_config("configs/edadet/coco/edadet.py").train_dataloader.dataset.model_boxes
    assert read == [{"results": written.results_file, **written.model_boxes}]
