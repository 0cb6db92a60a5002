"""Each kind of text tower beside its own library, with small random weights."""

import json

import msgspec
import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
import transformers
from torch.nn import functional

from openvocab import Detector
from openvocab.errors import UserError
from openvocab.export.tracing import trace_text
from openvocab.extras import import_quietly
from openvocab.files import digest
from openvocab.models.building import build_detector
from openvocab.models.model_file import SavedModel
from openvocab.text.encoders import BertTextEncoder, ClipTextEncoder, TransformersTextEncoder
from openvocab.text.tokenizer import Tokenizer
from openvocab.text.transformers_towers import TRACEABLE_MODEL_TYPES
from tests.builders import yolo_config

TEXTS = ["a dog", "", "A small, RED  bus_stop &amp; a dog's cat!", "cat"]
WORDS = "[PAD] [UNK] [CLS] [MASK] a A dog small red RED bus stop cat , ! & _ [SEP]".split()
END = len(WORDS) - 1
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SMALL_TEXT = SMALL | {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": END}
NOT_CAUSAL = {"no_causal_mask": True, "pool_type": "last", "hf_tokenizer_name": "FOLDER"}
OPEN_CLIP_TOWERS = {
    "clip": {},
    "mobileclip": {"no_causal_mask": True},
    "siglip": NOT_CAUSAL | {"proj_bias": True, "tokenizer_kwargs": {"clean": "canonicalize"}},
    "clipa": NOT_CAUSAL | {"tokenizer_kwargs": {"strip_sep_token": True}},
    "worldwide": {"hf_tokenizer_name": "FOLDER", "pool_type": "eos", "eos_id": END},
    "class-token": {"embed_cls": True},
    "language-model": {"hf_tokenizer_name": "FOLDER", "hf_model_name": "FOLDER"},
}


def save_transformers(folder, model_type):
    """Save a random model with a tokenizer of a few words, and give both."""
    settings = SMALL_TEXT
    if model_type in ("clip", "siglip", "siglip2"):
        text = SMALL_TEXT | ({} if model_type == "clip" else {"projection_size": 24})
        settings = {"text_config": text, "vision_config": SMALL} | (
            {"projection_dim": 24} if model_type == "clip" else {}
        )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **settings)).eval()
    words = transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)}, do_lower_case=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words.backend_tokenizer, **words.special_tokens_map
    )
    for each in (model, tokenizer):
        each.save_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder, padding_side="right")


def exported_embeddings(encoder, texts):
    """From the ONNX graph and the tokenizer as an export stores them."""
    tokenizer = msgspec.json.decode(msgspec.json.encode(encoder.loaded_tower().tokenizer), type=Tokenizer)
    session = import_quietly("onnxruntime").InferenceSession(trace_text(encoder).SerializeToString())
    return session.run(None, {"tokens": tokenizer(texts, encoder.templates)})[0]


@pytest.mark.parametrize("kind", OPEN_CLIP_TOWERS)
@torch.no_grad()
def test_open_clip_s_towers_and_their_exports_give_its_own_embeddings(tmp_path, kind):
    save_transformers(tmp_path, "roberta")
    text_cfg = {key: str(tmp_path) if value == "FOLDER" else value for key, value in OPEN_CLIP_TOWERS[kind].items()}
    config = {
        "embed_dim": 24,
        "custom_text": True,
        "vision_cfg": {"image_size": 16, "patch_size": 16, "width": 64, "layers": 1},
        "text_cfg": {"context_length": 32, "width": 16, "heads": 2, "layers": 2} | text_cfg,
    }
    name = f"small-{kind}"
    (tmp_path / f"{name}.json").write_text(json.dumps(config))
    open_clip.add_model_config(tmp_path / f"{name}.json")
    model = open_clip.create_model(name).eval()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "open_clip_model.safetensors")
    expected = model.encode_text(open_clip.get_tokenizer(name)(TEXTS), normalize=True)

    encoder = ClipTextEncoder(name, str(tmp_path))
    np.testing.assert_allclose(encoder.embed(TEXTS), expected, atol=1e-5)
    np.testing.assert_allclose(exported_embeddings(encoder, TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model_type", "pooling"), [*((each, None) for each in TRACEABLE_MODEL_TYPES), ("bert", "first"), ("gpt2", "last")]
)
@torch.no_grad()
def test_transformers_towers_and_their_exports_give_its_own_embeddings(tmp_path, model_type, pooling):
    model, tokenizer = save_transformers(tmp_path, model_type)

    def alone(text):
        if model_type.startswith("siglip"):
            ids = tokenizer(text.lower(), padding="max_length", max_length=64, return_tensors="pt").input_ids
            return model.get_text_features(ids).pooler_output[0]
        ids = tokenizer(text, return_tensors="pt").input_ids
        if model_type == "clip":
            return model.get_text_features(ids).pooler_output[0]
        states = (model.encoder if model_type == "t5" else model)(ids).last_hidden_state[0]
        return {None: states.mean(0), "first": states[0], "last": states[-1]}[pooling]

    expected = functional.normalize(torch.stack([alone(text) for text in TEXTS]))
    encoder = TransformersTextEncoder(str(tmp_path), pooling)
    np.testing.assert_allclose(encoder.embed(TEXTS), expected, atol=1e-5)
    if model_type == "gpt2":
        with pytest.raises(UserError, match=r"can't be exported.*--prompts"):
            trace_text(encoder)
    else:
        np.testing.assert_allclose(exported_embeddings(encoder, TEXTS), expected, atol=1e-5)
    if (model_type, pooling) == ("bert", None):
        np.testing.assert_allclose(exported_embeddings(BertTextEncoder(str(tmp_path)), TEXTS), expected, atol=1e-5)


def test_only_towers_that_were_run_wrongly_have_a_new_identity():
    assert ClipTextEncoder().identity == digest(["ViT-B-32-quickgelu", "openai"], ["{}"], [])
    assert BertTextEncoder().identity == digest(["google-bert/bert-base-uncased"], ["{}"], [])
    assert ClipTextEncoder("MobileCLIP-S1", "datacompdr").identity != digest(
        ["MobileCLIP-S1", "datacompdr"], ["{}"], []
    )


def test_the_width_is_found_and_a_wrong_one_is_refused(tmp_path):
    assert ClipTextEncoder("ViT-B-16-SigLIP2", "webli").dim == 768
    with pytest.raises(UserError, match="`dim` is 512, but its embeddings are 1024 wide"):
        ClipTextEncoder("RN50", dim=512)
    save_transformers(tmp_path, "siglip")
    for _ in ("from the tower", "from the cache"):
        with pytest.raises(UserError, match="`dim` is 16, but its embeddings are 24 wide"):
            TransformersTextEncoder(str(tmp_path), dim=16).prepare_training(["cat"], torch.device("cpu"))
        TransformersTextEncoder(str(tmp_path)).embed(["cat"])


def test_a_model_file_opens_with_cached_prompts_and_nothing_else(tmp_path, monkeypatch):
    save_transformers(tmp_path / "text", "siglip")
    config = yolo_config(text_encoder={"type": "TransformersTextEncoder", "name": str(tmp_path / "text")})
    model = build_detector(config)
    model.text_encoder.embed(["cat", ""])
    SavedModel(config, model.state_dict()).write(tmp_path / "model.safetensors")
    for loader in (transformers.AutoConfig, transformers.AutoModel, transformers.AutoTokenizer):
        monkeypatch.setattr(loader, "from_pretrained", None)
    Detector(tmp_path / "model.safetensors", ["cat"], engine="torch")


@pytest.mark.parametrize("model_type", ["siglip", "roberta", "t5"])
def test_a_trained_tower_has_a_gradient_everywhere_and_is_stored(tmp_path, model_type):
    save_transformers(tmp_path / "text", model_type)
    named = {"type": "TransformersTextEncoder", "name": str(tmp_path / "text")}
    config = yolo_config(text_encoder=named | {"frozen": False})
    model = build_detector(config)
    encoder, before = model.text_encoder.train(), TransformersTextEncoder(named["name"]).embed(TEXTS)
    encoder.prepare_training(TEXTS, torch.device("cpu"))
    encoder(*encoder.look_up(np.array([[0, 2, 1]])))[..., 0].sum().backward()
    assert all(each.grad is not None for each in encoder.parameters())  # DDP needs every one
    torch.optim.SGD(encoder.parameters(), lr=0.1).step()
    SavedModel(config, model.state_dict()).write(tmp_path / "model.safetensors")
    after = SavedModel.read(tmp_path / "model.safetensors").build().text_encoder.embed(TEXTS)
    np.testing.assert_allclose(after, encoder.embed(TEXTS), atol=1e-6)
    assert np.abs(after - before).max() > 1e-3


@pytest.mark.parametrize("name", ["models/bret", "./bert", "/no/bert", "~/no-such-bert", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", None)
    monkeypatch.setattr(open_clip, "download_pretrained", None)
    with pytest.raises(UserError, match="looks like a local path"):
        TransformersTextEncoder(name)
    with pytest.raises(UserError, match="no file, folder or tag"):
        ClipTextEncoder(pretrained=name).embed(["cat"])


def test_a_model_s_own_code_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(UserError, match="custom code"):
        TransformersTextEncoder(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_what_would_silently_give_other_embeddings_is_refused(tmp_path):
    save_transformers(tmp_path, "siglip")
    with pytest.raises(UserError, match="has its own pooling"):
        TransformersTextEncoder(str(tmp_path), "mean").embed(["cat"])
    with pytest.raises(UserError, match="Use TransformersTextEncoder"):
        BertTextEncoder(str(tmp_path)).embed(["cat"])
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    safetensors.torch.save_file({key: state[key] for key in state if "head" not in key}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lack text_model\.head"):
        TransformersTextEncoder(str(tmp_path)).embed(["cat"])
