"""Writers of every format that we read, laid out as the tools export them.

A dataset maps each split to its images. An image is (file, (width, height), [(class name, xywh)]).
"""

import json
from pathlib import PurePosixPath
from xml.sax.saxutils import escape, quoteattr

import yaml
from PIL import Image

from openvocab.data.dataset import open_dataset
from openvocab.data.discovery import find_splits
from openvocab.data.split import role_of

NAMES = ["cat", "crème & brûlée", "no", "traffic cone"]


def put(folder, files):
    """Write files: an image for a size, JSON for a list or a dict, and text as it is."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            Image.new("RGB", content).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def random_dataset(random):
    """Names recur in other folders and have dots and spaces, suffixes have either case, and some images are empty."""
    dataset = {}
    for split in ("train", "val"):
        files = [f"{folder}{split} {stem}" for folder in ("", "cam1/", "cam2/", "cam2/é/") for stem in ("0", "1.5")]
        dataset[split] = []
        for at, file in enumerate(random.sample(files, random.randint(3, 8))):
            size = random.randint(40, 90), random.randint(40, 90)
            boxes = [
                (random.choice(NAMES), (x, *(random.randint(1, 40) / 2 for _ in range(3))))
                for x in random.sample(range(20), random.randint(int(at == 0), 3))
            ]
            dataset[split].append((file + random.choice([".png", ".JPG", ".jpeg", ".bmp"]), size, boxes))
    return dataset


def meaning(dataset):
    """A dataset in a form that can be compared, whatever its order."""
    return {split: sorted((file, size, sorted(own)) for file, size, own in images) for split, images in dataset.items()}


def read_back(folder, known_files):
    """The `meaning` of what we read. An image is called by the longest of `known_files` that its path ends in."""
    dataset = {}
    for split in find_splits(folder):
        opened, images = open_dataset(folder, split=split.name), []
        table = opened.table
        for row in range(len(table)):
            file = max((name for name in known_files if str(opened.path(row)).endswith(f"/{name}")), key=len)
            assert opened.read_image(row).shape[1::-1] == opened.size(row)
            own = table.region_slice(row)
            boxes = zip(table.labels[own], table.boxes[own].round(2).tolist(), strict=True)
            images.append((file, opened.size(row), [(table.names[label], tuple(box)) for label, box in boxes]))
        dataset[role_of(split.name)] = images
    return meaning(dataset)


def _with_suffix(file, suffix):
    return str(PurePosixPath(file).with_suffix(suffix))


def _images(dataset, pattern):
    return {pattern.format(split, file): size for split, own in dataset.items() for file, size, _ in own}


def coco_content(images, names=NAMES):
    boxes = [(at, name, box) for at, (_, _, own) in enumerate(images) for name, box in own]
    return {
        "images": [{"id": at, "file_name": f, "width": w, "height": h} for at, (f, (w, h), _) in enumerate(images)],
        "categories": [{"id": 2 * at + 1, "name": name} for at, name in enumerate(names)],
        "annotations": [{"image_id": at, "category_id": 2 * names.index(n) + 1, "bbox": box} for at, n, box in boxes],
    }


def coco(dataset):
    files = {f"annotations/instances_{split}.json": coco_content(own) for split, own in dataset.items()}
    return files | _images(dataset, "images/{}/{}")


def roboflow_coco(dataset):
    files = {f"export/{split}/_annotations.coco.JSON": coco_content(own) for split, own in dataset.items()}
    return files | _images(dataset, "export/{}/{}")


def voc_xml(file, size, boxes, extra=""):
    objects = "".join(
        f"<object><name>{escape(name)}</name>{extra}<bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
        for name, (x, y, w, h) in boxes
    )
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{file}</filename>{sides}{objects}</annotation>"


def voc(dataset):
    files = _images(dataset, "JPEGImages/{1}")
    for split, images in dataset.items():
        files[f"ImageSets/Main/{split}.txt"] = "".join(_with_suffix(file, "") + "\n" for file, *_ in images)
        files[f"ImageSets/Main/cat_{split}.txt"] = "".join(_with_suffix(file, "") + " -1\n" for file, *_ in images)
        files |= {f"Annotations/{_with_suffix(image[0], '.xml')}": voc_xml(*image) for image in images if image[2]}
    return files


def voc_devkit(dataset):
    return {f"VOCdevkit/VOC2007/{name}": content for name, content in voc(dataset).items()}


def roboflow_voc(dataset):
    files = {f"{split}/{_with_suffix(each[0], '.XML')}": voc_xml(*each) for split in dataset for each in dataset[split]}
    return files | _images(dataset, "{}/{}")


def _cvat_images(images, subset=""):
    text = ""
    for at, (file, (width, height), boxes) in enumerate(images):
        text += f'<image id="{at}" name="{file}" {subset} width="{width}" height="{height}">'
        for name, (x, y, w, h) in boxes:
            text += f'<box label={quoteattr(name)} xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>'
        text += "</image>"
    return text


def cvat_tasks(dataset):
    files = {f"{split}.xml": f"<annotations>{_cvat_images(own)}</annotations>" for split, own in dataset.items()}
    return files | _images(dataset, "images/{1}")


def cvat_project(dataset):
    images = "".join(_cvat_images(own, f'subset="{split}"') for split, own in dataset.items())
    return {"annotations.xml": f"<annotations>{images}</annotations>"} | _images(dataset, "images/{}/{}")


def _box_line(x, y, w, h):
    return x + w / 2, y + h / 2, w, h


def _yolo(dataset, image_pattern, label_pattern, line=_box_line, suffix=".txt"):
    files = _images(dataset, image_pattern)
    for split, images in dataset.items():
        for file, size, boxes in images:
            rows = [[NAMES.index(name), *(v / size[at % 2] for at, v in enumerate(line(*box)))] for name, box in boxes]
            text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
            files[label_pattern.format(split, _with_suffix(file, suffix))] = text
    return files


def _lists(dataset, pattern):
    return {f"{s}.txt": "".join(pattern.format(s, file) + "\n" for file, *_ in own) for s, own in dataset.items()}


def ultralytics(dataset, line=_box_line, **settings):
    settings = settings or {split: f"images/{split}" for split in dataset}
    files = _yolo(dataset, "images/{}/{}", "labels/{}/{}", line)
    return files | {"data.yaml": yaml.safe_dump(settings | {"names": NAMES})}


def cvat_ultralytics(dataset):
    keys = {"Train": "train.txt", "Validation": "val.txt", "path": "."}
    return ultralytics(dataset, **keys) | _lists(dataset, "data/images/{}/{}")


def oriented_boxes(dataset):
    return ultralytics(dataset, lambda x, y, w, h: (x, y, x + w, y, x + w, y + h, x, y + h))


def pose(dataset):
    return ultralytics(dataset, lambda *box: (*_box_line(*box), 1, 1, 30, 30), kpt_shape=[2, 2])


def darknet(dataset):
    settings = "classes = 4\ntrain = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names\nbackup = backup/\n"
    files = _yolo(dataset, "obj_{}_data/{}", "obj_{}_data/{}") | _lists(dataset, "data/obj_{}_data/{}")
    return files | {"obj.data": settings, "obj.names": "\n".join(NAMES)}


def classes_txt(dataset):
    return _yolo(dataset, "{}/Images/{}", "{}/Labels/{}", suffix=".TXT") | {"classes.txt": "\n".join(NAMES)}


def roboflow_darknet(dataset):
    return _yolo(dataset, "{}/{}", "{}/{}") | {f"{split}/_darknet.labels": "\n".join(NAMES) for split in dataset}


WRITERS = [
    *(coco, roboflow_coco, voc, voc_devkit, roboflow_voc, cvat_tasks, cvat_project),
    *(ultralytics, cvat_ultralytics, oriented_boxes, pose, darknet, classes_txt, roboflow_darknet),
]
