"""YOLO's text files and `data.yaml`, in the layout that Ultralytics trains on."""

from pathlib import PurePosixPath

import msgspec
import numpy as np
import yaml

from openvocab.data.readers.yolo import MODEL_LABELLED
from openvocab.data.split import FEWEST_TO_SPLIT, TRAINING_SHARE, rows_of_part
from openvocab.data.writers.dataset import DESCRIPTION, DatasetFiles, LabelledDataset, LabelledImage, LabelledObject
from openvocab.data.writers.image_files import distinct_names
from openvocab.data.writers.polygons import join_polygons


def dataset_files(dataset: LabelledDataset) -> DatasetFiles:
    """Give a label file for each image, and `data.yaml`.

    Ultralytics needs a validation split, so the images that `finetune` would hold out become one. Subfolders become
    part of the names: Datumaro would mix up their files, and one named `images` would mislead every reader.
    """
    count = len(dataset.images)
    held_out = set(rows_of_part(count, (TRAINING_SHARE, 1)).tolist()) if count >= FEWEST_TO_SPLIT else set()
    files = distinct_names([image.file for image in dataset.images], flat=True)
    written = DatasetFiles({"data.yaml": _settings(dataset, "val" if held_out else "train").encode()}, [])
    for row, (image, file) in enumerate(zip(dataset.images, files, strict=True)):
        split, lines = "val" if row in held_out else "train", [_line(each, image) for each in image.objects]
        written.labels[f"labels/{split}/{PurePosixPath(file).stem}.txt"] = "".join(lines).encode()
        written.images.append(f"images/{split}/{file}")
    return written


def _settings(dataset: LabelledDataset, validation: str) -> str:
    """Give `data.yaml`. The method is in comments, since a reader may take any unknown key for a split."""
    method = yaml.safe_dump(msgspec.to_builtins(dataset.method), default_flow_style=None, sort_keys=False)
    comments = "".join(f"# {line}\n" for line in (DESCRIPTION, *method.splitlines()))
    settings = {"train": "images/train", "val": f"images/{validation}", "names": dict(enumerate(dataset.names))}
    return f"{MODEL_LABELLED}\n{comments}{yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)}"


def _line(found: LabelledObject, image: LabelledImage) -> str:
    """Give the class and then the box's centre and size, or else the outline, as shares of the image's sides."""
    x, y, width, height = found.box
    points = (
        join_polygons(found.polygons)
        if found.polygons
        else np.array([[x + width / 2, y + height / 2], [width, height]])
    )
    shares = (points / (image.width, image.height)).clip(0, 1)
    return f"{found.label} {' '.join(f'{share:.6f}' for share in shares.flat)}\n"
