"""The detector beside transformers' own, and what counts as one of its models."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from openvocab.errors import UserError
from openvocab.inference.predictor import Predictor, embed
from openvocab.media.images import as_bgr
from openvocab.models.loading import load_model
from openvocab.models.torch_backend import TorchBackend
from openvocab.plugins import named_model
from owl_vit import published
from tests.builders import random_image
from tests.shared import shared

PROMPTS = ["cat", "dog", "red bus"]


class Rivals:
    """Both sides' (Q, P) scores, and (Q, 4) boxes in the image's pixels."""

    def __init__(self, source):
        saved = load_model(source)
        saved.config["text_encoder"]["templates"] = ["{}"]
        self.backend = TorchBackend(saved.build())
        self.processor = transformers.AutoProcessor.from_pretrained(source)
        self.model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(source)

    def ours(self, image, prompts, size=None):
        pixels, letterbox, _ = Predictor(self.backend, size=size).prepare(as_bgr(image))
        found = self.backend.run(pixels[None], self.backend.fold(embed(self.backend, prompts, {})), -1)
        return found.scores.view(-1, len(prompts)).numpy(), letterbox.to_original(found.boxes[:: len(prompts)].numpy())

    @torch.no_grad()
    def theirs(self, image, prompts, size=None):
        resized = {"size": {"height": size, "width": size}} if size else {}
        inputs = self.processor(text=[prompts], images=image, return_tensors="pt", **resized)
        outputs = self.model(**inputs, interpolate_pos_encoding=bool(size))
        (found,) = self.processor.post_process_grounded_object_detection(outputs, -1, [image.size[::-1]])
        return outputs.logits[0].sigmoid().numpy(), found["boxes"].numpy().clip(0, image.size * 2)


@pytest.mark.parametrize(
    ("width", "height", "size"), [(96, 96, None), (250, 131, None), (47, 80, None), (144, 144, 144)]
)
def test_small_models_agree_on_wide_and_tall_images(folder, width, height, size):
    rivals, image = Rivals(folder), Image.fromarray(random_image(width, height))
    (scores, boxes), expected = rivals.ours(image, PROMPTS, size), rivals.theirs(image, PROMPTS, size)
    assert scores.std() > 0.05
    # transformers does not round the scaled pixels of OWLv2.
    np.testing.assert_allclose(scores, expected[0], atol=1e-4 if width == height else 1e-2)
    np.testing.assert_allclose(boxes, expected[1], atol=0.01 if width == height else 0.5)


def test_the_real_weights_agree_on_a_photo():
    rivals, prompts = Rivals("google/owlvit-base-patch32"), ["person", "chair", "dog"]
    photo = Image.open(sorted(shared("data/coco/train2017").glob("*.jpg"))[6]).convert("RGB").resize((768, 768))
    (scores, boxes), expected = rivals.ours(photo, prompts), rivals.theirs(photo, prompts)
    assert scores.max() > 0.1
    np.testing.assert_allclose(scores, expected[0], atol=1e-3)
    np.testing.assert_allclose(boxes, expected[1], atol=0.5)


def test_prompts_are_ensembled_as_far_as_they_fit(folder):
    encoder = load_model(folder).build().text_encoder
    model, tokenizer = (each.from_pretrained(folder) for each in (transformers.AutoModel, transformers.AutoTokenizer))

    @torch.no_grad()
    def mean_of(*texts):
        features = model.get_text_features(**tokenizer(list(texts), padding=True, return_tensors="pt")).pooler_output
        return torch.nn.functional.normalize(torch.nn.functional.normalize(features).mean(0), dim=0)

    expected = [mean_of("cat", "a photo of a cat"), mean_of("x" * 14)]
    np.testing.assert_allclose(encoder.embed(["cat", "x" * 14]), expected, atol=1e-5)
    with pytest.raises(UserError, match="over the text encoder's 16 tokens"):
        encoder.embed(["x" * 15])


@pytest.mark.parametrize(
    "name",
    [
        "./owlvit",
        "/no/owlvit",
        "a/b/owlvit",
        "owlvit",
        "google/vit",
        "mine/owl",
        "minee/owl",
        "other/my-owl",
        "weights/owlv2",
        "someone/owl.safetensors",
    ],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine/my-owl").mkdir(parents=True)
    monkeypatch.setattr(published, "hf_hub_download", None)
    with pytest.raises(UserError, match="neither a file nor a name"):
        load_model(name)
    with pytest.raises(UserError, match="write hf:someone/owlv2-tuned"):
        named_model("someone/owlv2-tuned")
    assert named_model("hf:someone/tuned")
    assert named_model("google/owlvit-base-patch16")


def test_a_folders_own_code_is_not_run(folders, tmp_path):
    folder = shutil.copytree(folders["owlvit"], tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = dict.fromkeys(["AutoConfig", "AutoModel"], "own.Own")
    (folder / "config.json").write_text(json.dumps(config))
    load_model(folder).build().text_encoder.embed(["cat"])
    assert not (tmp_path / "ran").exists()


def test_sharded_weights_load_and_missing_ones_are_refused(folders, tmp_path):
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(folders["owlv2"])
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    torch.testing.assert_close(load_model(tmp_path).state, load_model(folders["owlv2"]).state)
    next(tmp_path.glob("model-*.safetensors")).unlink()
    with pytest.raises(UserError, match="lacks its weights"):
        load_model(tmp_path)
