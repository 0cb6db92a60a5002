from unittest import mock

import cv2
import numpy as np
import pytest

from openvocab.media import labels
from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import draw, draw_class_map

NAMES = ["person", "traffic light", "自転車", "개"]


def detections(boxes, classes=None, scores=None):
    count = len(boxes)
    scores = np.linspace(0.95, 0.3, count) if scores is None else np.array(scores)
    return ImageDetections(np.float32(boxes), scores, np.arange(count) % 4 if classes is None else np.array(classes))


def crowd(count, width, height):
    corners = np.random.default_rng(0).random((count, 2)) * (width, height)
    return detections(np.hstack([corners, np.minimum(corners + width / 10, (width, height))]))


def written(width, height, found, names=NAMES):
    """Each label's left, top, width and height, after checking that all its pixels are there in the final image."""
    with mock.patch.object(labels, "_paste", wraps=labels._paste) as paste:
        image = draw(np.zeros((height, width, 3), np.uint8), found, names)
    places = []
    for _, ink, left, top, _ in (call.args for call in paste.call_args_list):
        assert min(left, top) >= 0
        shown = cv2.cvtColor(image[top : top + ink.shape[0], left : left + ink.shape[1]], cv2.COLOR_BGR2GRAY)
        assert shown.shape == ink.shape
        assert abs(np.corrcoef(shown.ravel(), ink.ravel())[0, 1]) > 0.999
        assert np.ptp(shown) > 80
        places.append((left, top, *ink.shape[::-1]))
    return places


@pytest.mark.parametrize("box", [[100, 100, 300, 300], [0, 0, 640, 480], [630, 0, 640, 8], [630, 470, 640, 480]])
def test_all_classes_on_one_box_can_be_read_at_any_edge(box):
    assert len(written(640, 480, detections([box] * 8))) == 8


@pytest.mark.parametrize(("count", "width", "height"), [(50, 640, 480), (300, 1920, 1080), (2, 64, 48), (3, 900, 30)])
def test_every_label_of_a_crowd_can_be_read(count, width, height):
    assert len(written(width, height, crowd(count, width, height))) == count


def test_a_small_box_is_not_hidden_by_its_own_labels():
    for _, top, _, height in written(640, 480, detections([[300, 200, 330, 220]] * 3)):
        assert top + height <= 200 or top >= 220


def test_labels_without_room_are_counted_and_the_best_stay():
    found = crowd(300, 640, 480)
    with mock.patch.object(labels, "_ink", wraps=labels._ink) as ink:
        count = len(written(640, 480, found)) - 1
    assert ink.call_args.args[0] == f"+{300 - count} without labels"
    assert 50 < count < 300
    rescored = found._replace(scores=np.where(np.arange(300) < count, found.scores, 0.11))
    blank = np.zeros((480, 640, 3), np.uint8)
    np.testing.assert_array_equal(draw(blank, rescored, NAMES), draw(blank, found, NAMES))


def test_labels_grow_with_the_image_and_a_long_name_is_shortened():
    ((*_, line),) = written(4000, 3000, detections([[0, 0, 50, 50]]))
    assert line > 3000 / 40
    ((_, _, length, line),) = written(200, 200, detections([[150, 50, 190, 90]]), ["a very long name " * 9])
    assert length > 180
    assert line > 15
    draw(np.zeros((1, 1, 3), np.uint8), detections([[0, 0, 1, 1]] * 3), NAMES)


def test_labels_stay_put_when_scores_change_places():
    boxes = np.array([[100, 100, 300, 300], [101, 99, 300, 301], [130, 104, 330, 300]])
    before = written(640, 480, detections(boxes, [0, 1, 0], [0.88, 0.51, 0.5]))
    assert written(640, 480, detections(boxes[::-1], [0, 1, 0], [0.71, 0.17, 0.11])) == before


def test_a_class_map_leaves_unlabelled_pixels_dark():
    classes = np.full((100, 200), -1)
    classes[:, 100:] = 1
    image = draw_class_map(np.zeros((100, 200, 3), np.uint8), classes, NAMES)
    assert not image[-1, :100].any()
    assert image[-1, 100:].all()


@pytest.mark.parametrize("pair", ["猫 犬", "개 말", "γάτα λύκο", "कम घर", "มด นก", "ድመት ፈረስ", "মই বক"])
def test_names_of_one_length_look_different_in_any_script(pair):
    found = ImageDetections(np.float32([[10, 0, 90, 60]]), np.ones(1), np.zeros(1, int))
    first, second = (draw(np.zeros((100, 100, 3), np.uint8), found, [name]) for name in pair.split())
    assert (first != second).any()
