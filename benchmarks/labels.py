"""Pseudo-labels against COCO's boxes, for the phrases that name one of its classes; and the labeller's speed.

The thresholds are calibrated on the first 150 captioned images. The next 300 are reported on.
"""

import argparse
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from pycocotools.mask import iou
from torchvision.ops import batched_nms

from benchmarks.timing import describe_machine, median_times, report
from openvocab.apis.labelling.captions import read_captioned
from openvocab.apis.labelling.labeller import Example, Labeller
from openvocab.apis.labelling.teachers import Teacher
from openvocab.data.dataset import open_dataset
from openvocab.hardware import choose_device
from openvocab.media.images import decode_image
from openvocab.plugins import default_teacher

PEOPLE = dict.fromkeys("man men woman women boy boys girl girls child children people".split(), "person")


class Judge:
    def __init__(self, table):
        self.table, self.rows = table, {file: row for row, file in enumerate(table.images["file"].to_pylist())}
        plurals = {name + ending: name for name in table.names for ending in ("", "s", "es")}
        self.labels = {phrase: table.names.index(name) for phrase, name in (plurals | PEOPLE).items()}

    def label(self, phrase):
        words = phrase.lower().split()
        return self.labels.get(" ".join(words[-2:]), self.labels.get(words[-1]))

    def __call__(self, name, images):
        """images: the file, the phrases, and a set of (phrase, xywh) of each."""
        right = kept = found = named = 0
        for file, phrases, boxes in images:
            span = self.table.region_slice(self.rows[file])
            truth, labels = self.table.boxes[span], self.table.labels[span]
            boxes = [(self.label(phrase), box) for phrase, box in boxes if self.label(phrase) is not None]
            hits = np.zeros((len(boxes), len(truth)), bool)
            if hits.size:
                overlaps = iou(np.array([box for _, box in boxes]), truth, [False] * len(truth))
                hits = (overlaps >= 0.5) & (np.array([label for label, _ in boxes])[:, None] == labels)
            right, kept, found = right + hits.any(1).sum(), kept + len(boxes), found + hits.any(0).sum()
            named += np.isin(labels, [self.label(each) for each in phrases]).sum()
        precision, recall = right / max(1, kept), found / named
        print(f"{name}: precision {precision:.3f}, recall {recall:.3f}, {kept / len(images):.2f} boxes an image")


class RememberingTeacher(Teacher):
    def detect(self, images, phrases):
        self.last = list(zip(phrases, super().detect(images, phrases), strict=True))
        return [found for _, found in self.last]


def example(labeller, captioned):
    return Example(
        decode_image(captioned.read(), captioned.file), labeller.parse(captioned.captions, Counter()), Counter()
    )


def filtered(records, region_thr=0, image_thr=0):
    """What higher thresholds would have kept of these records."""
    kept = set()
    for record in records:
        similarity = record["score"] ** 2 / np.mean([each["score"] for each in record["regions"]])
        regions = [each for each in record["regions"] if each["score"] > region_thr]
        if regions and similarity * np.mean([each["score"] for each in regions]) > image_thr**2:
            kept |= {
                (record["caption"][slice(*each["tokens_positive"][0])].lower(), tuple(each["bbox"])) for each in regions
            }
    return kept


def unfiltered(phrases, found, score_thr):
    kept = batched_nms(*map(torch.from_numpy, (found.boxes, found.scores, found.labels)), 0.5).numpy()
    boxes = np.diff(found.boxes.reshape(-1, 2, 2), axis=1, prepend=0).reshape(-1, 4)
    return {(phrases[found.labels[at]], tuple(boxes[at].tolist())) for at in kept if found.scores[at] > score_thr}


def quality(labeller, items, judge, thresholds):
    images = [(each.file, labeller([example(labeller, each)])[0], *labeller.teacher.last[0]) for each in items]
    for pair in thresholds:
        judge(
            f"With CLIP, at {pair}", [(file, phrases, filtered(records, *pair)) for file, records, phrases, _ in images]
        )
    for thr in (labeller.teacher.score_thr, 0.15, 0.2):
        judge(
            f"The teacher alone, at {thr}",
            [(file, phrases, unfiltered(phrases, found, thr)) for file, _, phrases, found in images],
        )


def speed(labeller, items):
    examples = [example(labeller, each) for each in items]
    singles = [each._replace(captions=[caption]) for each in examples for caption in each.captions]
    times = median_times(
        {"ours": lambda: labeller(examples), "singly": lambda: [labeller([each]) for each in singles]}, 2, 1
    )
    report("An image, against once for each caption", times["ours"] / len(items), times["singly"] / len(items), 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["calibrate", "report", "speed"])
    for argument in ("captions", "images", "boxes"):
        parser.add_argument(argument, type=Path)
    options, device = parser.parse_args(), choose_device()
    describe_machine()
    items = list(islice(read_captioned(options.captions, options.images), 450))
    judge, teacher = Judge(open_dataset(options.boxes).table), RememberingTeacher(default_teacher(), device)
    if options.part == "calibrate":
        grid = [(region, image) for region in (0.15, 0.17, 0.19, 0.21, 0.23) for image in (0, 0.22, 0.24, 0.26)]
        quality(Labeller(teacher, device, 0, 0), items[:150], judge, grid)
    elif options.part == "report":
        quality(Labeller(teacher, device, None, None), items[150:], judge, [()])
    else:
        speed(Labeller(teacher, device, None, None), items[:4])
