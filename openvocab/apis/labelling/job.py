"""`openvocab label`: streaming, shared among ranks, and resumable."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from mmengine.dist import get_dist_info
from tqdm import tqdm

from openvocab.apis.labelling.captions import Captioned, input_files, read_captioned
from openvocab.apis.labelling.journal import Entry, Journal
from openvocab.apis.labelling.labeller import CLIP, Example, Labeller
from openvocab.apis.labelling.teachers import Teacher
from openvocab.engine.launch import find_launcher, join_job, leave_job, wait_for_ranks
from openvocab.errors import UserError
from openvocab.files import atomic_path, digest, file_stamp
from openvocab.inference.letterbox import Letterbox
from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import draw
from openvocab.media.images import UnreadableImage, decode_image, locate, read_image, write_image
from openvocab.outputs import GROUNDING, check_outputs, free_path
from openvocab.plugins import default_teacher
from openvocab.threads import map_ahead

logger = logging.getLogger(__name__)

_SHEET_COLUMNS, _SHEET_ROWS, _SHEET_TILE = 4, 3, 416


def label(
    captions: Path,
    images: Path,
    out: Path,
    teacher: str | None = None,
    region_thr: float | None = None,
    image_thr: float | None = None,
) -> dict[str, int]:
    """Label the images, and write a grounding file and a contact sheet. Gives each stage's counts on rank 0.

    captions: a file of captions, a shard, or a folder of shards.
    images: the images' folder. The kept images of shards are written there.
    out: the grounding file. All ranks must see its folder.
    teacher: any MODEL; by default the one that `openvocab models` marks as the teacher.
    region_thr, image_thr: see `Labeller`; the teacher's by default.
    """
    inputs = input_files(captions)
    check_outputs((out, GROUNDING), inputs=[*inputs, teacher])
    device = join_job(find_launcher(), backend="gloo")  # the ranks only wait for each other
    (rank, world_size), teacher = get_dist_info(), teacher or default_teacher()
    labeller = Labeller(Teacher(teacher, device), device, region_thr, image_thr)
    method = {"teacher": Path(teacher).name if Path(teacher).exists() else teacher, "clip": "/".join(CLIP)}
    settings = method | {"region_thr": labeller.region_thr, "image_thr": labeller.image_thr}
    stamps = [file_stamp(file)[:3] for file in (*inputs, Path(teacher)) if file.is_file()]
    journal = Journal(out.with_name(f"{out.name}.unfinished") / digest(settings, stamps, str(images.resolve())))

    own = (pair for pair in enumerate(read_captioned(captions, images)) if pair[0] % world_size == rank)
    loaded = map_ahead(partial(_load, labeller), _not_done(own, journal), threads=2)
    progress = iter(tqdm(loaded, "Labelling", unit=" images", delay=2, disable=rank > 0 or None))
    while batch := list(islice(progress, 16 if device.type == "cuda" else 4)):
        examples = [example for _, _, example in batch if example]
        records = iter(labeller(examples) if examples else ())
        for entry, captioned, example in batch:
            entry.records = next(records) if example else []
            if entry.records and captioned.packed:
                with atomic_path(images / entry.file) as path:
                    path.write_bytes(captioned.read() or b"")
        journal.append(entry for entry, _, _ in batch)
    wait_for_ranks()
    leave_job()
    if rank > 0:
        return {}

    counts = dict(sorted(journal.counts().items(), key=lambda stage: (stage[0].split()[0], -stage[1])))
    if not counts.get("boxes kept"):
        shutil.rmtree(journal.folder.parent)  # or the next run would take the missing images for done
        raise UserError(f"Nothing was labelled, so {out} was not written. {_why_nothing(counts, images)}")
    description = "Model-labelled: no person has checked these boxes."
    journal.write_grounding(out, {"description": description, "model_labelled": True, **settings, "counts": counts})
    if out.is_file():  # and not a stream
        sheet = free_path(out.with_name(f"{out.stem}.sheet.jpg"))
        _write_contact_sheet(journal, images, sheet)
        logger.info("The contact sheet is %s.", sheet)
    shutil.rmtree(journal.folder.parent)
    return counts


def _why_nothing(counts: dict[str, int], images: Path) -> str:
    """Give the counts of a run that kept no box, and what to try."""
    if "boxes from the teacher" in counts:
        advice = "Lower --region-thr and --image-thr, or try another --teacher."
    elif "images missing" in counts or "images corrupt" in counts:
        advice = f"No image could be read. Check that the captions name files in {images}, or that shards hold images."
    else:
        advice = "Check that CAPTIONS has captions in English."
    stages = ", ".join(f"{stage}: {count:,}" for stage, count in counts.items())
    return f"{advice} ({stages or 'images: 0'})"


def _not_done(items: Iterator[tuple[int, Captioned]], journal: Journal) -> Iterator[tuple[int, Captioned]]:
    done, reached = (entry.index for entry in journal), -1.0
    for index, captioned in items:
        while reached < index:
            reached = next(done, np.inf)
        if reached != index:
            yield index, captioned


def _load(labeller: Labeller, item: tuple[int, Captioned]) -> tuple[Entry, Captioned, Example | None]:
    (index, captioned), counts = item, Counter({"images": 1})
    entry, captions = Entry(index, counts, captioned.file), labeller.parse(captioned.captions, counts)
    if not captions:
        return entry, captioned, None
    try:
        if (content := captioned.read()) is None:
            counts["images missing"] += 1
            return entry, captioned, None
        image = decode_image(content, captioned.file)
    except (UnreadableImage, OSError):
        counts["images corrupt"] += 1
        return entry, captioned, None
    entry.file = captioned.stored_name(content)
    entry.height, entry.width = image.shape[:2]
    return entry, captioned, Example(image, captions, counts)


def _write_contact_sheet(journal: Journal, images: Path, path: Path) -> None:
    """The first kept caption of the first images."""
    sheet = np.full((_SHEET_ROWS, _SHEET_COLUMNS, _SHEET_TILE, _SHEET_TILE, 3), 255, np.uint8)
    for tile, entry in zip(
        sheet.reshape(-1, *sheet.shape[2:]), (each for each in journal if each.records), strict=False
    ):
        image, (record, *_) = read_image(locate(images, entry.file) or entry.file), entry.records
        letterbox, regions = Letterbox.fit(image, _SHEET_TILE, square=True), record["regions"]
        boxes = letterbox.to_canvas(np.reshape([each["bbox"] for each in regions], (-1, 2, 2)).cumsum(1))
        names = [record["caption"][slice(*each["tokens_positive"][0])] for each in regions]
        found = ImageDetections(
            boxes, np.array([each["score"] for each in regions]), np.array([names.index(each) for each in names])
        )
        tile[:] = draw(letterbox.apply(image), found, names)
    write_image(path, np.vstack([np.hstack(list(row)) for row in sheet]))
