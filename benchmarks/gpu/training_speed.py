"""Whole training through `tools/train.py` on JPEG files, beside a peer's trainer with as many loader workers."""

from pathlib import Path

from benchmarks.generated import write_annotations, write_images
from benchmarks.gpu.meter import RateMeter
from benchmarks.gpu.peer_training import train_deformable_detr, train_ultralytics
from benchmarks.gpu.setup import run_tool, write_changed_config
from benchmarks.timing import report
from openvocab.data.dataset import open_dataset
from openvocab.engine.jobs import read_config
from openvocab.files import read_json
from openvocab.threads import core_count

_WORKERS = max(1, min(8, core_count() - 1))
_MOST_DATA_WAIT, _MOST_GB = 0.05, 16


def time_v2_s(setup):
    _time_yolo_world(setup, "s")


def time_v2_l(setup):
    _time_yolo_world(setup, "l")


def _time_yolo_world(setup, size):
    dataset, ours = _write_dataset(setup, boxes_an_image=16), {}  # as many boxes as Objects365 has
    meter, input_size = _meter_settings(setup, 2 if setup.small else 16), 64 if setup.small else 640
    for graphs in setup.graph_settings:
        name = f"v2-{size.upper()}, cuda_graphs={graphs}"
        changes = {"model.input_size": input_size, "optim_wrapper.precision": setup.precision, "cuda_graphs": graphs}
        _train_ours(setup, f"configs/yolo_world/pretrain/v2_{size}.py", dataset, meter, 512, changes)
        ours[name] = _read_result(name, meter)
    train_ultralytics(setup, size, dataset, RateMeter(**meter), input_size, _WORKERS)
    peer = _read_result("Ultralytics", meter)
    for name, own in ours.items():
        report(f"{name}, for an image", 1 / own["images/s"], 1 / peer["images/s"], target=2)
        for key, most in (("data_wait", _MOST_DATA_WAIT), ("GB", _MOST_GB)):
            print(f"  {key} under {most}: {'met' if own[key] < most else 'MISSED'}")


def time_edadet(setup):
    """Without pretrained weights our backbone's BatchNorm is not frozen, which costs us some time."""
    dataset, ours = _write_dataset(setup, boxes_an_image=7), {}  # as many boxes as COCO has
    meter, input_size = _meter_settings(setup, 2), 128 if setup.small else 800
    changes = {"model.input_size": input_size, "load_from": None}
    changes |= {"model.clip.pretrained": None, "model.proposer.backbone.pretrained": False}
    for precision in sorted({"fp32", setup.precision}):
        name, changes = f"EdaDet in {precision}", changes | {"optim_wrapper.precision": precision}
        _train_ours(setup, "configs/edadet/coco/edadet.py", dataset, meter, 1024, changes)
        ours[name] = _read_result(name, meter)
    train_deformable_detr(setup, dataset, RateMeter(**meter), input_size, _WORKERS)
    peer = _read_result("MMDetection's Deformable DETR in fp32", meter)
    for name, own in ours.items():
        report(f"{name}, for an image", 1 / own["images/s"], 1 / peer["images/s"])


def _write_dataset(setup, boxes_an_image):
    images, files, folder = 64 if setup.small else 4096, 8 if setup.small else 512, setup.folder / "data"
    write_images(folder, files)
    return open_dataset(write_annotations(folder / "train.json", images, boxes_an_image, 80, files), folder)


def _meter_settings(setup, batch_size):
    warm_up, seconds = (1, 0) if setup.small else (40, 25)
    return {"path": str(setup.folder / "rate.json"), "batch_size": batch_size, "warm_up": warm_up, "seconds": seconds}


def _train_ours(setup, base, dataset, meter, text_width, changes):
    """meter: the arguments of the `RateMeter` that ends the run."""
    data = {"annotations": str(dataset.table.source), "images": str(dataset.image_root)}
    loader = {"dataset": [data], "num_workers": _WORKERS}
    shared = {
        "custom_imports.imports": ["tests.builders", "benchmarks.gpu.meter"],
        "custom_hooks": [*read_config(base).get("custom_hooks", []), {"type": "RateMeter", **meter}],
        "model.text_encoder": {"_delete_": True, "type": "HashTextEncoder", "dim": text_width},
        "train_dataloader": loader | dict.fromkeys(["batch_size", "total_batch_size"], meter["batch_size"]),
        "default_hooks.checkpoint": None,
        "log_level": "WARNING",
    }
    without_validation = dict.fromkeys(["val_dataloader", "val_evaluator", "val_cfg"])
    config = write_changed_config(setup.folder / "timed.py", base, shared | without_validation | changes)
    run_tool("train.py", config, "--work-dir", setup.folder / "work")


def _read_result(name, meter):
    """Print and return what the last trainer measured. The file is removed, so that it is never read twice."""
    result = read_json(meter["path"])
    Path(meter["path"]).unlink()
    figures = ", ".join(f"{value:.4g} {key}" for key, value in result.items() if value is not None)
    print(f"{name}, {meter['batch_size']} images a step, {_WORKERS} workers: {figures}")
    return result
