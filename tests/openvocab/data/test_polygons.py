import cv2
import numpy as np
from pycocotools import mask as rle

from openvocab.data.writers.polygons import join_polygons, mask_polygons


def filled(polygons):
    return rle.decode(rle.merge(rle.frPyObjects(polygons, 60, 80)))


def test_rectangles_and_single_pixels_come_back_exactly_in_parts_or_joined():
    mask = np.zeros((60, 80), np.uint8)
    mask[0:20, 0:30] = mask[40:60, 50:80] = mask[30, 10] = 1
    polygons = mask_polygons(mask, [0, 0, 80, 60])
    assert len(polygons) == 3
    np.testing.assert_array_equal(filled(polygons), mask)
    np.testing.assert_array_equal(filled([join_polygons(polygons).ravel().tolist()]), mask)


def test_a_curve_takes_few_points_and_an_empty_mask_becomes_its_box():
    disc = cv2.circle(np.zeros((60, 80), np.uint8), (40, 30), 25, 1, -1)
    (polygon,) = mask_polygons(disc, [15, 5, 51, 51])
    assert (filled([polygon]) != disc).sum() < 0.04 * disc.sum()
    assert len(polygon) < 2 * 60
    assert mask_polygons(disc * 0, [1, 2, 3, 4]) == [[1, 2, 4, 2, 4, 6, 1, 6]]
