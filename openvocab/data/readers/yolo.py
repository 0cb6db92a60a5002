"""YOLO text labels, boxes or polygons, with a `data.yaml`."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from openvocab.data.split import Split
from openvocab.data.table import AnnotationTable, Faults
from openvocab.errors import UserError
from openvocab.files import read_text
from openvocab.media.images import UnreadableImage, image_size, is_image_name, locate
from openvocab.text.vocabulary import clean

_SUFFIXES = (".yaml", ".yml")
_LARGEST_FRACTION = 1.5  # exporters let boxes stick out a little; anything larger is in pixels


def find_splits(path: Path) -> list[Split]:
    """Find the splits that a `data.yaml` lists, given the file or its folder."""
    files = [path] if path.is_file() else sorted(path.iterdir(), key=lambda file: (file.stem != "data", file))
    for file in files:
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith("."):
            settings = _read_settings(file)
            if "names" in settings or file == path:
                return _splits(file, settings)
    return []


def _read_settings(file: Path) -> dict[str, Any]:
    try:
        # BaseLoader keeps names such as `no` and `007` as text.
        settings = yaml.load(read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {error}") from error
    return settings if isinstance(settings, dict) else {}


def _class_names(file: Path, names: object) -> dict[int, str]:
    if isinstance(names, list):
        names = dict(enumerate(names))
    pairs = list(names.items()) if isinstance(names, dict) else []
    if not pairs or not all(str(id_).isdecimal() and isinstance(name, str) and name.strip() for id_, name in pairs):
        raise UserError(f"{file}: `names` must be a list of class names, or a mapping from class ids to names.")
    return dict(sorted((int(id_), clean(name)) for id_, name in pairs))


def _splits(file: Path, settings: dict[str, Any]) -> list[Split]:
    names = _class_names(file, settings.get("names"))
    folder = file.resolve().parent
    roots = [folder]
    if settings.get("path") and (named_root := locate(folder, str(settings["path"]))):
        roots.append(named_root)
    splits = []
    for name in ("train", "val", "valid", "test"):
        entries = settings.get(name) or []
        found = [_entry(roots, str(entry)) for entry in (entries if isinstance(entries, list) else [entries])]
        if image_files := [image_file for entry in found if entry for image_file in _image_files(entry, folder)]:
            pairs = [(image_file, _label_file(image_file)) for image_file in image_files]
            inputs = [file, *(each for pair in pairs for each in pair if each and each.exists())]
            splits.append(Split(name, partial(_read, file, names, pairs), inputs, [folder]))
    if not splits:
        raise UserError(f"{file}: no images were found at its `train`, `val` or `test`. Correct those paths.")
    return splits


def _entry(roots: list[Path], recorded: str) -> Path | None:
    # Roboflow writes ../train/images for a folder that is beside the file.
    inner = recorded.replace("\\", "/").removeprefix("../")
    found = (locate(root, text) for text in (inner, recorded) for root in roots)
    # A bare `images` that is left of a longer path holds every split, and not this one.
    return next((path for path in found if path and (path.parent not in roots or _ends_alike(path, inner))), None)


def _ends_alike(path: Path, recorded: str) -> bool:
    parts = [part for part in recorded.split("/") if part not in ("", ".")]
    return path.name != "images" or len(parts) == 1 or not any(each.is_dir() for each in path.iterdir())


def _image_files(entry: Path, folder: Path) -> list[Path]:
    if entry.is_dir():
        return [image_file for image_file in sorted(entry.rglob("*")) if is_image_name(image_file)]
    lines = filter(None, map(str.strip, read_text(entry).splitlines()))
    return [locate(entry.parent, line) or locate(folder, line) or folder / line for line in lines]


def _label_file(image_file: Path) -> Path | None:
    parts = list(image_file.parent.parts)
    folders = [image_file.parent]
    if marks := [at for at, part in enumerate(parts) if part.lower() == "images"]:
        top = Path(*parts[: marks[-1]])
        folders.insert(0, (locate(top, "labels") or top).joinpath(*parts[marks[-1] + 1 :]))
    return next(filter(None, (locate(folder, image_file.stem + ".txt") for folder in folders)), None)


def _read(file: Path, names: dict[int, str], pairs: list[tuple[Path, Path | None]]) -> AnnotationTable:
    labels = {id_: label for label, id_ in enumerate(names)}
    faults = Faults()
    images: dict[str, Any] = defaultdict(list)
    regions: dict[str, Any] = defaultdict(list)
    for image_file, label_file in pairs:
        text = read_text(label_file) if label_file else ""
        lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
        try:
            width, height = image_size(image_file)
        except UnreadableImage as error:
            faults.add(str(error), lost_boxes=len(lines), lost_images=1)
            continue
        for number, line in lines:
            try:
                label, box, mask = _region(line, labels, width, height)
            except ValueError as error:
                faults.add(f"{label_file}, line {number}: {error}.", lost_boxes=1)
                continue
            for column, value in (("image", len(images["file"])), ("label", label), ("box", box), ("mask", mask)):
                regions[column].append(value)
        for column, value in (("file", str(image_file)), ("width", width), ("height", height)):
            images[column].append(value)
    classes = {"id": list(names), "name": list(names.values())}
    return AnnotationTable.build(file, "detection", classes, images, regions, faults)


def _region(line: str, labels: dict[int, int], width: int, height: int) -> tuple[int, list[float], str | None]:
    """A line's label, xywh box in pixels, and polygon as JSON."""
    class_id, *fractions = map(float, line.split())
    if class_id not in labels:
        raise ValueError(f"the class id {line.split()[0]} is not in `names`, which has {len(labels)} classes")
    if len(fractions) < 4 or len(fractions) % 2:
        raise ValueError(f"expected a class and then 4 numbers or a polygon, and found {len(fractions)} numbers")
    if not (np.abs(fractions) <= _LARGEST_FRACTION).all():
        raise ValueError("the coordinates look like pixels. Divide them by the image's width and height")
    points = np.reshape(fractions, (-1, 2)) * (width, height)
    if len(points) == 2:
        centre, size = points
        return labels[int(class_id)], [*(centre - size / 2), *size], None
    return labels[int(class_id)], [*points.min(0), *np.ptp(points, axis=0)], json.dumps([points.ravel().tolist()])
