"""Tiles, with a backend that finds drawn shapes exactly, so that merging must give back what was drawn."""

import json
import pickle
from unittest import mock

import cv2
import numpy as np
import pytest

from openvocab import Detector
from openvocab.data.dataset import open_dataset
from openvocab.errors import UserError
from openvocab.evaluation.evaluator import Evaluator
from openvocab.inference.backend import Backend
from openvocab.inference.candidates import Candidates
from openvocab.inference.info import ModelInfo, Settings
from openvocab.inference.predictor import Predictor, _warn_of_shrinking
from openvocab.inference.tiles import Tiles, merge_views
from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import as_detections
from openvocab.models.model_file import SavedModel
from openvocab.models.torch_backend import TorchBackend
from openvocab.text.vocabulary import Vocabulary
from tests import datasets
from tests.builders import assert_same_detections, random_image
from tests.rehearsal import Rehearsal

NAMES = ["blue", "green"]
SIZE = 128
# Across no edge of a tile, in an overlap, across one edge, across a corner, through many tiles, and two neighbours.
BOXES = [
    (0, 0, 9, 9),
    (104, 30, 120, 44),
    (80, 60, 150, 80),
    (170, 150, 260, 250),
    (20, 300, 690, 318),
    (380, 20, 440, 60),
    (380, 63, 440, 100),
    (690, 390, 700, 400),
]


class ShapeFinder(Backend):
    """Finds each patch of pure blue or green that has at least 12 pixels, with its mask."""

    info = ModelInfo(Settings(SIZE), True, NAMES, [["blue"], ["green"]], "", "", {}, 0, fixed_vocabulary=True)
    batch_size = 4

    def __init__(self):
        self.batches = []

    def run(self, pixels, vocabulary, score_thr):
        self.batches.append(len(pixels))
        rows = []
        for image, label in np.ndindex(len(pixels), 2):
            stats = cv2.connectedComponentsWithStats((pixels[image, ..., label] == 255).astype(np.uint8))[2][1:]
            rows += [(image, label, x, y, x + w, y + h, area) for x, y, w, h, area in stats if area >= 12]
        table = np.array(rows, int).reshape(-1, 7)
        scores = np.float32(0.5 + table[:, 6] % 37 / 100)
        prototypes = np.where(pixels[..., :2] == 255, 9, -9).astype(np.float32).transpose(0, 3, 1, 2)
        return Candidates(
            *table.T[:2], scores, np.float32(table[:, 2:6]), np.eye(2, dtype="f")[table[:, 1]], prototypes
        )


def drawn():
    image = np.zeros((400, 700, 3), np.uint8)
    for left, top, right, bottom in BOXES:
        image[top:bottom, left:right, 0] = 255
    image[160:240, 180:250] = 0  # so that a mask is not its box
    image[20:28, 250:258, 1] = image[5:15, 5:15, 1] = 255
    return image


def predictor_of(backend, names=NAMES, **options):
    predictor = Predictor(backend, **options)
    predictor.set_vocabulary(Vocabulary.of(names))
    return predictor


def detect(backend, image, **options):
    predictor = predictor_of(backend, **options)
    return next(predictor.detect([predictor.prepare(image)]))


def test_each_object_is_found_once_with_its_whole_box_and_mask(monkeypatch):
    image, backend = drawn(), ShapeFinder()
    run = backend.run  # the whole image shows nothing, so the pieces must do
    monkeypatch.setattr(backend, "run", lambda pixels, *rest: run(pixels * (pixels.shape[1] == SIZE), *rest))
    found = detect(backend, image, tile=SIZE)
    assert sorted(map(tuple, found.boxes[found.labels == 0].tolist())) == sorted(BOXES)
    assert sorted(found.boxes[found.labels == 1].tolist()) == [[5, 5, 15, 15], [250, 20, 258, 28]]
    for label in range(2):
        np.testing.assert_equal(found.masks.to_dense()[found.labels == label].sum(0), image[..., label] // 255)
    assert (np.diff(found.scores) <= 0).all()
    assert backend.batches == [1] + [4] * 7


def test_the_whole_image_adds_no_repeats_and_the_limit_is_for_the_image():
    image = drawn()
    assert len(detect(ShapeFinder(), image).scores) < len(BOXES)
    found = detect(ShapeFinder(), image, tile=SIZE)
    assert len(found.scores) == len(BOXES) + 2
    assert np.abs(found.boxes[:, None] - BOXES).max(2).min(0).max() < 700 / SIZE
    assert detect(ShapeFinder(), image, tile=SIZE, max_detections=4).scores.tolist() == found.scores[:4].tolist()
    assert len(detect(ShapeFinder(), image, tile=SIZE, agnostic_nms=True, nms_iou=0.05).scores) == len(BOXES) + 1
    assert len(detect(ShapeFinder(), image * 0, tile=SIZE).masks) == 0


@pytest.mark.parametrize(("whole_score", "right"), [(0.8, 150), (0.1, 100)])
def test_only_a_confident_detection_completes_a_cut_one(whole_score, right):
    def view(box, score):
        return ImageDetections(np.float32([box]), np.float32([score]), np.array([0]))

    views = [view((60, 10, 150, 50), whole_score), view((60, 10, 100, 50), 0.9)]
    found = merge_views(views, np.array([(0, 0, 200, 100), (0, 0, 100, 100)]), 0.7, False, None)
    assert (found.boxes.tolist(), found.scores.tolist()) == ([[60, 10, right, 50]], pytest.approx([0.9]))


def test_the_whole_object_and_not_its_cut_part_gives_the_class():
    whole = ImageDetections(np.float32([(60, 10, 150, 50)]), np.float32([0.8]), np.array([0]))
    part = ImageDetections(np.float32([(60, 10, 100, 50)]), np.float32([0.9]), np.array([1]))
    found = merge_views([whole, part], np.array([(0, 0, 200, 100), (0, 0, 100, 100)]), 0.7, True, None)
    assert (found.boxes.tolist(), found.labels.tolist()) == ([[60, 10, 150, 50]], [0])


@pytest.mark.parametrize("size", [(129, 128), (1000, 40), (333, 777)])
def test_tiles_cover_the_image_and_overlap(size):
    windows = Tiles.cover(np.empty((*size[::-1], 3)), SIZE).windows
    assert (windows.min(0)[:2].tolist(), windows.max(0)[2:].tolist()) == ([0, 0], list(size))
    assert (windows[:, 2:] - windows[:, :2] == np.minimum(size, SIZE)).all()
    assert all((np.diff(np.unique(starts)) <= 0.8 * SIZE + 1).all() for starts in windows.T[:2])


def test_a_shrunk_image_gets_one_hint(monkeypatch):
    monkeypatch.setattr("logging.Logger.warning", warning := mock.Mock())
    _warn_of_shrinking.cache_clear()
    predictor_of(ShapeFinder(), tile=600).prepare(drawn())
    predictor = predictor_of(ShapeFinder())
    predictor.prepare(drawn()[:, : 4 * SIZE])
    assert warning.call_count == 0
    predictor.prepare(drawn())
    predictor.prepare(drawn())
    assert warning.call_count == 1
    assert "--tile" in warning.call_args.args[0]
    for wrong in (0, 4, 640.0, True):
        with pytest.raises(UserError, match="tile size"):
            Predictor(ShapeFinder(), tile=wrong)


def test_a_gpu_gives_the_cpus_tiled_detections_and_a_pickle_keeps_the_tiles(model_file):
    image, options = random_image(150, 100), {"size": 64, "tile": 100, "score_thr": 0.35}
    detector = pickle.loads(pickle.dumps(Detector(model_file, engine="torch", precision="fp32", **options)))
    model = SavedModel.read(model_file).build()
    with Rehearsal("cuda") as gpu:
        found = detect(TorchBackend(model.to(gpu.device)), image, names=detector.names, **options)
    expected = detector(image)
    assert_same_detections(as_detections(found, detector.names), expected)
    assert found.masks.area.sum() == pytest.approx(expected.mask.area.sum(), rel=0.02)


def test_predict_takes_tiles(tmp_path, monkeypatch, cli):
    cv2.imwrite(tmp_path / "a.png", drawn())
    monkeypatch.setattr("openvocab.apis.detector.open_backend", lambda *_, **__: ShapeFinder())
    found = json.loads(cli("predict", "any", tmp_path / "a.png", "--tile", SIZE)[1])["detections"]
    assert [each["mask"]["size"] for each in found] == [[400, 700]] * (len(BOXES) + 2)


def test_evaluation_uses_tiles_counts_objects_and_draws_them(tmp_path, monkeypatch, cli):
    annotations = [
        {"id": at, "image_id": 1, "category_id": 1, "bbox": [x, y, right - x, bottom - y], "iscrowd": at == 0}
        for at, (x, y, right, bottom) in enumerate([(500, 100, 600, 200), *BOXES])
    ]
    content = {"images": [{"id": 1, "file_name": "a.png", "width": 700, "height": 400}], "annotations": annotations}
    data = datasets.write_json(tmp_path / "a.json", content | {"categories": [{"id": 1, "name": "blue"}]})
    cv2.imwrite(tmp_path / "a.png", drawn())
    evaluator = Evaluator(open_dataset(data))
    assert evaluator.score([evaluator.detect_all(ShapeFinder())]).metrics["AP50"] < 0.7

    monkeypatch.setattr("openvocab.apis.evaluation.open_backend", lambda *_, **__: ShapeFinder())
    _, output, errors = cli("evaluate", "any", data, "--tile", SIZE, "--show-dir", tmp_path / "shown")
    assert json.loads(output)["AP50"] == 1
    header, row = (line.split() for line in errors.splitlines()[-3:-1])
    assert (header[-2:], row[-2:]) == (["images", "boxes"], ["1", str(len(BOXES))])
    truth, detections = np.hsplit(cv2.imread(tmp_path / "shown/000000_a.jpg"), 2)
    for half in (truth, detections):  # the red of a box's outline, which the image lacks
        assert half[35 + 318 - 3 : 35 + 318 + 3, 100:600, 2].max(0).min() > 50
