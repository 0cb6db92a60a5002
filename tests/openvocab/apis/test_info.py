import json

import pytest
import torch

from openvocab.apis.info import speed
from openvocab.apis.info.missing import missing_files
from openvocab.models.building import build_detector
from openvocab.models.loading import load_model
from tests.builders import write_config


@pytest.fixture
def info(cli, tmp_path, monkeypatch):
    """Runs the command, and gives its exit status, what it printed and what it wrote."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(speed, "_FEWEST_SECONDS", 0)

    def run(*arguments):
        status, output, errors = cli("info", *arguments, "--out", "info.json")
        return status, output + errors, json.loads((tmp_path / "info.json").read_text())

    return run


def test_a_config_is_measured_without_its_data_and_weights(info, monkeypatch):
    monkeypatch.setenv("OPENVOCAB_DATA", "disk")
    options = ["model.input_size=64", "model.text_encoder.pretrained=weights/clip.bin", "load_from=first.safetensors"]
    status, text, written = info("configs/yolo_world/pretrain/v1_s.py", "--cfg-options", *options)
    assert status == 2
    assert round(written["parameters"] / 1e6) == 13  # the paper's Table 2
    assert written["gflops"] > 0 < written["images_per_second"]
    assert written["config"]["model"]["input_size"] == 64
    expected = {"disk/gqa/images", "disk/objects365v1/objects365_train.json", "weights/clip.bin", "first.safetensors"}
    assert expected < set(written["missing"])
    assert all(f"\n  {path}" in text for path in written["missing"])


def test_gflops_are_those_of_the_convolutions(info, shapes, tmp_path):
    status, _, written = info(write_config(tmp_path, shapes))
    assert (status, written["missing"]) == (0, [])
    detector, counted = build_detector(written["config"]["model"]).eval(), []
    for conv in detector.modules():
        if isinstance(conv, torch.nn.Conv2d):
            conv.register_forward_hook(lambda conv, _, output: counted.append(output.numel() * conv.weight[0].numel()))
    detector.predictions(torch.zeros(1, 3, 64, 64), torch.ones(1, 80, 32 + detector.learned.width))
    assert written["gflops"] == pytest.approx(2 * sum(counted) / 1e9, rel=0.05)


def test_a_model_file_and_an_export(info, cli, refused, model_file):
    status, _, written = info(model_file)
    weights = [value for key, value in load_model(model_file).state.items() if "running_" not in key]
    assert (status, written["parameters"]) == (0, sum(each.numel() for each in weights if each.is_floating_point()))
    assert "Leave it out" in refused("info", model_file, "--cfg-options", "model.input_size=64")
    assert cli("export", model_file, "--out", "a.onnx", "--prompts", "dog")[0] == 0
    status, _, written = info("a.onnx")
    assert (status, written["parameters"], written["config"]["classes"]) == (0, None, ["dog"])
    assert written["images_per_second"] > 0


def test_missing_files_are_found_in_every_kind_of_section(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENVOCAB_DATA", "disk")
    (tmp_path / "disk/voc/there").mkdir(parents=True)
    stock = {"data_root": "data/voc", "ann_file": "a.json", "data_prefix": {"img": "there", "seg": "masks"}}
    ours = {"annotations": "data/b.json", "model_boxes": [{"results": "boxes.json"}]}
    config = {
        "train_dataloader": {"dataset": [{"type": "RepeatDataset", "dataset": stock}, ours, ours]},
        "val_evaluator": [{"ann_file": "data/c.json"}, {"results_file": "written.json"}],
        "model": {
            "backbone": {"name": "resnet50.a1_in1k", "init_cfg": {"checkpoint": "r50.pth"}},
            "neck": {"init_cfg": {"checkpoint": "torchvision://resnet50"}},
            "text_encoder": {"name": "google-bert/bert-base-uncased"},
        },
        "load_from": "yolo-world-v2-s",
        "unused_helper": {"annotations": "data/d.json"},
    }
    expected = ["disk/voc/a.json", "disk/voc/masks", "disk/b.json", "boxes.json", "disk/c.json", "r50.pth"]
    assert missing_files(config) == expected


def test_a_hub_id_and_a_file_in_the_home_folder_are_not_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "there.pth").touch()
    model = {"backbone": {"checkpoint": "~/there.pth"}, "text_encoder": {"name": "~/gone"}}
    assert missing_files({"model": model, "load_from": "hf:someone/owl"}) == [str(tmp_path / "gone")]
