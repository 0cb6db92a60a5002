"""Tiny datasets in their real formats."""

import json
import shutil

import cv2
import numpy as np
import yaml

from openvocab.files import class_list
from tests.builders import random_image

SIZE = (96, 64)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def detection(images_folder, names, count=4, seed=0):
    """COCO content with ids that have gaps, and its images."""
    random = np.random.default_rng(seed)
    images_folder.mkdir(parents=True, exist_ok=True)
    categories = [{"id": 3 * index + 2, "name": name} for index, name in enumerate(names)]
    images, annotations = [], []
    for index in range(count):
        cv2.imwrite(str(images_folder / f"{index}.jpg"), random_image(*SIZE, seed=index))
        images.append({"id": 10 + index, "file_name": f"{index}.jpg", "width": SIZE[0], "height": SIZE[1]})
        for _ in range(3):
            x, y, w, h = *random.integers(0, 24, 2).tolist(), *random.integers(20, 40, 2).tolist()
            category = categories[len(annotations) % len(categories)]["id"]
            annotations.append(
                {"id": len(annotations) + 1, "image_id": 10 + index, "category_id": category, "bbox": [x, y, w, h]}
                | {"area": w * h, "iscrowd": 0, "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]]}
            )
    return {"images": images, "annotations": annotations, "categories": categories}


def federated(images_folder):
    """As LVIS v1: no file names, and lists of absent classes."""
    content = detection(images_folder, ["bat_(animal)", "cat", "yak", "zebra", "sofa"])
    for category, frequency in zip(content["categories"], "fcrff", strict=True):
        category |= {"frequency": frequency, "synonyms": [category["name"], f"other_{category['name']}"]}
    for image in content["images"]:
        present = {each["category_id"] for each in content["annotations"] if each["image_id"] == image["id"]}
        absent = [category["id"] for category in content["categories"] if category["id"] not in present]
        image["coco_url"] = f"http://images.example/{images_folder.name}/{image.pop('file_name')}"
        image |= {"neg_category_ids": absent[:1], "not_exhaustive_category_ids": sorted(present)[:1]}
    return content


def grounding(images_folder):
    """As MDETR: sizes are text, and a phrase may have several spans."""
    content = detection(images_folder, ["object"])
    for index, image in enumerate(content["images"]):
        image |= {"caption": f"A red hat near dog{index} on grass", "width": "96", "height": "64"}
    for index, annotation in enumerate(content["annotations"]):
        annotation["tokens_positive"] = [[[2, 5], [6, 9]], [[15, 19]], [[23, 28]]][index % 3]
        del annotation["segmentation"]
    return content


def cc3m_lite(images_folder):
    """As YOLO-World's authors released it: COCO's layout, with each box's phrase in `tokens`."""
    content = detection(images_folder, ["object"])
    for index, annotation in enumerate(content["annotations"]):
        annotation["tokens"] = ["a red hat", "Dog", "grass"][index % 3]
        del annotation["segmentation"]
    return content


def write_data_root(root):
    """Every dataset that a packaged config names."""
    coco_names = [*class_list("ov_coco_base")[:3], *class_list("ov_coco_novel")[:2], "toaster"]
    for split in ("train", "val"):
        objects = detection(root / "objects365v1" / split, ["cup", "desk", "lamp"])
        write_json(root / "objects365v1" / f"objects365_{split}.json", objects)
        coco = detection(root / "coco" / f"{split}2017", coco_names)
        write_json(root / "coco/annotations" / f"instances_{split}2017.json", coco)
        write_json(root / "coco/lvis" / f"lvis_v1_{split}.json", federated(root / "coco" / f"{split}2017"))
    shutil.copy(root / "coco/lvis/lvis_v1_val.json", root / "coco/lvis/lvis_v1_minival_inserted_image_name.json")
    write_json(root / "gqa/final_mixed_train_no_coco.json", grounding(root / "gqa/images"))
    write_json(root / "flickr/final_flickr_separateGT_train.json", grounding(root / "flickr/images"))
    write_json(root / "cc3m/cc3m_pseudo_annotations.json", cc3m_lite(root / "cc3m/images"))


def as_voc(content, images_folder, folder):
    shutil.copytree(images_folder, folder / "JPEGImages")
    (folder / "Annotations").mkdir()
    for image, objects in _by_image(content):
        boxes = "".join(
            f"<object><name>{name}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>\n"
            for name, (x, y, w, h) in objects
        )
        size = f"<size><width>{image['width']}</width><height>{image['height']}</height></size>"
        text = f"<annotation>\n<filename>{image['file_name']}</filename>{size}\n{boxes}</annotation>\n"
        (folder / "Annotations" / image["file_name"]).with_suffix(".xml").write_text(text, encoding="utf-8")
    return folder


def as_yolo(content, images_folder, folder):
    shutil.copytree(images_folder, folder / "valid/images")
    (folder / "valid/labels").mkdir()
    names = [category["name"] for category in content["categories"]]
    for image, objects in _by_image(content):
        width, height = image["width"], image["height"]
        lines = [
            f"{names.index(name)} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}\n"
            for name, (x, y, w, h) in objects
        ]
        (folder / "valid/labels" / image["file_name"]).with_suffix(".txt").write_text("".join(lines))
    (folder / "data.yaml").write_text(yaml.safe_dump({"val": "../valid/images", "names": names}))
    return folder


def _by_image(content):
    names = {category["id"]: category["name"] for category in content["categories"]}
    for image in content["images"]:
        own = [each for each in content["annotations"] if each["image_id"] == image["id"]]
        yield image, [(names[each["category_id"]], each["bbox"]) for each in own]
