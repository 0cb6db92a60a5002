"""`openvocab label` with captions: streaming, shared among ranks, and resumable."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from openvocab.apis.labelling.captions import Captioned, input_files, read_captioned
from openvocab.apis.labelling.grounding import Entry, in_order, write_grounding
from openvocab.apis.labelling.journal import Journal
from openvocab.apis.labelling.labeller import CLIP, Example, Labeller
from openvocab.apis.labelling.ranks import Rank
from openvocab.apis.labelling.sheets import Sample, contact_sheet
from openvocab.apis.labelling.teachers import Teacher, teacher_name, teacher_stamps
from openvocab.data.writers.dataset import DESCRIPTION
from openvocab.errors import UserError
from openvocab.files import atomic_path, digest, file_stamp
from openvocab.media.images import UnreadableImage, decode_image, locate, write_image
from openvocab.outputs import GROUNDING, check_outputs, free_path
from openvocab.plugins import default_teacher
from openvocab.threads import map_ahead

logger = logging.getLogger(__name__)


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
    rank, teacher = Rank(), teacher or default_teacher()
    labeller = Labeller(Teacher(teacher, rank.device), rank.device, region_thr, image_thr)
    method = {"teacher": teacher_name(teacher), "clip": "/".join(CLIP)}
    settings = method | {"region_thr": labeller.region_thr, "image_thr": labeller.image_thr}
    stamps = [file_stamp(file)[:3] for file in inputs if file.is_file()] + teacher_stamps(teacher)
    journal = Journal(out.with_name(f"{out.name}.unfinished") / digest(settings, stamps, str(images.resolve())), Entry)

    own = rank.share(enumerate(read_captioned(captions, images)))
    for batch in rank.batches(map_ahead(partial(_load, labeller), _not_done(own, journal), threads=2)):
        examples = [example for _, _, example in batch if example]
        records = iter(labeller(examples) if examples else ())
        for entry, captioned, example in batch:
            entry.records = next(records) if example else []
            if entry.records and captioned.packed:
                with atomic_path(images / entry.file) as path:
                    path.write_bytes(captioned.read() or b"")
        journal.append(entry for entry, _, _ in batch)
    if not rank.finish():
        return {}

    totals = Counter[str]()
    for entry in in_order(journal):
        totals.update(entry.counts)
    counts = dict(sorted(totals.items(), key=lambda stage: (stage[0].split()[0], -stage[1])))
    if not counts.get("boxes kept"):
        shutil.rmtree(journal.folder.parent)  # or the next run would take the missing images for done
        raise UserError(f"Nothing was labelled, so {out} was not written. {_why_nothing(counts, images)}")
    write_grounding(journal, out, {"description": DESCRIPTION, "model_labelled": True, **settings, "counts": counts})
    if out.is_file():  # and not a stream
        sheet = free_path(out.with_name(f"{out.stem}.sheet.jpg"))
        write_image(sheet, contact_sheet(_sample(each, images) for each in in_order(journal) if each.records))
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


def _not_done(items: Iterator[tuple[int, Captioned]], journal: Journal[Entry]) -> Iterator[tuple[int, Captioned]]:
    done, reached = (entry.index for entry in in_order(journal)), -1.0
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


def _sample(entry: Entry, images: Path) -> Sample:
    """Give an image's first kept caption, for the contact sheet."""
    caption, regions = entry.records[0]["caption"], entry.records[0]["regions"]
    names = [caption[slice(*each["tokens_positive"][0])] for each in regions]
    boxes, scores = ([each[key] for each in regions] for key in ("bbox", "score"))
    path = locate(images, entry.file) or images / entry.file
    return Sample(path, boxes, scores, [names.index(each) for each in names], names)
