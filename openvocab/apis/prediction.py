"""`openvocab predict`: reading, the network, and tracking, drawing and writing, each on its own thread."""

import logging
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from openvocab.apis.detector import Detector
from openvocab.apis.opening import export_file
from openvocab.apis.records import CsvWriter, JsonLinesWriter, RecordWriter, record
from openvocab.apis.streaming import (
    FrameResult,
    PreparedFrame,
    SourceTracks,
    check_video_options,
    detect_frames,
    read_runs,
)
from openvocab.errors import UserError
from openvocab.files import atomic_path, is_stream
from openvocab.inference.predictor import Predictor
from openvocab.media.annotated import AnnotatedMediaWriter
from openvocab.media.crops import CropWriter
from openvocab.media.drawing import draw, draw_class_map
from openvocab.media.images import UnreadableImage
from openvocab.media.sources import Source, find_sources
from openvocab.outputs import PREDICTIONS, check_outputs, free_path
from openvocab.threads import map_ahead

logger = logging.getLogger(__name__)

_CROPS_FOLDER = "crops"


def predict_sources(
    model: str,
    sources: Sequence[str],
    out: Path | None = None,
    save_dir: Path | None = None,
    maps: bool = False,
    save_crops: bool = False,
    track: bool = False,
    every: int = 1,
    **options: Any,
) -> int:
    """Open a model, find the sources and `predict` on them. Gives the number of faults, as `predict` does.

    sources: images, videos, folders, patterns, addresses or cameras' numbers.
    out, save_dir, maps, save_crops, track, every: as for `predict`.
    options: the keywords of `Detector`.
    """
    if (maps or save_crops) and not save_dir:
        raise UserError(f"{'--maps' if maps else '--save-crops'} needs a --save-dir to write into.")
    found = find_sources(sources, save_dir)
    check_video_options(found, every, track)
    if maps and all(source.is_video for source in found):
        raise UserError("--maps needs images, and got only videos. Leave it out.")
    if maps and options.get("engine", "auto") == "auto" and not export_file(model):
        options["engine"] = "torch"  # a converted model has no class map
    inputs = [model, options.get("prompts_file"), *(source.name for source in found if source.is_file)]
    check_outputs((out, PREDICTIONS), folder=save_dir, inputs=inputs)
    if save_dir and save_crops:
        check_outputs((out, PREDICTIONS), folder=save_dir / _CROPS_FOLDER)
    has_many_inputs = len(found) > 1 or found[0].is_video or options.get("tile") is not None
    detector = Detector(model, **options, convert=has_many_inputs)
    logger.info("Looking for %s", detector.predictor.vocabulary.summary())
    return predict(detector.predictor, found, out, save_dir, maps, save_crops, track, every)


def predict(
    predictor: Predictor,
    sources: Sequence[Source],
    out: Path | None,
    save_dir: Path | None,
    maps: bool = False,
    save_crops: bool = False,
    track: bool = False,
    every: int = 1,
) -> int:
    """Detect in the sources' frames, and write the results. Gives the number of faults that it went on after.

    A fault is a source that could not be read to its end, or an image or a video that could not be saved.
    Ctrl-C is the usual end of a live source. Otherwise it is raised again, and the results so far are kept as
    NAME.interrupted beside `out`, so that they neither replace whole results nor pass for them.

    out: the file for the results, which is CSV by its suffix or else JSON Lines; standard output by default.
    save_dir: where to write annotated images and videos.
    maps, save_crops: whether each image's class map, and each detection's pixels, are saved there too.
    track: whether detections get ids, and each video's objects are counted.
    every: takes only every Nth frame of a video.
    """
    unread: list[UnreadableImage] = []
    names = predictor.vocabulary.names
    tracks = SourceTracks()
    last_source: Source | None = None
    interruption: KeyboardInterrupt | None = None
    with _writing_records(out, predictor, sources, track) as records, ExitStack() as stack:
        annotated = stack.enter_context(AnnotatedMediaWriter(save_dir)) if save_dir else None
        crops = CropWriter(save_dir / _CROPS_FOLDER, names) if save_dir and save_crops else None
        progress = stack.enter_context(tqdm(total=len(sources), unit=" frames", delay=2, disable=None))

        def write(result: FrameResult) -> None:
            nonlocal last_source
            source, frame, found, class_map = tracks.add_tracks(result) if track else result
            records.write(record(source, frame, found, names))
            last_source = source
            if annotated:
                saved = annotated.add(source, frame._replace(image=draw(frame.image, found, names)))
                if class_map is not None:
                    annotated.add_image(source, draw_class_map(frame.image, class_map, names), ".map")
                if crops:
                    crops.add(source, frame, found, saved.stem)
            if frame.number == 0:  # only now is a video's length known
                progress.total += source.length - 1
            progress.update()

        detect = _detect_with_maps if maps else detect_frames
        results = (each for run in read_runs(predictor, sources, unread, every) for each in detect(predictor, run))
        try:
            for _ in map_ahead(write, results):
                pass
        except KeyboardInterrupt as error:
            if not (last_source and last_source.live):  # for a live source, it is the usual end
                interruption = error
        stack.close()  # the saved video is kept as far as it got
        for source, tracker in tracks.videos:
            logger.info("Tracked in %s: %s", source.name, _describe_counts(tracker.counts, names))
        if unread and last_source is None and not interruption:
            for fault in unread[1:]:
                logger.warning("%s", fault)
            raise unread[0]
        faults = [*unread, *(annotated.faults if annotated else ()), *(crops.faults if crops else ())]
        for each in faults:
            logger.warning("Skipped: %s", each)
        if interruption:
            raise interruption
    return len(faults)


@contextmanager
def _writing_records(
    out: Path | None, predictor: Predictor, sources: Sequence[Source], track: bool
) -> Iterator[RecordWriter]:
    """Write the results in the format that `out` asks for. The file takes its name when the block succeeds."""
    if out is None:
        yield JsonLinesWriter(sys.stdout.buffer)
        return
    is_csv = out.suffix.lower() == ".csv"
    if is_csv and predictor.backend.info.masks:
        logger.warning("CSV has no masks. To keep them, end --out in .jsonl.")
    texts = [*predictor.vocabulary.names, *(source.name for source in sources)]
    with atomic_path(out) as partial:
        try:
            with partial.open("wb") as file:
                yield CsvWriter(file, texts, track) if is_csv else JsonLinesWriter(file)
        except KeyboardInterrupt:
            if not is_stream(out) and partial.stat().st_size:
                kept = shutil.move(partial, free_path(out.with_stem(f"{out.stem}.interrupted")))
                logger.warning("The results so far are in %s.", kept)
            raise


def _detect_with_maps(predictor: Predictor, frames: Iterator[PreparedFrame]) -> Iterator[FrameResult]:
    for each in frames:
        if each.source.is_video:
            yield from detect_frames(predictor, iter([each]))
        else:
            yield FrameResult(each.source, each.frame, *predictor.detect_with_class_map(each.prepared))


def _describe_counts(counts: Counter[int], names: Sequence[str]) -> str:
    return ", ".join(f"{count:,} {names[label]}" for label, count in counts.most_common()) or "nothing"
