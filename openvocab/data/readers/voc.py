"""Pascal VOC: an XML file for each image."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from openvocab.data.split import Split, role_of
from openvocab.data.table import AnnotationTable, Faults
from openvocab.errors import UserError
from openvocab.files import read_text
from openvocab.media.images import UnreadableImage, comparable_name, image_size, is_image_name, locate
from openvocab.text.vocabulary import clean


def find_splits(path: Path) -> list[Split]:
    """Find a folder's splits: by the lists in ImageSets/Main, or else by the folders that the XML files are in."""
    files = [file for file in sorted(path.rglob("*.[xX][mM][lL]")) if not _is_hidden(file.relative_to(path))]
    if not files:
        return []
    lists = {file.stem: file for file in sorted(path.glob("ImageSets/Main/*.txt")) if "_" not in file.stem}
    if {"train", "val"} <= lists.keys():
        lists.pop("trainval", None)
    groups: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        groups[next(filter(role_of, file.relative_to(path).parts[:-1]), "all")].append(file)
    if lists:
        groups = {name: _listed(list_file, files) for name, list_file in lists.items()}
    parse = cache(partial(_parse_all, tuple(files)))  # the classes are those of all splits
    return [
        Split(name, partial(_read, path, members, parse), [path, *lists.values(), *files], [path])
        for name, members in groups.items()
    ]


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _listed(list_file: Path, files: list[Path]) -> list[Path]:
    by_stem = {comparable_name(file.stem): file for file in files}
    members = []
    for number, line in enumerate(read_text(list_file).splitlines(), 1):
        if name := comparable_name(line.strip().replace("\\", "/").rpartition("/")[2]):
            member = by_stem.get(name) or by_stem.get(Path(name).stem)
            if member is None:
                raise UserError(f"{list_file}, line {number}: there is no XML file for {line.strip()!r}.")
            members.append(member)
    return members


def _parse_all(files: tuple[Path, ...]) -> dict[Path, ElementTree.Element | str]:
    """Each file's root, or why it has none."""
    roots: dict[Path, ElementTree.Element | str] = {}
    for file in files:
        try:
            roots[file] = ElementTree.parse(file).getroot()
        except (ElementTree.ParseError, ValueError) as error:
            roots[file] = f"{file} is not valid XML: {error}."
    return roots


def _read(
    folder: Path, members: list[Path], parse: Callable[[], dict[Path, ElementTree.Element | str]]
) -> AnnotationTable:
    roots = parse()
    parsed = [root for root in roots.values() if not isinstance(root, str)]
    names = sorted({clean(name.text or "") for root in parsed for name in root.iterfind("object/name")} - {""})
    labels = {name: label for label, name in enumerate(names)}
    files_by_stem = defaultdict(list)
    for image_file in filter(is_image_name, sorted(folder.rglob("*"))):
        files_by_stem[comparable_name(image_file.stem)].append(image_file)

    faults = Faults()
    images: dict[str, Any] = defaultdict(list)
    regions: dict[str, Any] = defaultdict(list)
    for file in members:
        root = roots[file]
        if isinstance(root, str):
            faults.add(root, lost_images=1)
            continue
        image_file = _image_file(file, root, files_by_stem[comparable_name(file.stem)], folder)
        try:
            width, height = _size(root, image_file)
        except UnreadableImage as error:
            faults.add(f"{file}: {error}", lost_boxes=len(root.findall("object")), lost_images=1)
            continue
        for number, region in enumerate(root.iterfind("object"), 1):
            try:
                label = labels[clean(region.findtext("name", ""))]
                x1, y1, x2, y2 = (
                    float(region.findtext(f"bndbox/{side}", "")) for side in ("xmin", "ymin", "xmax", "ymax")
                )
            except (KeyError, ValueError):
                faults.add(f"{file}: object {number} lacks a name, or a number in its bndbox.", lost_boxes=1)
                continue
            regions["image"].append(len(images["file"]))
            regions["label"].append(label)
            regions["box"].append((x1, y1, x2 - x1, y2 - y1))
        images["file"].append(str(image_file.resolve()))
        images["width"].append(width)
        images["height"].append(height)
    return AnnotationTable.build(folder, "detection", {"name": names}, images, regions, faults)


def _image_file(file: Path, root: ElementTree.Element, same_stem: list[Path], folder: Path) -> Path:
    """The nearest image named like the XML file. `filename` comes second, because renaming leaves it stale."""
    if same_stem:
        return max(same_stem, key=lambda image_file: len(set(image_file.parents) & set(file.parents)))
    recorded = root.findtext("filename", file.stem).strip()
    found = (locate(top, recorded) for top in (file.parent, folder / "JPEGImages", folder / "images"))
    return next(filter(None, found), folder / recorded)


def _size(root: ElementTree.Element, image_file: Path) -> tuple[int, int]:
    try:
        width, height = (int(float(root.findtext(f"size/{side}", ""))) for side in ("width", "height"))
    except ValueError:
        return image_size(image_file)
    return (width, height) if width and height else image_size(image_file)
