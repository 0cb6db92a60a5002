"""A v2-S training step on 80 prompts, beside Ultralytics': forward, loss, backward, clipping, AdamW and the average."""

import argparse
import tempfile
from pathlib import Path

import torch
from mmengine.optim import build_optim_wrapper

from benchmarks import rivals
from benchmarks.generated import write_annotations, write_images
from benchmarks.timing import describe_machine, median_times, report
from openvocab.data.dataset import open_dataset
from openvocab.engine.ema import FusedExpMomentumEMA
from openvocab.engine.step import TrainStep
from openvocab.hardware import choose_device
from openvocab.loading.batch import collate
from openvocab.loading.order import SampleKey
from openvocab.loading.samples import Augmentation, TrainingSamples
from openvocab.models.building import build_detector


def generated_batch(size):
    """A batch of mosaics with about as many boxes as Objects365's, and its prompts."""
    with tempfile.TemporaryDirectory() as root:
        write_images(Path(root), 16)
        dataset = open_dataset(write_annotations(Path(root, "a.json"), 16, 16, 80))
        samples = TrainingSamples([dataset], 640, Augmentation())
        return collate([samples[SampleKey(0, 0, at, 9)] for at in range(size)], 80), samples.vocabulary.prompts


def our_step(batch, prompts, precision, device):
    config = rivals.our_config()
    config.model.text_encoder = {"type": "HashTextEncoder", "dim": 512}
    model = build_detector(config.model).to(device, memory_format=torch.channels_last).train()
    model.prepare_training(prompts, device)
    wrapper, average = (
        build_optim_wrapper(model, config.optim_wrapper | {"precision": precision}),
        FusedExpMomentumEMA(model),
    )

    take_step = TrainStep(model, wrapper, accumulation=1)

    def step():
        take_step([batch], seed=0)
        average.update_parameters(model)

    return step


def generic_step(model, loss, device, average):
    """As both peers train: in fp16 on a GPU, and in fp32 on a CPU."""
    on_gpu = device.type == "cuda"
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.002), torch.GradScaler(enabled=on_gpu)

    def step():
        with torch.autocast(device.type, torch.float16, enabled=on_gpu):
            total = loss()
        scaler.scale(total).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        average(model)
        return total.item()

    return step


def peer_step(batch, device):
    library = rivals.import_ultralytics()
    model = library.nn.tasks.WorldModel("yolov8s-worldv2.yaml", nc=80, verbose=False).to(device).train()
    model.args = library.cfg.get_cfg()
    if device.type == "cuda":
        model.to(memory_format=torch.channels_last)
    corners = batch.boxes.view(-1, 2, 2) / 640
    inputs = {
        "img": batch.pixels.permute(0, 3, 1, 2).contiguous(),
        "txt_feats": torch.nn.functional.normalize(torch.randn(len(batch.pixels), 80, 512), dim=2),
        "batch_idx": batch.owners.float(),
        "cls": batch.labels[:, None].float(),
        "bboxes": torch.cat([corners.mean(1), corners.diff(dim=1)[:, 0]], 1),
    }

    def loss():
        moved = {name: value.to(device, non_blocking=True) for name, value in inputs.items()}
        return model(moved | {"img": moved["img"].float() / 255})[0].sum()

    return generic_step(model, loss, device, library.utils.torch_utils.ModelEMA(model).update)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=4)
    describe_machine()
    device, (batch, prompts) = choose_device(), generated_batch(parser.parse_args().batch_size)
    steps = {precision: our_step(batch, prompts, precision, device) for precision in ("fp32", "auto")}
    times = median_times(steps | {"peer": peer_step(batch, device)}, rounds=5, warm_up=2)
    report("fp32", times["fp32"], times["peer"], 1.2)
    report("Defaults", times["auto"], times["peer"], 1.7 if torch.cpu._is_avx512_bf16_supported() else None)
