"""CVAT's own XML, version 1.1: "for images", and "for video", which has tracks."""

import html
import json
import re
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from pycocotools import mask as rle

from openvocab.data.geometry import Box, polygon_box, rotated_box
from openvocab.data.listing import Listing
from openvocab.data.readers.builder import Region, TableBuilder
from openvocab.data.readers.xml_files import is_set, number, parse, recorded_size, root_tag
from openvocab.data.split import Split, file_split_name, usual_image_roots, with_distinct_names
from openvocab.data.table import AnnotationTable, Faults
from openvocab.errors import UserError
from openvocab.media.images import comparable_name
from openvocab.text.vocabulary import clean

_SHAPES = ("box", "polygon", "mask", "ellipse")
_LABEL_TYPES_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")
_SUBSET = re.compile(rb"""<(?:image|track)\s[^>]*?\bsubset=(["'])(.*?)\1""")
_ELLIPSE_CORNERS = 48


class _Frame(NamedTuple):
    """An image, and the label and element of each shape on it. Its size is (0, 0) if the file doesn't say."""

    file: str
    size: tuple[int, int]
    shapes: list[tuple[str, Element]]


def find_splits(listing: Listing) -> list[Split]:
    """Find a split for each of CVAT's XML files, or for each subset in a project's file."""
    splits = []
    for file in listing.files([".xml"]):
        if comparable_name(file.stem) in listing.images_by_stem or root_tag(file) != "annotations":
            continue
        subsets = {html.unescape(name.decode(errors="replace")) for _, name in _SUBSET.findall(file.read_bytes())}
        for subset in sorted(subsets) or [""]:
            name = subset or file_split_name(file, listing)
            read_subset = partial(read, file, subset if len(subsets) > 1 else None)
            splits.append(Split(name, read_subset, [file], usual_image_roots(file, name)))
    return with_distinct_names(splits, listing)


def read(file: Path, subset: str | None) -> AnnotationTable:
    """Parse the boxes, polygons, masks and ellipses of one subset, or of the whole file. Other shapes are counted."""
    root = parse(file)
    if isinstance(root, str):
        raise UserError(root)
    table, labels = TableBuilder(), _labels(root)
    for frame in _frames(file, root, subset, table.faults):
        regions = []
        for name, shape in frame.shapes:
            if shape.tag not in _SHAPES:
                table.faults.warn(f"<{shape.tag}> annotations, which are no boxes and were left out", frame.file)
                continue
            try:
                regions.append(Region(labels[clean(name)], *_box_and_mask(shape, frame.size)))
            except (KeyError, ValueError):
                message = f"{file}: a <{shape.tag}> of {frame.file} lacks a label, a number or its image's size."
                table.faults.add(message, lost_boxes=1)
        table.add_image(frame.file, frame.size, regions)
    return table.build(file, {"name": list(labels)})


def _labels(root: Element) -> dict[str, int]:
    """The labels that `meta` declares for shapes with an area, and then any others that such shapes have."""
    declared = root.iterfind("meta//labels/label")
    names = [each.findtext("name", "") for each in declared if each.findtext("type") not in _LABEL_TYPES_WITHOUT_AREA]
    for owner in root:
        names += [shape.get("label") or owner.get("label", "") for shape in owner if shape.tag in _SHAPES]
    distinct = dict.fromkeys(filter(None, map(clean, dict.fromkeys(names))))
    return {name: label for label, name in enumerate(distinct)}


def _frames(file: Path, root: Element, subset: str | None, faults: Faults) -> list[_Frame]:
    if subset is not None and any(each.get("subset") is None for each in root if each.tag in ("image", "track")):
        faults.add(f"{file}: some images or tracks have a `subset`, and others have none.")
    own = [each for each in root if subset in (None, each.get("subset"))]
    frames, by_number = [], {}
    for image in (each for each in own if each.tag == "image"):
        size = recorded_size(image.get("width"), image.get("height")) or (0, 0)
        frames.append(_Frame(image.get("name", ""), size, [(shape.get("label", ""), shape) for shape in image]))
        by_number[image.get("id", "")] = frames[-1]
    tracks = [each for each in own if each.tag == "track"]
    if tracks and len(root.findall("meta/project/tasks/task")) > 1:
        raise UserError(f"{file} has the tracks of several tasks. Export the project as 'CVAT for images'.")
    if not frames:
        by_number = _video_frames(file, root)
        frames = list(by_number.values())
    positions = {frame_number: position for position, frame_number in enumerate(by_number)}
    for track in tracks:
        shown = defaultdict(list)
        for shape in (each for each in track if each.tag != "attribute"):
            frame_number, is_outside = shape.get("frame", ""), is_set(shape.get("outside"))
            if frame_number in by_number:
                shown[positions[frame_number]].append(not is_outside)
                if not is_outside:
                    by_number[frame_number].shapes.append((track.get("label", ""), shape))
            elif not is_outside:
                faults.add(f"{file}: track {track.get('id')} has a shape on no frame: {frame_number!r}.", lost_boxes=1)
        if any(after - before > 1 and any(shown[before]) for before, after in pairwise(sorted(shown))):
            faults.warn("Tracks that skip frames, where nothing was interpolated", f"track {track.get('id')}")
    return frames


def _video_frames(file: Path, root: Element) -> dict[str, _Frame]:
    """The frames of a file that lists no images, by their numbers. CVAT saves them as images/frame_000000.PNG."""
    try:
        count, start = (int(root.findtext(f"meta//{tag}") or 0) for tag in ("size", "start_frame"))
        step = int((root.findtext("meta//frame_filter") or "").removeprefix("step=") or 1)
        numbers = range(start, start + count * step, step)
    except ValueError as error:
        raise UserError(f"{file}: `size`, `start_frame` and `frame_filter` must give whole numbers.") from error
    size = recorded_size(root.findtext("meta//original_size/width"), root.findtext("meta//original_size/height"))
    saved = Listing(file.parent).images_by_stem
    frames = {}
    for frame_number in numbers:
        stem = f"frame_{frame_number:06}"
        frames[str(frame_number)] = _Frame(saved[stem][0].name if stem in saved else f"{stem}.PNG", size or (0, 0), [])
    return frames


def _box_and_mask(shape: Element, size: tuple[int, int]) -> tuple[Box, str | None]:
    def numbers(*names: str) -> list[float]:
        return [number(shape.get(name)) for name in names]

    degrees = number(shape.get("rotation") or "0")
    if shape.tag == "box":
        x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
        return rotated_box((x1, y1, x2 - x1, y2 - y1), degrees), None
    if shape.tag == "polygon":
        pairs = [pair.split(",") for pair in shape.attrib["points"].strip("; ").split(";")]
        points = [number(value) for x, y in pairs for value in (x, y)]
        return polygon_box(points), json.dumps([points])
    if shape.tag == "ellipse":
        x, y, x_radius, y_radius = numbers("cx", "cy", "rx", "ry")
        box = rotated_box((x - x_radius, y - y_radius, 2 * x_radius, 2 * y_radius), degrees, ellipse=True)
        angles = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
        offsets = (x_radius * np.cos(angles) + 1j * y_radius * np.sin(angles)) * np.exp(1j * np.radians(degrees))
        return box, json.dumps([np.stack([x + offsets.real, y + offsets.imag], 1).ravel().round(2).tolist()])
    return _brush_mask(shape, size)


def _brush_mask(shape: Element, size: tuple[int, int]) -> tuple[Box, str]:
    """CVAT's runs go along the rows of the mask's own box. COCO's go down the columns of the image."""
    left, top, width, height = (int(number(shape.get(name))) for name in ("left", "top", "width", "height"))
    runs = [int(run) for run in shape.attrib["rle"].split(",")]
    if sum(runs) != width * height or not all(size):
        raise ValueError("the runs don't fill the box")
    rows, columns = np.divmod(np.flatnonzero((np.arange(len(runs)) % 2).repeat(runs)), max(width, 1))
    xs, ys = columns + left, rows + top
    inside = (xs >= 0) & (xs < size[0]) & (ys >= 0) & (ys < size[1])
    pixels = np.zeros(size[::-1], np.uint8, order="F")
    pixels[ys[inside], xs[inside]] = 1
    mask = rle.encode(pixels)
    return tuple(rle.toBbox(mask).tolist()), json.dumps(mask, default=bytes.decode)
