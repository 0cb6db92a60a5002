"""A 6000 x 4000 mosaic of a COCO file's photos with their boxes, and AP on it by pycocotools."""

import contextlib
import io
import json
from typing import NamedTuple

import cv2
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from openvocab.media.images import read_image

WIDTH, HEIGHT, ROW_HEIGHT = 6000, 4000, 500


class Photo(NamedTuple):
    """pixels: as in its file. zoom, corner: its scale and its place in the mosaic."""

    pixels: np.ndarray
    zoom: float
    corner: tuple[int, int]

    def to_mosaic(self, boxes):
        return np.asarray(boxes) * self.zoom + self.corner * 2


class Mosaic:
    """Rows of photos of one height, in the order of their ids. Their widths differ, so no grid of tiles fits them."""

    def __init__(self, annotations, images):
        content = json.loads(annotations.read_text())
        self.names = [each["name"] for each in content["categories"]]
        labels = {each["id"]: label for label, each in enumerate(content["categories"])}
        self.image, self.photos, self.objects = np.full((HEIGHT, WIDTH, 3), 114, np.uint8), [], []
        x = y = 0
        for record in sorted(content["images"], key=lambda each: each["id"]):
            zoom = ROW_HEIGHT / record["height"]
            width = round(record["width"] * zoom)
            if x + width > WIDTH:
                x, y = 0, y + ROW_HEIGHT
            if y == HEIGHT:
                break
            photo = Photo(read_image(images / record["file_name"]), zoom, (x, y))
            self.image[y : y + ROW_HEIGHT, x : x + width] = cv2.resize(photo.pixels, (width, ROW_HEIGHT))
            self.photos.append(photo)
            for each in content["annotations"]:
                if each["image_id"] == record["id"]:
                    box = (np.array(each["bbox"]) * zoom + (x, y, 0, 0)).tolist()
                    self.objects.append(
                        {"id": len(self.objects) + 1, "image_id": 0, "category_id": labels[each["category_id"]]}
                        | {"bbox": box, "area": box[2] * box[3], "iscrowd": each["iscrowd"]}
                    )
            x += width

    def score(self, boxes, scores, labels):
        """AP and AP50 of xyxy boxes, with up to 1,000 of a class: the mosaic has more than 100 people."""
        with contextlib.redirect_stdout(io.StringIO()):
            truth = COCO()
            categories = [{"id": label} for label in range(len(self.names))]
            truth.dataset = {"images": [{"id": 0}], "annotations": self.objects, "categories": categories}
            truth.createIndex()
            rows = np.column_stack([np.zeros(len(boxes)), boxes[:, :2], boxes[:, 2:] - boxes[:, :2], scores, labels])
            evaluation = COCOeval(truth, truth.loadRes(rows), "bbox")
            evaluation.params.maxDets, evaluation.params.areaRng = [1000], evaluation.params.areaRng[:1]
            evaluation.evaluate()
            evaluation.accumulate()
        precision = evaluation.eval["precision"]
        return precision[precision > -1].mean(), precision[0][precision[0] > -1].mean()
