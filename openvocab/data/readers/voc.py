"""Pascal VOC: an XML file for each image."""

import math
import re
from collections import defaultdict
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from openvocab.data.geometry import Box, rotated_box
from openvocab.data.listing import Listing
from openvocab.data.readers.builder import Region, TableBuilder
from openvocab.data.readers.xml_files import is_set, number, parse, recorded_size, root_tag
from openvocab.data.split import Split, group_by_role
from openvocab.data.table import AnnotationTable, Faults
from openvocab.files import read_lines
from openvocab.media.images import comparable_name, locate
from openvocab.text.vocabulary import clean

_CONTAINERS = {"annotations", "jpegimages", "images", "labels"}
_CLASS_FLAG = re.compile(r"\s(-1|0|1)\s*$")
_ROTATED_TAGS = ("cx", "cy", "w", "h", "angle")


class _Member(NamedTuple):
    """An image of a split: by its XML file, or by the image itself if it has no objects and so no XML file."""

    xml_file: Path | None
    image_file: Path | None = None


def find_splits(listing: Listing) -> list[Split]:
    """Find a folder's splits: by the lists in ImageSets/Main, or else by the folders that the XML files are in."""
    files = [
        file
        for file in listing.files([".xml"])
        if comparable_name(file.stem) in listing.images_by_stem or root_tag(file) in ("annotation", None)
    ]
    if not files or not listing.path.is_dir():
        return []
    folder, lists = _Folder(listing, files), _image_lists(listing)
    groups = {name: folder.listed(list_file) for name, list_file in lists.items()}
    if not lists:
        groups = {name: (list(map(_Member, own)), []) for name, own in group_by_role(files, listing).items()}
    splits = []
    for name, (members, faults) in groups.items():
        used = [member.xml_file for member in members if member.xml_file]
        empty_images = [member.image_file for member in members if member.image_file]
        # The classes are those of all splits, and a folder changes when an image in it is added or renamed.
        inputs = [listing.path, *lists.values(), *filter(Path.exists, files + empty_images), *folder.image_folders]
        splits.append(Split(name, partial(folder.read, members, faults), inputs, [listing.path], used=used))
    return splits


def _image_lists(listing: Listing) -> dict[str, Path]:
    """Each split's list. In a folder of several datasets, such as VOCdevkit, a name is like VOC2007/train."""
    by_dataset: dict[tuple[str, ...], dict[str, Path]] = defaultdict(dict)
    for file in listing.files([".txt"]):
        parts = listing.parts(file)
        if [part.lower() for part in parts[-3:-1]] == ["imagesets", "main"] and not _is_class_list(file):
            by_dataset[parts[:-3]][file.stem] = file
    lists = {}
    for dataset, own in by_dataset.items():
        has_both_halves = {"train", "val"} <= set(map(str.lower, own))
        for name, file in own.items():
            if not (has_both_halves and name.lower() == "trainval"):
                lists["/".join([*dataset, name]) if len(by_dataset) > 1 else name] = file
    return lists


def _is_class_list(file: Path) -> bool:
    """A list such as cat_train.txt says of each image whether it shows that class."""
    return "_" in file.stem and all(_CLASS_FLAG.search(line) for _, line in read_lines(file))


class _Folder:
    """A dataset's XML files and images. They are paired by their paths, since a name may recur in other folders."""

    def __init__(self, listing: Listing, files: list[Path]) -> None:
        self.listing, self.files = listing, files
        self.image_folders = sorted({file.parent for file in listing.images})

    def _key(self, path: Path) -> tuple[str, ...]:
        """The same for Annotations/cam1/a.xml and JPEGImages/cam1/a.jpg."""
        folders = map(comparable_name, self.listing.parts(path)[:-1])
        return (*(name for name in folders if name not in _CONTAINERS), comparable_name(path.stem))

    def _by_key(self, files: list[Path]) -> dict[tuple[str, ...], list[Path]]:
        groups = defaultdict(list)
        for file in files:
            groups[self._key(file)].append(file)
        return dict(groups)

    @cached_property
    def _xml_by_key(self) -> dict[tuple[str, ...], list[Path]]:
        return self._by_key(self.files)

    @cached_property
    def _images_by_key(self) -> dict[tuple[str, ...], list[Path]]:
        return self._by_key(self.listing.images)

    @cached_property
    def _xml_by_stem(self) -> dict[str, list[Path]]:
        groups: dict[str, list[Path]] = defaultdict(list)
        for key, files in self._xml_by_key.items():
            groups[key[-1]] += files
        return dict(groups)

    @cached_property
    def _roots(self) -> dict[Path, Element | str]:
        return {file: parse(file) for file in self.files}

    def listed(self, list_file: Path) -> tuple[list[_Member], list[str]]:
        """Find what a list in ImageSets/Main names. Gives the members, and a fault for each line that names none."""
        members, faults = [], []
        for line_number, line in read_lines(list_file):
            if member := self._member(list_file.parents[2], line.strip().replace("\\", "/")):
                members.append(member)
            else:
                faults.append(f"{list_file}, line {line_number}: there is no one XML file or image {line.strip()!r}.")
        return members, faults

    def _member(self, dataset: Path, line: str) -> _Member | None:
        keys = [self._key(dataset / name.lstrip("/")) for name in (f"{line}.xml", line)]  # a line may have a suffix
        for key in keys:
            if key in self._xml_by_key:
                return _Member(self._xml_by_key[key][0])
        for key in keys:
            images = self._images_by_key.get(key, [])
            files = [file for file in self._xml_by_stem.get(key[-1], []) if file.is_relative_to(dataset)]
            if images:  # so an XML file that has an image of its own is another one's
                files = [file for file in files if self._key(file) not in self._images_by_key]
            if len(files) == 1:
                return _Member(files[0])
            images = images or self.listing.images_by_stem.get(key[-1], [])
            if not files and len(images) == 1:
                return _Member(None, images[0])
        return None

    def _image_file(self, file: Path, root: Element) -> Path:
        """The image that is named like the XML file. `filename` comes second, because renaming leaves it stale."""
        key, recorded = self._key(file), root.findtext("filename", file.stem).strip()
        candidates = self._images_by_key.get(key) or [
            each for each in self.listing.images_by_stem.get(key[-1], []) if self._key(each) not in self._xml_by_key
        ]
        if len(candidates) > 1:
            return max(candidates, key=lambda each: (len({*each.parts} & {*file.parts}), recorded.endswith(each.name)))
        if candidates:
            return candidates[0]
        tops = [top for top in file.parents if top.is_relative_to(self.listing.path)]
        folders = [file.parent, *(top / name for top in tops for name in ("JPEGImages", "images"))]
        found = next(filter(None, (locate(folder, recorded) for folder in folders)), None)
        is_anothers = found and comparable_name(found.stem) == key[-1]
        return found if found and not is_anothers else file.with_name(Path(recorded or file.stem).name)

    def read(self, members: list[_Member], list_faults: list[str]) -> AnnotationTable:
        """Parse a split.

        members, list_faults: as `listed` gives them.
        """
        parsed = [root for root in self._roots.values() if not isinstance(root, str)]
        names = sorted({clean(name.text or "") for root in parsed for name in root.iterfind("object/name")} - {""})
        labels = {name: label for label, name in enumerate(names)}
        table, seen = TableBuilder(), set()
        for fault in list_faults:
            table.faults.add(fault, lost_images=1)
        for file, image_file in members:
            root = self._roots[file] if file else Element("annotation")
            if isinstance(root, str) or root.tag != "annotation":
                table.faults.add(root if isinstance(root, str) else f"{file} is not VOC's XML.", lost_images=1)
                continue
            if file:
                image_file = self._image_file(file, root)
            assert image_file is not None
            if image_file in seen:
                table.faults.warn("Repeated entries for an image, which were left out", file or image_file)
                continue
            seen.add(image_file)
            size = recorded_size(root.findtext("size/width"), root.findtext("size/height"))
            if size := size or table.measure(image_file, len(root.findall("object"))):
                table.add_image(image_file.absolute(), size, _regions(file, root, labels, table.faults))
        return table.build(self.listing.path, {"name": names})


def _regions(file: Path | None, root: Element, labels: dict[str, int], faults: Faults) -> list[Region]:
    regions = []
    objects = root.findall("object")
    for position, element in enumerate(objects, 1):
        try:
            label = labels[clean(element.findtext("name", ""))]
            regions.append(Region(label, _box(element), difficult=is_set(element.findtext("difficult"))))
        except (KeyError, ValueError):
            faults.add(f"{file}: object {position} lacks a name, or a number in its bndbox.", lost_boxes=1)
    for _ in range(len(list(root.iter("bndbox"))) - len(objects)):
        faults.warn("Boxes that are no object's own, such as those of parts, which were left out", file)
    return regions


def _box(element: Element) -> Box:
    box = element.find("bndbox")
    if box is None:  # roLabelImg's rotated box
        x, y, width, height, angle = (number(element.findtext(f"robndbox/{tag}")) for tag in _ROTATED_TAGS)
        return rotated_box((x - width / 2, y - height / 2, width, height), math.degrees(angle))
    x1, y1, x2, y2 = map(number, map(box.findtext, ("xmin", "ymin", "xmax", "ymax")))
    attributes = element.find("attributes")  # CVAT's
    rotation = None if attributes is None else attributes.findtext("attribute[name='rotation']/value")
    return rotated_box((x1, y1, x2 - x1, y2 - y1), number(rotation) if rotation else 0)
