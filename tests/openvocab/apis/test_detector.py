import numpy as np
import pytest
import supervision
from PIL import Image

from openvocab import Detector
from openvocab.errors import UserError
from openvocab.files import cache_path
from tests.builders import assert_same_detections, random_image, save_lively, yolo_config

IMAGE = random_image(200, 120)


@pytest.fixture(scope="module")
def detector(model_file):
    return Detector(model_file, engine="torch", precision="fp32")


def test_results_are_supervisions_best_first_and_inside_the_image(detector):
    found = detector(IMAGE)
    assert isinstance(found, supervision.Detections)
    assert found.data["class_name"].tolist() == [["cat", "dog", "red bus"][label] for label in found.class_id]
    assert (np.diff(found.confidence) <= 0).all()
    assert 0.25 < found.confidence.min() < found.confidence.max()
    assert (found.xyxy >= 0).all()
    assert (found.xyxy <= [200, 120] * 2).all()
    assert found.mask.shape == (len(found), 120, 200)
    assert detector([]) == []


def test_every_kind_of_image_gives_the_boxes_of_the_upright_one(detector, tmp_path):
    upright, grey, exif = Image.fromarray(IMAGE[..., ::-1]), IMAGE[..., 0], Image.Exif()
    exif[0x0112] = 6
    kinds = {
        "alpha.png": (upright.convert("RGBA"), {}, IMAGE),
        "turned.png": (upright.transpose(Image.Transpose.ROTATE_90), {"exif": exif}, IMAGE),
        "turned.tif": (upright.transpose(Image.Transpose.ROTATE_90), {"exif": exif}, IMAGE),
        "cmyk.tif": (upright.convert("CMYK"), {}, IMAGE),
        "grey.png": (Image.fromarray(grey), {}, np.dstack([grey] * 3)),
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}, np.dstack([grey] * 3)),
    }
    for name, (image, options, plain) in kinds.items():
        image.save(tmp_path / name, **options)
        for found in detector([tmp_path / name, Image.open(tmp_path / name)]):
            assert_same_detections(found, detector(plain), pixels=0, score=0)
    assert_same_detections(detector(grey), detector(np.dstack([grey] * 3)), pixels=0, score=0)
    for wrong in (IMAGE / 255, IMAGE.transpose(2, 0, 1), IMAGE[:0], None):
        with pytest.raises(UserError, match="Expected a"):
            detector(wrong)


@pytest.mark.parametrize("engine", ["torch", "auto"])
def test_the_order_of_prompts_and_images_changes_nothing(model_file, engine):
    prompts, images = ["cat", "dog", "red bus", "cup"], [IMAGE, random_image(200, 120, 1), random_image(90, 200, 2)]
    detector = Detector(model_file, prompts, engine=engine)
    expected = [detector(each) for each in images]
    detector.set_prompts(prompts[::-1])
    for found, alone in zip(detector(images[::-1])[::-1], expected, strict=True):
        found.class_id = 3 - found.class_id
        assert_same_detections(found, alone, pixels=0, score=0)


def test_a_batch_gives_what_single_images_do(model_file):
    detector, images = (
        Detector(model_file, engine="torch", precision="fp32"),
        [random_image(99, 99, s) for s in range(3)],
    )
    expected = detector(images)
    detector.predictor.backend.batch_size = 8
    for found, alone in zip(detector(images), expected, strict=True):
        assert_same_detections(found, alone, pixels=0.05)


def test_synonyms_share_a_label_and_suppress_each_other(model_file):
    options = {"engine": "torch", "precision": "fp32"}
    once, twice = (Detector(model_file, each, **options)(IMAGE) for each in (["cat", "dog"], [["cat", "cat"], "dog"]))
    assert_same_detections(twice, once)


def test_the_converted_graph_is_cached_and_follows_its_model(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENVOCAB_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "model.safetensors"

    def check():
        converted, direct = (Detector(path, precision="fp32", engine=engine) for engine in ("auto", "torch"))
        for image in (IMAGE, random_image(70, 300)):
            assert_same_detections(converted(image), direct(image))
        return type(converted.predictor.backend).__name__

    for version in ("v1", "v2"):
        save_lively(path, yolo_config(version))
        assert check() == "GraphBackend"
    (graph,) = cache_path("graphs").rglob("model.onnx")
    graph.write_bytes(b"junk")
    assert check() == "GraphBackend"
    monkeypatch.setenv("OPENVOCAB_CACHE", str(path))
    assert check() == "TorchBackend"
