"""Backbones of MMDetection, MMYOLO and timm, under both detectors."""

import os
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch.nn import functional

from openvocab import Detector
from openvocab.errors import UserError
from openvocab.models.building import build_detector
from openvocab.models.loading import load_model
from openvocab.models.model_file import SavedModel
from tests.builders import (
    assert_same_detections,
    edadet_config,
    lively,
    make_batch,
    random_image,
    save_lively,
    yolo_config,
)
from yolo_world.head import decode_boxes

SMALL = {"deepen_factor": 0.33, "widen_factor": 0.25}
RESNET = {"type": "mmdet.ResNet", "depth": 18}
SWIN = {"type": "SwinTransformer", "embed_dims": 8, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1)}
BACKBONES = {
    "yolov5": {"type": "YOLOv5CSPDarknet", **SMALL},
    "yolov8 with a mean": {"type": "YOLOv8CSPDarknet", **SMALL, "pixel_norm": {"mean": (90, 110, 130), "bgr": True}},
    "yolox": {"type": "YOLOXCSPDarknet", **SMALL},
    "yolov6": {"type": "YOLOv6EfficientRep", **SMALL},
    "resnet": RESNET | {"base_channels": 8, "stem_channels": 8},
    "swin": SWIN,
    "timm convnext": {"type": "TimmBackbone", "name": "test_convnext", "pretrained": False},
    "timm vit": {"type": "TimmBackbone", "name": "test_vit", "pretrained": False},
}
# The images that `lively` takes its statistics from. On others, a random network's logits are in the hundreds.
IMAGES = np.stack([random_image(128, 128, seed)[..., ::-1] for seed in range(2)])


def with_backbone(backbone):
    return yolo_config(backbone=backbone, neck={"type": "RepVLPAN", **SMALL})


def from_checkpoint(backbone, path, **options):
    return backbone | {"init_cfg": {"type": "Pretrained", "checkpoint": str(path), **options}}


def initialised(backbone):
    model = build_detector(with_backbone(backbone))
    model.init_weights()
    return model


@pytest.fixture(scope="module")
def resnet18(tmp_path_factory):
    """torchvision's classifier, and a training checkpoint that has it under a prefix."""
    network, path = torchvision.models.resnet18(), tmp_path_factory.mktemp("weights") / "resnet18.pth"
    network(torch.randn(2, 3, 64, 64))  # so that its statistics are not the initial ones
    torch.save({"state_dict": {f"backbone.{key}": value for key, value in network.state_dict().items()}}, path)
    return network.eval(), path


@pytest.mark.parametrize("name", BACKBONES)
@torch.no_grad()
def test_folded_equals_unfolded(name):
    model, pixels = lively(with_backbone(BACKBONES[name])), torch.from_numpy(IMAGES)
    text = torch.from_numpy(model.text_encoder.embed(["cat", "dog", ""]))
    embeddings = functional.pad(text, (0, model.learned.width))
    expected = model.predictions(pixels.flip(3).permute(0, 3, 1, 2) / 255, embeddings.expand(2, -1, -1))
    scores, places = expected.logits[..., :2].sigmoid().flatten(1).max(1)
    assert expected.logits.std(1).min() > 0.01

    folded = model.folded()
    vocabulary = folded.fold(embeddings[:2])
    logits = [folded.logits(at, x, vocabulary).flatten(1, 2) for at, x in enumerate(folded.maps(pixels, vocabulary))]
    torch.testing.assert_close(torch.cat(logits, 1), expected.logits[..., :2], atol=5e-3, rtol=1e-3)
    best = folded.forward_dense(pixels, vocabulary, torch.tensor(0.0), 1)
    torch.testing.assert_close(best.scores[:, 0], scores, atol=1e-3, rtol=0)
    boxes = decode_boxes(expected.bins, expected.anchors)[[0, 1], places // 2]
    torch.testing.assert_close(best.boxes[:, 0], boxes, atol=0.1, rtol=0)


def test_a_model_with_another_backbone_exports(tmp_path, cli):
    model = save_lively(tmp_path / "model.safetensors", with_backbone(BACKBONES["yolox"]))
    assert cli("export", model, "--out", tmp_path / "model.onnx", "--prompts", "cat", "dog")[0] == 0
    expected = Detector(model, ["cat", "dog"], engine="torch", precision="fp32")(IMAGES[0])
    assert_same_detections(Detector(tmp_path / "model.onnx", precision="fp32")(IMAGES[0]), expected)


@pytest.mark.parametrize("detector", ["yolo_world", "edadet"])
@pytest.mark.parametrize("backbone", [RESNET, {"type": "TimmBackbone", "name": "resnet18.a1_in1k"}])
@torch.no_grad()
def test_pretrained_features_equal_torchvisions_and_stay_so_in_a_model_file(resnet18, tmp_path, detector, backbone):
    (network, path), link = resnet18, tmp_path / "weights.pth"
    link.symlink_to(path)
    backbone = from_checkpoint(backbone, link, prefix="backbone")
    config = with_backbone(backbone) if detector == "yolo_world" else edadet_config()
    if detector == "edadet":
        config["proposer"]["backbone"] = backbone
    model = build_detector(config)
    model.init_weights()
    SavedModel(config, model.state_dict()).write(tmp_path / "model.safetensors")
    link.unlink()

    images = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255
    normalised = torchvision.transforms.functional.normalize(images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = torch.nn.Sequential(*list(network.children())[:-2])(normalised)
    opened = load_model(tmp_path / "model.safetensors").build()
    if detector == "edadet":
        maps = opened.proposer.stages(images)
    else:
        maps = opened.backbone_adapter(opened.backbone, opened.backbone_adapter.normalise(images))
    torch.testing.assert_close(maps[-1], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [
        (BACKBONES["yolox"], [0, 51, 255]),
        (BACKBONES["resnet"] | {"style": "caffe"}, [-103.53, 51 - 116.28, 255 - 123.675]),
        (BACKBONES["timm vit"], [1, -0.6, -1]),
        (BACKBONES["yolov5"] | {"pixel_norm": {"mean": (5, 1, 0), "std": (2, 2, 2)}}, [125, 25, 0]),
    ],
)
def test_a_backbone_reads_pixels_in_its_own_way(backbone, expected):
    adapter = build_detector(with_backbone(backbone)).backbone_adapter
    assert adapter.normalise(torch.tensor([1, 0.2, 0]).view(1, 3, 1, 1)).flatten().tolist() == pytest.approx(expected)


def test_a_timm_classifiers_file_fills_its_feature_extractor(tmp_path):
    network = timm.create_model("test_convnext")
    safetensors.torch.save_file(network.state_dict(), tmp_path / "model.safetensors")
    model = initialised(from_checkpoint(BACKBONES["timm convnext"], tmp_path / "model.safetensors"))
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(model.backbone(images)[-1], network.forward_features(images))


def test_a_url_is_downloaded_once(resnet18, tmp_path, monkeypatch):
    network, path = resnet18
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=path.parent)) as server:
        Thread(target=server.handle_request, daemon=True).start()
        backbone = from_checkpoint(RESNET, f"http://127.0.0.1:{server.server_port}/{path.name}", prefix="backbone.")
        initialised(backbone)
    assert torch.equal(initialised(backbone).backbone.conv1.weight, network.conv1.weight)


def test_swin_takes_a_classifier_in_its_authors_layout(tmp_path):
    network = timm.models.SwinTransformer(embed_dim=8, depths=(1, 1, 1, 1), num_heads=(1, 1, 1, 1)).eval()
    state = network.state_dict()
    for key in [key for key in state if "downsample" in key]:  # timm has moved it to the start of the next stage
        stage = int(key.split(".")[1])
        state[key.replace(f"layers.{stage}", f"layers.{stage - 1}")] = state.pop(key)
    torch.save({"model": state}, tmp_path / "swin.pth")
    model = initialised(from_checkpoint(SWIN | {"convert_weights": True}, tmp_path / "swin.pth")).eval()
    images = torch.randn(1, 3, 224, 224)
    expected = network.forward_features(images).permute(0, 3, 1, 2)
    torch.testing.assert_close(model.backbone(images)[-1], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_frozen_backbone_has_no_gradients_and_keeps_its_statistics(frozen):
    model = build_detector(with_backbone(BACKBONES["resnet"] | {"norm_eval": False, "frozen": frozen})).train()
    model.prepare_training(["a", "b"], model.device)
    sum(model(make_batch(IMAGES, [[0, 1, 10, 10, 50, 60]], 2)).values()).backward()
    assert all((each.grad is None) == frozen for each in model.backbone.parameters())
    assert model.backbone.bn1.running_mean.any() != frozen
    assert all(each.grad is not None for each in model.projections.parameters())


@pytest.mark.parametrize(
    ("backbone", "prefix", "message"),
    [
        (RESNET, None, r"missing: conv1.weight.*Its keys are backbone.conv1.weight"),
        (RESNET, "model", "starts with 'model.'"),
        (RESNET | {"depth": 34}, "backbone.", "missing: layer1.2.conv1.weight"),
        (BACKBONES["resnet"], "backbone.", "of another shape: conv1.weight"),
        ({"type": "CSPNeXt", **SMALL}, None, "pixel_norm"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(resnet18, backbone, prefix, message):
    with pytest.raises(UserError, match=message):
        initialised(from_checkpoint(backbone, resnet18[1], prefix=prefix))


def test_a_deeper_networks_weights_are_an_error(resnet18, tmp_path):
    torch.save(resnet18[0].state_dict() | {"layer1.2.conv1.weight": torch.zeros(1)}, tmp_path / "deeper.pth")
    with pytest.raises(UserError, match=r"unexpected: layer1\.2\.conv1\.weight"):
        initialised(from_checkpoint(RESNET, tmp_path / "deeper.pth"))


def test_a_checkpoint_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    torch.save({"state_dict": MakesFolder()}, tmp_path / "weights.pth")
    with pytest.raises(UserError, match="refused"):
        initialised(from_checkpoint(SWIN, tmp_path / "weights.pth"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (SWIN | {"out_indices": (0, 1)}, r"strides \[4, 8\].*out_indices"),
        (SWIN | {"pixel_norm": {"means": (0, 0, 0)}}, "Did you mean mean"),
        (SWIN | {"pretrained": "weights.pth"}, "init_cfg"),
        (from_checkpoint(SWIN, "absent.pth"), "absent.pth could not be read"),
        (from_checkpoint(SWIN, "torchvision://resnet_50"), "Did you mean resnet50"),
    ],
)
def test_a_mistake_in_the_backbones_config_is_named(backbone, message):
    with pytest.raises(UserError, match=message):
        initialised(backbone)
