"""Eq. 5 beside RoIAlign and top-k, on CLIP's map of a photo; and the memory of a training step on LVIS."""

import argparse
import tempfile
from pathlib import Path

import torch
from torch.nn import functional
from torchvision.ops import roi_align

from benchmarks import rivals
from benchmarks.generated import write_annotations, write_images
from benchmarks.scale import alone, status
from benchmarks.timing import describe_machine, median_times, report
from edadet.dense_clip import OpenClipDense
from edadet.pooling import TopKPooling
from openvocab.data.dataset import open_dataset
from openvocab.engine.jobs import read_config
from openvocab.loading.batch import collate
from openvocab.loading.order import SampleKey
from openvocab.loading.samples import Augmentation, TrainingSamples
from openvocab.media.images import read_image
from openvocab.models.building import build_detector
from openvocab.text.encoders import ClipTextEncoder


def peak_growth(call):
    """Measure how far a call raises the peak resident memory, in gigabytes."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    call()
    return (status("VmHWM") - before) / 2**20


def direct_scores(maps, boxes, pool):
    aligned = roi_align(maps, [boxes], pool.bins, maps.shape[2], sampling_ratio=2, aligned=True)
    return aligned.flatten(2).topk(pool.top, sorted=False).values.mean(2)


@torch.no_grad()
def pooling(photo):
    image = functional.interpolate(torch.from_numpy(read_image(photo)).flip(2).permute(2, 0, 1)[None] / 255, 800)
    text = ClipTextEncoder("RN50-quickgelu", templates=["a photo of a {}."]).embed(rivals.PROMPTS)
    logits = torch.einsum("pd,bdhw->bphw", torch.from_numpy(text), OpenClipDense()(image).dense) / 0.01
    maps = functional.interpolate(logits, 100, mode="bilinear").softmax(1).contiguous()
    boxes, pool = torch.rand(1, 300, 2, 2).sort(2).values.flatten(2), TopKPooling()
    calls = {
        "ours": lambda: pool.best_scores(maps, boxes, torch.zeros(1, 300, 1), 1)[0].max(1),
        "direct": lambda: direct_scores(maps, boxes[0], pool).max(1),
    }
    memory = peak_growth(calls["ours"])
    torch.testing.assert_close(*(tuple(call()) for call in calls.values()))
    times = median_times(calls, rounds=3, warm_up=0)
    report("Eq. 5 for 1,203 classes and 300 proposals, with the same result", times["ours"], times["direct"], 5)
    print(f"Its memory: {memory:.2f} GB (target 1)")


def training_memory():
    """Measure a step in fp32, with 100 objects an image, as the growth of the peak resident memory."""
    config = read_config("configs/edadet/lvis/edadet_plus.py").model
    config.text_encoder = {"type": "HashTextEncoder", "dim": 1024}
    with tempfile.TemporaryDirectory() as root:
        write_images(Path(root), 2)
        dataset = open_dataset(write_annotations(Path(root, "a.json"), 2, 100, 866))
        samples = TrainingSamples([dataset], 800, Augmentation(mosaic=False), vocabulary_size=None)
        batch = collate([samples[SampleKey(0, 0, at, 9)] for at in range(2)], None)
    count = len(batch.boxes)
    batch = batch._replace(masks=torch.zeros(count, 200, 200, dtype=torch.uint8), has_mask=torch.ones(count) > 0)
    batch = batch.pad()
    model = build_detector(config).train()
    model.proposer.detr.level_embed.data.zero_()  # the one parameter that construction leaves unset
    model.prepare_training(samples.vocabulary.prompts, torch.device("cpu"))
    weights = sum(each.nbytes for each in model.parameters()) * 3 + sum(
        each.nbytes for each in model.clip().parameters()
    )
    return count, peak_growth(lambda: sum(model(batch).values()).backward()), weights / 2**30


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo")
    describe_machine()
    torch.manual_seed(0)
    pooling(parser.parse_args().photo)
    objects, step, fixed = alone(training_memory)[0]
    print(f"A step with {objects} objects: {step:.1f} GB, and {fixed:.1f} GB of weights and AdamW's state (target 16)")
