"""A prediction job: reading, the network, and drawing and writing, each on its own thread."""

import logging
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from tqdm import tqdm

from openvocab.apis.outputs import AnnotatedMediaWriter, record
from openvocab.files import atomic_path
from openvocab.inference.predictor import LetterboxedImage, Predictor
from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import draw, draw_class_map
from openvocab.media.images import UnreadableImage, write_image
from openvocab.media.sources import Source
from openvocab.threads import iterate_ahead, map_ahead

logger = logging.getLogger(__name__)


class _Frame(NamedTuple):
    source: Source
    number: int
    image: np.ndarray
    prepared: LetterboxedImage


def predict(
    predictor: Predictor, sources: Sequence[Source], out: Path | None, save_dir: Path | None, maps: bool = False
) -> int:
    """Gives the number of sources that were skipped. Without `out`, the lines go to standard output.

    maps: whether each image's class map is saved beside its boxes.
    """
    faults: list[UnreadableImage] = []
    names = predictor.vocabulary.names
    with ExitStack() as stack:
        lines = stack.enter_context(stack.enter_context(atomic_path(out)).open("wb")) if out else sys.stdout.buffer
        pictures = stack.enter_context(AnnotatedMediaWriter(save_dir, sources)) if save_dir else None
        progress = stack.enter_context(tqdm(total=len(sources), unit=" frames", delay=2, disable=None))

        def write(result: tuple[_Frame, ImageDetections]) -> None:
            (source, number, image, prepared), found = result
            class_map = predictor.class_map(prepared) if maps and not source.is_video else None
            lines.write(msgspec.json.encode(record(source, number, image, found, names)) + b"\n")
            lines.flush()
            if pictures:
                pictures.add(source, draw(image, found, names))
            if pictures and class_map is not None:
                write_image(pictures.free_path(source, ".map"), draw_class_map(image, class_map, names))
            progress.total += source.length - 1 if number == 0 else 0
            progress.update()

        try:
            deque(map_ahead(write, _detect(predictor, iterate_ahead(_read(predictor, sources, faults)))), maxlen=0)
        except KeyboardInterrupt:
            if not any(source.camera for source in sources):  # for a camera, it is the usual end
                raise
        if len(faults) == len(sources):
            raise faults[0]
    for fault in faults:
        logger.warning("Skipped: %s", fault)
    return len(faults)


def _read(predictor: Predictor, sources: Sequence[Source], faults: list[UnreadableImage]) -> Iterator[_Frame]:
    for source in sources:
        try:
            for number, image in enumerate(source.frames()):
                yield _Frame(source, number, image, predictor.prepare(image))
        except UnreadableImage as error:
            faults.append(error)


def _detect(predictor: Predictor, frames: Iterator[_Frame]) -> Iterator[tuple[_Frame, ImageDetections]]:
    waiting: deque[_Frame] = deque()

    def inputs() -> Iterator[LetterboxedImage]:
        for frame in frames:
            waiting.append(frame)
            yield frame.prepared

    for found in predictor.detect(inputs()):
        yield waiting.popleft(), found
