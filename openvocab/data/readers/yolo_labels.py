"""YOLO's label files: where an image's is, and what its lines mean."""

import json
from collections.abc import Sequence
from pathlib import Path

from openvocab.data.geometry import polygon_box
from openvocab.data.readers.builder import Region, TableBuilder
from openvocab.data.table import AnnotationTable
from openvocab.files import read_lines
from openvocab.media.images import comparable_name, follow, locate

Pair = tuple[Path, Path | None]  # an image, and its label file if it has one

IMAGE_FOLDERS = ("images", "jpegimages")
_LARGEST_FRACTION = 1.5  # exporters let boxes stick out a little; anything larger is in pixels


def pair_with_labels(image_files: Sequence[Path]) -> list[Pair]:
    """Find each image's label file: in the `labels` folder that mirrors `images`, or else beside the image."""
    labels = {folder: _label_files(folder) for folder in {file.parent for file in image_files}}
    pairs = []
    for file in image_files:
        own = labels[file.parent]
        pairs.append((file, own.get(file.stem) or own.get(comparable_name(file.stem))))
    return pairs


def _label_files(image_folder: Path) -> dict[str, Path]:
    """The label files for a folder of images, by their stems and by those stems' comparable names."""
    parts = image_folder.parts
    folders = [locate(image_folder, "labels"), image_folder]
    if marks := [at for at, part in enumerate(parts) if part.lower() in IMAGE_FOLDERS]:
        folders.append(follow(Path(*parts[: marks[-1]]), ["labels", *parts[marks[-1] + 1 :]]))
    found: dict[str, Path] = {}
    for folder in folders:  # a later one wins
        if folder and folder.is_dir():
            files = [folder / name for name in sorted(each.name for each in folder.iterdir()) if _is_text(name)]
            found |= {comparable_name(file.stem): file for file in files} | {file.stem: file for file in files}
    return found


def _is_text(name: str) -> bool:
    return name.lower().endswith(".txt")


def read(source: Path, names: dict[int, str], keypoint_numbers: int, pairs: Sequence[Pair]) -> AnnotationTable:
    """Parse a split's label files. A repeated line or image is read once, and counted.

    source: the file that names the classes.
    names: by class id.
    keypoint_numbers: how many numbers follow the box in a pose label, or 0.
    """
    labels = {class_id: label for label, class_id in enumerate(names)}
    table, seen, may_be_pose, polygons = TableBuilder(), set(), True, 0
    for image_file, label_file in pairs:
        if image_file in seen:
            table.faults.warn("Repeated entries for an image, which were left out", image_file)
            continue
        seen.add(image_file)
        lines = list(read_lines(label_file)) if label_file else []
        size = table.measure(image_file, len(lines))
        if size is None:
            continue
        regions: dict[tuple[float, ...], Region] = {}
        for number, line in lines:
            try:
                values = _values(line)
                region = _region(values, labels, keypoint_numbers, size)
            except ValueError as error:
                table.faults.add(f"{label_file}, line {number}: {error}.", lost_boxes=1)
                continue
            if values in regions:
                table.faults.warn("Repeated lines, which were left out", f"{label_file}, line {number}")
            regions[values] = region
            if region.mask:
                polygons += 1
                may_be_pose = may_be_pose and _is_box_with_points(values[1:])
        table.add_image(image_file, size, list(regions.values()))
    if polygons and may_be_pose:
        table.faults.warn("Splits read as polygons that look like pose labels, which need `kpt_shape`", source)
    return table.build(source, {"id": list(names), "name": list(names.values())})


def _values(line: str) -> tuple[float, ...]:
    words = line.split()
    if len(words) == 6 and words[5].isdecimal():  # CVAT adds a track's id
        del words[5]
    try:
        return tuple(map(float, words))
    except ValueError as error:
        raise ValueError(f"expected numbers with spaces between them, and found {line.strip()[:60]!r}") from error


def _is_box_with_points(fractions: Sequence[float]) -> bool:
    """Whether the first four numbers are a box in the image that holds all the other points."""
    for centre, side, *points in (fractions[0::2], fractions[1::2]):
        if abs(centre - 0.5) + side / 2 > 0.501 or any(abs(point - centre) > side / 2 for point in points):
            return False
    return len(fractions) > 6


def _region(values: Sequence[float], labels: dict[int, int], keypoint_numbers: int, size: tuple[int, int]) -> Region:
    """A line is a class and then a box, a box with keypoints, or a polygon. An oriented box is a polygon."""
    class_id, *fractions = values
    if class_id not in labels:
        raise ValueError(f"the class id {class_id:g} is not in `names`, which has {len(labels)} classes")
    if keypoint_numbers:
        if len(fractions) not in (4, 4 + keypoint_numbers):
            raise ValueError(f"`kpt_shape` asks for {4 + keypoint_numbers} numbers, and there are {len(fractions)}")
        del fractions[4:]
    pose_advice = ". Pose labels need `kpt_shape` in a data.yaml" if len(fractions) > 6 else ""
    if len(fractions) < 4 or len(fractions) % 2:
        found = f"found {len(fractions)} numbers{pose_advice}"
        raise ValueError(f"expected a class and then 4 numbers or a polygon, and {found}")
    if not all(abs(fraction) <= _LARGEST_FRACTION for fraction in fractions):
        raise ValueError(f"the coordinates look like pixels. Divide them by the image's width and height{pose_advice}")
    points = [fraction * size[at % 2] for at, fraction in enumerate(fractions)]
    if len(points) > 4:
        return Region(labels[int(class_id)], polygon_box(points), json.dumps([points]))
    x, y, width, height = points
    return Region(labels[int(class_id)], (x - width / 2, y - height / 2, width, height))
