import numpy as np

from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import draw


def drawn(scores, labels):
    boxes = np.tile(np.float32([10, 0, 90, 60]), (len(scores), 1))
    return draw(
        np.zeros((100, 100, 3), np.uint8), ImageDetections(boxes, np.array(scores), np.array(labels)), ["cat", "cat"]
    )


def test_the_best_label_is_on_top_and_inside_the_picture():
    assert drawn([0.9], [0])[4:8, 14:30].any()
    np.testing.assert_array_equal(drawn([0.9, 0.9], [0, 1]), drawn([0.9], [0]))
