"""`openvocab predict`: reading, the network, and drawing and writing, each on its own thread."""

import logging
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from tqdm import tqdm

from openvocab.apis.detector import Detector
from openvocab.errors import UserError
from openvocab.files import atomic_path
from openvocab.inference.predictor import LetterboxedImage, Predictor
from openvocab.media.annotated import AnnotatedMediaWriter
from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import draw, draw_class_map
from openvocab.media.frames import Frame
from openvocab.media.images import UnreadableImage
from openvocab.media.sources import Source, find_sources
from openvocab.outputs import PREDICTIONS, check_outputs
from openvocab.threads import iterate_ahead, map_ahead

logger = logging.getLogger(__name__)


class _Frame(NamedTuple):
    source: Source
    number: int
    decoded: Frame
    prepared: LetterboxedImage


class _Result(NamedTuple):
    frame: _Frame
    found: ImageDetections
    class_map: np.ndarray | None = None


def predict_sources(
    model: str,
    sources: Sequence[str],
    out: Path | None = None,
    save_dir: Path | None = None,
    maps: bool = False,
    **options: Any,
) -> int:
    """Open a model, find the sources and `predict` on them. Gives the number of faults, as `predict` does.

    sources: images, videos, folders, patterns or cameras' numbers.
    out, save_dir, maps: as for `predict`.
    options: the keywords of `Detector`.
    """
    if maps and not save_dir:
        raise UserError("--maps needs a --save-dir to write into.")
    found = find_sources(sources, save_dir)
    inputs = [model, options.get("prompts_file"), *(source.name for source in found)]
    check_outputs((out, PREDICTIONS), folder=save_dir, inputs=inputs)
    detector = Detector(model, **options, convert=len(found) > 1 or found[0].is_video)
    logger.info("Looking for %s", detector.predictor.vocabulary.summary())
    return predict(detector.predictor, found, out, save_dir, maps)


def predict(
    predictor: Predictor, sources: Sequence[Source], out: Path | None, save_dir: Path | None, maps: bool = False
) -> int:
    """Detect in every frame, and write a line of JSON for each. Gives the number of faults that it went on after.

    A fault is a source that could not be read to its end, or whose annotated copy could not be saved.

    out: the file for the lines; standard output by default.
    save_dir: where to write annotated images and videos.
    maps: whether each image's class map is saved there too.
    """
    faults: list[str] = []
    frames_written = 0
    names = predictor.vocabulary.names
    with ExitStack() as stack:
        lines = stack.enter_context(stack.enter_context(atomic_path(out)).open("wb")) if out else sys.stdout.buffer
        annotated = stack.enter_context(AnnotatedMediaWriter(save_dir)) if save_dir else None
        progress = stack.enter_context(tqdm(total=len(sources), unit=" frames", delay=2, disable=None))

        def write(result: _Result) -> None:
            nonlocal frames_written
            (source, number, decoded, _), found, class_map = result
            image = decoded.image
            lines.write(msgspec.json.encode(record(source, number, image, found, names)) + b"\n")
            lines.flush()
            frames_written += 1
            if annotated:
                annotated.add(source, decoded._replace(image=draw(image, found, names)))
            if annotated and class_map is not None:
                annotated.add_image(source, draw_class_map(image, class_map, names), ".map")
            if number == 0:  # only now is a video's length known
                progress.total += source.length - 1
            progress.update()

        frames = iterate_ahead(_read(predictor, sources, faults))
        results = _detect_with_maps(predictor, frames) if maps else _detect(predictor, frames)
        try:
            for _ in map_ahead(write, results):
                pass
        except KeyboardInterrupt:
            if not any(source.camera for source in sources):  # for a camera, it is the usual end
                raise
        if faults and not frames_written:
            for fault in faults[1:]:
                logger.warning("%s", fault)
            raise UnreadableImage(faults[0])
    if annotated:
        faults += map(str, annotated.faults)
    for fault in faults:
        logger.warning("Skipped: %s", fault)
    return len(faults)


def record(
    source: Source, frame: int, image: np.ndarray, found: ImageDetections, names: Sequence[str]
) -> dict[str, Any]:
    """Give the content of a frame's line of JSON.

    frame: its number in the source.
    names: what the detections' labels index.
    """
    columns = zip(found.labels.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True)
    detections = [
        {"label": label, "prompt": names[label], "score": round(score, 5), "box": [round(side, 2) for side in box]}
        for label, score, box in columns
    ]
    if found.masks is not None:
        for detection, mask in zip(detections, found.masks.to_coco_rle(), strict=True):
            detection["mask"] = mask
    height, width = image.shape[:2]
    name = os.fsencode(source.name).decode(errors="backslashreplace")  # JSON can't hold bytes that are not UTF-8
    return {"source": name, "frame": frame, "width": width, "height": height, "detections": detections}


def _read(predictor: Predictor, sources: Sequence[Source], faults: list[str]) -> Iterator[_Frame]:
    for source in sources:
        try:
            for number, decoded in enumerate(source.timed_frames()):
                yield _Frame(source, number, decoded, predictor.prepare(decoded.image))
        except UnreadableImage as error:
            faults.append(str(error))


def _detect(predictor: Predictor, frames: Iterator[_Frame]) -> Iterator[_Result]:
    waiting: deque[_Frame] = deque()

    def inputs() -> Iterator[LetterboxedImage]:
        for frame in frames:
            waiting.append(frame)
            yield frame.prepared

    for found in predictor.detect(inputs()):
        yield _Result(waiting.popleft(), found)


def _detect_with_maps(predictor: Predictor, frames: Iterator[_Frame]) -> Iterator[_Result]:
    for frame in frames:
        if frame.source.is_video:
            yield from _detect(predictor, iter([frame]))
        else:
            yield _Result(frame, *predictor.detect_with_class_map(frame.prepared))
