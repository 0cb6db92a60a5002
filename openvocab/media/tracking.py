"""Following objects through a video, with BoT-SORT from the `trackers` package."""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from weakref import WeakKeyDictionary

import numpy as np

from openvocab.extras import import_quietly
from openvocab.media.detections import NO_TRACK, ImageDetections
from openvocab.media.frames import Frame

# A lost object keeps its id for the longer of these.
_SECONDS_TO_RETURN, _FRAMES_TO_RETURN = 1.0, 3.5
# The motion model lets speed change by a share for each step. At more steps a second than this, a few wrong boxes at
# a crossing would turn a track around. Frames that are closer in time are fractions of a step.
_MAX_MOTION_RATE = 10.0
_RIVAL_IOU = 0.4
_SCORE_TO_START = 1.0  # of `relative_scores`: only the best of overlapping boxes starts a track
# Between frames that are far apart, an object's boxes may not overlap. They then get a margin, as a share of their
# sides, which grows from none at the first of these gaps in seconds to its most at the second.
_GAPS_FOR_MARGIN, _MAX_MARGIN = (0.1, 0.35), 0.5


def check_installed() -> None:
    """Raise a UserError if the extra for tracking is missing."""
    import_quietly("trackers")


def relative_scores(boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Divide each of (N,) scores by the best among the (N, 4) boxes that overlap its box, itself included.

    Trackers distrust scores under 0.6, where most open-vocabulary scores are. With these they distrust only the weaker
    boxes on an object, such as one around two objects that cross, whatever the model's scale is.
    """
    from supervision import box_iou_batch

    if len(scores) < 2:
        return np.ones(len(scores))
    rivals = np.where(box_iou_batch(boxes, boxes) > _RIVAL_IOU, scores, 0)
    return scores / np.maximum(rivals.max(1), scores)


class _ClassTracker:
    """BoT-SORT for one class, without its compensation of camera motion, which would need optical flow on every frame.

    BoT-SORT names a track only in its second frame, and from 0 for each class, so the ids are our own.

    new_ids: shared by a video's classes.
    confirmed: the number of tracks so far that were seen in two frames.
    """

    def __init__(self, frame_rate: float, new_ids: Iterator[int]) -> None:
        self._new_ids, self._ids = new_ids, WeakKeyDictionary[object, int]()
        self.confirmed = 0
        trackers = import_quietly("trackers")
        self._tracker = trackers.BoTSORTTracker(
            frame_rate=min(frame_rate, _MAX_MOTION_RATE),
            track_activation_threshold=_SCORE_TO_START,
            minimum_iou_threshold_unconfirmed_assoc=0.1,  # a new track has no speed yet to predict its place with
            enable_cmc=False,
            instant_first_frame_activation=False,
            iou=trackers.BIoU(),
        )

    @property
    def has_tracks(self) -> bool:
        return bool(self._tracker.tracks)

    def update(self, boxes: np.ndarray, scores: np.ndarray, time: float, gap: float) -> np.ndarray:
        """Give the (N,) ids of a frame's (N, 4) boxes.

        time, gap: the frame's time, and that since the frame before it, in seconds.
        """
        from supervision import Detections

        self._tracker.maximum_time_without_update = max(_SECONDS_TO_RETURN, _FRAMES_TO_RETURN * gap)
        self._tracker.iou.buffer_ratio = np.interp(gap, _GAPS_FOR_MARGIN, (0, _MAX_MARGIN))
        scores = relative_scores(boxes, scores)
        boxes = np.hstack([boxes[:, :2], np.maximum(boxes[:, 2:], boxes[:, :2] + 1)])  # its noise scales with the size
        # It reorders the boxes, so their rows travel as `class_id`.
        matched = self._tracker.update(Detections(boxes, None, scores, np.arange(len(boxes))), timestamp=time)
        ids = np.full(len(boxes), NO_TRACK)
        by_its_id = {track.tracker_id: track for track in self._tracker.tracks}
        new_tracks = (track for track in self._tracker.tracks if track.tracker_id == -1)  # in the order of their rows
        for row, its_id in zip(matched.class_id.tolist(), matched.tracker_id.tolist(), strict=True):
            if its_id != -1:
                ids[row] = self._ids[by_its_id[its_id]]
                self.confirmed = max(self.confirmed, its_id + 1)
            elif scores[row] >= _SCORE_TO_START:
                ids[row] = self._ids[next(new_tracks)] = next(self._new_ids)
        return ids


class Tracker:
    """Gives the objects of one video ids, from 1. Each class is tracked apart, so an id never changes its class."""

    def __init__(self) -> None:
        self._by_label: dict[int, _ClassTracker] = {}
        self._new_ids = count(1)
        self._time = 0.0

    @property
    def counts(self) -> Counter[int]:
        """The number of objects of each label so far. One that was seen in a single frame is not counted."""
        return Counter({label: each.confirmed for label, each in self._by_label.items() if each.confirmed})

    def update(self, found: ImageDetections, frame: Frame) -> ImageDetections:
        """Give the next frame's detections with their `tracks`, and otherwise unchanged.

        A box on a better one of its class has NO_TRACK, unless it continues a track.
        """
        gap, self._time = frame.time - self._time, frame.time
        tracks = np.full(len(found.labels), NO_TRACK)
        followed = [label for label, each in self._by_label.items() if each.has_tracks]
        for label in dict.fromkeys([*found.labels.tolist(), *followed]):
            if label not in self._by_label:
                self._by_label[label] = _ClassTracker(1 / frame.duration, self._new_ids)
            rows = np.flatnonzero(found.labels == label)
            tracks[rows] = self._by_label[label].update(found.boxes[rows], found.scores[rows], frame.time, gap)
        return found._replace(tracks=tracks)
