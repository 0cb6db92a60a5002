"""A prompt means what was typed."""

import json

import cv2
import numpy as np
import pytest
import tokenizers
import torch
from mmengine.registry import MODELS

from openvocab.apis.detector import Detector
from openvocab.apis.exporting import export_model
from openvocab.cli import main
from openvocab.errors import UserError
from openvocab.models.building import build_detector, with_learned
from openvocab.text.encoders import ClipTextEncoder, TextEncoder
from openvocab.text.prompt_files import read_prompts
from openvocab.text.tokenizer import Tokenizer
from openvocab.text.typed import split_classes, typed_vocabulary
from tests.builders import HashTextEncoder, random_image, save_lively, yolo_config

IMAGE = random_image(120, 80)


@MODELS.register_module(force=True)
class UncasedTextEncoder(HashTextEncoder):
    def __init__(self):
        TextEncoder.__init__(self, ["uncased hash"], 32, True, [])

    def encode(self, prompts, device=None):
        return super().encode([each.lower() for each in prompts])


@pytest.fixture(scope="module")
def clip_model(tmp_path_factory):
    config = yolo_config(text_encoder={"type": "ClipTextEncoder"}, learned=["Part 3", "零件"])
    return save_lively(tmp_path_factory.mktemp("clip") / "model.safetensors", config)


@pytest.fixture
def warnings(monkeypatch):
    """The commands stop the package's log from reaching `caplog`."""
    messages = []
    monkeypatch.setattr("logging.Logger.warning", lambda _, text, *values, **__: messages.append(text % values))
    return messages


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "red star,yellow square\n"),
        ("a.csv", "name\nred star\nyellow square\n"),
        ("a.csv", "0,red star\n1,yellow square\n"),
        ("a.csv", "Nr.;Ding\n1;red star\n2;yellow square\n"),
        ("a.csv", "# shapes, two\nMy list\nID;Class name;Colour\n0;red star;#f00\n1;yellow square;#ff0\n"),
        ("a.csv", "My list,\nof May\n0,red star\n1,yellow square\n"),
        ("a.csv", "Stock\nThing,Count\nred star,4\nyellow square,12\n"),
        ("a.csv", "red star\nyellow square,12\n"),
        ("a.txt", "# shapes\nred star\n  # more\nyellow square\n"),
        ("a.txt", "red star, yellow square\n"),
        ("a.txt", "classes:\n- red star\n- yellow square\n"),
        ("a.txt", "```\nred star\nyellow square\n```\n"),
        ("a.txt", "0 red star\n1 yellow square\n"),
        ("a.txt", "id,name\n7,red star\n9,yellow square\n"),
        ("a.json", '{"0": "red star", "1": "yellow square"}'),
        ("a.json", '{"classes": ["red star", "yellow square"]}'),
    ],
)
def test_a_file_gets_its_evident_reading(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    vocabulary = read_prompts(tmp_path / name)
    assert vocabulary.names == vocabulary.prompts == ["red star", "yellow square"]


@pytest.mark.parametrize("lines", [["1 euro coin", "2 euro coin"], ["label", "#2 pencil"], ["1", "2"], ["a, b", "c"]])
def test_prompts_that_only_look_like_ids_or_headers_stay(tmp_path, lines):
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert read_prompts(tmp_path / "a.txt").prompts == lines


def test_a_table_maps_names_to_prompts(tmp_path):
    (tmp_path / "a.csv").write_text("name,prompt,synonyms\n狗,dog,puppy|hound\ncat,,\n", encoding="utf-8")
    vocabulary = read_prompts(tmp_path / "a.csv")
    assert (vocabulary.names, vocabulary.synonyms) == (["狗", "cat"], [["dog", "puppy", "hound"], ["cat"]])
    for text, cause in (("name,label\na,b\n", "several columns"), ("id,name\n", "empty")):
        (tmp_path / "a.csv").write_text(text)
        with pytest.raises(UserError, match=cause):
            read_prompts(tmp_path / "a.csv")


def test_predict_splits_at_commas_and_shows_the_prompts(tmp_path, model_file, capfd):
    cv2.imwrite(str(tmp_path / "a.png"), IMAGE)
    prompts = ["cat,dog\N{FULLWIDTH COMMA}sofa|couch", "1,000 yen", "--prompts", "dog"]
    assert main(["predict", str(model_file), str(tmp_path / "a.png"), "--prompts", *prompts]) == 0
    out, err = capfd.readouterr()
    assert '4 classes: "cat", "dog", "sofa" | "couch", "1,000 yen"' in err
    assert {each["prompt"] for each in json.loads(out)["detections"]} <= {"cat", "dog", "sofa", "1,000 yen"}


def test_a_repeat_doubles_no_box_and_named_classes_keep_their_labels(model_file):
    detector = Detector(model_file, ["dog", "cat"], engine="torch", score_thr=0.01)
    once = detector(IMAGE)
    detector.set_prompts(["dog", "dog ", "cat"])
    assert len(once) and detector(IMAGE) == once
    detector.set_prompts("dog, Dog")  # this encoder is cased
    assert detector.names == ["dog", "Dog"]
    detector.set_prompts({"bat (animal)": "bat", "bat (sport)": "bat"})
    assert set(detector(IMAGE).class_id) == {0, 1}


def scores(detector, prompts):
    detector.set_prompts(prompts)
    return detector(IMAGE).confidence


def test_a_learned_prompt_is_matched_as_clip_does(clip_model, tmp_path):
    detector = Detector(clip_model, "Part 3", engine="torch", score_thr=0)
    expected = scores(detector, "Part 3")
    np.testing.assert_allclose(scores(detector, ["part 3", "PART 3"]), expected, atol=1e-4)
    assert detector.names == ["part 3"]
    detector.save_prompts(tmp_path / "prompts.safetensors")
    assert b'learned\\":[\\"part 3' in (tmp_path / "prompts.safetensors").read_bytes()


@pytest.mark.parametrize(("encoder", "is_cased"), [("UncasedTextEncoder", False), ("HashTextEncoder", True)])
def test_training_matches_as_the_encoder_does(encoder, is_cased):
    config = yolo_config(text_encoder={"type": encoder}, learned=["Part 3", "Bolt", "bolt"])
    assert ("part 3" in with_learned(config, ["part 3"])["learned"]) == is_cased
    model = build_detector(config)
    model.learned.weight.data[:, 0] = torch.tensor([1.0, 2, 3])
    model.prepare_training(["part 3", "part-3", "Bolt", "bolt"], torch.device("cpu"))
    assert model.learned(torch.arange(4))[:, 0].tolist() == [0 if is_cased else 1, 0, 2, 3]


def test_an_export_matches_and_warns_as_its_model_does(clip_model, tmp_path, warnings):
    prompts = ["part 3", "红色方块", "零件", "5 μm café"]
    detector = Detector(clip_model, prompts, engine="torch", score_thr=0)
    export_model(str(clip_model), tmp_path / "a.onnx", prompts)
    exported = Detector(tmp_path / "a.onnx", engine="onnx", score_thr=0)
    about_scripts = [each for each in warnings if "script of '红色方块', so" in each and "English" in each]
    assert len(about_scripts) == 3
    respelled = ["Part 3", *prompts[1:]]
    np.testing.assert_allclose(scores(exported, respelled)[:20], scores(detector, respelled)[:20], atol=1e-3)


def test_a_tokenizer_knows_the_scripts_that_it_has_many_tokens_of():
    assert ClipTextEncoder().find_tokenizer().scripts == {"LATIN"}
    letters = [chr(code) for code in range(0x430, 0x440)]
    words = {word: index for index, word in enumerate(a + b for a in letters for b in letters)}
    assert Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel(words)).to_str(), 8).scripts == {"CYRILLIC"}


@pytest.mark.parametrize("text", [",", "，", " | ;"])
def test_separators_alone_are_no_prompt(text):
    with pytest.raises(UserError, match="not blank"):
        typed_vocabulary(text)
    assert split_classes(["cat", text, "dog"]) == [["cat"], ["dog"]]
