from collections import Counter

import numpy as np
import pytest

from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import draw
from openvocab.media.frames import Frame
from openvocab.media.tracking import Tracker

IMAGE = np.zeros((90, 160, 3), np.uint8)
# Label, start and speed in pixels a frame. All four meet at frame 50, and the last two are of one class.
PATHS = [(0, (0, 0), (3, 3)), (1, (300, 0), (-3, 3)), (2, (0, 150), (3, 0)), (2, (300, 155), (-3, 0))]


def detections(corners, labels, score=0.11):
    corners = np.float32(corners).reshape(-1, 2)
    return ImageDetections(np.hstack([corners, corners + 40]), np.full(len(labels), score), np.array(labels, int))


@pytest.mark.parametrize("every", [1, 4, 9])
def test_crossing_objects_with_low_scores_keep_one_id_from_their_first_frame(every):
    random, tracker, ids = np.random.default_rng(0), Tracker(), [set() for _ in PATHS]
    for number in range(0, 100, every):
        # In any order, and one is hidden at the crossing.
        seen = [at for at in random.permutation(len(PATHS)) if at != 3 or not 45 < number < 55]
        corners = [np.add(PATHS[at][1], np.multiply(PATHS[at][2], number)) + random.normal(0, 1, 2) for at in seen]
        found = detections(corners, [PATHS[at][0] for at in seen])
        tracked = tracker.update(found, Frame(IMAGE, number / 25, every / 25, number))
        assert np.array_equal(tracked.boxes, found.boxes)
        for at, track in zip(seen, tracked.tracks.tolist(), strict=True):
            ids[at].add(track)
    assert sorted(map(list, ids)) == [[1], [2], [3], [4]]
    assert tracker.counts == Counter({0: 1, 1: 1, 2: 2})


@pytest.mark.parametrize(
    ("step", "missed", "same"), [(0.04, 20, True), (0.04, 30, False), (5, 0, True), (5, 2, True), (5, 4, False)]
)
def test_a_lost_object_keeps_its_id_for_a_second_or_two_frames(step, missed, same):
    tracker, there, gone = Tracker(), detections([9, 9], [0]), detections([], [])
    script = [there, there, *[gone] * missed, there]
    results = [tracker.update(found, Frame(IMAGE, at * step, step, at)) for at, found in enumerate(script)]
    assert results[-1].tracks.tolist() == [1 if same else 2]
    assert tracker.counts == {0: 1}  # a second id is in one frame only


def test_the_drawn_label_has_the_id():
    found = detections([20, 40], [0])
    assert np.array_equal(draw(IMAGE, found._replace(tracks=np.array([7])), ["cat"]), draw(IMAGE, found, ["#7 cat"]))


@pytest.mark.parametrize("scale", [1, 0.01])
def test_a_weak_box_starts_a_track_unless_it_lies_on_a_better_one(scale):
    found = detections([(0, 0), (8, 0), (99, 0)], [0, 0, 0])._replace(scores=scale * np.array([0.9, 0.3, 0.3]))
    assert Tracker().update(found, Frame(IMAGE)).tracks.tolist() == [1, -1, 2]


def test_the_counts_are_those_of_the_ids_in_a_crowd_of_random_boxes():
    random, tracker, frames = np.random.default_rng(0), Tracker(), Counter()
    for time in np.cumsum(random.choice([0.001, 0.04, 3], 40)):
        count = random.integers(20)
        corners, sides = random.integers(0, 30, (2, count, 2)).astype(np.float32)  # some have no area
        boxes, labels = np.hstack([corners, corners + sides]), random.integers(0, 3, count)
        tracks = tracker.update(ImageDetections(boxes, 1 - random.random(count), labels), Frame(IMAGE, time)).tracks
        assert len(set(tracks[tracks > 0])) == (tracks > 0).sum()
        frames.update(zip(labels[tracks > 0].tolist(), tracks[tracks > 0].tolist(), strict=True))
    assert len({track for _, track in frames}) == len(frames)
    assert tracker.counts == Counter(label for (label, _), seen in frames.items() if seen > 1)
