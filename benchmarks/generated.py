"""Datasets of a real size, made of random numbers."""

import json

import cv2
import numpy as np

from benchmarks.rivals import PROMPTS, scene


def write_annotations(path, images, boxes_an_image, classes, files=None, federated=False):
    """COCO's format, written piece by piece. files: the number of distinct image files."""
    random = np.random.default_rng(0)
    categories = [{"id": at + 1, "name": f"{PROMPTS[at]}", "frequency": "rcf"[at % 3]} for at in range(classes)]
    records = [
        {"id": at, "file_name": f"{at % (files or images)}.jpg", "width": 640, "height": 480} for at in range(images)
    ]
    for record in records if federated else ():
        record |= {"neg_category_ids": random.integers(1, classes + 1, 5).tolist(), "not_exhaustive_category_ids": []}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.write(json.dumps({"info": {}, "images": records, "categories": categories})[:-1] + ', "annotations": [')
        for start in range(0, total := round(images * boxes_an_image), 100_000):
            count = min(100_000, total - start)
            owners = random.integers(images, size=count)
            labels = (owners * 7 + random.integers(4, size=count)) % classes + 1
            boxes = random.uniform([0, 0, 16, 16], [440, 300, 200, 180], (count, 4)).round(2).tolist()
            lines = (
                f'{{"id": {at}, "image_id": {owner}, "category_id": {label}, '
                f'"iscrowd": 0, "bbox": {box}, "area": {box[2] * box[3]:.1f}}}'
                for at, (owner, label, box) in enumerate(
                    zip(owners.tolist(), labels.tolist(), boxes, strict=True), start + 1
                )
            )
            file.write(", " * (start > 0) + ", ".join(lines))
        file.write("]}")
    return path


def write_images(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for at in range(count):
        cv2.imwrite(str(folder / f"{at}.jpg"), scene(640, 480, at))
