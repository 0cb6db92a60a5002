"""Prediction on a stand-in GPU gives the CPU's detections, and seldom waits for the device."""

from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from pycocotools import mask as rle
from torch.nn import functional

from openvocab.apis.detector import Detector
from openvocab.data.dataset import open_dataset
from openvocab.errors import UserError
from openvocab.evaluation.evaluator import Evaluator
from openvocab.extras import import_quietly
from openvocab.inference.candidates import Candidates, DenseCandidates, Selection
from openvocab.inference.letterbox import Letterbox
from openvocab.inference.masks import MaskInputs, decode_masks
from openvocab.inference.predictor import Predictor
from openvocab.inference.runtimes import OnnxGraph
from openvocab.media.drawing import as_detections
from openvocab.models import device_detection, device_masks
from openvocab.models.base import FoldedDetector
from openvocab.models.building import build_detector
from openvocab.models.device_nms import batch_nms
from openvocab.models.torch_backend import TorchBackend
from openvocab.text.vocabulary import Vocabulary
from openvocab.transfer import HostCopy
from tests.builders import assert_same_detections, edadet_config, lively, random_image, yolo_config
from tests.rehearsal import Rehearsal

CONFIGS = {
    "v1": yolo_config("v1", masks=True),
    "v2": yolo_config("v2", masks=True, extensions=[8], learned=["cat"]),
    "edadet": edadet_config(masks=True),
}
IMAGES = [random_image(200, 150, seed) for seed in range(2)]
SYNONYMS = Vocabulary.of([["cat", "kitten"], "dog", ["red bus", "coach"], "ignored"])
SYNONYMS.labels[-1] = -1


def model_of(name):
    if name != "plugin":
        return lively(CONFIGS[name])
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[3] / "examples/extension")
        import my_parts.grid  # noqa: F401
    torch.manual_seed(0)
    model = build_detector({"type": "GridDetector", "input_size": 128, "text_encoder": {"type": "HashTextEncoder"}})
    with torch.no_grad():
        model.network[-1].weight *= 30
        model.network[-1].bias[:4] = torch.tensor([-4, -4, 4, 4])
    return model.eval()


@contextmanager
def rehearsal():
    """A stand-in GPU, among whose waits are the reads of copies."""
    read = HostCopy.read
    with (
        Rehearsal("cuda") as gpu,
        mock.patch.object(HostCopy, "read", lambda own: gpu.waits.append("read") or read(own)),
    ):
        yield gpu


def counted(waits):
    """A plugin's own waits are its author's affair."""
    return [each for each in waits if "my_parts" not in each]


def predictor_of(engine, vocabulary=SYNONYMS, score_thr=0.01, limit=20):
    predictor = Predictor(engine, score_thr, limit)
    predictor.set_vocabulary(vocabulary)
    return predictor


def detect(predictor, images=IMAGES):
    return list(predictor.detect(map(predictor.prepare, images)))


def assert_same(found, expected, precision="fp32"):
    names, exact = list(map(str, range(1000))), precision == "fp32"
    for own, other in zip(found, expected, strict=True):
        assert [each.dtype for each in own[:3]] == [each.dtype for each in other[:3]]
        tolerances = {"pixels": 0.02, "score": 1e-4} if exact else {"pixels": 0.5, "score": 5e-3}
        assert_same_detections(as_detections(own, names), as_detections(other, names), **tolerances)
        assert (np.diff(own.scores) <= 0).all()
        assert (own.masks is None) == (other.masks is None)
        if own.masks is not None:
            keys = [np.column_stack([each.boxes, each.scores * 1e3, each.labels]) for each in (own, other)]
            partners = np.abs(keys[0][:, None] - keys[1]).sum(2).argmin(1)
            masks, wanted = own.masks.to_dense(), other.masks.to_dense()[partners]
            assert (masks != wanted).sum() <= 0.02 * wanted.sum()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", [*CONFIGS, "plugin"])
def test_a_batch_gives_the_cpus_detections_in_two_waits(name, precision):
    model = model_of(name)
    on_cpu = TorchBackend(model, precision)
    on_cpu.batch_size = len(IMAGES)  # so that both sides round alike
    expected = detect(predictor_of(on_cpu))
    with rehearsal() as gpu:
        model = model.to(gpu.device)
        for cuda_graphs in (False,) if name == "plugin" else (False, True):
            predictor = predictor_of(TorchBackend(model, precision, on_cpu.info, cuda_graphs))
            for _ in range(1 + cuda_graphs):
                with gpu.counting() as waits:
                    found = detect(predictor)
                assert len(counted(waits)) <= 2
                assert_same(found, expected, precision)
            assert gpu.replays == cuda_graphs


@pytest.mark.parametrize("name", [*CONFIGS, "plugin"])
def test_nothing_passes_a_threshold_of_one(name):
    model = model_of(name)
    with rehearsal() as gpu:
        found = detect(predictor_of(TorchBackend(model.to(gpu.device)), score_thr=1))
    assert [each.boxes.shape for each in found] == [(0, 4)] * 2
    assert all(each.masks is None or len(each.masks) == 0 for each in found)


@pytest.mark.parametrize(("name", "cuda_graphs"), [("v1", False), ("v2", True), ("edadet", True), ("plugin", False)])
def test_evaluation_gives_the_cpus_detections(name, cuda_graphs, shapes):
    evaluator, rows, model = Evaluator(open_dataset(shapes / "val.json")), range(4), model_of(name)
    expected = [found for _, found in evaluator.detect(TorchBackend(model), rows, 64)]
    with rehearsal() as gpu:
        engine = TorchBackend(model.to(gpu.device), cuda_graphs=cuda_graphs)
        engine.batch_size = 2
        with gpu.counting() as waits:
            found = [found for _, found in evaluator.detect(engine, rows, 64)]
    assert len(counted(waits)) <= 2 * 2
    assert gpu.replays == cuda_graphs
    assert_same(found, expected)


def test_graphs_follow_changes_between_calls(model_file):
    changes = [
        (["cat", "dog"], 0.1, IMAGES),
        (["cat", "dog"], 0.1, IMAGES[::-1]),
        (["red bus", "ant"], 0.2, IMAGES),
        ([["red bus", "ant"]], 0.01, IMAGES),
        (["cat", "dog", "ant"], 0.1, IMAGES[:1]),
        (["cat", "dog", "ant"], 0.1, [random_image(60, 200)]),
        (["cat", "dog"], 0.15, IMAGES),
    ]

    def results(**options):
        detector = Detector(model_file, "cat", size=64, max_detections=10, precision="fp32", engine="torch", **options)
        for prompts, detector.predictor.score_thr, images in changes:
            detector.set_prompts(prompts)
            yield from detect(detector.predictor, images)

    expected = list(results(device="cpu"))
    with rehearsal() as gpu, mock.patch("openvocab.hardware.choose_device", lambda _: gpu.device):
        found = list(results(device="cuda", cuda_graphs=True))
    assert gpu.replays == 4
    assert_same(found, expected)


def test_cuda_graphs_are_refused_where_they_cannot_run(model_file, shapes, refused):
    image = next(shapes.rglob("*.png"))
    assert "need an NVIDIA GPU" in refused("predict", model_file, image, "--cuda-graphs")
    assert "PyTorch" in refused("predict", model_file, image, "--cuda-graphs", "--engine", "onnx")
    model = model_of("plugin")
    with rehearsal() as gpu, pytest.raises(UserError, match="dense path"):
        TorchBackend(model.to(gpu.device), cuda_graphs=True)


def crowded_boxes(count, classes, spread):
    """Two images' boxes and labels, of which some are -1."""
    generator = torch.Generator().manual_seed(count)
    corners = torch.rand(2, count, 2, generator=generator) * spread
    sizes = 30 + 30 * torch.rand(2, count, 2, generator=generator)
    return torch.cat([corners, corners + sizes], 2), torch.randint(-1, classes, (2, count), generator=generator)


def kept_by_torchvision(boxes, labels, limit):
    rows = (labels >= 0).nonzero()[:, 0]
    return rows[torchvision.ops.batched_nms(boxes[rows].double(), -rows.double(), labels[rows], 0.7)][:limit]


@pytest.mark.parametrize(("count", "limit", "blocks"), [(1, 5, 1), (500, 1000, 1), (2500, 600, 3), (30_000, 50, 1)])
def test_batch_nms_equals_torchvisions(count, limit, blocks):
    boxes, labels = crowded_boxes(count, 3, 40)
    rows, is_exact = batch_nms(boxes, labels, torch.ones_like(labels, dtype=bool), 0.7, limit, blocks)
    assert is_exact.all()
    for image in range(2):
        assert torch.equal(rows[image][rows[image] >= 0], kept_by_torchvision(boxes[image], labels[image], limit))


class GivenCandidates(FoldedDetector):
    has_dense_path = True

    def forward_dense(self, pixels, vocabulary, score_thr, count):
        return DenseCandidates(*(vocabulary[name][:, :count] for name in Candidates._fields[1:4]))


@pytest.mark.parametrize("case", ["the last candidate counts", "a long chain", "a high limit"])
def test_the_host_finishes_what_the_device_could_not_without_another_wait(case):
    if case == "a long chain":  # each box overlaps the next
        boxes = (torch.arange(200.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 10, 10]))[None]
        labels, limit = torch.zeros(1, 200, dtype=torch.long), 300
    elif case == "a high limit":
        (boxes, labels), limit = crowded_boxes(2000, 50, 600), 5000
    else:
        (boxes, labels), limit = crowded_boxes(30_000, 2, 5), 1000
        boxes[:, -1], labels[:, -1] = boxes[:, -1] + 500, 0
    scores = torch.linspace(1, 0.1, labels.shape[1]).expand_as(labels)
    with rehearsal() as gpu:
        given = {"labels": labels + 1, "scores": scores.clone(), "boxes": boxes}
        given = {name: each.to(gpu.device) for name, each in given.items()}
        detection = device_detection.DeviceDetection(GivenCandidates(), gpu.device, cuda_graphs=False)
        with gpu.counting() as waits:
            found = detection(boxes, given, Selection(torch.arange(-1, 50, device=gpu.device), 0.1, 0.7, limit))
    assert len(waits) == 1
    for image, best in enumerate(found):
        np.testing.assert_equal(
            best.boxes, boxes[image, kept_by_torchvision(boxes[image], labels[image], limit)].numpy()
        )


def test_masks_on_the_device_equal_the_hosts_in_any_number_of_steps(monkeypatch):
    for name, value in {"_TILES_PER_STEP": 7, "_MASKS_PER_STEP": 2, "_TILES_PER_TRANSFER": 100}.items():
        monkeypatch.setattr(device_masks, name, value)
    torch.manual_seed(0)
    shares = np.float32([[0, 0, 1, 1], [0.1, 0.33, 0.5, 0.9], [0.5, 0.5, 0.5, 0.6], [1, 1, 1, 1], [0.7, 0.1, 1, 0.3]])
    images = []
    for size in [(1280, 720), (333, 500), (50, 90)]:
        letterbox = Letterbox.fit(np.empty((*size[::-1], 3)), 256, square=False)
        cells = [side // 4 for side in letterbox.canvas[::-1]]
        prototypes = functional.interpolate(torch.randn(1, 8, 12, 12), cells, mode="bicubic")[0]
        images.append(MaskInputs(torch.randn(5, 8), prototypes, shares * (size * 2), letterbox))
    for found, (coefficients, prototypes, *rest) in zip(
        device_masks.decode_masks_on_device(images), images, strict=True
    ):
        expected = decode_masks(coefficients.numpy(), prototypes.numpy(), *rest)
        for own, other in zip(*(rle.decode(each.to_coco_rle()).T for each in (found, expected)), strict=True):
            assert (own != other).sum() <= 0.01 * other.sum()


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtime_never_takes_the_cpu_for_a_gpu_in_silence(stored, monkeypatch, caplog):
    runtime = import_quietly("onnxruntime")
    path = min(stored.rglob("*.onnx"))
    with pytest.raises(UserError, match="Install onnxruntime-gpu"):
        OnnxGraph(path, device="cuda")
    # Listed, and yet it does not load, as when cuDNN is missing.
    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"])
    with pytest.raises(UserError, match="could not start on cuda:1"):
        OnnxGraph(path, device="cuda:1")
    with pytest.raises(UserError, match="can't use mps"):
        OnnxGraph(path, device="mps")
    assert not OnnxGraph(path).session._enable_fallback
    assert "runs on the CPU" in caplog.text
