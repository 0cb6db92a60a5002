"""A drawn dataset of coloured shapes, in which some pairs of colour and shape are held out as novel."""

import argparse
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from openvocab.files import write_json
from openvocab.media.images import read_image, write_image

COLOURS = {  # BGR
    "red": (40, 40, 220),
    "green": (60, 180, 50),
    "blue": (220, 90, 40),
    "yellow": (40, 220, 235),
    "purple": (190, 50, 150),
    "orange": (20, 135, 250),
}


def star_outline(points: int, inner: float = 1.0) -> np.ndarray:
    """Give a star's (2 * points, 2) corners around the origin: radius 1 at the tips, and `inner` between them."""
    angles = np.linspace(0, 2 * np.pi, 2 * points, endpoint=False)
    return np.stack([np.sin(angles), -np.cos(angles)], 1) * np.tile([1, inner], points)[:, None]


_ARM = [(-0.3, -1), (0.3, -1), (0.3, -0.3)]
OUTLINES = {
    "circle": star_outline(16),
    "square": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * 0.85,
    "triangle": np.array([(0, -0.9), (1, 0.9), (-1, 0.9)]),
    "star": star_outline(5, 0.45),
    "cross": np.concatenate([_ARM @ np.linalg.matrix_power([[0, 1], [-1, 0]], turns) for turns in range(4)]),
}
CLASSES = {f"{colour} {shape}": (COLOURS[colour], OUTLINES[shape]) for colour, shape in product(COLOURS, OUTLINES)}
NOVEL = ["red circle", "green square", "blue triangle", "yellow star", "purple cross", "orange square"]


def draw_split(
    folder: Path, name: str, classes: dict[str, Any], count: int, seed: int, size: int = 128, novel: Sequence[str] = ()
) -> Path:
    """Write `folder/name/*.png` and COCO annotations with polygons, whose path it gives.

    classes: each name's BGR colour and outline.
    count, size: the number of images, and their side in pixels.
    novel: the classes to mark as novel. If there are any, the others are marked as base.
    """
    random = np.random.default_rng(seed)
    looks = list(classes.values())
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(count):
        image = np.clip(random.normal(random.uniform(70, 160), 6, (size, size, 3)), 0, 255).astype(np.uint8)
        for cell in random.choice(4, random.integers(2, 5), replace=False):  # one to a quarter, so none overlap
            label = int(random.integers(len(looks)))
            colour, outline = looks[label]
            radius = size * random.uniform(0.11, 0.23)
            centre = np.array(divmod(cell, 2)) * size / 2 + random.uniform(radius, size / 2 - radius, 2)
            points = (outline * radius + centre).round(2)
            shade = np.clip(colour + random.uniform(-15, 15, 3), 0, 255).tolist()
            cv2.fillPoly(image, [((points - 0.5) * 16).round().astype(np.int32)], shade, shift=4)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": label + 1,
                    "bbox": [*points.min(0), *np.ptp(points, axis=0).round(2)],
                    "area": cv2.contourArea(points.astype(np.float32)),
                    "iscrowd": 0,
                    "segmentation": [points.ravel().tolist()],
                }
            )
        images.append({"id": image_id, "file_name": f"{image_id:05}.png", "width": size, "height": size})
        write_image(folder / name / f"{image_id:05}.png", image)
    categories: list[dict[str, Any]] = [{"id": label + 1, "name": each} for label, each in enumerate(classes)]
    if novel:
        categories = [category | {"split": "novel" if category["name"] in novel else "base"} for category in categories]
    write_json(folder / f"{name}.json", {"images": images, "annotations": annotations, "categories": categories})
    return folder / f"{name}.json"


def draw_dataset(folder: Path, train_images: int = 1600, val_images: int = 200) -> None:
    """Write the splits. The training split has neither objects nor names of the novel classes."""
    draw_split(
        folder, "train", {name: look for name, look in CLASSES.items() if name not in NOVEL}, train_images, seed=0
    )
    draw_split(folder, "val", CLASSES, val_images, seed=1, novel=NOVEL)
    # To predict on: nine images of novel classes side by side, and all the names.
    draw_split(folder, "novel", {name: CLASSES[name] for name in NOVEL}, 9, seed=2)
    tiles = [read_image(path) for path in sorted(folder.glob("novel/*.png"))]
    write_image(folder / "novel.png", np.vstack([np.hstack(tiles[start : start + 3]) for start in (0, 3, 6)]))
    (folder / "names.txt").write_text("\n".join(CLASSES) + "\n", encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    draw_dataset(parser.parse_args().folder)
