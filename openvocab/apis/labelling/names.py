"""`openvocab label` with class names: from a folder of images to a dataset."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from openvocab.apis.labelling.dataset_folder import DatasetFolder, ImageFile, is_dataset_folder
from openvocab.apis.labelling.detections import Detection, Entry, JournalledTeacher, image_version
from openvocab.apis.labelling.ranks import Rank
from openvocab.apis.labelling.sheets import CONTACT_SHEET_IMAGES, Crop, Sample, ScoreSheet, contact_sheet
from openvocab.apis.labelling.teachers import teacher_name
from openvocab.data.writers import coco, yolo
from openvocab.data.writers.dataset import LabelledDataset, LabelledImage, LabelledObject
from openvocab.data.writers.image_files import copy_image
from openvocab.data.writers.polygons import mask_polygons
from openvocab.errors import UserError, some_of
from openvocab.inference.thresholds import ScoreThr, Thresholds
from openvocab.media.images import is_image_name, write_image
from openvocab.media.sources import find_sources
from openvocab.plugins import default_teacher
from openvocab.text.vocabulary import Prompts

logger = logging.getLogger(__name__)

_WRITERS = {"coco": coco.dataset_files, "yolo": yolo.dataset_files}
_CONTACT_SHEET, _SCORE_SHEET = "boxes.sheet.jpg", "scores.sheet.jpg"


class _Source(NamedTuple):
    """One of the user's images, and what the teacher found in it."""

    path: Path
    entry: Entry


def label_by_names(
    images: Path,
    out: Path,
    prompts: Prompts | None = None,
    prompts_file: Path | None = None,
    dataset_format: str = "coco",
    teacher: str | None = None,
    score_thr: ScoreThr | None = None,
) -> dict[str, int]:
    """Label the images, and write a dataset with copies of them and two sheets. Gives its counts on rank 0.

    images: their folder, which is searched at any depth.
    out: the dataset's folder, which all ranks must see. In an earlier result, the teacher's detections are used again.
    prompts, prompts_file: the classes, as for `Detector`.
    dataset_format: "coco" or "yolo".
    teacher: any MODEL; by default the one that `openvocab models` marks as the teacher.
    score_thr: for all classes or for each, as for `Detector`; the teacher's by default.
    """
    write, thresholds, teacher = _WRITERS[dataset_format], Thresholds.of(score_thr), teacher or default_teacher()
    paths, folder, rank = _find_images(images, out), DatasetFolder(out), Rank()
    journalled = JournalledTeacher(teacher, prompts, prompts_file, thresholds, folder.journals, rank)
    journalled.detect(paths)
    if not rank.finish():
        return {}

    entries = journalled.entries()
    sources = [_Source(path, entries[version]) for path in paths if (version := image_version(path)) in entries]
    if not sources:
        raise UserError(f"No image in {images} could be read, so nothing was written.")
    names = journalled.setup.names
    by_name = dict(zip(names, journalled.thresholds, strict=True))
    scores = ScoreSheet([f"{name}, with the threshold {value:g}" for name, value in by_name.items()])
    labelled = [_label_image(source, images, journalled, scores) for source in sources]
    if not any(image.objects for image in labelled):
        raise UserError(f"No box is above its threshold, so nothing was written. {_advice(sources)}")

    prompts_by_name = dict(zip(names, journalled.setup.prompts, strict=True))
    method = {"teacher": teacher_name(teacher), "prompts": prompts_by_name, "score_thr": by_name}
    files = write(LabelledDataset(names, labelled, method))
    sheets = {_CONTACT_SHEET: contact_sheet(_samples(sources, labelled, names)), _SCORE_SHEET: scores.draw()}
    copies = {name: ImageFile(None, partial(write_image, image=sheet)) for name, sheet in sheets.items()}
    for name, (path, entry) in zip(files.images, sources, strict=True):
        copies[name] = ImageFile(entry.version, partial(copy_image, path, convert=bool(entry.converted_suffix)))
    folder.replace(files.labels, copies)
    logger.info("Check the labels in %s, and choose thresholds by %s.", out / _CONTACT_SHEET, out / _SCORE_SHEET)

    boxes = Counter(each.label for image in labelled for each in image.objects)
    counts = {
        "images": len(labelled),
        "images without a box": sum(not image.objects for image in labelled),
        "images converted to upright JPEG or PNG": sum(bool(source.entry.converted_suffix) for source in sources),
        "images skipped": len(paths) - len(sources),
        "boxes": boxes.total(),
    }
    return counts | {f"boxes of {name}, above {by_name[name]:g}": boxes[label] for label, name in enumerate(names)}


def _find_images(images: Path, out: Path) -> list[Path]:
    if not images.is_dir():
        raise UserError(f"{images} is not a folder. Give the folder of the images.")
    if images.resolve().is_relative_to(out.resolve()):
        raise UserError(f"The images are in {out}, which is written to. Choose another --out.")
    files = [Path(source.name) for source in find_sources([str(images)], out)]
    subfolders = {images / folder for file in files for folder in file.relative_to(images).parents[:-1]}
    if datasets := set(filter(is_dataset_folder, subfolders)):  # their copies would count twice
        logger.warning("Left out as results of `label`: %s.", some_of(sorted(datasets)))
        files = [file for file in files if datasets.isdisjoint(file.parents)]
    paths = list(filter(is_image_name, files))
    if len(paths) < len(files):
        logger.warning(
            "Left out of %s: %d videos. To label one, save frames as images.", images, len(files) - len(paths)
        )
    if not paths:
        raise UserError(f"There is no image to label in {images}. Give the folder of the images.")
    return paths


def _label_image(source: _Source, root: Path, teacher: JournalledTeacher, scores: ScoreSheet) -> LabelledImage:
    """Choose an image's labels, and offer all its detections to the score sheet."""
    path, entry = source
    detections = entry.detections()
    kept = teacher.choose(detections)
    kept_ids = set(map(id, kept))
    for each in detections:
        scores.add(each.label, Crop(each.score, path, each.box, id(each) in kept_ids))
    file = path.relative_to(root).with_suffix(entry.converted_suffix or path.suffix.lower())
    return LabelledImage(file.as_posix(), entry.width, entry.height, [_as_object(each, entry) for each in kept])


def _as_object(detection: Detection, entry: Entry) -> LabelledObject:
    polygons = []
    if detection.mask is not None:
        mask = rle.decode({"size": [entry.height, entry.width], "counts": detection.mask})
        polygons = mask_polygons(mask, detection.box)
    return LabelledObject(detection.label, detection.score, detection.box, polygons)


def _advice(sources: Sequence[_Source]) -> str:
    best = max((each.score for source in sources for each in source.entry.detections()), default=None)
    if best is None:
        return "Try other prompts, or another --teacher."
    return f"The best score is {best:.3f}: lower --score-thr, or try other prompts or another --teacher."


def _samples(sources: Sequence[_Source], labelled: Sequence[LabelledImage], names: list[str]) -> list[Sample]:
    """Choose images with boxes from all over the folder, since neighbours are often alike."""
    rows = [row for row, image in enumerate(labelled) if image.objects]
    samples = []
    for part in np.array_split(rows, min(len(rows), CONTACT_SHEET_IMAGES)):
        labels, scores, boxes, _ = zip(*labelled[part[0]].objects, strict=True)
        samples.append(Sample(sources[part[0]].path, boxes, scores, labels, names))
    return samples
