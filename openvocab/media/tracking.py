"""Following objects through a video, with ByteTrack from the `trackers` package."""

from collections import Counter
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from openvocab.extras import import_quietly
from openvocab.media.detections import ImageDetections
from openvocab.media.frames import Frame

if TYPE_CHECKING:
    from trackers import ByteTrackTracker

# A lost object keeps its id for the longer of these.
_SECONDS_TO_RETURN, _FRAMES_TO_RETURN = 1.0, 3.5
# Boxes grow by this share of their sides for matching, since a new track has no speed yet to predict its place with.
_BOX_MARGIN = 0.5


def check_installed() -> None:
    """Raise a UserError if the extra for tracking is missing."""
    import_quietly("trackers")


class Tracker:
    """Gives the objects of one video ids, from 1. Each class is tracked apart, so an id never changes its class.

    counts: the number of objects of each label so far. One that was seen in a single frame is not counted.
    """

    def __init__(self) -> None:
        self._by_label: dict[int, ByteTrackTracker] = {}
        self._new_ids = count(1)
        self._time = 0.0
        self._unconfirmed: set[int] = set()
        self.counts = Counter[int]()

    def update(self, found: ImageDetections, frame: Frame) -> ImageDetections:
        """Give the next frame's detections with their `tracks`, and otherwise unchanged."""
        patience = max(_SECONDS_TO_RETURN, _FRAMES_TO_RETURN * (frame.time - self._time))
        self._time = frame.time
        tracks = np.zeros(len(found.labels), int)
        for label in dict.fromkeys([*found.labels.tolist(), *self._by_label]):
            tracker = self._by_label.pop(label, None) or _byte_track(1 / frame.duration)
            tracker.maximum_time_without_update = patience
            rows = np.flatnonzero(found.labels == label)
            tracks[rows] = self._match(tracker, label, found.boxes[rows], frame.time)
            if tracker.tracks:
                self._by_label[label] = tracker
        self._unconfirmed &= {each.tracker_id for tracker in self._by_label.values() for each in tracker.tracks}
        return found._replace(tracks=tracks)

    def _match(self, tracker: "ByteTrackTracker", label: int, boxes: np.ndarray, time: float) -> np.ndarray:
        """Give the (N,) ids of one class's (N, 4) boxes."""
        from supervision import Detections

        # ByteTrack gets no scores. It would start no track under 0.7, where most open-vocabulary scores are.
        # It also reorders the boxes, so their rows travel as `class_id`.
        matched = tracker.update(Detections(boxes, class_id=np.arange(len(boxes))), timestamp=time)
        ids = np.zeros(len(boxes), int)
        if not len(boxes):
            return ids
        ids[matched.class_id] = matched.tracker_id
        seen_again = self._unconfirmed.intersection(ids.tolist())
        self._unconfirmed -= seen_again
        self.counts.update([label] * len(seen_again))
        # ByteTrack would name a track only in its second frame, and with ids that other classes have too.
        new_tracks = [each for each in tracker.tracks if each.tracker_id == -1]
        for row, track in zip(np.flatnonzero(ids == -1), new_tracks, strict=True):
            ids[row] = track.tracker_id = next(self._new_ids)
            self._unconfirmed.add(track.tracker_id)
        return ids


def _byte_track(frame_rate: float) -> "ByteTrackTracker":
    trackers = import_quietly("trackers")
    tracker: ByteTrackTracker = trackers.ByteTrackTracker(frame_rate=frame_rate, iou=trackers.BIoU(_BOX_MARGIN))
    return tracker
