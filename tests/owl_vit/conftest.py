import string

import pytest
import torch
import transformers

SIZE = 96
FAMILIES = {"owlvit": "OwlViT", "owlv2": "Owlv2"}


def save_small_model(folder, family):
    """A random detector whose tokens are letters, as transformers saves it."""
    letters = [letter + ending for ending in ("", "</w>") for letter in string.ascii_lowercase]
    vocabulary = {token: index for index, token in enumerate(["!", *letters, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], pad_token="!", model_max_length=16)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    name = FAMILIES[family]
    config = getattr(transformers, f"{name}Config")(
        text_config=sizes | {"vocab_size": len(vocabulary)},
        vision_config=sizes | {"hidden_size": 40, "image_size": SIZE, "patch_size": 12 if family == "owlv2" else 16},
        projection_dim=32,
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{name}ForObjectDetection")(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "_head." in key:
                parameter.normal_(0, 0.1)
        model.class_head.logit_scale.bias.fill_(4)
        model.class_head.logit_shift.weight.mul_(0.2)
        model.class_head.logit_shift.bias.fill_(-0.4)
    model.save_pretrained(folder)
    processor = getattr(transformers, f"{name}ImageProcessor")(size={"height": SIZE, "width": SIZE})
    getattr(transformers, f"{name}Processor")(processor, tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {family: save_small_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(params=FAMILIES)
def folder(request, folders):
    return folders[request.param]
