"""COCO's JSON, in the layout that CVAT and Datumaro import."""

import msgspec
from pycocotools import mask as rle

from openvocab.data.masks import encode_mask
from openvocab.data.writers.dataset import DESCRIPTION, DatasetFiles, LabelledDataset, LabelledImage, LabelledObject
from openvocab.data.writers.image_files import distinct_names


def dataset_files(dataset: LabelledDataset) -> DatasetFiles:
    """Give one annotation file, and places for the images that keep their subfolders."""
    files = distinct_names([image.file for image in dataset.images], flat=False)
    images, annotations = [], list[dict[str, object]]()
    for image_id, (image, file) in enumerate(zip(dataset.images, files, strict=True), 1):
        images.append({"id": image_id, "file_name": file, "width": image.width, "height": image.height})
        for each in image.objects:
            annotations.append({"id": len(annotations) + 1, "image_id": image_id} | _annotation(each, image))
    content = {
        "info": {"description": DESCRIPTION, "model_labelled": True, **dataset.method},
        "licenses": [],
        "categories": [{"id": id_, "name": name, "supercategory": ""} for id_, name in enumerate(dataset.names, 1)],
        "images": images,
        "annotations": annotations,
    }
    labels = {"annotations/instances_default.json": msgspec.json.encode(content) + b"\n"}
    return DatasetFiles(labels, [f"images/default/{file}" for file in files])


def _annotation(found: LabelledObject, image: LabelledImage) -> dict[str, object]:
    area = found.box[2] * found.box[3]
    if found.polygons:
        area = float(rle.area(encode_mask(found.polygons, image.width, image.height)))
    return {
        "category_id": found.label + 1,
        "bbox": found.box,
        "area": round(area, 2),
        "segmentation": found.polygons,
        "iscrowd": 0,
        "score": found.score,
    }
