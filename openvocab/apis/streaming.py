"""From sources to each frame's detections and tracks, for `predict` and `Detector.stream`."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from openvocab.errors import UserError
from openvocab.inference.predictor import LetterboxedImage, Predictor, PromptSnapshot
from openvocab.inference.thresholds import ScoreThr
from openvocab.media import tracking
from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import as_detections
from openvocab.media.frames import Frame
from openvocab.media.images import UnreadableImage
from openvocab.media.sources import Source
from openvocab.threads import iterate_ahead

if TYPE_CHECKING:
    from supervision import Detections

logger = logging.getLogger(__name__)


class PreparedFrame(NamedTuple):
    """A source's frame, with the network's input for it."""

    source: Source
    frame: Frame
    prepared: LetterboxedImage


class FrameResult(NamedTuple):
    """A source's frame, with what was found in it.

    class_map: (H, W) the class of each pixel, if that was asked for.
    """

    source: Source
    frame: Frame
    found: ImageDetections
    class_map: np.ndarray | None = None


def check_video_options(sources: Sequence[Source], every: int, track: bool) -> None:
    """Refuse a wrong `every`, either option without a video, and `track` without its extra."""
    if not isinstance(every, int | np.integer) or every < 1:
        raise UserError(f"--every is {every}. It must be a whole number from 1, which takes every frame.")
    if (track or every > 1) and not any(source.is_video for source in sources):
        option = "--track" if track else "--every"
        raise UserError(f"{option} needs a video, a stream or a camera, and got only images. Leave it out.")
    if track:
        tracking.check_installed()


def read_runs(
    predictor: Predictor, sources: Sequence[Source], faults: list[UnreadableImage], every: int = 1, go_on: bool = True
) -> Iterator[Iterator[PreparedFrame]]:
    """Read the sources' frames in runs, each of which may be batched. Use up a run before asking for the next.

    Recorded frames are decoded ahead on another thread. A live one would only age there or while a batch fills, so it
    is a run of its own, and is read when it is asked for.

    faults: gets the error of each source that could not be read to its end.
    every: takes only every Nth frame of a video.
    go_on: whether the sources after a fault are still read.
    """

    def read(some: list[Source]) -> Iterator[PreparedFrame]:
        for source in some:
            if faults and not go_on:
                return
            try:
                for frame in source.timed_frames(every):
                    yield PreparedFrame(source, frame, predictor.prepare(frame.image))
            except UnreadableImage as error:
                faults.append(error.with_traceback(None))  # which would keep a frame alive

    for are_files, group in groupby(sources, lambda source: source.is_file):
        if are_files:
            yield iterate_ahead(read(list(group)))
            continue
        for source in group:
            frames = read([source])
            if first := next(frames, None):  # only then is it known whether it is live
                if source.live and source is not sources[-1]:
                    logger.warning("The sources after %s wait for its end. Run a command for each.", source.name)
                frames = chain([first], frames)
                yield from (iter([frame]) for frame in frames) if source.live else [iterate_ahead(frames)]


def detect_frames(
    predictor: Predictor,
    frames: Iterator[PreparedFrame],
    snapshot: PromptSnapshot | None = None,
    score_thr: ScoreThr | None = None,
) -> Iterator[FrameResult]:
    """Detect in a run of frames. `snapshot` and `score_thr` are as for `Predictor.detect`."""
    waiting: deque[PreparedFrame] = deque()

    def inputs() -> Iterator[LetterboxedImage]:
        for frame in frames:
            waiting.append(frame)
            yield frame.prepared

    for found in predictor.detect(inputs(), snapshot, score_thr):
        source, frame, _ = waiting.popleft()
        yield FrameResult(source, frame, found)


class SourceTracks:
    """Tracks objects in results that come source after source. Ids start again with each source.

    videos: each video so far, with its tracker.
    """

    def __init__(self) -> None:
        self._source: Source | None = None
        self._tracker = tracking.Tracker()
        self.videos: list[tuple[Source, tracking.Tracker]] = []

    def add_tracks(self, result: FrameResult) -> FrameResult:
        """Give the next result with its tracks."""
        if result.source is not self._source:
            self._source, self._tracker = result.source, tracking.Tracker()
            if result.source.is_video:
                self.videos.append((result.source, self._tracker))
        return result._replace(found=self._tracker.update(result.found, result.frame))


def stream_sources(
    predictor: Predictor, sources: Sequence[Source], score_thr: ScoreThr | None, every: int, track: bool
) -> Iterator["Detections"]:
    """Do `Detector.stream` for a SOURCE, with the prompts at the time of this call."""
    check_video_options(sources, every, track)
    snapshot, tracks = predictor.snapshot, SourceTracks()

    def stream() -> Iterator["Detections"]:
        faults: list[UnreadableImage] = []
        for run in read_runs(predictor, sources, faults, every, go_on=False):
            for result in detect_frames(predictor, run, snapshot, score_thr):
                source, frame, found, _ = tracks.add_tracks(result) if track else result
                detections = as_detections(found, snapshot.vocabulary.names)
                # Not as `metadata`, with which supervision would refuse to merge or smooth two frames' detections.
                detections["source"] = np.full(len(detections), source.name)
                detections["frame"] = np.full(len(detections), frame.number)
                yield detections
        if faults:
            raise faults[0]

    return stream()
