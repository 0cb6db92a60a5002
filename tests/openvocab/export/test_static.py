"""Exports of fixed shapes, against the dynamic export, PyTorch, TensorRT's rules and ncnn."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from openvocab import Detector
from openvocab.apis import exporting
from openvocab.errors import UserError
from openvocab.extras import import_quietly
from openvocab.inference.runtimes import OnnxGraph, OpenVinoGraph
from openvocab.media.images import read_image
from openvocab.models import prompt_scan
from openvocab.models.building import build_detector
from openvocab.models.model_file import SavedModel
from tests.builders import assert_same_detections, edadet_config, lively, random_image, save_lively, yolo_config
from tests.onnx_operators import broken_rules
from tests.shared import ROOT
from yolo_world import folding

IMAGES = [random_image(320, 180), random_image(200, 300, 1), random_image(128, 128, 2)]
# With 336 places, more pairs than TensorRT's TopK can give.
PROMPTS = ["cat|kitten", *(f"thing {number}" for number in range(12))]


def assert_same_masks(found, expected):
    nearest = np.abs(found.xyxy[0] - expected.xyxy).max(1).argmin()
    assert found.mask[0].any()
    assert np.mean(found.mask[0] != expected.mask[int(nearest)]) < 1e-3


def test_the_rules_reject_an_export_of_the_first_release(stored):
    assert broken_rules(stored / "export.onnx") >= {"Transpose has a tensor of UINT8", "CumSum is not of floats"}
    assert "NonZero has no fixed shape" in broken_rules(stored / "export.onnx", static=True)


@pytest.mark.parametrize(
    ("kind", "constants", "attributes", "outputs", "rule"),
    [
        ("TopK", [[3841]], {}, 2, "TopK's K is not a constant of at most 3840"),
        ("TopK", [[5]], {"sorted": 0}, 2, "TopK is not sorted"),
        ("QuantizeLinear", [np.float32(1), np.int8(3)], {}, 1, "QuantizeLinear's zero point is not 0"),
        ("QuantizeLinear", [np.float32(1), np.uint8(0)], {}, 1, "QuantizeLinear has a tensor of UINT8"),
        ("Cast", [], {"to": TensorProto.DOUBLE}, 1, "Cast has a tensor of DOUBLE"),
    ],
)
def test_each_rule_can_fail(tmp_path, kind, constants, attributes, outputs, rule):
    constants = [numpy_helper.from_array(np.asarray(value), f"c{at}") for at, value in enumerate(constants)]
    node = helper.make_node(kind, ["x", *(each.name for each in constants)], ["y", "z"][:outputs], **attributes)
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [4000])]
    graph = helper.make_graph([node], kind, inputs, [], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "a.onnx")
    assert broken_rules(tmp_path / "a.onnx", static=True) == {rule}


def test_a_static_export_gives_the_dynamic_ones_detections(tmp_path, model_file, cli, monkeypatch):
    status, _, errors = cli("export", model_file, "--out", tmp_path / "dynamic.onnx", "--prompts", *PROMPTS)
    assert (status, "padding" in errors) == (0, False)
    monkeypatch.setattr(prompt_scan, "LARGE_VOCABULARY", 8)  # so that the neck scans the prompts
    monkeypatch.setattr(prompt_scan, "PROMPTS_PER_STEP", 8)
    status, _, errors = cli("export", model_file, "--out", tmp_path / "a.onnx", "--static", 2, "--prompts", *PROMPTS)
    assert (status, "`predict --square` gives the export's results" in errors) == (0, True)
    assert "misplace" not in errors
    assert not broken_rules(tmp_path / "a.onnx", static=True)
    shapes_by_name = {each.name: each.shape for each in OnnxGraph(tmp_path / "a.onnx").session.get_outputs()}
    assert (shapes_by_name["scores"], shapes_by_name["boxes"]) == ([2, 3840], [2, 3840, 4])

    dynamic = Detector(tmp_path / "dynamic.onnx", square=True)
    expected = dynamic(IMAGES)
    for engine, batch_size in (("onnx", 3), ("openvino", 2)):
        static = Detector(tmp_path / "a.onnx", engine=engine)
        static.predictor.backend.batch_size = batch_size
        for found, wanted in zip(static(IMAGES), expected, strict=True):
            assert_same_detections(found, wanted, pixels=0.01, score=1e-4)
            assert_same_masks(found, wanted)
    assert len(static(IMAGES[0], score_thr=1)) == 0


@pytest.mark.slow
def test_a_full_size_static_export_ranks_many_prompts_in_parts(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(folding, "_LOGITS_AT_ONCE", 8400 * 100)
    names, state = [f"thing {number}" for number in range(250)], lively(yolo_config()).state_dict()
    for level in range(3):  # or the best scores would all be 1
        state[f"bbox_head.cls_contrasts.{level}.logit_scale"] -= 10
    SavedModel(yolo_config(), state, names, names).write(model := tmp_path / "model.safetensors")
    image, options = random_image(640, 640), {"score_thr": 0, "precision": "fp32"}
    assert cli("export", model, "--out", tmp_path / "a.onnx", "--static", "--size", 640)[0] == 0
    assert not broken_rules(tmp_path / "a.onnx", static=True)
    expected = Detector(model, size=640, engine="torch", **options)(image)
    assert expected.confidence[0] > expected.confidence[99] + 0.01
    for engine in ("onnx", "openvino"):
        found = Detector(tmp_path / "a.onnx", engine=engine, max_detections=100, **options)(image)
        assert_same_detections(found, expected, subset=True)


@pytest.mark.slow
def test_a_static_edadet_gives_pytorchs_detections(tmp_path, cli):
    model = save_lively(tmp_path / "model.safetensors", edadet_config())
    assert cli("export", model, "--out", tmp_path / "a.onnx", "--static", 2, "--prompts", *PROMPTS)[0] == 0
    assert not broken_rules(tmp_path / "a.onnx", static=True)
    expected = Detector(model, ", ".join(PROMPTS), score_thr=1e-5, precision="fp32", square=True)(IMAGES)
    for found, wanted in zip(Detector(tmp_path / "a.onnx", score_thr=1e-5)(IMAGES), expected, strict=True):
        assert_same_detections(found, wanted, score=1e-5)


@pytest.mark.slow
def test_the_parts_of_edadet_zero_export_for_any_shape(tmp_path, cli, monkeypatch):
    towers = [{"type": "RandomDenseClip", "vit": True, "zoom": 0.75, "dim": 16}, {"type": "RandomDenseClip", "dim": 16}]
    config = edadet_config(proposer={"type": "PublicDetrProposer"}, clip={"type": "JoinedDenseClip", "towers": towers})
    SavedModel(config, build_detector(config).state_dict()).write(model := tmp_path / "model.safetensors")
    assert cli("export", model, "--out", tmp_path / "a.xml", "--prompts", "cat", "dog")[0] == 0
    expected = Detector(model, "cat, dog", score_thr=0, precision="fp32")(IMAGES)
    for found, wanted in zip(Detector(tmp_path / "a.xml", score_thr=0)(IMAGES), expected, strict=True):
        assert_same_detections(found, wanted, pixels=0.01, score=1e-5)
    monkeypatch.setattr(exporting, "export", lambda *_, **__: [])
    errors = cli("export", model, "--out", tmp_path / "a.xml", "--static", "--prompts", "cat", "dog")[2]
    assert re.search("misplace many boxes.* or leave out --static", errors)


@pytest.mark.slow
def test_export_says_when_a_backbone_allows_only_squares(tmp_path, cli):
    config = edadet_config()
    config["proposer"]["backbone"] = {"type": "TimmBackbone", "name": "convnext_atto", "pretrained": False}
    model = save_lively(tmp_path / "model.safetensors", config)
    status, _, errors = cli("export", model, "--out", tmp_path / "a.onnx", "--prompts", "cat", "dog")
    assert (status, "This model's export takes only squares" in errors) == (0, True)
    expected = Detector(model, "cat, dog", score_thr=1e-6, precision="fp32", square=True)(IMAGES[0])
    assert_same_detections(Detector(tmp_path / "a.onnx", score_thr=1e-6)(IMAGES[0]), expected, score=1e-5)


def test_a_raw_export_has_the_models_classes_and_no_integers(tmp_path, model_file, cli):
    assert cli("export", model_file, "--out", tmp_path / "a.onnx", "--static", "--raw")[0] == 0
    assert not broken_rules(tmp_path / "a.onnx", static=True)
    assert not {node.op_type for node in onnx.load(tmp_path / "a.onnx").graph.node} & {"TopK", "Cast", "ReduceSum"}
    expected = Detector(model_file, square=True, engine="torch", precision="fp32")(IMAGES[:2])
    for found, wanted in zip(Detector(tmp_path / "a.onnx")(IMAGES[:2]), expected, strict=True):
        assert_same_detections(found, wanted, pixels=0.01, score=1e-4)
        assert_same_masks(found, wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--static", 0], "It must be from 1 to"),
        (["--static", "--nms"], "Give --static or --nms"),
        (["--raw"], "Add --static"),
    ],
)
def test_options_that_do_not_go_together_are_refused(tmp_path, model_file, refused, options, message):
    assert message in refused("export", model_file, "--out", tmp_path / "a.onnx", *options)


def test_what_a_model_lacks_for_a_static_export_is_named(tmp_path, refused):
    model = save_lively(tmp_path / "model.safetensors", edadet_config(), classes=())
    assert "Give --prompts" in refused("export", model, "--out", tmp_path / "a.onnx", "--static")
    assert "without --raw" in refused("export", model, "--out", tmp_path / "a.onnx", "--static", "--raw")
    assert not (tmp_path / "a.onnx").exists()


def test_openvino_is_given_no_signed_activations(tmp_path):
    graph = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17], metadata_props: ["openvocab": "{}"]>
        signed (float[1, 1, 4, 8] x) => (float[1, 1, 4, 8] y) <float scale = {0.1}, int8 zero = {0}> {
            levels = QuantizeLinear(x, scale, zero)
            y = DequantizeLinear(levels, scale, zero)
        }"""
    )
    onnx.save(graph, tmp_path / "a.onnx")
    loaded, x = OpenVinoGraph(tmp_path / "a.onnx"), np.arange(-16, 16, dtype=np.float32).reshape(1, 1, 4, 8)
    types = {op.get_output_element_type(0).get_type_name() for op in loaded.model.get_ops()}
    assert types & {"i8", "u8"} == {"u8"}
    np.testing.assert_allclose(loaded({"x": x})["y"], x.clip(-12.8, 12.7), atol=1e-5)


@pytest.mark.slow
def test_static_int8_keeps_the_rules_and_both_backends_compute_it(tmp_path, model_file, shapes, cli):
    options = ["--static", 2, "--raw", "--prompts", "red circle", "dog"]
    assert cli("export", model_file, "--out", tmp_path / "fp32.onnx", *options)[0] == 0
    status, output, _ = cli("export", model_file, "--out", tmp_path / "a.onnx", *options, "--int8", shapes / "val.json")
    assert (status, "AP on 9 images" in output) == (0, True)
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "a.onnx").graph.node}
    assert not broken_rules(tmp_path / "a.onnx", static=True)
    predictor = Detector(tmp_path / "a.onnx").predictor
    images = [predictor.prepare(read_image(each)).pixels for each in sorted(shapes.glob("val/*"))[:2]]
    inputs = {"pixels": np.stack(images).transpose(0, 3, 1, 2).astype(np.float32, order="C")}
    exact = OnnxGraph(tmp_path / "fp32.onnx")(inputs)["scores"]
    for runtime in (OnnxGraph, OpenVinoGraph):
        scores = runtime(tmp_path / "a.onnx")(inputs)["scores"]
        assert np.corrcoef(scores.ravel(), exact.ravel())[0, 1] > 0.97  # 0.02 if OpenVINO is given the file as it is
    openvino = import_quietly("openvino")
    openvino.save_model(openvino.Core().read_model(tmp_path / "a.onnx"), tmp_path / "converted.xml")
    with pytest.raises(UserError, match="signed INT8 activations"):
        Detector(tmp_path / "converted.xml")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_raw_export_converts_and_runs_in_ncnn(tmp_path, cli, version):
    import ncnn

    model = save_lively(tmp_path / "model.safetensors", yolo_config(version, masks=True))
    assert cli("export", model, "--out", tmp_path / "phone.onnx", "--static", "--raw")[0] == 0
    documented = re.search(r"^    pnnx (.*)$", (ROOT / "docs/export.md").read_text(encoding="utf-8"), re.M)[1]
    command = [Path(sys.executable).with_name("pnnx"), *shlex.split(documented)]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    net = ncnn.Net()
    assert net.load_param(str(tmp_path / "phone.ncnn.param")) == net.load_model(str(tmp_path / "phone.ncnn.bin")) == 0

    def run_in_ncnn(inputs):
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(inputs["pixels"][0]).clone())
            names = enumerate(["scores", "boxes", "coefficients", "prototypes"])
            return {name: np.array(extractor.extract(f"out{at}")[1])[None] for at, name in names}

    on_phone = Detector(tmp_path / "phone.onnx")
    on_phone.predictor.backend.network = run_in_ncnn
    expected = Detector(model, square=True, engine="torch", precision="fp32")(IMAGES)
    for found, wanted in zip(on_phone(IMAGES), expected, strict=True):
        assert_same_detections(found, wanted)
        assert_same_masks(found, wanted)
