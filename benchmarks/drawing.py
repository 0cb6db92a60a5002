"""Drawing boxes and labels on a 1080p frame, beside supervision's annotators: python -m benchmarks.drawing"""

import numpy as np
import supervision

from benchmarks.timing import describe_machine, median_times, report
from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import as_detections, draw

NAMES = ["person", "car", "traffic light", "bus", "dog"]
SIZE = (1920, 1080)


def compare(count):
    random, image = np.random.default_rng(0), np.zeros((*SIZE[::-1], 3), np.uint8)
    corners = random.random((count, 2)) * SIZE
    boxes = np.hstack([corners, np.minimum(corners + random.uniform(10, 300, (count, 2)), SIZE)])
    found = ImageDetections(boxes, np.linspace(0.95, 0.25, count), random.integers(len(NAMES), size=count))
    detections = as_detections(found, NAMES)
    texts = [f"{NAMES[label]} {score:.2f}" for label, score in zip(found.labels, found.scores, strict=True)]

    def peer(moves_labels):
        canvas = supervision.BoxAnnotator().annotate(image.copy(), detections)
        supervision.LabelAnnotator(text_padding=2, smart_position=moves_labels).annotate(canvas, detections, texts)

    rivals = {"ours": lambda: draw(image, found, NAMES), "plain": lambda: peer(False), "smart": lambda: peer(True)}
    times = median_times(rivals, rounds=7, warm_up=1)
    report(f"{count} boxes, against labels that overlap", times["ours"], times["plain"])
    report(f"{count} boxes, against `smart_position`", times["ours"], times["smart"])


if __name__ == "__main__":
    describe_machine()
    for count in (20, 300):
        compare(count)
