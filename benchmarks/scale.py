"""Annotations of Objects365's size beside MMDetection's loader, and Fixed AP at minival's size beside `lvis`."""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from openvocab.data.dataset import open_dataset

# Everything else is imported where it is used, since each step's process is measured for memory.


def alone(function, *arguments):
    """The result, seconds and peak gigabytes of a call in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, *arguments).result()


def _measured(function, *arguments):
    started = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - started, status("VmHWM") / 2**20


def status(field):
    return next(
        int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field)
    )


def generate(*arguments):
    from benchmarks.generated import write_annotations

    return write_annotations(*arguments)


def index(path):
    return open_dataset(path).table.regions.num_rows


def mmdetection_index(path):
    from openvocab import compat  # noqa: F401

    # isort: split
    from mmdet.datasets import CocoDataset

    names, started = open_dataset(path).table.names, time.perf_counter()
    CocoDataset(ann_file=str(path), data_prefix={"img": ""}, metainfo={"classes": names})
    return time.perf_counter() - started


def worker_growth(path):
    """The megabytes of private memory that a forked worker gains by reading every image's annotations."""
    dataset = open_dataset(path)
    table, (receiver, sender) = dataset.table, multiprocessing.Pipe()

    def private():
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
        return sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1024

    if os.fork() == 0:
        before = private()
        for row in np.random.default_rng(0).permutation(len(table)):
            span = table.region_slice(row)
            _ = (
                table.boxes[span].sum(),
                table.labels[span].tolist(),
                dataset.size(row),
                table.images["file"][row].as_py(),
            )
        sender.send(private() - before)
        os._exit(0)
    return receiver.recv()


def annotations(folder):
    whole, tenth = (alone(generate, folder / f"{n}.json", n, 15.8, 365)[0] for n in (609_000, 60_900))
    boxes, seconds, peak = alone(index, whole)
    print(f"Indexing {boxes:,} boxes: {seconds:.1f} s, {peak:.2f} GB (target 4)")
    print(f"Reopening: {alone(index, whole)[1]:.2f} s (target 2)")
    print(f"A worker's private memory over an epoch: {alone(worker_growth, whole)[0]:.0f} MB more (target 100)")
    (_, ours, own_peak), (theirs, _, their_peak) = alone(index, tenth), alone(mmdetection_index, tenth)
    print(f"A tenth: {ours:.1f} s and {own_peak:.2f} GB against MMDetection's {theirs:.1f} s and {their_peak:.2f} GB")


def detections(path):
    """1,000 an image: a fifth near its objects, and the rest of any class."""
    from openvocab.data.results import Results

    table, random = open_dataset(path).table, np.random.default_rng(0)
    rows = np.repeat(np.arange(len(table), dtype=np.int32), 1000)
    first, count = (table.images[name].to_numpy()[rows] for name in ("first", "count"))
    near = np.minimum(first + (random.random(len(rows)) * count).astype(int), len(table.labels) - 1)
    labels = np.where(
        random.random(len(rows)) < 0.2, table.labels[near], random.integers(1203, size=len(rows), dtype=np.int32)
    )
    boxes = np.abs(table.boxes.astype(np.float32)[near] + 12 * random.standard_normal((len(rows), 4), np.float32))
    return table, Results(rows, labels, random.random(len(rows), np.float32), boxes)


def our_fixed_ap(path):
    from openvocab.evaluation.metrics import score
    from openvocab.evaluation.protocols import PROTOCOLS

    inputs, started = detections(path), time.perf_counter()
    return score(*inputs, PROTOCOLS["lvis-fixed"], ("bbox",)).metrics, time.perf_counter() - started


def lvis_fixed_ap(path):
    from tests.oracles import lvis_metrics

    columns = (column.tolist() for column in detections(path)[1][:4])
    results = [
        {"image_id": r, "category_id": c + 1, "score": s, "bbox": b} for r, c, s, b in zip(*columns, strict=True)
    ]
    started = time.perf_counter()
    return lvis_metrics(path, results, per_class=10_000), time.perf_counter() - started


def fixed_ap(folder):
    path = alone(generate, folder / "minival.json", 4809, 10.5, 1203, None, True)[0]
    ((ours, seconds), _, peak), ((theirs, their_seconds), _, their_peak) = (
        alone(our_fixed_ap, path),
        alone(lvis_fixed_ap, path),
    )
    print(
        f"Fixed AP: {seconds:.1f} s and {peak:.2f} GB (target 2) against {their_seconds:.0f} s and {their_peak:.1f} GB"
    )
    difference = max(abs(ours[name] - theirs[name]) for name in theirs)
    print(f"{their_seconds / seconds:.0f} times (target 30); the largest difference is {difference:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["annotations", "fixed-ap"])
    with tempfile.TemporaryDirectory() as root:
        os.environ["OPENVOCAB_CACHE"] = root
        {"annotations": annotations, "fixed-ap": fixed_ap}[parser.parse_args().part](Path(root))
