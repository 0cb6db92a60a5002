"""The models on OWL-ViT B/32 beside transformers' documented use of it, from a decoded photo to boxes."""

import argparse
from itertools import cycle
from pathlib import Path

import torch
from PIL import Image
from transformers import OwlViTForObjectDetection, OwlViTProcessor

from benchmarks.timing import describe_machine, median_times, report
from openvocab import Detector
from openvocab.files import class_list
from openvocab.text.vocabulary import prompts_of_synonyms

REPOSITORY = "google/owlvit-base-patch32"
FEW = ["person", "dog", "red car"]
TARGETS = {"owlvit-b32": {"auto": 4, "fp32": 1.3}, "edadet-owl": {"auto": 2, "fp32": 0.7}}
MOST_SLOWDOWN = 1.3  # with LVIS's 1,203 prompts


def documented_use():
    processor, model = OwlViTProcessor.from_pretrained(REPOSITORY), OwlViTForObjectDetection.from_pretrained(REPOSITORY)

    @torch.no_grad()
    def detect(image):
        outputs = model(**processor(text=[[f"a photo of a {each}" for each in FEW]], images=image, return_tensors="pt"))
        return processor.post_process_grounded_object_detection(outputs, 0.1, [image.size[::-1]])

    return detect


def on_each(detect, images):
    """A function that takes the next image at each call, so that nothing can be kept from the last."""
    turns = cycle(images)
    return lambda: detect(next(turns))


def compare(model, precision, peer, images, rounds):
    many = [prompts_of_synonyms([name])[0] for name in class_list("lvis_v1")]
    rivals = {"few": Detector(model, FEW, precision=precision), "many": Detector(model, many, precision=precision)}
    times = median_times({name: on_each(each, images) for name, each in (rivals | {"peer": peer}).items()}, rounds, 2)
    report(f"{model} in {precision}, 3 prompts", times["few"], times["peer"], TARGETS[model][precision])
    report(f"  {len(many):,} prompts against 3", times["many"], times["few"], round(1 / MOST_SLOWDOWN, 2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of photos")
    parser.add_argument("--models", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--precisions", nargs="+", choices=["auto", "fp32"], default=["auto", "fp32"])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    describe_machine()
    photos = [Image.open(path).convert("RGB") for path in sorted(options.images.glob("*.jpg"))[: options.rounds]]
    transformers_own = documented_use()
    for name in options.models:
        for each in options.precisions:
            compare(name, each, transformers_own, photos, options.rounds)
