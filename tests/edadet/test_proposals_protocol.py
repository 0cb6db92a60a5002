"""On the `proposals` protocol, every proposal is scored by its objectness."""

import json

import numpy as np
import pytest
import torch

from openvocab.engine import jobs
from openvocab.files import read_json
from openvocab.models.loading import load_model
from tests import datasets
from tests.builders import TINY_DETR, edadet_config, save_lively, write_config


@pytest.mark.parametrize("changes", [{"objectness_power": 3.0}, {"background": None, "masks": True}])
def test_both_commands_give_every_proposal_with_its_objectness(tmp_path, shapes, cli, changes):
    content = datasets.detection(tmp_path / "images", ["cat"], count=1)
    data, model = datasets.write_json(tmp_path / "a.json", content), edadet_config(nms_iou=1.0, **changes)
    model_file = save_lively(tmp_path / "model.safetensors", model)

    seen = []
    proposer_type = type(load_model(model_file).build().proposer)

    def record(module, inputs, proposals):
        if isinstance(module, proposer_type):
            seen.append(proposals.objectness[0].sigmoid().sort(descending=True).values.numpy())

    with torch.nn.modules.module.register_module_forward_hook(record):
        status, output, errors = cli(
            "evaluate", model_file, data, "--protocol", "proposals", "--results", tmp_path / "evaluated.json"
        )
    assert status == 0, errors
    config = jobs.read_config(write_config(tmp_path, shapes, base="edadet/shapes.py"))
    config.model, config.test_dataloader.dataset = model, {"annotations": str(data)}
    config.test_evaluator = {"protocol": "proposals", "results_file": str(tmp_path / "tested.json")}
    assert jobs.test(config, model_file, tmp_path / "work") == pytest.approx(json.loads(output))

    for name in ("evaluated.json", "tested.json"):
        scores = [record["score"] for record in read_json(tmp_path / name)]
        assert len(scores) == TINY_DETR["queries"]
        np.testing.assert_allclose(scores, seen[-1], atol=1e-4)
