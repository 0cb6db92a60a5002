"""Mosaic samples a second on one core, beside Ultralytics' and MMYOLO's loaders, on a COCO-format dataset.

Also the decodes a sample, for a total batch of 512 on a dataset of COCO's size.
"""

import argparse
import tempfile
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmyolo.registry import DATASETS

from benchmarks.decodes import count_decodes
from benchmarks.rivals import import_ultralytics, write_yolo_split
from benchmarks.timing import describe_machine, median_times, report
from openvocab.data.dataset import open_dataset
from openvocab.loading.order import BatchPlan
from openvocab.loading.samples import Augmentation, TrainingSamples

SAMPLES = 128  # a window, so that every round decodes one
COCO_IMAGES = 118_287


def ours(dataset, window):
    samples = TrainingSamples([dataset], 640, Augmentation(window=window))
    keys = chain.from_iterable(BatchPlan(len(samples), 16, 16, 1, 0).batches(0, 0, 0, epochs=10_000))
    return lambda at: len(samples[next(keys)].boxes)


def report_decodes():
    for workers in (4, 0, 2, 8):
        for ranks in (1, 4, 8, 32):
            found = count_decodes(BatchPlan(COCO_IMAGES, 512, 16, ranks, workers))
            print(
                f"{ranks} ranks × {workers} workers: {found.per_sample:.2f} decodes a sample "
                f"(target 1.4: {'met' if found.per_sample <= 1.4 else 'MISSED'}), {found.most_cached} images a worker, "
                f"{found.distinct.mean():.0f} distinct images a step (least {found.distinct.min()})",
                flush=True,
            )


def ultralytics(dataset, folder):
    library, table = import_ultralytics(), dataset.table
    write_yolo_split(dataset, folder)
    data = {"names": dict(enumerate(table.names)), "channels": 3}
    peer = library.data.build_yolo_dataset(library.cfg.get_cfg(), folder / "images", 16, data)
    return lambda at: len(peer[at % len(table)]["cls"])


def mmyolo(dataset):
    """Without `Albu`, which no longer installs."""
    config = Config.fromfile(
        Path(__import__("mmyolo").__path__[0], ".mim/configs/yolov8/yolov8_s_syncbn_fast_8xb16-500e_coco.py")
    )
    init_default_scope("mmyolo")
    own = config.train_dataloader.dataset
    own.update(data_root="", ann_file=dataset.table.source, data_prefix={"img": str(dataset.image_root)})
    own.update(
        metainfo={"classes": dataset.table.names}, pipeline=[step for step in own.pipeline if "Albu" not in step.type]
    )
    peer = DATASETS.build(own)
    return lambda at: len(peer[at % len(peer)]["data_samples"].gt_instances)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations")
    parser.add_argument("images")
    options = parser.parse_args()
    describe_machine()
    dataset = open_dataset(options.annotations, options.images)
    with tempfile.TemporaryDirectory() as root:
        loaders = {"ours": ours(dataset, 128), "independent tiles": ours(dataset, None)}
        loaders |= {"Ultralytics": ultralytics(dataset, Path(root)), "MMYOLO": mmyolo(dataset)}
        boxes = {name: [] for name in loaders}

        def load_more(name):
            cv2.setNumThreads(0)
            torch.set_num_threads(1)
            boxes[name] += [loaders[name](at) for at in range(len(boxes[name]), len(boxes[name]) + SAMPLES)]

        times = median_times({name: lambda name=name: load_more(name) for name in loaders}, rounds=8, warm_up=1)
    for name, target in (("Ultralytics", 2), ("MMYOLO", 4), ("independent tiles", None)):
        report(f"A sample, against {name}", times["ours"] / SAMPLES, times[name] / SAMPLES, target)
    print("Boxes a sample:", {name: round(np.mean(counts).item(), 1) for name, counts in boxes.items()})
    report_decodes()
