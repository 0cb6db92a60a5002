import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest

from openvocab import Detector
from openvocab.errors import UserError
from tests.builders import assert_same_detections, random_image, save_lively, yolo_config
from tests.onnx_operators import broken_rules

IMAGES = [random_image(1280, 720), random_image(333, 500, 1)]
PROMPTS = [["cat", "kitten"], "dog", "red bus"]


def reference(model, prompts):
    return Detector(model, prompts, engine="torch", precision="fp32")(IMAGES)


@pytest.mark.parametrize(
    ("version", "name", "options"),
    [
        ("v1", "a.onnx", []),
        ("v2", "a.onnx", ["--nms"]),
        ("v1", "a.xml", ["--nms"]),
        ("v2", "a", ["--format", "openvino"]),
    ],
)
def test_a_baked_export_gives_pytorchs_detections(tmp_path, cli, version, name, options):
    model = save_lively(tmp_path / "model.safetensors", yolo_config(version, masks=True))
    (tmp_path / "prompts.json").write_text(json.dumps(PROMPTS))
    assert cli("export", model, "--out", tmp_path / name, "--prompts-file", tmp_path / "prompts.json", *options)[0] == 0
    exported = Detector(tmp_path / name, precision="fp32")
    assert exported.names == ["cat", "dog", "red bus"]
    for batch_size in (1, 2):
        exported.predictor.backend.batch_size = batch_size
        for found, expected in zip(exported(IMAGES), reference(model, PROMPTS), strict=True):
            assert_same_detections(found, expected)
            assert np.mean(found.mask[0] != expected.mask[0]) < 1e-3
    exported.predictor.score_thr = 1
    assert len(exported(IMAGES[0])) == 0
    with pytest.raises(UserError, match="baked in, and lacks 'cup'"):
        exported.set_prompts(["cup"])
    if name == "a.onnx":
        assert not broken_rules(tmp_path / name)


@pytest.mark.parametrize(("version", "name"), [("v1", "a.onnx"), ("v2", "a.xml")])
def test_an_export_takes_new_prompts_without_torch(tmp_path, model_file, cli, refused, monkeypatch, version, name):
    model = save_lively(tmp_path / "model.safetensors", yolo_config(version, text_encoder={"type": "ClipTextEncoder"}))
    assert cli("export", model, "--out", tmp_path / name)[0] == 0
    prompt_lists = [["a striped umbrella"], [f"thing {number}" for number in range(85)]]
    expected = [reference(model, prompts) for prompts in prompt_lists]
    monkeypatch.setenv("OPENVOCAB_CACHE", str(tmp_path / "empty cache"))
    exported = Detector(tmp_path / name, prompt_lists[0], precision="fp32")
    for prompts, own in zip(prompt_lists, expected, strict=True):
        exported.set_prompts(prompts)
        assert_same_detections(exported(IMAGES[0])[:50], own[0][:50])

    cv2.imwrite(str(tmp_path / "a.png"), IMAGES[0])
    script = """
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
sys.modules |= dict.fromkeys(["torch", "mmengine", "mmcv", "mmdet", "mmyolo"])
from openvocab.cli import main
sys.exit(main())"""
    arguments = ["predict", name, "a.png", "--prompts", "never seen", "--save-dir", "out"]
    run = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["width"] == 1280

    # A baked export in its place takes its parts away, but not a whole export that has the name of one.
    other = shutil.copy(tmp_path / name, tmp_path / name.replace(".", ".text2."))
    assert f"{other} exists" in refused("export", model, "--out", tmp_path / name)
    assert cli("export", model_file, "--out", tmp_path / name, "--prompts", "dog")[0] == 0
    assert list(tmp_path.glob("a.*.*")) == [other]


def test_int8_prints_the_ap_before_and_after(tmp_path, model_file, shapes, cli):
    options = ["--prompts", "red circle", "dog", "--int8", shapes / "val.json"]
    status, output, _ = cli("export", model_file, "--out", tmp_path / "a.onnx", *options)
    assert status == 0
    assert "AP on 9 images" in output
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "a.onnx").graph.node}
    assert len(Detector(tmp_path / "a.onnx")(IMAGES[0]))


def test_a_missing_extra_says_what_to_install(tmp_path, model_file, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install 'openvocab[openvino]'" in refused("export", model_file, "--out", tmp_path / "a.xml")
    assert "pip install 'openvocab[demo]'" in refused("demo", model_file)
