import numpy as np
import pytest

from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import draw


def drawn(scores, labels):
    boxes = np.tile(np.float32([10, 0, 90, 60]), (len(scores), 1))
    return draw(
        np.zeros((100, 100, 3), np.uint8), ImageDetections(boxes, np.array(scores), np.array(labels)), ["cat", "cat"]
    )


def test_the_best_label_is_on_top_and_inside_the_image():
    assert drawn([0.9], [0])[4:8, 14:30].any()
    np.testing.assert_array_equal(drawn([0.9, 0.9], [0, 1]), drawn([0.9], [0]))


@pytest.mark.parametrize("pair", ["猫 犬", "개 말", "γάτα λύκο", "कम घर", "มด นก", "ድመት ፈረስ", "মই বক"])
def test_names_of_one_length_look_different_in_any_script(pair):
    found = ImageDetections(np.float32([[10, 0, 90, 60]]), np.ones(1), np.zeros(1, int))
    first, second = (draw(np.zeros((100, 100, 3), np.uint8), found, [name]) for name in pair.split())
    assert (first != second).any()
