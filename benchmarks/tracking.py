"""Tracking on a drawn video of crossing shapes: whether each keeps one id, and what `--track` costs."""

import argparse
import json
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from supervision import box_iou_batch

from benchmarks import rivals
from benchmarks.timing import describe_machine, median_times
from openvocab import Detector
from openvocab.apis.prediction import predict
from openvocab.data.shapes import CLASSES
from openvocab.media.detections import NO_TRACK
from openvocab.media.frames import Frame
from openvocab.media.sources import Source
from openvocab.media.video_writing import writing_video

RATE, SIDE, RADIUS = 25, 384, 20
# Pairs that run at each other along a row. Two of the pairs are twins.
PAIRS = [("red square", "blue circle"), ("green star", "green star"), ("yellow triangle", "yellow triangle")]
NAMES = [name for pair in PAIRS for name in pair]


def write_video(path, images):
    frames = [Frame(image, at / RATE, 1 / RATE) for at, image in enumerate(images)]
    with writing_video(path, frames[0]) as writer:
        for frame in frames:
            writer.write(frame)


def crossing_shapes(seed, length=100):
    """The frames, and the (length, shapes, 4) true boxes. At the crossing, one shape covers much of the other."""
    random = np.random.default_rng(seed)
    paths = []
    for row in np.linspace(0, SIDE, 2 * len(PAIRS) + 1)[1::2]:
        slopes, offset = random.uniform(-30, 30, 2), random.uniform(0, RADIUS)
        paths.append(np.linspace((30, row - slopes[0]), (SIDE - 30, row + slopes[0]), length))
        paths.append(np.linspace((SIDE - 30, row + offset - slopes[1]), (30, row + offset + slopes[1]), length))
    images, boxes = [], []
    for centres in np.stack(paths, 1):
        images.append(random.normal(120, 6, (SIDE, SIDE, 3)).astype(np.uint8))
        outlines = [CLASSES[name][1] * RADIUS + centre for name, centre in zip(NAMES, centres, strict=True)]
        for name, points in zip(NAMES, outlines, strict=True):
            cv2.fillPoly(images[-1], [points.round().astype(np.int32)], CLASSES[name][0])
        boxes.append([[*points.min(0), *points.max(0)] for points in outlines])
    return images, np.array(boxes)


def ids_of_shapes(lines, truth):
    """For each shape, the ids of the detections of its class on it, in the frames where it touches no other."""
    ids = [Counter() for _ in NAMES]
    for record in map(json.loads, lines):
        boxes = truth[record["frame"]]
        alone = (box_iou_batch(boxes, boxes) > 0).sum(1) == 1
        for found in record["detections"]:
            for at in np.flatnonzero(alone & (box_iou_batch(np.array([found["box"]]), boxes)[0] > 0.5)):
                if found["prompt"] == NAMES[at] and found["track"] != NO_TRACK:
                    ids[at][found["track"]] += 1
    return ids


def identities(folder, model, seeds, rounds):
    predictor = Detector(model, sorted(set(NAMES)), size=SIDE).predictor
    kept, total = Counter(), len(seeds) * len(NAMES)
    for seed in seeds:
        images, truth = crossing_shapes(seed)
        write_video(folder / "shapes.mp4", images)
        for every in (1, 4):
            predict(predictor, [Source(str(folder / "shapes.mp4"))], folder / "a.jsonl", None, track=True, every=every)
            ids = ids_of_shapes((folder / "a.jsonl").read_text().splitlines(), truth)
            owners = Counter(track for each in ids for track in each)
            kept[every] += sum(len(each) == 1 and owners[min(each)] == 1 for each in ids)
            print(f"Video {seed}, every {every}: frames by id {[dict(each) for each in ids]}")
    for every, count in kept.items():
        print(f"With --every {every}, {count} of {total} shapes keep one id of their own (target: all)")
    print("On the last of these videos:")
    time_tracking(predictor, folder / "shapes.mp4", rounds)


def cost(folder, length, rounds):
    """v2-S at 640 on 720p, with 20 detections a frame. Its weights are random, so tracks start and end all the time."""
    model, scene = folder / "model.safetensors", cv2.GaussianBlur(rivals.scene(1280, 720), (0, 0), 1)
    rivals.save_ours(model, "s", rivals.PROMPTS[:80], scene, passing=200)
    write_video(folder / "a.mp4", [np.roll(scene, 2 * at, 1) for at in range(length)])
    print("With v2-S and random weights:")
    time_tracking(Detector(model, max_detections=20).predictor, folder / "a.mp4", rounds)


def time_tracking(predictor, video, rounds):
    out, cpu_times = video.with_suffix(".jsonl"), {False: [], True: []}

    def run(track):
        started = time.process_time()
        predict(predictor, [Source(str(video))], out, None, track=track)
        cpu_times[track].append(time.process_time() - started)

    times = median_times({track: partial(run, track) for track in cpu_times}, rounds, warm_up=1)
    found = [len(json.loads(line)["detections"]) for line in out.read_text().splitlines()]
    length = len(found)
    print(f"{np.mean(found):.1f} detections a frame")
    cpu_medians = {track: np.median(values[1:]) for track, values in cpu_times.items()}
    for clock, seconds in (("the clock", times), ("CPU time", cpu_medians)):
        print(
            f"By {clock}, {length / seconds[True]:.1f} frames a second with --track and {length / seconds[False]:.1f} "
            f"without: it costs {1 - seconds[False] / seconds[True]:.1%} (target under 10%)"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="one that knows the shapes, as `make quickstart` trains. It checks the ids.")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(11, 19), help="a video of shapes for each")
    parser.add_argument("--frames", type=int, default=150, help="of the timed video; 0 skips the timing")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        if options.model:
            identities(Path(folder), options.model, options.seeds, options.rounds)
        if options.frames:
            cost(Path(folder), options.frames, options.rounds)


if __name__ == "__main__":
    main()
