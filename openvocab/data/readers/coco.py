"""COCO's JSON and its relatives: Objects365, LVIS, GoldG, CC3M-Lite, and Roboflow's and CVAT's exports."""

import mmap
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from openvocab.data.class_prompts import prompts_of_name
from openvocab.data.geometry import rotated_box
from openvocab.data.listing import Listing
from openvocab.data.records import IdIndex, decode_chunks, id_column, plain_id
from openvocab.data.split import Split, file_split_name, role_of, usual_image_roots, with_distinct_names
from openvocab.data.table import AnnotationTable, Faults, Kind, region_table
from openvocab.files import read_json
from openvocab.text.vocabulary import clean, prompts_of_synonyms

Id = int | str

# The official folder, and Datumaro, keep these beside instances_*.json.
_OTHER_TASKS = ("captions", "image_info", "labels", "panoptic", "person_keypoints", "stuff")
_BYTES_NEAR_A_BOX = 1 << 16
_LONGEST_EMPTY_MASK = 12  # bytes of JSON, such as null or [[]]


class _Category(msgspec.Struct):
    id: Id
    name: str | int
    supercategory: object = None
    synonyms: list[str] | None = None
    frequency: str | None = None
    split: str | None = None


class _Image(msgspec.Struct, gc=False):
    id: Id
    width: int | None = None
    height: int | None = None
    file_name: str | None = None
    coco_url: str | None = None
    caption: str | None = None
    neg_category_ids: list[Id] | None = None
    not_exhaustive_category_ids: tuple[Id, ...] = ()


class _Attributes(msgspec.Struct, gc=False):
    """What CVAT adds to an annotation."""

    rotation: object = None
    occluded: object = None
    is_crowd: object = None
    iscrowd: object = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    bbox: tuple[float, float, float, float]
    category_id: Id | None = None
    score: object = None
    area: float | None = None
    iscrowd: bool | float | None = None
    attributes: _Attributes | list[object] | str | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    tokens_positive: list[tuple[int, int]] | None = None
    tokens: object = None  # in CC3M-Lite, the phrase itself


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[msgspec.Raw] = msgspec.field(default_factory=list)
    categories: list[_Category] = msgspec.field(default_factory=list)
    info: object = None


class _Candidate(NamedTuple):
    """A COCO file in a folder. It is `scored` if its boxes seem to be a model's detections."""

    split: Split
    scored: bool


def find_splits(listing: Listing) -> list[Split]:
    """Find the splits of a JSON file, or of the JSON files in a folder. Files of detections are not taken."""
    if listing.path.is_file():
        return [_split(file, listing) for file in listing.files([".json"])]
    candidates = _candidates(listing)
    roles = {role_of(split.name) for split, scored in candidates if not scored}
    # Where the other files are splits, one more with scores, such as pseudo-labels for training, is a split too.
    free_roles = {"train", "val", "test"} - roles if roles and None not in roles else set()
    splits = [split for split, scored in candidates if not scored or role_of(split.name) in free_roles]
    return with_distinct_names(splits, listing)


def find_scored_splits(listing: Listing) -> list[Split]:
    """Find the splits of a folder whose only annotations have scores."""
    return with_distinct_names([split for split, _ in _candidates(listing)], listing)


def file_table(path: Path) -> AnnotationTable:
    """Read a COCO file, whatever its name, through the cache of tables."""
    return _split(path, Listing(path)).table()


def is_other_task(file: Path) -> bool:
    """Tell whether a file holds the captions, keypoints or the like of images whose boxes are in a file beside it."""
    name = file.name.lower()
    for task in _OTHER_TASKS:
        if name.startswith(f"{task}_") and name.endswith(".json"):
            twin = "instances" + name.removeprefix(task)
            return task in ("captions", "image_info") or any(
                each.name.lower() == twin for each in file.parent.iterdir()
            )
    return False


def _candidates(listing: Listing) -> list[_Candidate]:
    candidates = []
    for path in listing.files([".json"]):
        if not path.is_file() or not path.stat().st_size or is_other_task(path):
            continue
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            first_box = content.find(b'"bbox"')
            is_empty = first_box < 0 and re.search(rb'"annotations"\s*:\s*\[\s*\]', content) is not None
            if (first_box >= 0 or is_empty) and content.find(b'"images"') >= 0:
                near = content[max(0, first_box - _BYTES_NEAR_A_BOX) : first_box + _BYTES_NEAR_A_BOX]
                scored = bool(re.search(rb'"score"\s*:\s*"?0?\.\d', near)) and content.find(b'"model_labelled"') < 0
                candidates.append(_Candidate(_split(path, listing), scored))
    return candidates


def _split(path: Path, listing: Listing) -> Split:
    name = file_split_name(path, listing)
    return Split(name, partial(read, path), [path], usual_image_roots(path, name))


def read(path: Path) -> AnnotationTable:
    """Parse an annotation file. Faulty records are left out, and noted in the table's `faults`."""
    file: _File = read_json(path, _File)
    faults = Faults()
    for what, records in (("image", file.images), ("category", file.categories)):
        for repeated, uses in Counter(plain_id(record.id) for record in records).items():
            if uses > 1:
                faults.add(f"{path}: the {what} id {repeated} is used {uses} times.")
    # Sorted by id, so that the order of a file's categories changes nothing.
    class_ids = id_column([category.id for category in file.categories])
    categories = [file.categories[at] for at in sorted(range(len(class_ids)), key=class_ids.__getitem__)]
    labels = IdIndex([category.id for category in categories])
    kind = _kind(file)
    phrases: dict[str, int] = {}
    regions = _read_regions(path, file, phrases if kind == "grounding" else None, labels, faults)

    images: dict[str, Any] = {
        "id": id_column([image.id for image in file.images]),
        "file": [_file_name(image) for image in file.images],
        "width": [image.width or 0 for image in file.images],
        "height": [image.height or 0 for image in file.images],
    }
    if kind == "federated":
        images["absent"] = [_listed(image.neg_category_ids or (), labels) for image in file.images]
        images["partial"] = [_listed(image.not_exhaustive_category_ids, labels) for image in file.images]
    classes = {"name": list(phrases)} if kind == "grounding" else _class_columns(categories)
    no_regions: dict[str, Any] = {"image": [], "label": [], "box": []}
    table = AnnotationTable.build(path, kind, classes, images, no_regions, faults)
    del file
    table = table.with_regions(pa.concat_tables([table.regions, *regions]))
    return table if kind == "grounding" else _without_placeholder(table, categories)


def _kind(file: _File) -> Kind:
    if any(image.neg_category_ids is not None for image in file.images):
        return "federated"
    if _is_cc3m_lite(file):
        return "grounding"
    has_captions = any(image.caption is not None for image in file.images)
    has_spans = any(b'"tokens_positive"' in bytes(text) for text in file.annotations[:1])
    return "grounding" if has_captions and (has_spans or not file.annotations) else "detection"


def _is_cc3m_lite(file: _File) -> bool:
    """YOLO-World's model-labelled files give a box's phrase as the string `tokens`. Their categories mean nothing."""
    return any(re.search(rb'"tokens"\s*:\s*"', bytes(text)) for text in file.annotations[:1])


def _file_name(image: _Image) -> str:
    # LVIS v1 has no file names, and those of v0.5 are stale.
    if image.coco_url and (image.neg_category_ids is not None or not image.file_name):
        return "/".join(image.coco_url.split("/")[-2:])
    return image.file_name or ""


def _listed(ids: Sequence[Id], labels: IdIndex) -> list[int]:
    return [labels[each] for each in ids if labels[each] >= 0]


def _class_columns(categories: list[_Category]) -> dict[str, Any]:
    names = [clean(str(category.name)) for category in categories]
    novel = {"novel": True, "unseen": True, "base": False, "seen": False}
    return {
        "id": id_column([category.id for category in categories]),
        "name": names,
        "prompts": [
            prompts_of_synonyms(category.synonyms or []) or prompts_of_name(name)
            for category, name in zip(categories, names, strict=True)
        ],
        "frequency": [category.frequency for category in categories],
        "novel": [novel.get(category.split or "") for category in categories],
    }


def _without_placeholder(table: AnnotationTable, categories: list[_Category]) -> AnnotationTable:
    """Roboflow lists the project itself as a category 0, which no box uses."""
    if len(categories) < 2 or plain_id(categories[0].id) != 0 or (table.labels == 0).any():
        return table
    first = categories[0]
    is_parent = first.supercategory == "none" and any(each.supercategory == first.name for each in categories[1:])
    is_background = str(first.name).strip("_").lower() == "background"
    return table.take_classes(range(1, len(categories))) if is_parent or is_background else table


def _read_regions(
    path: Path, file: _File, phrases: dict[str, int] | None, labels: IdIndex, faults: Faults
) -> list[pa.Table]:
    """Chunks of the region table. If `phrases` is given, labels index it, and it is filled."""

    def report(position: int, reason: str) -> None:
        faults.add(f"{path}: annotations[{position}]: {reason}.", lost_boxes=1)

    rows = IdIndex([image.id for image in file.images])
    pseudo = _is_cc3m_lite(file) or (isinstance(file.info, dict) and bool(file.info.get("model_labelled")))
    marks_masks_as_crowds = _marks_masks_as_crowds(file)
    chunks: list[pa.Table] = []
    for positions, records in decode_chunks(file.annotations, _Annotation, report):
        owners = rows.positions([record.image_id for record in records])
        if phrases is None:
            classes = labels.positions([record.category_id for record in records])
        else:
            found = [
                _phrase(each, file.images[at]) if at >= 0 else "" for each, at in zip(records, owners, strict=True)
            ]
            classes = np.array([phrases.setdefault(text, len(phrases)) if text else -1 for text in found], np.int32)
        for record in records:
            if record.attributes or record.iscrowd:
                _undo_export_habits(record, marks_masks_as_crowds)
        if not chunks and not pseudo and any(isinstance(each.score, float) and each.score < 1 for each in records):
            faults.warn("Files whose boxes have scores, so that they may be detections and not labels", path)
        boxes = np.array([record.bbox for record in records], np.float64).reshape(-1, 4)
        areas = np.array([record.area for record in records], np.float64)
        sound = (owners >= 0) & (classes >= 0) & np.isfinite(boxes).all(1)
        for at in np.flatnonzero(~sound):
            if phrases is not None and owners[at] >= 0 and _has_empty_phrase(records[at]):
                faults.warn("Boxes with an empty phrase, which are skipped", f"annotations[{positions[at]}]")
                faults.lost_boxes += 1
            else:
                report(positions[at], _why_faulty(records[at], owners[at], classes[at], phrases is not None))
        columns = {
            "image": owners,
            "label": classes,
            "box": boxes,
            "area": np.where(np.isnan(areas), boxes[:, 2] * boxes[:, 3], areas),
            "crowd": [bool(record.iscrowd) for record in records],
            "pseudo": np.full(len(records), pseudo),
            "mask": [
                bytes(record.segmentation) if len(record.segmentation) > _LONGEST_EMPTY_MASK else None
                for record in records
            ],
        }
        chunks.append(region_table(columns).filter(sound))
    return chunks


def _marks_masks_as_crowds(file: _File) -> bool:
    """Datumaro, known by its blank `info`, and supervision set `iscrowd` on every mask that they write as RLE."""
    blank_info = dict.fromkeys(["contributor", "date_created", "description", "url", "version", "year"], "")
    return file.info == blank_info or {str(each.supercategory) for each in file.categories} == {"common-objects"}


def _undo_export_habits(record: _Annotation, marks_masks_as_crowds: bool) -> None:
    """Make an object of a brush mask that is marked as a crowd, and turn a box by CVAT's `rotation`."""
    attributes = record.attributes if isinstance(record.attributes, _Attributes) else _Attributes()
    is_exported_mask = marks_masks_as_crowds or attributes.occluded is not None
    if record.iscrowd and is_exported_mask and bytes(record.segmentation).startswith(b"{"):
        record.iscrowd = any(str(flag).lower() in ("true", "1") for flag in (attributes.is_crowd, attributes.iscrowd))
    # The box of a mask is upright already.
    if attributes.rotation and len(record.segmentation) <= _LONGEST_EMPTY_MASK:
        with suppress(ValueError):  # a user's own attribute of that name
            record.bbox, record.area = rotated_box(record.bbox, float(str(attributes.rotation))), None


def _phrase(record: _Annotation, image: _Image) -> str:
    """A box's `tokens`, or else the text of its spans, which is "" if they don't lie in its caption."""
    if isinstance(record.tokens, str):
        return clean(record.tokens).lower()
    caption, spans = image.caption or "", sorted(record.tokens_positive or [])
    if not all(0 <= start < end <= len(caption) for start, end in spans):
        return ""
    return clean(" ".join(caption[start:end] for start, end in spans)).lower()


def _has_empty_phrase(record: _Annotation) -> bool:
    """MDETR's generator leaves some boxes without spans."""
    return not record.tokens.strip() if isinstance(record.tokens, str) else record.tokens_positive == []


def _why_faulty(record: _Annotation, row: int, label: int, grounding: bool) -> str:
    if row < 0:
        return f"the image id {record.image_id} is not in `images`"
    if label >= 0:
        return f"the box {list(record.bbox)} is not finite"
    if grounding and record.tokens_positive is None:
        return "the box has no phrase, in `tokens_positive` or in `tokens`"
    if grounding:
        return f"the spans {record.tokens_positive} are blank or outside the caption of image {record.image_id}"
    return f"the category id {record.category_id} is not in `categories`"
