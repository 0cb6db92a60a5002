"""The GPU's checks and timings, offline and on generated data. With --rehearse it runs, small, on a CPU."""

import argparse
import tempfile
from copy import deepcopy
from functools import partial
from pathlib import Path

import open_clip
import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope

from benchmarks import rivals
from benchmarks.timing import describe_machine, median_times, report
from benchmarks.train_step import generated_batch, generic_step, our_step, peer_step
from openvocab import Detector
from openvocab.data.shapes import draw_dataset
from openvocab.engine import jobs
from openvocab.hardware import choose_device
from tests.builders import (
    assert_same_detections,
    edadet_config,
    lively,
    picture,
    save_lively,
    write_config,
    yolo_config,
)


def check_prediction(folder, device):
    for version in ("v1", "v2"):
        model = save_lively(folder / f"{version}.safetensors", yolo_config(version, masks=True))
        pictures = [picture(300, 200, seed) for seed in range(3)]
        expected = Detector(model, device="cpu", engine="torch", precision="fp32")(pictures)
        for precision, pixels, score in (("fp32", 0.5, 1e-3), ("auto", 3, 0.05)):
            for found, own in zip(
                Detector(model, device=device.type, precision=precision)(pictures), expected, strict=True
            ):
                assert_same_detections(found[found.confidence.argmax(keepdims=True)], own, pixels, score, subset=True)
    print("Prediction gives the CPU's detections.")


def check_loss(device):
    batch, prompts = generated_batch(2)
    for config in (yolo_config("v1"), yolo_config("v2")):
        models = {"cpu": lively(config).train()}
        models["device"] = deepcopy(models["cpu"]).to(device, memory_format=torch.channels_last)
        losses = []
        for model, where in zip(models.values(), (torch.device("cpu"), device), strict=True):
            model.prepare_training(prompts, where)
            losses.append({name: loss.item() for name, loss in model(batch.to(where)).items()})
        torch.testing.assert_close(*losses, rtol=0.02, atol=0)
    print("The losses are the CPU's.")


def check_training(folder, device):
    draw_dataset(folder / "shapes", 24, 9)
    for precision in ("fp16", "auto") if device.type == "cuda" else ("auto",):
        for name, model in (("yolo", yolo_config(masks=True)), ("edadet", edadet_config(masks=True))):
            config = jobs.read_config(write_config(folder, folder / "shapes"), [f"optim_wrapper.precision={precision}"])
            config.model = model
            assert jobs.train(config, folder / name / precision).message_hub.get_scalar("train/loss").current() < 1e4
    print("Both detectors train and validate in mixed precision.")


def mmyolo_step(batch, prompts, device):
    """Stock YOLOv8-S, which lacks the text-guided branches, plus CLIP on the batch's distinct prompts at every step."""
    path = Path(__import__("mmyolo").__path__[0], ".mim/configs/yolov8/yolov8_s_syncbn_fast_8xb16-500e_coco.py")
    with DefaultScope.overwrite_default_scope("mmyolo"):
        model = MODELS.build(Config.fromfile(path).model).to(device).train()
    clip, tokens = open_clip.create_model("ViT-B-32-quickgelu").to(device).eval(), open_clip.tokenize(prompts)
    targets = torch.cat([batch.owners[:, None], batch.labels[:, None], batch.boxes], 1)

    def loss():
        with torch.no_grad():
            clip.encode_text(tokens.to(device))
        data = {"inputs": batch.pixels.permute(0, 3, 1, 2).contiguous(), "data_samples": {"bboxes_labels": targets}}
        return sum(model(**model.data_preprocessor(data, True), mode="loss").values())

    return generic_step(
        model,
        loss,
        device,
        MODELS.build({"type": "mmdet.ExpMomentumEMA", "model": model, "update_buffers": True}).update_parameters,
    )


def time_training(device, batch_size, rounds):
    batch, prompts = generated_batch(batch_size)
    steps = {"ours": our_step(batch, prompts, "auto", device), "peer": peer_step(batch, device)}
    times = median_times(steps | {"MMYOLO": mmyolo_step(batch, prompts, device)}, rounds, min(rounds, 5))
    report("A training step, against Ultralytics", times["ours"], times["peer"], 1.5)
    report("A training step, against MMYOLO with CLIP", times["ours"], times["MMYOLO"], 2)


def time_prediction(folder, device, rounds):
    image, model, on_gpu = rivals.scene(), folder / "s.safetensors", device.type == "cuda"
    for count, target in ((80, None), (1203, 2)):
        text = {"type": "HashTextEncoder", "dim": 512}
        peer = rivals.peer("s", rivals.save_ours(model, "s", rivals.PROMPTS[:count], image, text=text), image)
        ours = Detector(model, device=device.type, precision="fp16" if on_gpu else "auto")
        theirs = partial(peer.predict, verbose=False, half=on_gpu, device=device)
        for source, what in ((image, "a frame"), ([image] * 8, "8 frames"))[: 1 + on_gpu]:
            times = median_times(
                {"ours": partial(ours, source), "peer": partial(theirs, source)}, rounds, min(rounds, 5)
            )
            report(f"Predicting {what} with {count} prompts", times["ours"], times["peer"], target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    small = parser.parse_args().rehearse
    chosen = choose_device("cpu" if small else "cuda")
    describe_machine()
    with tempfile.TemporaryDirectory() as root:
        torch.backends.cudnn.allow_tf32 = False
        check_prediction(Path(root), chosen)
        check_loss(chosen)
        check_training(Path(root), chosen)
        torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = True
        time_training(chosen, 2 if small else 16, 1 if small else 20)
        time_prediction(Path(root), chosen, 1 if small else 50)
