import codecs
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import open_clip
import pytest
import torch

from openvocab.apis.detector import default_vocabulary
from openvocab.errors import UserError
from openvocab.text.cache import EmbeddingCache
from openvocab.text.encoders import ClipTextEncoder
from openvocab.text.phrases import noun_phrases
from openvocab.text.prompt_files import read_prompts
from openvocab.text.vocabulary import Vocabulary
from tests.shared import shared

ODD_TEXTS = ["", "Crème Brûlée", "it’s 42 &amp; ONE-half!!", "猫 🐈", "a\tb  c", "don't"]


@pytest.fixture(scope="module")
def encoder():
    return ClipTextEncoder()


def test_embeddings_equal_open_clips_at_full_length(encoder):
    model, tokenize = open_clip.create_model("ViT-B-32-quickgelu", "openai"), open_clip.get_tokenizer("ViT-B-32")
    with torch.no_grad():
        np.testing.assert_allclose(
            encoder.embed(ODD_TEXTS), model.encode_text(tokenize(ODD_TEXTS), normalize=True), atol=1e-5
        )
    names = default_vocabulary([], []).prompts
    ours = encoder.loaded_tower().tokenizer(names, ["{}"])[0]
    np.testing.assert_array_equal(ours, tokenize(names)[:, : ours.shape[1]])


def test_embeddings_equal_the_authors(encoder):
    reference = np.load(shared("reference/outputs/v2-s.npz"))
    np.testing.assert_allclose(encoder.embed(reference["prompts"].tolist()), reference["text_embeddings"], atol=1e-5)


def test_cached_prompts_need_no_tower_and_a_missing_one_is_explained(encoder, monkeypatch):
    expected = encoder.embed(["dog", "cat"])

    def offline(*arguments, **options):
        raise OSError("no network")

    monkeypatch.setattr(open_clip, "download_pretrained", offline)
    np.testing.assert_array_equal(ClipTextEncoder().embed(["cat", "dog", "cat"]), expected[[1, 0, 1]])
    with pytest.raises(UserError, match=r"Could not load the CLIP model .*no network"):
        ClipTextEncoder().embed(["never seen"])


def test_the_encoder_can_be_a_local_folder(encoder, tmp_path):
    path = open_clip.download_pretrained(open_clip.get_pretrained_cfg("ViT-B-32-quickgelu", "openai"))
    (tmp_path / "open_clip_model.safetensors").symlink_to(path)
    np.testing.assert_allclose(
        ClipTextEncoder(pretrained=str(tmp_path)).embed(["dog"]), encoder.embed(["dog"]), atol=1e-6
    )


@pytest.mark.parametrize("words", [76, 1_000_000])
def test_a_long_prompt_is_refused_and_never_cut(encoder, words):
    assert encoder.embed(["dog " * 75]).shape == (1, 512)
    with pytest.raises(UserError, match="over the text encoder's 77 tokens"):
        encoder.embed(["dog " * words])


def test_the_cache_survives_sharing_damage_and_being_unwritable(tmp_path, monkeypatch):
    def encode(prompts):
        return np.float32([[int(prompt), 1] for prompt in prompts])

    def check(start):
        prompts = [str(number) for number in range(start, start + 50)]
        np.testing.assert_array_equal(EmbeddingCache("test").embed(prompts, encode), encode(prompts))

    monkeypatch.setenv("OPENVOCAB_CACHE", str(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(0, 200, 10)))
    path = EmbeddingCache("test").path
    path.write_bytes(path.read_bytes().replace(encode(["7"]).tobytes(), encode(["8"]).tobytes()))
    check(0)
    path.write_bytes(b"junk" * 999)
    check(0)
    monkeypatch.setenv("OPENVOCAB_CACHE", str(path))
    check(0)


def test_lvis_prompts_are_the_published_ones():
    published = json.loads(shared("data/categories/lvis_v1_published_prompts.json").read_text())
    assert default_vocabulary([], []).prompts == [each[0] for each in published]


def test_names_and_synonym_lists_are_both_vocabularies():
    assert Vocabulary.of(["cat", "dog"]).prompts == ["cat", "dog"]
    assert Vocabulary.of("cat").prompts == ["cat"]
    mixed = Vocabulary.of([["sofa", "couch"], "dog"])
    assert (mixed.names, mixed.labels.tolist()) == (["sofa", "dog"], [0, 0, 1])
    for prompts, message in (([], "empty"), (["a", " "], "Prompt 2"), ([3], "Prompt 1"), (["a"] * 100_001, "limit")):
        with pytest.raises(UserError, match=message):
            Vocabulary.of(prompts)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "sofa | couch\n\n  cre\u0300me,\u00a0cold \n"),
        ("a.CSV", 'sofa,couch\n"crème, cold",\n,\n'),
        ("a.json", '[["sofa", "couch"],\n"crème, cold"]'),
        ("a.json", '{"sofa": ["sofa", "couch"], "crème, cold": "crème, cold"}'),
    ],
)
def test_prompt_files(tmp_path, name, text):
    for content in (text.encode(), codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()):
        (tmp_path / name).write_bytes(content)
        assert read_prompts(tmp_path / name).synonyms == [["sofa", "couch"], ["crème, cold"]]


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A teddy bear sits next to sinks", ["teddy bear", "sinks"]),
        ("Two men watch a bear at a stop sign", ["men", "bear", "stop sign"]),
        ("A gold watch, a white remote and an orange", ["gold watch", "white remote", "orange"]),
        ("The boat sinks near a remote beach", ["boat", "remote beach"]),
        ("A man and a woman stand by a trash can", ["man", "woman", "trash can"]),
        ("People sit on the curb and watch boats", ["people", "curb", "boats"]),
        ("A kid with a remote playing games on the teddy bear's bed", ["kid", "remote", "games", "teddy bear", "bed"]),
        ("Man rides past a gas pump on the train tracks", ["man", "gas pump", "train tracks"]),
    ],
)
def test_neighbours_tell_nouns_from_verbs(caption, expected):
    assert [phrase.text for phrase in noun_phrases(caption)] == expected


def test_noun_phrases_have_their_spans():
    caption = "A man rides  two Brown horses, in front of the woman's café."
    phrases = noun_phrases(caption)
    assert [caption[each.start : each.end] for each in phrases] == ["man", "Brown horses", "woman", "café"]
    assert phrases[1].text == "brown horses"
    assert noun_phrases("") == noun_phrases("so very quickly!") == []
