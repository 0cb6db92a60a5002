"""N from scratch at 320 pixels beside Ultralytics' YOLOv8n, the cost of reduced precision, and each mode's speed."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import matplotlib.font_manager
import numpy as np
import torch
import yaml

from benchmarks.rivals import import_ultralytics, write_yolo_split
from benchmarks.timing import describe_machine, report
from openvocab.apis.finetuning.job import finetune
from openvocab.apis.opening import open_backend
from openvocab.cli import main as openvocab
from openvocab.data.dataset import open_dataset
from openvocab.data.results import Results
from openvocab.evaluation.evaluator import Evaluator
from openvocab.files import read_lines
from openvocab.threads import core_count


def ours(data, folder, epochs):
    finetune("configs/yolo_world/quickstart.py", data, work_dir=folder, epochs=epochs, size=320)
    backend = open_backend(folder / "model.safetensors", precision="fp32")
    return lambda evaluator: evaluator.detect_all(backend)


def peer(data, folder, minutes):
    library = import_ultralytics()
    shutil.copy(
        matplotlib.font_manager.findfont("DejaVu Sans"), library.utils.USER_CONFIG_DIR / "Arial.ttf"
    )  # or it downloads one
    for split in ("train", "val"):
        write_yolo_split(dataset := open_dataset(data, split=split), folder / split)
    (folder / "data.yaml").write_text(
        yaml.safe_dump({"train": "train/images", "val": "val/images", "names": dataset.table.names})
    )
    model = library.YOLO("yolov8n.yaml")
    model.add_callback("on_train_epoch_start", lambda _: torch.set_num_threads(core_count()))
    model.train(data=folder / "data.yaml", imgsz=320, time=minutes / 60, project=folder, plots=False)
    print(f"It ran {model.trainer.epoch + 1} epochs")

    def detect(evaluator):
        parts = []
        for row in range(len(evaluator.dataset)):
            boxes = model.predict(evaluator.dataset.path(row), conf=0.001, verbose=False)[0].boxes.numpy()
            sizes = np.diff(boxes.xyxy.reshape(-1, 2, 2), axis=1, prepend=0).reshape(-1, 4)
            parts.append(Results(np.full(len(sizes), row), boxes.cls.astype(int), boxes.conf, sizes))
        return Results.join(parts)

    return detect


def precisions(data, folder, model):
    evaluator = Evaluator(open_dataset(data, split="test"))
    openvocab(
        ["export", model, "--out", f"{folder}/int8.xml", "--int8", str(data), "--prompts", *evaluator.vocabulary.names]
    )
    for file, precision in ((model, "bf16"), (model, "fp16"), (folder / "int8.xml", "auto")):
        metrics = evaluator.score([evaluator.detect_all(open_backend(file, precision=precision))]).metrics
        print(f"{Path(file).name} in {precision}: test AP {metrics['AP']:.4f}")


def epochs(data, folder, model):
    seconds = {}
    for mode in ("full", "extend", "prompts"):
        finetune(model, data, work_dir=folder / mode, epochs=3, mode=mode)
        records = (yaml.safe_load(line) for _, line in read_lines(next(folder.glob(f"{mode}/*/vis_data/scalars.json"))))
        seconds[mode] = min(1 / each["images/s"] for each in records if "images/s" in each)
    for mode in ("extend", "prompts"):
        report(f"An image in the mode {mode}, against full", seconds[mode], seconds["full"], 1.5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset with train, val and test splits")
    parser.add_argument("--epochs", type=int, help="train ours, and then score its precisions and time the modes")
    parser.add_argument("--peer-minutes", type=float, help="train Ultralytics'")
    options = parser.parse_args()
    describe_machine()
    for side, length in ((ours, options.epochs), (peer, options.peer_minutes)):
        with tempfile.TemporaryDirectory() as root:
            if length:
                started, detect = time.perf_counter(), side(options.data, Path(root), length)
                minutes, evaluator = (
                    (time.perf_counter() - started) / 60,
                    Evaluator(open_dataset(options.data, split="test")),
                )
                print(f"{side.__name__}: {minutes:.1f} minutes, test {evaluator.score([detect(evaluator)]).metrics}")
            if length and side is ours:
                precisions(options.data, Path(root), f"{root}/model.safetensors")
                epochs(options.data, Path(root), f"{root}/model.safetensors")
