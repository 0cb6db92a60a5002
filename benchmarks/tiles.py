"""Tiles on a 6000 x 4000 mosaic of COCO photos: AP beside the photos one by one, and speed beside a slicer."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import supervision

from benchmarks import rivals
from benchmarks.mosaic import Mosaic
from benchmarks.timing import describe_machine, measure, median_times, report
from openvocab import Detector
from openvocab.inference.tiles import OVERLAP
from openvocab.media.images import write_image

_PER_TILE = 10  # random weights find hundreds of things in a tile, which would make the slicer's NMS unfairly slow


def accuracy(mosaic, model, **options):
    """The tiles have the side of the model's input."""
    detector = Detector(model, mosaic.names, score_thr=0.001, **options)

    def score(label, *columns):
        ap, ap50 = mosaic.score(*columns)
        print(f"{label}: AP {ap:.3f}, AP50 {ap50:.3f}", flush=True)
        return ap50

    def columns(found):
        return found.xyxy, found.confidence, found.class_id

    print(f"{len(mosaic.photos)} photos with {len(mosaic.objects)} objects")
    singles = [(photo, detector(photo.pixels)) for photo in mosaic.photos]
    moved = [(photo.to_mosaic(found.xyxy), *columns(found)[1:]) for photo, found in singles]
    one_by_one = score("The photos one by one", *map(np.concatenate, zip(*moved, strict=True)))
    score("The mosaic without tiles", *columns(detector(mosaic.image)))
    detector.predictor.tile = detector.predictor.size
    tiled = score(f"The mosaic with tiles of {detector.predictor.tile}", *columns(detector(mosaic.image)))
    print(f"Tiles reach {tiled / one_by_one:.0%} of the AP50 (target 85%)")


def speed(image, names, folder, rounds, tile=640):
    """v2-S with the same random weights, tile size and overlap on both sides. Ours adds the whole image."""
    model = folder / "world.pt"
    peer = rivals.save_peer(model, "s", names, image[:tile, :tile])

    write_image(folder / "mosaic.jpg", image)
    command = ["predict", str(model), "mosaic.jpg", "--tile", str(tile), "--device", "cpu", "--out", "boxes.jsonl"]
    print(f"predict --tile {tile}, with the model's conversion: {measure(command, folder)} (target 2 GB)", flush=True)

    def ours(precision):
        detector = Detector(model, tile=tile, max_detections=_PER_TILE, device="cpu", precision=precision)
        detector.predictor.limits_merged = False
        return detector

    def on_slice(pixels):
        (found,) = peer.predict(pixels, max_det=_PER_TILE, verbose=False, device="cpu")
        return supervision.Detections.from_ultralytics(found)

    detectors = {
        "defaults": ours("auto"),
        "fp32": ours("fp32"),
        "slicer": supervision.InferenceSlicer(on_slice, tile, round(tile * OVERLAP), iou_threshold=0.7),
    }
    print("Detections:", {name: len(detector(image)) for name, detector in detectors.items()})  # and a warm-up
    times = median_times({name: partial(detector, image) for name, detector in detectors.items()}, rounds, warm_up=0)
    for name, target in (("defaults", 2), ("fp32", None)):
        report(f"{name}, beside supervision's slicer", times[name], times["slicer"], target, unit="s", factor=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["accuracy", "speed"])
    parser.add_argument("annotations", type=Path, help="a COCO file with at least 80 images")
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", default="owlvit-b32", help="for accuracy")
    parser.add_argument("--engine", default="auto", help="for accuracy")
    parser.add_argument("--rounds", type=int, default=3, help="for speed")
    arguments = parser.parse_args()
    describe_machine()
    mosaic = Mosaic(arguments.annotations, arguments.images)
    if arguments.what == "accuracy":
        accuracy(mosaic, arguments.model, engine=arguments.engine)
    else:
        with tempfile.TemporaryDirectory() as root:
            speed(mosaic.image, mosaic.names, Path(root), arguments.rounds)
