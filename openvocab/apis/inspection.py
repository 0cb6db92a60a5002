"""`openvocab inspect`: a dataset's counts and problems, and drawings of its training samples."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from openvocab.data.dataset import RegionTextDataset
from openvocab.data.discovery import find_all_splits
from openvocab.data.unused import find_unused
from openvocab.errors import UserError, some_of
from openvocab.files import write_json
from openvocab.loading.order import SampleKey
from openvocab.loading.regions import usable_regions
from openvocab.loading.samples import Augmentation, TrainingSamples
from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import draw
from openvocab.media.images import UnreadableImage, write_image
from openvocab.outputs import INSPECTION, check_outputs, free_path, portable_name
from openvocab.threads import core_count, map_ahead

_LISTED_IMAGES = 100
_SAMPLES = 8


class Inspection(NamedTuple):
    """What `inspect` found: the result of `count` for each split, and a sentence for each problem.

    notes: a sentence for each thing that goes unused by design, such as COCO's captions.
    """

    splits: dict[str, dict[str, Any]]
    problems: list[str]
    notes: list[str]


def inspect(
    data: Path, images: Path | None = None, out: Path | None = None, save_dir: Path | None = None
) -> Inspection:
    """Count and check every split of a dataset.

    data: an annotation file, a `data.yaml` or a dataset's folder.
    images: the images' folder, if it is not in a usual place.
    out: where to write the result as JSON.
    save_dir: where to draw some training samples.
    """
    all_splits = find_all_splits(data)
    check_outputs((out, INSPECTION), folder=save_dir, inputs=(file for split in all_splits for file in split.inputs))
    problems = [problem for split in all_splits for problem in split.problems]
    splits, notes, image_files = {}, [], []
    for split in (split for split in all_splits if not split.missing):
        dataset = RegionTextDataset.of(split, images and images.absolute())
        splits[split.name] = count(dataset)
        files = _image_files(dataset)
        problems += find_problems(dataset) + _confused_images(dataset, files)
        image_files += files
        if crowds := dataset.table.regions["crowd"].to_numpy().sum():
            notes.append(f"{split.name}: crowds and difficult objects are neither trained on nor scored: {crowds:,}.")
        if save_dir:
            try:
                draw_samples(dataset, save_dir, portable_name(split.name))
            except UserError as error:
                problems.append(str(error))
    unused, harmless = find_unused(data, all_splits, image_files, [path for path in (out, save_dir) if path])
    inspection = Inspection(splits, list(dict.fromkeys(problems + unused)), notes + harmless)
    if out:
        write_json(out, inspection._asdict())
    return inspection


def _image_files(dataset: RegionTextDataset) -> list[Path]:
    try:
        return [dataset.path(row) for row in range(len(dataset))]
    except UserError:  # `find_problems` says that the images' folder was not found
        return []


def _confused_images(dataset: RegionTextDataset, files: list[Path]) -> list[str]:
    """Names such as cam1/a.jpg and cam2/a.jpg both lead to a.jpg once their folders are gone."""
    names = Counter(file for file, _ in set(zip(files, dataset.table.images["file"].to_pylist(), strict=False)))
    confused = sorted(file for file, count in names.items() if count > 1)
    return [f"{dataset.table.source}: several images' names lead to one file: {some_of(confused)}."] if confused else []


def count(dataset: RegionTextDataset) -> dict[str, Any]:
    """Count the images, the boxes, and each class's boxes. Faulty records are in `boxes`, and in no class."""
    table, classes = dataset.table, Counter[str]()
    for name, boxes in zip(table.names, np.bincount(table.labels, minlength=len(table.names)).tolist(), strict=True):
        classes[name] += boxes
    boxes = table.regions.num_rows + table.faults.lost_boxes
    return {"images": len(table) + table.faults.lost_images, "boxes": boxes, "classes": dict(classes)}


def find_problems(dataset: RegionTextDataset) -> list[str]:
    """Describe the faulty records, the unusable boxes and the unreadable images, in a sentence each."""
    table, faults = dataset.table, dataset.table.faults
    problems = list(faults.messages)
    if faults.count > len(problems):
        problems.append(f"{table.source}: {faults.count - len(problems):,} more records are faulty.")
    problems += table.describe_warnings()
    unusable = ~usable_regions(table) & ~table.regions["crowd"].to_numpy()
    if unusable.any():
        files = table.images["file"].take(np.unique(table.regions["image"].to_numpy()[unusable])).to_pylist()
        problems.append(f"{table.source}: {unusable.sum():,} boxes are empty or outside their image: {some_of(files)}.")
    if not table.regions.num_rows:
        problems.append(f"{table.source} has no box.")
    elif table.regions["crowd"].to_numpy().all():
        problems.append(f"{table.source}: every box is marked as a crowd or as difficult, so none is used.")
    try:
        _ = dataset.image_root
    except UserError as error:
        return [*problems, str(error)]

    def check(row: int) -> str | None:
        try:
            dataset.read_image(row, long_side=1)
        except UnreadableImage as error:
            return str(error)
        return None

    checks = map_ahead(check, range(len(table)), core_count())
    unreadable = list(filter(None, tqdm(checks, "Checking images", len(table), delay=2, disable=None)))
    if len(unreadable) > _LISTED_IMAGES:
        unreadable[_LISTED_IMAGES:] = [f"{table.source}: {len(unreadable) - _LISTED_IMAGES:,} more images are faulty."]
    return problems + unreadable


def draw_samples(dataset: RegionTextDataset, folder: Path, stem: str) -> None:
    """Draw single images, and then mosaics, as training sees them. Their files' names start with `stem`."""
    samples = TrainingSamples([dataset], 640, Augmentation(mosaic_off_epochs=1))
    prompts = samples.vocabulary.prompts
    for position in range(_SAMPLES):
        sample = samples[SampleKey(seed=0, epoch=0, position=position, epochs_left=1 + 2 * position // _SAMPLES)]
        found = ImageDetections(sample.boxes, np.ones(len(sample.boxes)), sample.labels)
        drawn = draw(sample.pixels, found, [prompts[i] for i in sample.prompt_ids])
        write_image(free_path(folder / f"{stem}-{position}.jpg"), drawn)
