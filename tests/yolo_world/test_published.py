import hashlib
import json

import numpy as np
import pytest
import torch
import transformers
from mmengine.logging import MessageHub

from openvocab import Detector
from openvocab.errors import UserError
from openvocab.models.loading import load_model
from tests.shared import seeded, shared
from yolo_world import plugin, published


def authors_file(path, tower=None, zipped=True):
    state = {key: torch.from_numpy(value) for key, value in seeded().state_dict("v2-s").items()}
    hub = MessageHub("published")
    hub.update_scalar("train/loss", 1.0)
    hub.update_info("eta", np.float64(3))
    checkpoint = {
        "state_dict": state | (tower or {}),
        "meta": {"cfg": "raise SystemExit"},
        "message_hub": hub.state_dict(),
    }
    torch.save(checkpoint, path, _use_new_zipfile_serialization=zipped)
    return path


def test_a_checkpoint_uses_its_own_text_tower(tmp_path):
    torch.manual_seed(0)
    theirs = transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig()).eval()
    tower = {f"backbone.text_model.model.{key}": value for key, value in theirs.state_dict().items()}
    assert tower.keys() == json.loads(shared("reference/layouts/text-tower-clip-base.json").read_text()).keys()
    tower["backbone.text_model.model.text_model.embeddings.position_ids"] = torch.arange(77)[None]
    encoder = load_model(authors_file(tmp_path / "a.pth", tower, zipped=False)).build().text_encoder
    tokens = torch.tensor([[49406, 736, 2840, 49407]])  # red bus
    expected = torch.nn.functional.normalize(theirs(tokens).text_embeds).detach()
    np.testing.assert_allclose(encoder.embed(["Red  bus", "a longer prompt than that"])[:1], expected, atol=1e-5)


def test_a_named_model_is_fetched_and_checked(tmp_path, monkeypatch):
    path, asked = authors_file(tmp_path / "a.pth"), []
    monkeypatch.setattr(published, "hf_hub_download", lambda *arguments: asked.append(arguments) or path)
    with pytest.raises(UserError, match="checksum"):
        Detector("yolo-world-v2.1-s-1280", ["dog"])
    assert asked == [("wondervictor/YOLO-World-V2.1", "s_stage2-4466ab94.pth")]
    model = published.download("any", f"s-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth", 1280)
    assert model.build().settings.input_size == 1280


def test_a_checkpoint_that_lacks_a_key_is_refused(tmp_path, refused, shapes):
    checkpoint = {key: torch.from_numpy(value) for key, value in seeded().state_dict("v2-s").items()}
    del checkpoint["neck.top_down_layers.1.attn_block.bias"]
    torch.save({"state_dict": checkpoint}, tmp_path / "a.pth")
    assert "missing: neck.top_down_layers.1.attn_block.bias" in refused(
        "predict", tmp_path / "a.pth", shapes / "val/00000.png"
    )


def test_the_names_and_files_are_the_published_ones(cli):
    page, listed = shared("yolo-world.md").read_text(), cli("models")[1]
    for name, file in plugin.FILES.items():
        assert f"`{file}`" in page if name.startswith("v2.1") else f"`yolo-world-{name}` | `{file}`" in page
        assert f"yolo-world-{name} " in listed
